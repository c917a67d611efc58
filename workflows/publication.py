"""Takes approved rule versions to every node, and waits for each answer, however late."""

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from workflows.signatures import COUNT_ANSWERS, OFFER, RULE, STATE, Answers

_TIMEOUT = timedelta(minutes=2)
_RETRY = RetryPolicy(maximum_interval=timedelta(seconds=10))
_LOOK_ANYWAY = timedelta(hours=1)


@workflow.defn
class Publication:
    def __init__(self) -> None:
        self._look = False

    @workflow.signal
    def look(self) -> None:
        """Only says that the database may have something new."""
        self._look = True

    @workflow.run
    async def run(self, publication: int) -> Answers:
        workflow.set_current_details("Offering the approved versions to their nodes.")
        rules = await workflow.execute_activity(
            OFFER, publication, result_type=list[str], start_to_close_timeout=_TIMEOUT, retry_policy=_RETRY
        )
        workflow.upsert_search_attributes([RULE.value_set(rules), STATE.value_set("distributing")])
        while True:
            if workflow.info().is_continue_as_new_suggested():
                workflow.continue_as_new(publication)
            self._look = False
            answers: Answers = await workflow.execute_activity(
                COUNT_ANSWERS, publication, result_type=Answers, start_to_close_timeout=_TIMEOUT, retry_policy=_RETRY
            )
            counts = f"{answers.active} active, {answers.refused} refused"
            if not answers.waiting:
                workflow.set_current_details(f"Every node has answered: {counts}.")
                workflow.upsert_search_attributes([STATE.value_set("refused" if answers.refused else "active")])
                return answers
            workflow.set_current_details(f"Waiting for {answers.waiting} answers from nodes; so far {counts}.")
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: self._look, timeout=_LOOK_ANYWAY)

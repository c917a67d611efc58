"""The Publication workflow offers approved rule versions to their nodes, and waits for every answer.

It has no deadline, because a ship may answer months later.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from enum import StrEnum

from temporalio import workflow
from temporalio.common import RawValue

from hawser.core.conflicts.record import AUTOMATIC
from workflows.steps import Step, StepFailedError
from workflows.timeline import Timeline, WorkflowStatus
from workflows.waiting import REREAD, Waiter


class PublicationState(StrEnum):
    """A publication passes the first two states, and ends in one of the others."""

    OFFERING = "offering"
    DISTRIBUTING = "distributing"
    ACTIVE = "active"
    REFUSED = "refused"
    """At least one node has refused a version."""


@dataclass(frozen=True)
class PublicationView:
    """A publication as PostgreSQL has it."""

    rules: list[str]
    approver: str
    approved_at: datetime
    is_offered: bool


@dataclass(frozen=True)
class Answers:
    """Counts the answers, of which there is one for each rule on each node."""

    active: int
    refused: int
    waiting: int


READ_PUBLICATION = Step("read_publication", int, PublicationView)
OFFER_VERSIONS = Step("offer_versions", int, type(None))
COUNT_ANSWERS = Step("count_answers", int, Answers)
FINISH_PUBLICATION = Step("finish_publication", int, type(None))


@workflow.defn(name="Publication")
class PublicationWorkflow:
    """Its id is `publication/ID`, and its result is the count of the answers."""

    def __init__(self) -> None:
        self._timeline, self._waiter = Timeline(), Waiter()

    @workflow.run
    async def run(self, publication_id: int) -> Answers:
        while True:
            self._waiter.before_reading()
            try:
                if self._timeline.state != PublicationState.DISTRIBUTING:
                    await self._offer(publication_id)
                answers = await COUNT_ANSWERS(publication_id, "Count the nodes' answers")
                if not answers.waiting:
                    await self._finish(publication_id, answers)
                    return answers
            except StepFailedError as error:
                self._timeline.show_failure(error)
                await self._waiter.wait(self._waiter.back_off())
            else:
                summary = f"Waiting for {answers.waiting} answers from nodes; so far {_describe(answers)}."
                self._timeline.show(summary, asdict(answers))
                await self._waiter.wait(REREAD)
            self._timeline.continue_as_new_if_long(publication_id)

    async def _offer(self, publication_id: int) -> None:
        publication = await READ_PUBLICATION(publication_id, "Read the publication from PostgreSQL")
        self._timeline.index(None, publication.rules)
        self._timeline.enter(PublicationState.OFFERING, publication.approver, publication.approved_at)
        self._timeline.show("Offering the approved versions to their nodes.", {})
        if not publication.is_offered:
            await OFFER_VERSIONS(publication_id, "Offer the approved versions to their nodes")
        note = "An earlier run made the offer." if publication.is_offered else ""
        self._timeline.enter(PublicationState.DISTRIBUTING, AUTOMATIC, note=note)

    async def _finish(self, publication_id: int, answers: Answers) -> None:
        await FINISH_PUBLICATION(publication_id, "Record that every node has answered")
        state = PublicationState.REFUSED if answers.refused else PublicationState.ACTIVE
        summary = f"Every node has answered: {_describe(answers)}."
        self._timeline.enter(state, "the last node's answer", note=summary)
        self._timeline.show(summary, asdict(answers))

    @workflow.signal
    def approved(self) -> None:
        """A person has approved the versions."""
        self._waiter.wake()

    @workflow.signal
    def node_answered(self) -> None:
        """A node has activated or refused a version, or no longer has to answer."""
        self._waiter.wake()

    @workflow.signal(dynamic=True)
    def other_signal(self, _name: str, _arguments: Sequence[RawValue]) -> None:
        self._waiter.wake()

    @workflow.query
    def status(self) -> WorkflowStatus:
        return self._timeline.status(self._waiter)


def _describe(answers: Answers) -> str:
    return f"{answers.active} active, {answers.refused} refused"

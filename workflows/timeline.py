"""What an operator sees of a lifecycle in Temporal's UI.

Each transition is one entry of the workflow's memo, and so one event in its history. The search attributes hold the
present state, and the current details say what the workflow waits for.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from temporalio import workflow

from hawser.core.base.transitions import Transition
from workflows.signatures import NODE, RULE, STATE
from workflows.steps import StepFailedError
from workflows.waiting import Waiter

_MEMO_ENTRIES = 20
"""Older entries leave the memo, and stay in the history."""
_INDEXED_RULES = 25
"""A search attribute holds at most 2 KiB."""


@dataclass(frozen=True)
class WorkflowStatus:
    """The answer to the query `status`."""

    state: str | None
    waiting_for: str
    counts: dict[str, int]
    next_timer: str | None
    next_timer_at: datetime | None
    failure: str | None
    transitions: list[str]


class Timeline:
    """Shows one workflow's transitions and its present state."""

    def __init__(self) -> None:
        self._memo: dict[str, str] = dict(sorted(workflow.memo().items(), key=lambda entry: _number(entry[0])))
        self._subject: tuple[str | None, Sequence[str]] | None = None
        self._summary, self._counts = "Reading PostgreSQL.", dict[str, int]()
        self._failure: str | None = None
        self.state: str | None = workflow.info().typed_search_attributes.get(STATE)

    def index(self, node: str | None, rules: Sequence[str]) -> None:
        """Lets a search find the workflow by its node and its rules."""
        if self._subject != (node, rules):
            self._subject = node, rules
            by_node = [NODE.value_set(node)] if node else []
            by_rule = [RULE.value_set(rules[:_INDEXED_RULES])] if rules else []
            workflow.upsert_search_attributes([*by_node, *by_rule])

    def follow(self, stored: Sequence[Transition]) -> None:
        """Records those of PostgreSQL's transitions that are new here, also the ones that others have made."""
        for transition in stored:
            if transition.number > self._last_number:
                self._record(transition)
        if stored:
            self._set_state(stored[-1].state)

    def enter(self, state: str, by: str, at: datetime | None = None, note: str = "") -> None:
        """Records a transition of a lifecycle whose states PostgreSQL does not list, unless it is in that state."""
        if state != self.state:
            self.note(state, by, at, note)

    def note(self, state: str, by: str, at: datetime | None = None, note: str = "") -> None:
        """Records an entry, even if the state stays the same."""
        self._record(Transition(self._last_number + 1, state, by, at or workflow.now(), note))

    def show(self, summary: str, counts: Mapping[str, int]) -> None:
        """Says what the workflow waits for, after a step that has succeeded."""
        self._summary, self._counts, self._failure = summary, dict(counts), None
        workflow.set_current_details(summary)

    def show_failure(self, error: StepFailedError) -> None:
        self._failure = str(error)
        workflow.set_current_details(f"{self._summary} {error} It is tried again.")

    def status(self, waiter: Waiter) -> WorkflowStatus:
        timer = waiter.timer.name if waiter.timer else None
        transitions = [f"{key}: {entry}" for key, entry in self._memo.items()]
        return WorkflowStatus(
            self.state, self._summary, self._counts, timer, waiter.timer_due_at, self._failure, transitions
        )

    def continue_as_new_if_long(self, subject: object) -> None:
        """Starts a new run with the same memo once the history is long. That run begins by reading PostgreSQL."""
        if workflow.info().is_continue_as_new_suggested():
            workflow.continue_as_new(subject, memo=self._memo)

    @property
    def _last_number(self) -> int:
        return max(map(_number, self._memo), default=0)

    def _record(self, transition: Transition) -> None:
        phase = f" ({transition.phase})" if transition.phase else ""
        time = f"{transition.at.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC" if transition.at else "At an unknown time"
        key = f"{transition.number:04} {transition.state}{phase}"
        self._memo[key] = f"{time}, by {transition.by}. {transition.note}".strip()
        oldest = list(self._memo)[:-_MEMO_ENTRIES]
        workflow.upsert_memo({key: self._memo[key], **dict.fromkeys(oldest)})
        for old_key in oldest:
            del self._memo[old_key]
        self._set_state(transition.state)

    def _set_state(self, state: str) -> None:
        if state != self.state:
            self.state = state
            workflow.upsert_search_attributes([STATE.value_set(state)])


def _number(memo_key: str) -> int:
    return int(memo_key.partition(" ")[0])

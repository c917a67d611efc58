"""The activities of the ConflictSet workflow, which take the same steps as a single conflict's, for many at once."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime, timedelta
from itertools import groupby

from activities.lifecycles.conflict_steps import ConflictSteps
from activities.lifecycles.definitions import implements
from hawser.core.base.units import parse_seconds
from hawser.core.conflicts.record import ConflictRecord
from hawser.core.conflicts.states import State, is_open
from hawser.shore.shore_evidence import ConflictFailedError, blaming
from hawser.store.conflicts import conflict_queries, conflicts, steps
from hawser.store.db.database import Session
from hawser.store.db.signals import signal_conflicts
from hawser.store.rules import rule_queries
from workflows.conflict_set import (
    APPLY_VERDICTS,
    ARBITRATE_SET,
    CLOSE_CONFLICTS,
    READ_CONFLICT_SET,
    READ_SHORE_ROWS,
    RECHECK_CONFLICTS,
    ConflictSetView,
    SetResult,
)

SET_SIZE = 100
"""A step holds the locks of this many rows, or the node's lock, for some tenths of a second."""


class ConflictSetActivities:
    """Each step leaves alone the conflicts that have meanwhile left the set."""

    def __init__(self, conflict_steps: ConflictSteps, retry_limit_seconds: float) -> None:
        self._steps, self._retry_limit_seconds = conflict_steps, retry_limit_seconds
        self._database, self._plans = conflict_steps.database, conflict_steps.plans

    @implements(READ_CONFLICT_SET)
    async def read_conflict_set(self, subject: str) -> ConflictSetView:
        node, _, rule = subject.partition("/")
        async with self._database.session() as session:
            due = await conflict_queries.due_in_set(session, node, rule, SET_SIZE)
            counts = await conflict_queries.count_open_in_set(session, node, rule)
            oldest = await self._oldest_not_overdue(session, node, rule)
        undecided = [row.id for row in due if row.is_open and row.state != State.NOTIFIED]
        decided = [row.id for row in due if row.state == State.NOTIFIED and not row.applied_on_shore]
        return ConflictSetView(
            node=node,
            rule=rule,
            open_by_state={row.state: row.conflicts for row in counts},
            undecided=undecided,
            decided=decided,
            others=sorted({row.id for row in due}.difference(undecided, decided)),
            is_full=len(due) == SET_SIZE,
            escalate_in_seconds=oldest.escalate_in_seconds(datetime.now(UTC)) if oldest else None,
            retry_limit_seconds=self._retry_limit_seconds,
        )

    @implements(RECHECK_CONFLICTS)
    async def recheck_conflicts(self, subject: str) -> int:
        """Marks as due the conflicts that time has made overdue, or whose signal may be lost. Returns their number."""
        node, _, rule = subject.partition("/")
        async with self._database.transaction() as session:
            await rule_queries.lock_nodes(session, node)
            oldest = await self._oldest_not_overdue(session, node, rule)
            overdue_since = None
            if oldest:
                limit_seconds = parse_seconds(oldest.plan.rule.policy.escalate_after)
                overdue_since = datetime.now(UTC) - timedelta(seconds=limit_seconds)
            return len(await conflict_queries.recheck_set(session, node, rule, overdue_since))

    @implements(READ_SHORE_ROWS)
    async def read_shore_rows(self, identifiers: list[int]) -> list[int]:
        async def read(chosen: Sequence[int]) -> None:
            await self._steps.read_shore_rows([it for it in await self._steps.read(chosen) if it.in_set])

        return await self._up_to_first_failure(identifiers, read)

    @implements(ARBITRATE_SET)
    async def arbitrate_set(self, identifiers: list[int]) -> SetResult:
        return await self._result(await self._up_to_first_failure(identifiers, self._arbitrate))

    @implements(APPLY_VERDICTS)
    async def apply_verdicts(self, identifiers: list[int]) -> SetResult:
        async with self._steps.recording_failure():
            await self._steps.apply_verdicts([it.id for it in await self._steps.read(identifiers) if it.in_set])
        return await self._result(identifiers)

    @implements(CLOSE_CONFLICTS)
    async def close_conflicts(self, identifiers: list[int]) -> SetResult:
        before = await self._steps.read(identifiers)
        await self._steps.delete_ledger_rows(before)
        had_closed = {conflict.id for conflict in before if not is_open(conflict.state)}
        async with self._database.transaction() as session:
            latest = await conflicts.lock_all(session, self._plans, identifiers)
            await steps.escalate(session, latest, datetime.now(UTC))
            # One that has closed only just now still has its ledger row, so it stays due.
            await conflict_queries.clear_due(
                session, [it.id for it in latest if is_open(it.state) or it.id in had_closed]
            )
        return _describe(latest)

    async def _arbitrate(self, identifiers: Sequence[int]) -> None:
        now = datetime.now(UTC)
        async with self._database.transaction() as session:
            members = [it for it in await conflicts.lock_all(session, self._plans, identifiers) if it.in_set]
            await steps.escalate(session, members, now)
            for conflict in members:
                with blaming(conflict):
                    await steps.advance(session, self._plans, conflict, now, all_steps=True)
            await conflict_queries.clear_due(session, [it.id for it in members if it.state == State.DETECTED])
            await signal_conflicts(session, "left_set", [it.id for it in members if not it.in_set])

    async def _up_to_first_failure(
        self, identifiers: list[int], step: Callable[[Sequence[int]], Awaitable[None]]
    ) -> list[int]:
        """Takes the step for the conflicts before the first that fails, and returns those. Fails if there are none."""
        async with self._steps.recording_failure():
            while True:
                try:
                    await step(identifiers)
                    return identifiers
                except ConflictFailedError as error:
                    if not (identifiers := identifiers[: identifiers.index(error.conflict)]):
                        raise

    async def _oldest_not_overdue(self, session: Session, node: str, rule: str) -> ConflictRecord | None:
        identifier = await conflict_queries.oldest_not_overdue_in_set(session, node, rule)
        return await conflicts.read(session, self._plans, identifier) if identifier else None

    async def _result(self, identifiers: Sequence[int]) -> SetResult:
        return _describe(await self._steps.read(identifiers))


def _describe(members: Sequence[ConflictRecord]) -> SetResult:
    """Says which conflicts have come to which state, and whose row their verdicts took."""
    groups: defaultdict[str, list[int]] = defaultdict(list)
    for conflict in members:
        taken = f", took {conflict.verdict.ruling.taken}" if conflict.verdict else ""
        taken += f", by {conflict.decided_by}" if conflict.decided_by else ""
        progress = ", applied on the shore" if conflict.applied_on_shore else ""
        groups[" > ".join(conflict.states) + taken + progress].append(conflict.id)
    outcomes = [f"{path}: {len(identifiers)} (ids {_ranges(identifiers)})." for path, identifiers in groups.items()]
    decided = [it.id for it in members if it.in_set and it.state == State.NOTIFIED and not it.applied_on_shore]
    return SetResult(outcomes, decided)


def _ranges(identifiers: Sequence[int]) -> str:
    """Writes ascending ids as in "3-7, 9"."""
    runs = [[it for _, it in run] for _, run in groupby(enumerate(identifiers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)

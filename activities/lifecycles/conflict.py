"""The activities of the Conflict workflow. Each transition commits alone, so a retry goes on from there."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from activities.lifecycles.conflict_steps import ConflictSteps
from activities.lifecycles.definitions import implements
from hawser.core.conflicts.record import ConflictRecord
from hawser.shore.shore_evidence import blaming
from hawser.store.conflicts import conflict_queries, conflicts, steps
from workflows.conflict import (
    APPLY_VERDICT,
    ARBITRATE,
    CLEAR_FAILURE,
    CLOSE_CONFLICT,
    ESCALATE,
    READ_CONFLICT,
    READ_SHORE_ROW,
    RELEASE_VERDICT,
    ConflictView,
    ExpectedConflict,
)


class ConflictActivities:
    """Each step returns the conflict as PostgreSQL has it afterwards."""

    def __init__(self, conflict_steps: ConflictSteps, retry_limit_seconds: float) -> None:
        self._steps, self._retry_limit_seconds = conflict_steps, retry_limit_seconds
        self._database, self._plans = conflict_steps.database, conflict_steps.plans

    @implements(READ_CONFLICT)
    async def read_conflict(self, conflict_id: int) -> ConflictView:
        return await self._view(conflict_id)

    @implements(ESCALATE)
    async def escalate(self, expected: ExpectedConflict) -> ConflictView:
        async with self._database.transaction() as session:
            await steps.escalate(session, [await conflicts.lock(session, self._plans, expected.id)], datetime.now(UTC))
        return await self._view(expected.id)

    @implements(READ_SHORE_ROW)
    async def read_shore_row(self, expected: ExpectedConflict) -> ConflictView:
        return await self._take(expected, lambda conflict: self._steps.read_shore_rows([conflict]))

    @implements(ARBITRATE)
    async def arbitrate(self, expected: ExpectedConflict) -> ConflictView:
        return await self._take(expected, self._make_transition)

    @implements(RELEASE_VERDICT)
    async def release_verdict(self, expected: ExpectedConflict) -> ConflictView:
        return await self._take(expected, self._make_transition)

    @implements(APPLY_VERDICT)
    async def apply_verdict(self, expected: ExpectedConflict) -> ConflictView:
        return await self._take(expected, lambda conflict: self._steps.apply_verdicts([conflict.id]))

    @implements(CLOSE_CONFLICT)
    async def close_conflict(self, expected: ExpectedConflict) -> ConflictView:
        return await self._take(expected, lambda conflict: self._steps.delete_ledger_rows([conflict]))

    @implements(CLEAR_FAILURE)
    async def clear_failure(self, expected: ExpectedConflict) -> ConflictView:
        async with self._database.session() as session:
            await conflict_queries.clear_conflict_failure(session, expected.id)
        return await self._view(expected.id)

    async def _take(
        self, expected: ExpectedConflict, step: Callable[[ConflictRecord], Awaitable[None]]
    ) -> ConflictView:
        for conflict in await self._steps.read([expected.id]):
            if conflict.state == expected.state:
                async with self._steps.recording_failure():
                    with blaming(conflict):
                        await step(conflict)
        return await self._view(expected.id)

    async def _make_transition(self, expected: ConflictRecord) -> None:
        async with self._database.transaction() as session:
            conflict = await conflicts.lock(session, self._plans, expected.id)
            if conflict.state == expected.state:
                await steps.advance(session, self._plans, conflict, datetime.now(UTC))

    async def _view(self, conflict_id: int) -> ConflictView:
        async with self._database.session() as session:
            conflict = await conflicts.read(session, self._plans, conflict_id)
        return ConflictView(
            id=conflict.id,
            node=conflict.node,
            rule=conflict.plan.rule.name,
            state=conflict.state,
            summary=conflict.summary,
            transitions=conflict.transitions,
            revision=conflict.revision,
            needs_shore_row=bool(await self._steps.reader.outdated([conflict])),
            applied_on_shore=conflict.applied_on_shore,
            escalate_in_seconds=conflict.escalate_in_seconds(datetime.now(UTC)),
            is_failing=conflict.failure is not None,
            retry_limit_seconds=self._retry_limit_seconds,
        )

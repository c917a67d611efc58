"""Hawser with one safeguard taken out, to show that the checker can fail."""

import asyncio
from contextlib import suppress
from unittest.mock import patch

from hawser.core.baseline import Decision, Judge
from hawser.core.changes import Fate, Operation
from hawser.core.errors import HawserError
from hawser.site.memory import Memory
from hawser.site.scan import Written
from hawser.store.receiving import Reception
from tests.chaos.simulation.world import current


def dedupe_before_commit():
    """The gateway remembers what it has had, even if storing it then fails."""
    append, remembered = Reception._append, {}

    def remembering(self, batch, body):
        marks = remembered.setdefault((current.get(), self._node), {})
        marks |= {rule: max(seq, marks.get(rule, 0)) for rule, seq in self._marks.items()}
        self._marks = marks
        return append(self, batch, body)

    return patch.object(Reception, "_append", remembering)


def acknowledgement_before_commit():
    take = Reception.take

    async def store(self, *parcel):
        await asyncio.sleep(0.5)
        with suppress(HawserError):
            async with self._session.transaction():
                await take(self, *parcel)

    async def answering_first(self, *parcel):
        await self._session._connection.execute("SAVEPOINT unstored")
        answer = await take(self, *parcel)
        await self._session._connection.execute("ROLLBACK TO unstored")
        current.get().spawn(store(self, *parcel))
        return answer

    return patch.object(Reception, "take", answering_first)


def baseline_without_seen():
    return patch.object(Memory, "contested", lambda *_: False)


def verdict_without_freshness():
    decide = Judge.decide

    def trusting(self, change, row, *rest, **named):
        if change.operation != Operation.VERDICT:
            return decide(self, change, row, *rest, **named)
        result = self.plan.result(change, row)
        return Decision(Fate.APPLIED, result, write=bool(row or result))

    return patch.object(Judge, "decide", trusting)


def dropped_loop_marker():
    return patch("hawser.site.scan.Written", lambda event, origin: Written(event, None))


MUTANTS = {
    each.__name__: each
    for each in (
        dedupe_before_commit,
        acknowledgement_before_commit,
        baseline_without_seen,
        verdict_without_freshness,
        dropped_loop_marker,
    )
}

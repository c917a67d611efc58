"""The ledger rows of verdicts on the shore. Each verdict has its own, even if one transaction applies many."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hawser.core.apply.streams import ApplyOutcome, Stream
from hawser.core.rows.changes import Change
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.ledger import begin_with_rows, outcome_update, unpack_outcome, write_messages
from hawser.site.mysql.sql import literal


class StaleVerdictError(Exception):
    """Another try has applied one of the verdicts, or newer evidence has overtaken one. Nothing was written."""


class VerdictResult(NamedTuple):
    """What the shore did with one verdict: its `ApplyStatus`, and the reason."""

    status: int
    reason: str


class VerdictLedgers:
    """The ledger of a transaction in which the change with seq N is the verdict of the Nth stream.

    The streams all have one origin and epoch. Each row gets the outcome that it would have if its verdict were alone.
    """

    def __init__(self, streams: Sequence[Stream]) -> None:
        self._streams = streams

    async def lock(self, mysql: MySQL) -> ApplyOutcome:
        """Starts a transaction with the ledger rows, which fence other tries."""
        await begin_with_rows(mysql, self._streams)
        if await read_verdict_results(mysql, self._streams):
            await mysql.rows("ROLLBACK")
            raise StaleVerdictError
        return ApplyOutcome(0, 0, {}, {})

    async def commit(self, mysql: MySQL, outcome: ApplyOutcome, messages: Iterable[Change]) -> None:
        """Commits the outcome of each verdict that was taken, and no ledger row for those that must wait."""
        await write_messages(mysql, self._streams[0], messages)
        by_result: dict[tuple[int, str], list[Stream]] = {}
        for seq, stream in enumerate(self._streams[: outcome.offset], 1):
            by_result.setdefault(outcome.exceptions[seq], []).append(stream)
        await delete_verdict_ledgers(mysql, self._streams[outcome.offset :])
        for result, streams in by_result.items():
            update = outcome_update(ApplyOutcome(1, outcome.applied_ms, {1: result}, {}))
            await mysql.rows(f"{update} WHERE {_rows(streams)}")
        await mysql.rows("COMMIT")


async def read_verdict_results(mysql: MySQL, streams: Sequence[Stream]) -> dict[Stream, VerdictResult]:
    """Returns the results of those verdicts that have one. It waits for a transaction that is applying any of them."""
    rows = await mysql.rows(f"SELECT stream, outcome FROM hawser.ledger WHERE {_rows(streams)} FOR SHARE")
    outcomes = {name: unpack_outcome(1, packed) for name, packed in rows if packed}
    return {
        it: VerdictResult(*outcomes[it.name.encode()].exceptions[1]) for it in streams if it.name.encode() in outcomes
    }


async def delete_verdict_ledgers(mysql: MySQL, streams: Sequence[Stream]) -> None:
    if streams:
        await mysql.rows(f"DELETE FROM hawser.ledger WHERE {_rows(streams)}")


def _rows(streams: Sequence[Stream]) -> str:
    """Returns the condition for these streams' rows. A stream's name holds its conflict's id, so it has one epoch."""
    epochs = ", ".join(map(str, sorted({stream.epoch for stream in streams})))
    names = ", ".join(literal(stream.name) for stream in streams)
    return f"origin = {literal(streams[0].origin)} AND epoch IN ({epochs}) AND stream IN ({names})"

"""Every change's result: runs of receipts, plus the exceptions."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple, Self
from zlib import crc32

import zstandard

from hawser.core.apply.streams import Stream
from hawser.core.base.formats import RecordFormat, from_fields
from hawser.core.messages.skipping import ExpiredBy, SkippedGroup, pack_reason
from hawser.core.rows.changes import SHORE, Change
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.store.db import db_queries
from hawser.store.db.database import Session

_RECEIPTS_FORMAT = RecordFormat("A run of results", 1)
_RUN_CHANGES = 1000
SHORE_RUN = 0
"""The epoch under which the shore's changes, and so the commands, are kept."""


class ChangeReceipt(NamedTuple):
    """What is kept of a change."""

    seq: int
    operation: int
    keys: Sequence[Row]
    position: tuple[int, ...]
    committed_ms: int
    business_time: str | None
    baseline: bytes | None

    @classmethod
    def of(cls, plan: Plan, it: Change) -> Self:
        return cls(it.seq, it.operation, plan.keys(it), it.position, it.committed_ms, it.business_time, it.baseline)


def key_hash(spelling: str) -> int:
    return crc32(spelling.encode(errors="replace")) >> 1


def moment(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


def pack_receipts(receipts: Sequence[ChangeReceipt]) -> bytes:
    return zstandard.compress(_RECEIPTS_FORMAT.pack(receipts))


def unpack_receipts(packed: bytes) -> list[ChangeReceipt]:
    return [from_fields(ChangeReceipt, each) for each in _RECEIPTS_FORMAT.unpack(zstandard.decompress(packed))[0]]


def read_receipts(session: Session, stored: bytes) -> list[ChangeReceipt]:
    return unpack_receipts(session.vault.decrypt(stored))


async def add_receipts(
    session: Session,
    run_of: Stream,
    plan: Plan,
    changes: Sequence[Change],
    finished_ms: int,
    audience: int | None = None,
) -> None:
    """`run_of` names the origin. With `SHORE_RUN` for its epoch, these are the shore's changes."""
    node, rows = SHORE if run_of.epoch == SHORE_RUN else run_of.origin, []
    for start in range(0, len(changes), _RUN_CHANGES):
        run = [ChangeReceipt.of(plan, each) for each in changes[start : start + _RUN_CHANGES]]
        packed = session.vault.encrypt(pack_receipts(run), plan.sensitive)
        hashes = list({key_hash(spelling) for each in run for key in each.keys for spelling in plan.key_spellings(key)})
        whose = node, run_of.epoch, plan.rule.name, plan.assignment.id, run_of.origin, audience
        rows.append((*whose, run[0].seq, run[-1].seq, hashes, packed, moment(finished_ms)))
    await db_queries.add_results(session, rows)


async def add_skipped(
    session: Session, node: str, epoch: int, rule: str, groups: Sequence[SkippedGroup]
) -> tuple[int, int]:
    """Gives how many were merged, and how many expired."""
    fates = sorted((seq, pack_reason(group.reason)) for group in groups for seq in group.seqs)
    runs = (fates[start : start + _RUN_CHANGES] for start in range(0, len(fates), _RUN_CHANGES))
    await db_queries.add_spared(
        session, [(node, epoch, rule, run[0][0], run[-1][0], *zip(*run, strict=True)) for run in runs]
    )
    expired = sum(len(group.seqs) for group in groups if isinstance(group.reason, ExpiredBy))
    return len(fates) - expired, expired

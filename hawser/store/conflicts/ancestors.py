"""The rows that the shore's writes have replaced, among which a conflict finds its ancestor."""

from collections.abc import Sequence

import msgpack

from hawser.core.capture.emission import ReplacedRow
from hawser.core.conflicts.ancestry import AncestorSearch, ColumnWrites, VersionedRow
from hawser.core.conflicts.record import ConflictRecord
from hawser.core.rules.conversion import shared_positions
from hawser.store.conflicts import conflict_queries
from hawser.store.db.database import Session
from hawser.store.db.plans import Plans

_ROWS_SEARCHED = 50
"""On each side of the last write that the ship had seen."""


async def keep(session: Session, replaced: Sequence[ReplacedRow]) -> None:
    rows = [
        (
            *(identity, command.change.seq, command.recipients.id, command.origin, msgpack.packb(changed)),
            row and session.vault.encrypt(msgpack.packb(row), command.plan.sensitive),
        )
        for identity, command, row, changed in replaced
    ]
    if rows:
        await conflict_queries.add_replaced_rows(session, *zip(*rows, strict=True))


async def trace(session: Session, plans: Plans, case: ConflictRecord) -> None:
    """Puts the ancestor, and the ship's earlier rows, into the evidence of a conflict that has no verdict yet."""
    evidence = case.evidence
    if case.verdict or not (evidence.edits and evidence.ship and evidence.shore):
        return
    place, seens = (case.node, case.identity, evidence.shore_seq), sorted({edit.seen for edit in evidence.edits})
    rows = await conflict_queries.replaced_rows(session, *place, seens, _ROWS_SEARCHED)
    writes = await conflict_queries.changed_since(session, *place, evidence.edits[0].seen)
    named = {*(edit.assignment for edit in evidence.edits), *(row.assignment for row in (*rows, *writes))}
    versions = await plans.get(session, named)
    replaced = [
        VersionedRow(versions[assignment], msgpack.unpackb(session.vault.decrypt(body), use_list=False), seq)
        for seq, assignment, body in rows
    ]
    changed: dict[int, ColumnWrites] = {}
    for assignment, packed, first, last in writes:
        places = shared_positions(versions[assignment], case.plan)
        for column in (places[at] for at in msgpack.unpackb(packed) if at in places):
            earlier = changed.get(column, ColumnWrites(first, last))
            changed[column] = ColumnWrites(earlier.first, max(earlier.last, last))
    unfilled = [
        name for (name,) in await conflict_queries.unfilled_columns(session, case.node, case.plan.rule.name, case.since)
    ]
    search = AncestorSearch(case.plan, evidence, versions, replaced, changed, unfilled)
    case.evidence = evidence._replace(ancestry=search.find(), earlier_rows=search.earlier_rows())

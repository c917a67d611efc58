"""Keeps the rows that the shore's writes replace, and finds among them a conflict's ancestor."""

from collections.abc import Mapping, Sequence

import msgpack

from hawser.core.capture.emission import ReplacedRow
from hawser.core.conflicts.ancestry import AncestorSearch, ColumnWrites, VersionedRow
from hawser.core.conflicts.record import ConflictRecord
from hawser.core.rules.conversion import shared_positions
from hawser.core.rules.plan import Plan
from hawser.store.conflicts import conflict_queries
from hawser.store.db.database import Session
from hawser.store.db.plans import PlanCache

_ROWS_SEARCHED = 50
"""How many replaced rows are searched on each side of the last write that the ship had seen."""


async def keep(session: Session, replaced: Sequence[ReplacedRow]) -> None:
    """Stores the replaced rows. They are deleted with their commands, unless a conflict needs them."""
    rows = [
        (
            *(identity, command.change.seq, command.recipients.id, command.origin, msgpack.packb(changed)),
            row and session.vault.encrypt(msgpack.packb(row), command.plan.sensitive),
        )
        for identity, command, row, changed in replaced
    ]
    if rows:
        await conflict_queries.add_replaced_rows(session, *zip(*rows, strict=True))


async def find_ancestor(session: Session, plans: PlanCache, conflict: ConflictRecord) -> None:
    """Puts the ancestor, and the ship's earlier rows, into the evidence of a conflict that has no verdict yet."""
    evidence = conflict.evidence
    if conflict.verdict or not (evidence.edits and evidence.ship and evidence.shore):
        return
    node, identity, seens = conflict.node, conflict.identity, sorted({edit.seen for edit in evidence.edits})
    rows = await conflict_queries.replaced_rows(session, node, identity, evidence.shore_seq, seens, _ROWS_SEARCHED)
    writes = await conflict_queries.changed_since(session, node, identity, evidence.shore_seq, evidence.edits[0].seen)
    named = {
        *(edit.assignment for edit in evidence.edits),
        *(row.assignment for row in rows),
        *(write.assignment for write in writes),
    }
    versions = await plans.get(session, named)
    replaced = [
        VersionedRow(versions[assignment], msgpack.unpackb(session.vault.decrypt(body), use_list=False), seq)
        for seq, assignment, body in rows
    ]
    changed = _writes_by_column(writes, versions, conflict.plan)
    unfilled = await conflict_queries.unfilled_columns(session, node, conflict.plan.rule.name, conflict.since)
    search = AncestorSearch(conflict.plan, evidence, versions, replaced, changed, unfilled)
    conflict.evidence = evidence._replace(ancestry=search.find(), earlier_rows=search.earlier_rows())


def _writes_by_column(
    writes: Sequence[conflict_queries.ChangedColumns], versions: Mapping[int, Plan], plan: Plan
) -> dict[int, ColumnWrites]:
    """Returns the shore's first and last write to each of the plan's columns."""
    changed: dict[int, ColumnWrites] = {}
    for assignment, packed, first, last in writes:
        places = shared_positions(versions[assignment], plan)
        for column in (places[at] for at in msgpack.unpackb(packed) if at in places):
            earlier = changed.get(column, ColumnWrites(first, last))
            changed[column] = ColumnWrites(earlier.first, max(earlier.last, last))
    return changed

"""Sends the current rows of rejected changes, as a repair of just those keys."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from hawser.core.base.units import plural
from hawser.core.operator.loads import Resending, Snapshot
from hawser.core.rows.changes import SHORE, Operation
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End, Rule
from hawser.core.snapshots.record import Purpose
from hawser.store.db import db_queries, events, journal, results
from hawser.store.db.database import Session
from hawser.store.db.plans import PlanCache
from hawser.store.db.results import ChangeReceipt
from hawser.store.repairs import repair_queries
from hawser.store.repairs.repair_queries import ANY_SHIP, RejectedRun
from hawser.store.rules import loads, rule_queries
from hawser.store.snapshots import chunk_requests, snapshot_queries, snapshots
from hawser.store.snapshots.snapshot_queries import RunningAssignment


class _RejectedChange(NamedTuple):
    """A change that is to be resent."""

    node: str
    """The ship that made or rejected the change, or SHORE if the shore could make no command of it."""
    receipt: ChangeReceipt


async def resend(session: Session, plans: PlanCache, selection: Resending, person: str) -> list[Snapshot]:
    """Starts a resend for each rule, ship and source that has selected rejections, and returns those snapshots."""
    await rule_queries.lock_nodes(session, None)
    by_rule: defaultdict[str, dict[str, RunningAssignment]] = defaultdict(dict)
    for assignment in await snapshot_queries.running_assignments(session, None, selection.rule):
        by_rule[assignment.rule][assignment.node] = assignment
    identifiers = []
    for rule, assignments in by_rule.items():
        counts = await _seek_rejected_changes(session, plans, rule, assignments, selection)
        for (node, source), count in counts.items():
            if not Rule.model_validate(assignments[node].definition).sent_by(source):
                continue
            identifier = await _start_resend(session, assignments[node], source, person)
            identifiers.append(identifier)
            detail = f"the rows of {plural(count, 'rejected change')} of the {source}"
            await db_queries.audit(session, person, "events.resend", node, rule, f"resend {identifier}", detail)
        if not await repair_queries.has_shore_rejections(session, rule):
            await journal.set_alert(session, "shore_change_rejected", None, rule, None)
    return await loads.with_ids(session, identifiers)


async def rejected_keys(session: Session, node: str, rule: str, source: End) -> AsyncIterator[list[Row]]:
    """Yields the keys of that end's changes that were rejected and have not been resent, one run at a time."""
    async for run in _rejected_runs(session, rule, node, include_resent=False):
        if _source_of(run) == source:
            seqs = set(run.seqs)
            receipts = results.read_receipts(session, run.receipts)
            yield [key for receipt in receipts if receipt.seq in seqs for key in receipt.keys]


async def _rejected_runs(
    session: Session, rule: str, node: str | None, include_resent: bool
) -> AsyncIterator[RejectedRun]:
    after_id = 0
    while runs := await repair_queries.rejected_runs(session, after_id, rule, node, include_resent):
        after_id = runs[-1].id
        for run in runs:
            yield run


def _source_of(run: RejectedRun) -> End:
    return "shore" if run.epoch == results.SHORE_RESULTS_EPOCH else "ship"


async def _seek_rejected_changes(
    session: Session, plans: PlanCache, rule: str, assignments: Mapping[str, RunningAssignment], selection: Resending
) -> Counter[tuple[str, End]]:
    """Stores the keys of the selected changes and marks them as resent. Returns their number by ship and source."""
    only_id = events.parse_id(selection.id, selection.node) if selection.id else None
    counts: Counter[tuple[str, End]] = Counter()
    async for run in _rejected_runs(session, rule, selection.node, include_resent=bool(selection.id or selection.key)):
        plan = await plans.one(session, run.assignment)
        receipts = {receipt.seq: receipt for receipt in results.read_receipts(session, run.receipts)}
        changes = []
        for node, seq in zip(run.nodes, run.seqs, strict=True):
            if seq not in receipts or (only_id and only_id not in ((node, run.epoch, seq), (None, run.epoch, seq))):
                continue
            if selection.key and not plan.has_key(receipts[seq].keys, selection.key):
                continue
            changes.append(_RejectedChange(node, receipts[seq]))
            # A change that the shore could make no command of is for any ship that selects its row.
            for ship in assignments if node == SHORE else {node} & assignments.keys():
                counts[ship, _source_of(run)] += 1
        if changes:
            await _store_keys(session, rule, plan, assignments, _source_of(run), changes)
            await _mark_resent(session, rule, run.epoch, changes)
    return counts


async def _mark_resent(session: Session, rule: str, epoch: int, changes: Sequence[_RejectedChange]) -> None:
    nodes = [change.node for change in changes]
    seqs = [change.receipt.seq for change in changes]
    await repair_queries.mark_resent(session, rule, nodes, [epoch] * len(changes), seqs)


async def _store_keys(
    session: Session,
    rule: str,
    plan: Plan,
    assignments: Mapping[str, RunningAssignment],
    source: End,
    changes: Iterable[_RejectedChange],
) -> None:
    """Stores the changes' keys for a resend, except those of a ship that no longer runs the rule."""
    by_node: defaultdict[str, list[tuple[Row, bytes | None]]] = defaultdict(list)
    for node, receipt in changes:
        if node == SHORE or node in assignments:
            is_comparable = node not in assignments or _lists_as_many_columns(plan, assignments[node])
            by_node[ANY_SHIP if node == SHORE else node] += _expected_rows(receipt, is_comparable)
    for node, expected in by_node.items():
        keys, baselines = zip(*expected, strict=True)
        await repair_queries.add_sought_keys(
            session, rule, source, Purpose.RESEND, node, chunk_requests.pack_keys(keys), baselines
        )


def _expected_rows(receipt: ChangeReceipt, is_comparable: bool) -> Iterator[tuple[Row, bytes | None]]:
    """Yields each of a change's keys, with the digest of the row that its origin expected the target to have there.

    The digest is empty for no row, and None if it is not known.
    """
    first, *moved = receipt.keys
    if receipt.operation == Operation.INSERT:
        yield first, b""
    else:
        yield first, receipt.baseline if is_comparable else None
    yield from ((key, b"") for key in moved)


def _lists_as_many_columns(plan: Plan, assignment: RunningAssignment) -> bool:
    return len(Rule.model_validate(assignment.definition).columns) == len(plan.rule.columns)


async def _start_resend(session: Session, assignment: RunningAssignment, source: End, person: str) -> int:
    """Adds a resend from that source, or starts an unfinished one over. Returns its id."""
    for snapshot in await snapshots.unfinished(session, assignment.node, assignment.rule):
        if (snapshot.purpose, snapshot.source) == (Purpose.RESEND, source):
            await snapshots.start_over(session, snapshot)
            await snapshots.save_and_signal(session, snapshot, "interrupted", person)
            return snapshot.id
    (identifier,) = await snapshots.add(session, [snapshots.new(assignment, Purpose.RESEND, source, person)])
    return identifier

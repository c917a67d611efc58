"""Sends the current rows of rejected changes, as a repair of just those keys."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping

from asyncpg import Record

from hawser.core.base.units import plural
from hawser.core.operator.loads import Resending, Snapshot
from hawser.core.rows.changes import SHORE, Operation
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End, Rule
from hawser.core.snapshots.record import Purpose
from hawser.store.db import db_queries, events, journal, results
from hawser.store.db.database import Session
from hawser.store.db.plans import Plans
from hawser.store.db.results import ChangeReceipt
from hawser.store.repairs import repair_queries
from hawser.store.rules import loads, rule_queries
from hawser.store.snapshots import chunk_requests, snapshot_queries, snapshots


async def resend(session: Session, plans: Plans, wish: Resending, person: str) -> list[Snapshot]:
    await rule_queries.lock_nodes(session, None)
    by_rule: defaultdict[str, dict[str, Record]] = defaultdict(dict)
    for row in await snapshot_queries.running_assignments(session, None, wish.rule):
        by_rule[row.rule][row["node"]] = row
    identifiers = []
    for rule, assignments in by_rule.items():
        for (node, source), count in (await _seek(session, plans, rule, assignments, wish)).items():
            identifiers.append(identifier := await _open(session, assignments[node], source, person))
            detail = f"the rows of {plural(count, 'rejected change')} of the {source}"
            await db_queries.audit(session, person, "events.resend", node, rule, f"resend {identifier}", detail)
        if not await repair_queries.has_shore_rejections(session, rule):
            await journal.set_alert(session, "shore_change_rejected", None, rule, None)
    return await loads.named(session, identifiers)


async def _seek(
    session: Session, plans: Plans, rule: str, assignments: Mapping[str, Record], wish: Resending
) -> dict[tuple[str, End], int]:
    """Notes the keys. Gives the number of changes by node and source."""
    only = events.parse_id(wish.id, wish.node) if wish.id else None
    counts: defaultdict[tuple[str, End], int] = defaultdict(int)
    last, again = 0, bool(wish.id or wish.key)
    while runs := await repair_queries.rejected_runs(session, last, rule, wish.node, again):
        last = runs[-1].id
        for run in runs:
            plan, epoch = await plans.one(session, run.assignment), run["epoch"]
            source: End = "shore" if epoch == results.SHORE_RUN else "ship"
            receipts = {each.seq: each for each in results.read_receipts(session, run.receipts)}
            sought: defaultdict[str, list[tuple[Row, bytes | None]]] = defaultdict(list)
            marked = []
            for node, seq in zip(run.nodes, run["seqs"], strict=True):
                if seq not in receipts or (only and only not in ((node, epoch, seq), (None, epoch, seq))):
                    continue
                if wish.key and not plan.has_key(receipts[seq].keys, wish.key):
                    continue
                # What the shore could make no command of is for any ship that selects it.
                for each in assignments if node == SHORE else {node} & assignments.keys():
                    counts[each, source] += 1
                comparable = node not in assignments or _lists_the_same(plan, assignments[node])
                sought["" if node == SHORE else node] += _expected_rows(receipts[seq], comparable)
                marked.append((node, epoch, seq))
            for node in (each for each in sought if not each or each in assignments):
                keys, baselines = zip(*sought[node], strict=True)
                await repair_queries.seek(
                    session, rule, source, Purpose.RESEND, node, chunk_requests.packed(keys), baselines
                )
            if marked:
                await repair_queries.mark_resent(session, rule, *zip(*marked, strict=True))
    return {way: count for way, count in counts.items() if _sends(assignments[way[0]], way[1])}


async def rejected_keys(session: Session, node: str, rule: str, source: End) -> AsyncIterator[list[Row]]:
    """Gives the keys of that end's changes that were rejected, and have not been resent."""
    last = 0
    while runs := await repair_queries.rejected_runs(session, last, rule, node, False):
        last = runs[-1].id
        for run in (each for each in runs if (each.epoch == results.SHORE_RUN) == (source == "shore")):
            seqs = set(run.seqs)
            yield [key for it in results.read_receipts(session, run.receipts) if it.seq in seqs for key in it.keys]


def _expected_rows(receipt: ChangeReceipt, comparable: bool) -> Iterator[tuple[Row, bytes | None]]:
    """Gives each of a change's keys with the digest of the row that its origin took the target to have there.

    That is empty for no row, and None if it is not known.
    """
    first, *moved = receipt.keys
    yield first, b"" if receipt.operation == Operation.INSERT else receipt.baseline if comparable else None
    yield from ((key, b"") for key in moved)


def _lists_the_same(plan: Plan, assignment: Record) -> bool:
    return len(Rule.model_validate(assignment["definition"]).columns) == len(plan.rule.columns)


def _sends(assignment: Record, source: End) -> bool:
    return Rule.model_validate(assignment["definition"]).sent_by(source)


async def _open(session: Session, assignment: Record, source: End, person: str) -> int:
    for job in await snapshots.unfinished(session, assignment["node"], assignment["rule"]):
        if (job.purpose, job.source) == (Purpose.RESEND, source):
            await snapshots.start_over(session, job)
            await snapshots.save_and_signal(session, job, "interrupted", person)
            return job.id
    return (await snapshots.add(session, [snapshots.new(assignment, Purpose.RESEND, source, person)]))[0]

"""Conflicts in PostgreSQL. Whoever changes one holds the lock on its node's row."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from hashlib import sha256

import msgpack

from hawser.core.base.errors import NotFoundError
from hawser.core.base.units import plural
from hawser.core.conflicts.evidence import Evidence, PostponedChange, Rival
from hawser.core.conflicts.record import ConflictRecord, Verdict
from hawser.core.conflicts.states import State, is_open
from hawser.core.rows.changes import SUPERSEDED
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.store.conflicts import conflict_queries, verdict_rows
from hawser.store.db import db_queries, journal
from hawser.store.db.database import Channel, Session
from hawser.store.db.plans import Plans
from hawser.store.db.signals import signal_conflicts

UNSURE_PARENT = "It refers to a key that both ends have written, so that may be another record."
_MAX_DEFERRALS = 3
_OWN_WORKFLOWS = 20
"""While this many conflicts of a rule and node are being settled, further ones are decided in sets."""


async def read_all(session: Session, plans: Plans, identifiers: Sequence[int]) -> list[ConflictRecord]:
    """Returns those of the conflicts that exist, in the order of their ids."""
    rows = await conflict_queries.conflicts_by_id(session, identifiers)
    plans_by_id = await plans.get(session, {row.assignment for row in rows})
    plain = "id node epoch identity since revision arrived deferrals blocked_by sent reason decided_by overdue diverged"
    return [
        ConflictRecord(
            **{name: row[name] for name in plain.split()},
            failure=row.failure,
            in_set=row.in_set,
            plan=plans_by_id[row.assignment],
            key=msgpack.unpackb(session.vault.decrypt(row.key), use_list=False),
            evidence=Evidence.unpack(session.vault.decrypt(row.evidence)),
            states=list(map(State, row.states)),
            verdict=row.verdict and Verdict.unpack(session.vault.decrypt(row["verdict"])),
            entered_at={state: datetime.fromisoformat(at) for state, at in row.entered_at.items()}
            | {State.DETECTED: row.opened_at},
        )
        for row in rows
    ]


async def read(session: Session, plans: Plans, identifier: int) -> ConflictRecord:
    for conflict in await read_all(session, plans, [identifier]):
        return conflict
    raise NotFoundError(f"There is no conflict {identifier}. See `hawser conflicts list`.")


async def lock(session: Session, plans: Plans, identifier: int) -> ConflictRecord:
    await conflict_queries.lock_node_of_conflict(session, identifier)
    return await read(session, plans, identifier)


async def lock_all(session: Session, plans: Plans, identifiers: Sequence[int]) -> list[ConflictRecord]:
    """Locks the node that all these conflicts belong to, and reads them."""
    await conflict_queries.lock_node_of_conflict(session, identifiers[0])
    return await read_all(session, plans, identifiers)


def _sealed(session: Session, case: ConflictRecord, plain: bytes) -> bytes:
    return session.vault.encrypt(plain, case.plan.sensitive)


def spelling_digest(spelling: str) -> bytes:
    return sha256(spelling.casefold().encode(errors="replace")).digest()[:8]


def _indexed(case: ConflictRecord) -> tuple[object, ...]:
    """Gives the parts of the evidence that queries need."""
    evidence, rival = case.evidence, case.evidence.rival
    shore_seq = evidence.shore_seq if case.plan.rule.two_way and evidence.shore else None
    rivals = (rival.identity, sha256(msgpack.packb(rival.key)).digest()) if rival else (None, None)
    # While an insert waits, the other end may insert that key at any time.
    two_records = evidence.two_records or (evidence.two_inserts and is_open(case.state))
    return shore_seq, *rivals, two_records, evidence.shore is None, evidence.ship_seq


async def save(session: Session, case: ConflictRecord) -> None:
    verdict, closed = case.verdict, not is_open(case.state)
    evidence, ruling = _sealed(session, case, case.evidence.pack()), verdict and _sealed(session, case, verdict.pack())
    standing = case.plan.assignment.id, case.states, case.revision, evidence, case.summary, case.blocked_by
    decision = ruling, verdict and verdict.ruling.taken, case.decided_by, case.reason, case.sent
    await conflict_queries.save_conflict(
        session, case.id, *standing, *decision, case.overdue, case.diverged, closed, *_indexed(case)
    )
    if closed:
        await signal_conflicts(
            session, "unblocked", [row.id for row in await conflict_queries.unblock_conflicts(session, case.id)]
        )
    if case.state == State.CONFIRMED:
        await conflict_queries.reunite(session, case.node, case.identity, case.id)
    if case.overdue and case.state in (State.CONFIRMED, State.CANCELLED):
        await review_overdue(session, case)


async def audit(session: Session, case: ConflictRecord) -> None:
    """Of the decision that has just been made."""
    what = f"took {case.verdict.ruling.taken}" if case.verdict else "cancelled"
    action, detail = (
        "conflict.decide" if case.verdict else "conflict.cancel",
        f"{what} at revision {case.revision}: {case.reason}",
    )
    await db_queries.audit(
        session, case.decided_by, action, case.node, case.plan.rule.name, f"conflict {case.id}", detail
    )


async def review_overdue(session: Session, case: ConflictRecord) -> None:
    rule = case.plan.rule
    ((count, oldest),) = await conflict_queries.count_overdue_conflicts(session, case.node, rule.name)
    message = (
        f"{plural(count, 'conflict')} open for over {rule.policy.escalate_after}. See: hawser conflicts show {oldest}"
    )
    await journal.set_alert(session, "conflict_overdue", case.node, rule.name, message if count else None)


def _tables(plan: Plan) -> list[str]:
    return [str(name) for name in (plan.rule.shore_table, *plan.assignment.target.related)]


async def related(session: Session, case: ConflictRecord, before: int | None = None) -> int | None:
    """An open conflict of the node that may be why this one's row fails on a foreign or a unique key."""
    postponed, target = case.evidence.postponed, case.plan.assignment.target
    duplicate = bool(postponed and postponed.duplicate)
    parents = postponed.parents if postponed and postponed.has_parents and not duplicate else None
    scope = _tables(case.plan), duplicate or target.name in target.parents, parents
    found: int | None = await conflict_queries.related_conflict(session, case.node, case.identity, before, *scope)
    return found


async def review_wait(session: Session, case: ConflictRecord) -> None:
    """A postponed change waits for related conflicts. It goes to a person if its parent's record has lost in one."""
    case.blocked_by, postponed = await related(session, case, case.id), case.evidence.postponed
    if postponed and postponed.parents and not case.evidence.obstacle:
        asked = postponed.parents, case.since, postponed.end, postponed.ship_seq, case.plan.rule.name
        if parent := await conflict_queries.lost_parent(session, case.node, *asked):
            why = f"It belongs to the {postponed.end}'s record in conflict {parent}, which that verdict did not keep."
            case.evidence = case.evidence._replace(obstacle=why)
        elif not case.blocked_by and await conflict_queries.has_collision(
            session, case.node, postponed.parents, [], None
        ):
            case.evidence = case.evidence._replace(obstacle=UNSURE_PARENT)
    case.blocked_by = None if case.evidence.obstacle else case.blocked_by


async def raise_barrier(session: Session, node: str) -> int:
    await session.notify(Channel.POLLS, node)
    return int(await conflict_queries.raise_barrier(session, node))


def new(node: str, epoch: int, plan: Plan, identity: bytes, key: Row, evidence: Evidence) -> ConflictRecord:
    deferrals = int(evidence.postponed is not None)
    return ConflictRecord(
        0, node, epoch, plan, identity, key, datetime.now(UTC), evidence, [State.DETECTED], deferrals=deferrals
    )


async def add(
    session: Session, case: ConflictRecord, barrier: int, supersedes: int | None = None, signal: bool = True
) -> None:
    plan, text = case.plan, case.plan.display_key(case.key).replace("\0", "\\0")
    key, spellings = msgpack.packb(case.key), map(spelling_digest, plan.key_spellings(case.key))
    what = case.node, plan.rule.name, case.identity, _sealed(session, case, key), text, list(spellings), _tables(plan)
    line = supersedes, case.since, barrier, case.deferrals
    standing = plan.assignment.id, case.states, _sealed(session, case, case.evidence.pack()), case.summary, case.overdue
    case.id = await conflict_queries.open_conflict(
        session, *what, *line, *standing, sha256(key).digest(), *_indexed(case), _OWN_WORKFLOWS
    )
    if signal:
        await signal_conflicts(session, "evidence_changed", [case.id])


async def unpair(session: Session, case: ConflictRecord) -> Rival | None:
    """Makes the ship's row a conflict of its own again, since it no longer stands for the shore's. Gives that."""
    rival, postponed = case.evidence.rival, PostponedChange("ship", None, duplicate=True)
    case.evidence = case.evidence._replace(rival=None, shore=None, shore_seq=0, postponed=postponed)
    case.revision += 1
    await save(session, case)
    await signal_conflicts(session, "evidence_changed", [case.id])
    return rival


async def follow_rule(session: Session, plans: Plans, case: ConflictRecord) -> bool:
    running = await plans.running(session, case.node)
    return any(case.adopt(plan) for plan in running if plan.rule.name == case.plan.rule.name)


async def conclude(session: Session, plans: Plans, case: ConflictRecord) -> None:
    """The verdict has been applied wherever it had to be."""
    if case.verdict is None or case.revision_passed:
        return await expire(session, plans, case, applied=True)
    await verdict_rows.complete(session, plans, case, case.verdict)
    case.confirm(case.verdict)
    return await save(session, case)


async def expire(
    session: Session,
    plans: Plans,
    case: ConflictRecord,
    applied: bool | None,
    refusal: str | None = None,
    unlinked: bool = False,
) -> None:
    """Opens the successor, on the ship's latest row and on the shore's, read again.

    `applied` says whether the shore has applied the verdict, if that is known.
    """
    case.move(State.EXPIRED)
    await save(session, case)
    if case.verdict and applied is not False and case.evidence.ship and case.evidence.ship.row:
        # Both ends have the row by now, so the successor will not show that one of them had lost it.
        await verdict_rows.complete(session, plans, case, case.verdict)
        if case.verdict.ruling.row:
            case.evidence = case.evidence._replace(deleted_on=())
    deferred = unlinked and case.deferrals < _MAX_DEFERRALS and await related(session, case)
    obstacle = (
        f"The last verdict could not be applied: {refusal}."
        if refusal not in (None, SUPERSEDED) and not deferred
        else None
    )
    ship_then, row = (case.verdict.evidence.ship, case.verdict.ruling.row) if case.verdict else (None, None)
    evidence = case.evidence.after_verdict(applied, ship_then)._replace(obstacle=obstacle)
    if applied and row and row[: len(case.key)] == case.key:
        evidence = evidence._replace(rival=None)
    successor = new(case.node, case.epoch, case.plan, case.identity, case.key, evidence)
    deferrals = case.deferrals + 1 if deferred else successor.deferrals
    successor = replace(successor, since=case.since, overdue=case.overdue, deferrals=deferrals)
    if refusal and await follow_rule(session, plans, successor):
        successor.revision = 1
    await add(session, successor, await raise_barrier(session, case.node), supersedes=case.id)


async def note_arrivals(session: Session, node: str) -> None:
    rows = await conflict_queries.note_arrivals(session, node)
    await signal_conflicts(session, "unblocked", [row.id for row in rows if row["state"] == State.DETECTED])


async def outlive_epoch(session: Session, node: str) -> None:
    """The ship's state has been rebuilt: its old numbers mean nothing, and no verdict of before is safe."""
    await conflict_queries.forget_backlogs(session, node)
    await expire_verdicts(session, node, new_epoch=True)


async def expire_verdicts(session: Session, node: str, new_epoch: bool = False) -> None:
    """After a disaster, which may have swallowed one on its way."""
    plans, identifiers = Plans(), [row.id for row in await conflict_queries.open_conflicts_of(session, node)]
    for identifier in identifiers:
        case = await read(session, plans, identifier)
        case.revision += 1
        if new_epoch:
            case.evidence = case.evidence._replace(ship_seq=0)
        if case.state == State.DECIDED:
            case.move(State.NOTIFIED)
        await (expire(session, plans, case, applied=None) if case.state == State.NOTIFIED else save(session, case))
    await signal_conflicts(session, "evidence_changed", identifiers)

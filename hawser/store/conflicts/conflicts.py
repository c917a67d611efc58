"""Reads, opens, saves and closes stored conflicts. Whoever changes one must hold the lock on its node's row."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from hashlib import sha256
from typing import TypedDict

import msgpack

from hawser.core.apply.streams import without_key
from hawser.core.base.errors import NotFoundError
from hawser.core.base.units import plural
from hawser.core.conflicts.evidence import Evidence, PostponedChange, Rival
from hawser.core.conflicts.record import AUTOMATIC, ConflictRecord, Verdict
from hawser.core.conflicts.states import State, is_open
from hawser.core.rows.changes import SUPERSEDED
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.store.conflicts import conflict_queries, verdict_rows
from hawser.store.db import db_queries, journal
from hawser.store.db.database import Channel, Session
from hawser.store.db.plans import PlanCache
from hawser.store.db.signals import signal_conflicts

OUTSIDE_PARENT = "It refers to a row that is outside the ship's scope on the shore."
UNSURE_PARENT = "It refers to a key that both ends have written, so that may be another record."
_MAX_DEFERRALS = 3
"""How often a verdict that fails on a foreign key may wait for a related conflict, before a person gets it."""
_OWN_WORKFLOWS = 20
"""While this many conflicts of a rule and node are being settled, further ones are decided in sets."""


async def read_all(session: Session, plans: PlanCache, identifiers: Sequence[int]) -> list[ConflictRecord]:
    """Returns those of the conflicts that exist, in the order of their ids."""
    rows, decrypt = await conflict_queries.conflicts_by_id(session, identifiers), session.vault.decrypt
    plans_by_id = await plans.get(session, {row.assignment for row in rows})
    return [
        ConflictRecord(
            id=row.id,
            node=row.node,
            epoch=row.epoch,
            plan=plans_by_id[row.assignment],
            identity=row.identity,
            key=msgpack.unpackb(decrypt(row.key), use_list=False),
            since=row.since,
            evidence=Evidence.unpack(decrypt(row.evidence)),
            states=list(map(State, row.states)),
            revision=row.revision,
            backlog_arrived=row.arrived,
            deferrals=row.deferrals,
            blocked_by=row.blocked_by,
            verdict=Verdict.unpack(decrypt(row.verdict)) if row.verdict else None,
            applied_on_shore=row.sent,
            reason=row.reason,
            decided_by=row.decided_by,
            overdue=row.overdue,
            diverged=row.diverged,
            failure=row.failure,
            entered_at={state: datetime.fromisoformat(at) for state, at in row.entered_at.items()}
            | {State.DETECTED: row.opened_at},
            in_set=row.in_set,
        )
        for row in rows
    ]


async def read(session: Session, plans: PlanCache, identifier: int) -> ConflictRecord:
    for conflict in await read_all(session, plans, [identifier]):
        return conflict
    raise NotFoundError(f"There is no conflict {identifier}. See `hawser conflicts list`.")


async def lock(session: Session, plans: PlanCache, identifier: int) -> ConflictRecord:
    """Locks the conflict's node, and reads the conflict."""
    await conflict_queries.lock_node_of_conflict(session, identifier)
    return await read(session, plans, identifier)


async def lock_all(session: Session, plans: PlanCache, identifiers: Sequence[int]) -> list[ConflictRecord]:
    """Locks the node that all these conflicts belong to, and reads them."""
    await conflict_queries.lock_node_of_conflict(session, identifiers[0])
    return await read_all(session, plans, identifiers)


def new(node: str, epoch: int, plan: Plan, identity: bytes, key: Row, evidence: Evidence) -> ConflictRecord:
    """Returns a conflict that is not stored yet, and so has the id 0 until `add`."""
    deferrals = int(evidence.postponed is not None)
    return ConflictRecord(
        0, node, epoch, plan, identity, key, datetime.now(UTC), evidence, [State.DETECTED], deferrals=deferrals
    )


async def raise_barrier(session: Session, node: str) -> int:
    """Asks the ship to mark the end of its present backlog, which new conflicts wait for. Returns the barrier."""
    await session.notify(Channel.POLLS, node)
    return await conflict_queries.raise_barrier(session, node)


async def add(
    session: Session, conflict: ConflictRecord, barrier: int, supersedes: int | None = None, signal: bool = True
) -> None:
    """Stores a new conflict and sets its id. Without `signal`, the caller must signal its workflow."""
    plan, key = conflict.plan, msgpack.packb(conflict.key)
    conflict.id = await conflict_queries.open_conflict(
        session,
        node=conflict.node,
        rule=plan.rule.name,
        identity=conflict.identity,
        key=session.vault.encrypt(key, plan.sensitive),
        key_text=plan.display_key(conflict.key).replace("\0", "\\0"),
        spellings=list(map(spelling_digest, plan.key_spellings(conflict.key))),
        tables=_related_tables(plan),
        supersedes=supersedes,
        since=conflict.since,
        barrier=barrier,
        deferrals=conflict.deferrals,
        key_hash=sha256(key).digest(),
        own_workflows=_OWN_WORKFLOWS,
        **_changing_columns(session, conflict),
    )
    if signal:
        await signal_conflicts(session, "evidence_changed", [conflict.id])


async def save(session: Session, conflict: ConflictRecord) -> None:
    """Stores a changed conflict. If it has closed, this also releases the conflicts that waited for it."""
    verdict, is_closed = conflict.verdict, not is_open(conflict.state)
    await conflict_queries.save_conflict(
        session,
        conflict.id,
        revision=conflict.revision,
        blocked_by=conflict.blocked_by,
        verdict=session.vault.encrypt(verdict.pack(), conflict.plan.sensitive) if verdict else None,
        taken=verdict.ruling.taken if verdict else None,
        decided_by=conflict.decided_by,
        reason=conflict.reason,
        sent=conflict.applied_on_shore,
        diverged=conflict.diverged,
        is_closed=is_closed,
        **_changing_columns(session, conflict),
    )
    if is_closed:
        await signal_conflicts(session, "unblocked", await conflict_queries.unblock_conflicts(session, conflict.id))
    if conflict.state == State.CONFIRMED:
        await conflict_queries.clear_diverged(session, conflict.node, conflict.identity, conflict.id)
    if conflict.overdue and conflict.state in (State.CONFIRMED, State.CANCELLED):
        await review_overdue(session, conflict)


class _ChangingColumns(TypedDict):
    """The columns that both `add` and `save` write. The last six repeat the parts of the evidence that queries need."""

    assignment: int
    states: list[State]
    evidence: bytes
    summary: str
    overdue: bool
    shore_seq: int | None
    rival: bytes | None
    rival_key_hash: bytes | None
    two_records: bool
    unread: bool
    ship_seq: int


def _changing_columns(session: Session, conflict: ConflictRecord) -> _ChangingColumns:
    evidence, rival = conflict.evidence, conflict.evidence.rival
    return _ChangingColumns(
        assignment=conflict.plan.assignment.id,
        states=conflict.states,
        evidence=session.vault.encrypt(evidence.pack(), conflict.plan.sensitive),
        summary=conflict.summary_with_key,
        overdue=conflict.overdue,
        shore_seq=evidence.shore_seq if conflict.plan.rule.two_way and evidence.shore else None,
        rival=rival.identity if rival else None,
        rival_key_hash=sha256(msgpack.packb(rival.key)).digest() if rival else None,
        # While an insert waits, the other end may insert that key at any time.
        two_records=evidence.two_records or (evidence.two_inserts and is_open(conflict.state)),
        unread=evidence.shore is None,
        ship_seq=evidence.ship_seq,
    )


def spelling_digest(spelling: str) -> bytes:
    """Returns the digest by which a conflict is found for a key as a person types it."""
    return sha256(spelling.casefold().encode(errors="replace")).digest()[:8]


def _related_tables(plan: Plan) -> list[str]:
    """Returns the rule's table on the shore, and then those that foreign keys relate to it."""
    return [str(name) for name in (plan.rule.shore_table, *plan.assignment.target.related)]


async def audit(session: Session, conflict: ConflictRecord) -> None:
    """Writes the audit entry for the verdict or the cancellation that has just been made."""
    action = "conflict.decide" if conflict.verdict else "conflict.cancel"
    outcome = f"took {conflict.verdict.ruling.taken}" if conflict.verdict else "cancelled"
    detail = f"{outcome} at revision {conflict.revision}: {conflict.reason}"
    actor, rule = conflict.decided_by or AUTOMATIC, conflict.plan.rule.name
    await db_queries.audit(session, actor, action, conflict.node, rule, f"conflict {conflict.id}", detail)


async def review_overdue(session: Session, conflict: ConflictRecord) -> None:
    """Raises, updates or clears the alert `conflict_overdue` for this conflict's rule and node."""
    rule = conflict.plan.rule
    count, oldest = await conflict_queries.count_overdue_conflicts(session, conflict.node, rule.name)
    message = (
        f"{plural(count, 'conflict')} open for over {rule.policy.escalate_after}. See: hawser conflicts show {oldest}"
    )
    await journal.set_alert(session, "conflict_overdue", conflict.node, rule.name, message if count else None)


async def related(session: Session, conflict: ConflictRecord, waiting: int | None = None) -> int | None:
    """Returns an open conflict of the node that may be why this one's row fails on a foreign or a unique key.

    With the conflict's own id as `waiting`, it leaves out those that wait for this one.
    """
    postponed, table = conflict.evidence.postponed, conflict.plan.assignment.target
    is_duplicate = bool(postponed and postponed.duplicate)
    parents = postponed.parents if postponed and postponed.has_parents and not is_duplicate else None
    same_table = is_duplicate or table.name in table.parents
    return await conflict_queries.related_conflict(
        session, conflict.node, conflict.identity, waiting, _related_tables(conflict.plan), same_table, parents
    )


async def unpair(session: Session, conflict: ConflictRecord) -> Rival | None:
    """Makes a conflict over a unique key one over the ship's row alone. Returns the shore's row that it had."""
    rival, postponed = conflict.evidence.rival, PostponedChange("ship", None, duplicate=True)
    conflict.evidence = conflict.evidence._replace(rival=None, shore=None, shore_seq=0, postponed=postponed)
    conflict.revision += 1
    await save(session, conflict)
    await signal_conflicts(session, "evidence_changed", [conflict.id])
    return rival


async def follow_rule(session: Session, plans: PlanCache, conflict: ConflictRecord) -> bool:
    """Moves the conflict to the version of its rule that its node runs. Tells whether its columns have changed."""
    running = await plans.running(session, conflict.node)
    return any(conflict.adopt_plan(plan) for plan in running if plan.rule.name == conflict.plan.rule.name)


async def conclude(session: Session, plans: PlanCache, conflict: ConflictRecord) -> None:
    """Confirms a verdict that has been applied wherever it had to be, or expires it if there is newer evidence."""
    if conflict.verdict is None or (conflict.is_verdict_outdated and not conflict.new_key):
        return await expire(session, plans, conflict, applied=True)
    await verdict_rows.complete(session, plans, conflict, conflict.verdict)
    conflict.confirm(conflict.verdict)
    return await save(session, conflict)


async def expire(
    session: Session,
    plans: PlanCache,
    conflict: ConflictRecord,
    applied: bool | None,
    refusal: str | None = None,
    unlinked: bool = False,
) -> None:
    """Expires a verdict, and opens a successor. That starts from the ship's latest row, and reads the shore's again.

    `applied` says whether the shore has applied the verdict, if that is known. `refusal` is why an end could not apply
    it, and `unlinked` says that a foreign key was the cause.
    """
    conflict.move(State.EXPIRED)
    await save(session, conflict)
    if conflict.verdict and applied is not False and conflict.evidence.ship and conflict.evidence.ship.row:
        # Both ends have the row by now, so the successor will not show that one of them had lost it.
        await verdict_rows.complete(session, plans, conflict, conflict.verdict)
        if conflict.verdict.ruling.row:
            conflict.evidence = conflict.evidence._replace(deleted_on=())
    is_deferred = unlinked and conflict.deferrals < _MAX_DEFERRALS and await related(session, conflict)
    successor = _successor(conflict, applied, None if is_deferred else refusal and without_key(refusal))
    successor.evidence = successor.evidence._replace(refusal=refusal if unlinked else None)
    # Keeping both records loses nothing, so that decision outlasts a write on the shore, and a wait for a parent.
    is_repeated = is_deferred or (applied is False and not refusal)
    successor.evidence = successor.evidence._replace(decided_key=conflict.new_key if is_repeated else None)
    if is_deferred:
        successor.deferrals = conflict.deferrals + 1
    if refusal and await follow_rule(session, plans, successor):
        successor.revision = 1
    await add(session, successor, await raise_barrier(session, conflict.node), supersedes=conflict.id)


def _successor(expired: ConflictRecord, applied: bool | None, refusal: str | None) -> ConflictRecord:
    """Returns the conflict that takes over. After a refusal it goes to a person, since a retry would fail too."""
    verdict = expired.verdict
    obstacle = None if refusal in (None, SUPERSEDED) else f"The last verdict could not be applied: {refusal}."
    evidence = expired.evidence.after_verdict(applied, verdict.evidence.ship if verdict else None)
    evidence = evidence._replace(obstacle=obstacle)
    if applied and verdict and verdict.ruling.row and verdict.ruling.row[: len(expired.key)] == expired.key:
        evidence = evidence._replace(rival=None)
    successor = new(expired.node, expired.epoch, expired.plan, expired.identity, expired.key, evidence)
    return replace(successor, since=expired.since, overdue=expired.overdue)


async def release_arrived(session: Session, node: str) -> None:
    """Marks and signals the node's conflicts whose ship's backlog has now been applied."""
    await signal_conflicts(session, "unblocked", await conflict_queries.mark_backlogs_arrived(session, node))


async def carry_into_new_epoch(session: Session, node: str) -> None:
    """Carries open conflicts into a ship's new epoch, in which its old seqs mean nothing and no old verdict is safe."""
    await conflict_queries.forget_backlogs(session, node)
    await expire_verdicts(session, node, new_epoch=True)


async def expire_verdicts(session: Session, node: str, new_epoch: bool = False) -> None:
    """Expires the node's unconfirmed verdicts after a disaster, which may have lost one on its way."""
    plans, identifiers = PlanCache(), await conflict_queries.open_conflicts_of(session, node)
    for identifier in identifiers:
        conflict = await read(session, plans, identifier)
        conflict.revision += 1
        if new_epoch:
            conflict.evidence = conflict.evidence._replace(ship_seq=0)
        if conflict.state == State.DECIDED:
            conflict.move(State.NOTIFIED)
        if conflict.state == State.NOTIFIED:
            await expire(session, plans, conflict, applied=None)
        else:
            await save(session, conflict)
    await signal_conflicts(session, "evidence_changed", identifiers)

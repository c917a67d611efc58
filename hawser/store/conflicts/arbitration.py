"""What people do with conflicts: look at them, decide them, cancel them."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from hawser.core.apply.cascades import cascading_rules
from hawser.core.base.errors import InvalidInputError, StaleRequestError
from hawser.core.conflicts.evidence import ObservedRow
from hawser.core.conflicts.record import ConflictRecord
from hawser.core.conflicts.states import State
from hawser.core.operator.arbitration import (
    BulkDecision,
    BulkResult,
    Conflict,
    ConflictDetail,
    ConflictQuery,
    Decision,
    changed_by,
    differing_columns,
    shown_side,
)
from hawser.core.operator.manual_ruling import proposed_merge, ruling_for
from hawser.store.conflicts import ancestors, conflict_queries, conflicts
from hawser.store.db import db_queries
from hawser.store.db.database import Session
from hawser.store.db.plans import Plans
from hawser.store.db.signals import signal_conflicts

MAX_BULK = 5000
Act = Callable[[ConflictRecord, Decision, str], None]


async def find(session: Session, query: ConflictQuery, identifiers: Sequence[int] | None = None) -> list[Conflict]:
    key = None if query.key is None else conflicts.spelling_digest(query.key)
    filters = query.node, query.rule, query.state, key, query.before, query.limit, query.open
    return [
        Conflict.model_validate(dict(row))
        for row in await conflict_queries.list_conflicts(session, identifiers, *filters)
    ]


async def show(session: Session, plans: Plans, identifier: int, viewer: str | None) -> ConflictDetail:
    """Under the lock, so that the revision is that of the rows. No `viewer` is for one who is audited as deciding."""
    case = await conflicts.lock(session, plans, identifier)
    if case.undecided:
        await ancestors.trace(session, plans, case)
    if viewer:
        what = case.node, case.plan.rule.name, f"conflict {case.id}", f"the evidence at revision {case.revision}"
        await db_queries.audit(session, viewer, "evidence.view", *what)
    (found,) = await find(session, ConflictQuery(), [identifier])
    plan, verdict = case.plan, case.verdict
    plan = await plans.one(session, verdict.assignment) if verdict and verdict.assignment else plan
    # A verdict is shown beside the evidence that it was made on, unless the version of its columns is not known.
    if verdict and any(
        each and each.row and len(each.row) != len(plan.columns)
        for each in (verdict.evidence.ship, verdict.evidence.shore)
    ):
        verdict = None
    evidence = verdict.evidence if verdict else case.evidence
    merged = proposed_merge(plan, evidence, datetime.now(UTC)) if case.undecided else None
    return ConflictDetail(
        **dict(found),
        columns=[column.name for column in plan.columns],
        differing=differing_columns(plan, evidence),
        masked=[plan.columns[at].name for at in sorted(plan.sensitive)],
        ship=shown_side(plan, evidence.last_written(plan, "ship")),
        shore=shown_side(plan, evidence.last_written(plan, "shore")),
        verdict=shown_side(plan, verdict and ObservedRow(verdict.ruling.row, verdict.decided_by)),
        ancestor=shown_side(plan, evidence.ancestry and ObservedRow(evidence.ancestry.row, "both")),
        earlier=[each for row in evidence.earlier_rows if (each := shown_side(plan, ObservedRow(row, case.node)))],
        changed_by=changed_by(plan, evidence.ancestry),
        merged=shown_side(plan, merged and ObservedRow(merged.row, "both")),
        clashing=[plan.columns[at].name for at in merged.clashes] if merged else [],
        outside_scope=evidence.outside_scope,
        cascades_to=await _cascades_to(session, plans, case),
    )


async def _cascades_to(session: Session, plans: Plans, case: ConflictRecord) -> list[str]:
    rows = [
        side and side.row
        for side in (case.evidence.last_written(case.plan, "ship"), case.evidence.last_written(case.plan, "shore"))
    ]
    return (
        cascading_rules(case.plan, await plans.running(session, case.node)) if case.undecided and None in rows else []
    )


def resolve(case: ConflictRecord, decision: Decision, person: str) -> None:
    if not case.has_evidence:
        raise StaleRequestError(f"Conflict {case.id} does not have both rows yet. {case.summary}")
    ruling = ruling_for(case.plan, case.evidence, decision, datetime.now(UTC))
    if case.state == State.DETECTED:
        case.move(State.AWAITING_MANUAL)
    case.decide(ruling, person)


def cancel(case: ConflictRecord, decision: Decision, person: str) -> None:
    case.move(State.CANCELLED)
    case.decided_by, case.reason, case.diverged = person, decision.reason, True


def outdated(identifier: int) -> StaleRequestError:
    return StaleRequestError(
        f"The shore's row has changed since the evidence of conflict {identifier} was read. "
        f"Look again: hawser conflicts show {identifier}"
    )


async def decide(session: Session, plans: Plans, identifier: int, act: Act, decision: Decision, person: str) -> None:
    case = await conflicts.lock(session, plans, identifier)
    if not case.undecided:
        by = f" by {case.decided_by}" if case.decided_by else ""
        what = "cancelled" if case.state == State.CANCELLED else "decided" if case.verdict else "taken up by its rule"
        raise StaleRequestError(f"Conflict {case.id} has already been {what}{by}, and is {case.state}. {case.summary}")
    if await conflict_queries.outdated_among(session, [case.id]) and case.evidence.shore:
        raise outdated(case.id)
    if decision.revision not in (None, case.revision):
        raise StaleRequestError(
            f"Conflict {case.id} is at revision {case.revision}, not {decision.revision}: its evidence has changed. "
            f"Look again: hawser conflicts show {case.id}"
        )
    await ancestors.trace(session, plans, case)
    was_in_set = case.in_set
    act(case, decision, person)
    if not decision.dry_run:
        case.blocked_by = None
        if was_in_set:
            await signal_conflicts(session, "operator_acted", [case.id])
        await conflicts.save(session, case)
        await conflicts.audit(session, case)
        await signal_conflicts(session, "operator_acted", [case.id])


async def decide_all(session: Session, plans: Plans, act: Act, decision: BulkDecision, person: str) -> BulkResult:
    named = decision.conflicts
    if bool(named) == bool(decision.rule or decision.node):
        raise InvalidInputError("Either name the conflicts, or choose them by rule, by node or by both.")
    rows = await conflict_queries.undecided_conflicts(
        session, decision.node, decision.rule, MAX_BULK + 1, list(named) or None
    )
    done, skipped = [], dict.fromkeys(named.keys() - {row.id for row in rows}, "There is no such conflict.")
    for (identifier,) in rows[:MAX_BULK]:
        own = decision.model_copy(update={"revision": named.get(identifier, decision.revision)})
        try:
            await decide(session, plans, identifier, act, own, person)
            done.append(identifier)
        except (InvalidInputError, StaleRequestError) as error:
            skipped[identifier] = str(error)
    found = await find(session, ConflictQuery(limit=MAX_BULK), done)
    return BulkResult(conflicts=found[::-1], skipped=skipped, more=len(rows) > MAX_BULK)

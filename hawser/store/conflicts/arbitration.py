"""What people do with conflicts: look at them, decide them, cancel them."""

from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime

from hawser.core.apply.cascades import cascading_rules
from hawser.core.base.errors import InvalidInputError, StaleRequestError
from hawser.core.conflicts.evidence import ObservedRow
from hawser.core.conflicts.record import ConflictRecord, Verdict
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
from hawser.core.operator.keeping_both import why_not_both
from hawser.core.operator.manual_ruling import proposed_merge, ruling_for
from hawser.core.rules.plan import Plan
from hawser.store.conflicts import ancestors, conflict_queries, conflicts
from hawser.store.db import db_queries
from hawser.store.db.database import Session
from hawser.store.db.plans import PlanCache
from hawser.store.db.signals import signal_conflicts

MAX_BULK = 5000
OperatorAction = Callable[[ConflictRecord, Decision, str], Awaitable[None]]
"""What a person does with a conflict, such as `resolve` or `cancel`."""


async def find(session: Session, query: ConflictQuery, identifiers: Sequence[int] | None = None) -> list[Conflict]:
    key = None if query.key is None else conflicts.spelling_digest(query.key)
    return await conflict_queries.list_conflicts(
        session, identifiers, query.node, query.rule, query.state, key, query.before, query.limit, query.open
    )


async def show(session: Session, plans: PlanCache, identifier: int, viewer: str | None) -> ConflictDetail:
    """Returns a conflict with its rows, read under the lock so that the revision is theirs.

    It audits that `viewer` has seen the rows. Pass None for a person whose decision is audited instead.
    """
    conflict = await conflicts.lock(session, plans, identifier)
    if conflict.undecided:
        await ancestors.find_ancestor(session, plans, conflict)
    if viewer:
        rule, detail = conflict.plan.rule.name, f"the evidence at revision {conflict.revision}"
        await db_queries.audit(session, viewer, "evidence.view", conflict.node, rule, f"conflict {conflict.id}", detail)
    (found,) = await find(session, ConflictQuery(), [identifier])
    plan, verdict = await _shown_verdict(session, plans, conflict)
    evidence = verdict.evidence if verdict else conflict.evidence
    merged = proposed_merge(plan, evidence, datetime.now(UTC)) if conflict.undecided else None
    return ConflictDetail(
        **dict(found),
        columns=[column.name for column in plan.columns],
        differing=differing_columns(plan, evidence),
        masked=[plan.columns[at].name for at in sorted(plan.sensitive)],
        ship=shown_side(plan, evidence.last_written(plan, "ship")),
        shore=shown_side(plan, evidence.last_written(plan, "shore")),
        verdict=shown_side(plan, verdict and ObservedRow(verdict.ruling.row, verdict.decided_by)),
        ancestor=shown_side(plan, evidence.ancestry and ObservedRow(evidence.ancestry.row, "both")),
        earlier=[each for row in evidence.earlier_rows if (each := shown_side(plan, ObservedRow(row, conflict.node)))],
        changed_by=changed_by(plan, evidence.ancestry),
        merged=shown_side(plan, merged and ObservedRow(merged.row, "both")),
        clashing=[plan.columns[at].name for at in merged.clashes] if merged else [],
        outside_scope=evidence.outside_scope,
        can_keep_both=conflict.undecided and why_not_both(plan, evidence) is None,
        new_key=plan.display_key(conflict.new_key) if conflict.new_key else None,
        cascades_to=await _cascades_to(session, plans, conflict),
    )


async def _shown_verdict(session: Session, plans: PlanCache, conflict: ConflictRecord) -> tuple[Plan, Verdict | None]:
    """Returns the verdict with the plan of its evidence. One from release 0.1.0 is left out if that is not known."""
    if (verdict := conflict.verdict) is None:
        return conflict.plan, None
    plan = await plans.one(session, verdict.assignment) if verdict.assignment else conflict.plan
    rows = [side.row for side in (verdict.evidence.ship, verdict.evidence.shore) if side and side.row]
    return plan, verdict if all(len(row) == len(plan.columns) for row in rows) else None


async def _cascades_to(session: Session, plans: PlanCache, conflict: ConflictRecord) -> list[str]:
    """Returns the rules whose rows a verdict could delete by a cascade, since one end has no row."""
    sides = (conflict.evidence.last_written(conflict.plan, end) for end in ("ship", "shore"))
    if conflict.undecided and any(side is None or side.row is None for side in sides):
        return cascading_rules(conflict.plan, await plans.running(session, conflict.node))
    return []


def require_evidence(conflict: ConflictRecord) -> None:
    if not conflict.has_evidence:
        raise StaleRequestError(f"Conflict {conflict.id} does not have both rows yet. {conflict.summary}")


async def resolve(conflict: ConflictRecord, decision: Decision, person: str) -> None:
    """Makes a verdict of the person's decision for one row."""
    require_evidence(conflict)
    conflict.decide_by_hand(ruling_for(conflict.plan, conflict.evidence, decision, datetime.now(UTC)), person)


async def cancel(conflict: ConflictRecord, decision: Decision, person: str) -> None:
    """Closes the conflict, and changes neither row."""
    conflict.move(State.CANCELLED)
    conflict.decided_by, conflict.reason, conflict.diverged = person, decision.reason, True


def outdated(identifier: int) -> StaleRequestError:
    """Returns the error for a decision on evidence that the shore's row no longer matches."""
    return StaleRequestError(
        f"The shore's row has changed since the evidence of conflict {identifier} was read. "
        f"Look again: hawser conflicts show {identifier}"
    )


async def decide(
    session: Session, plans: PlanCache, identifier: int, act: OperatorAction, decision: Decision, person: str
) -> None:
    """Resolves or cancels one conflict, unless it has been decided, or the person has seen older evidence."""
    conflict = await conflicts.lock(session, plans, identifier)
    if not conflict.undecided:
        by = f" by {conflict.decided_by}" if conflict.decided_by else ""
        what = (
            "cancelled"
            if conflict.state == State.CANCELLED
            else "decided"
            if conflict.verdict
            else "taken up by its rule"
        )
        message = f"Conflict {conflict.id} has already been {what}{by}, and is {conflict.state}."
        raise StaleRequestError(f"{message} {conflict.summary}")
    if await conflict_queries.outdated_among(session, [conflict.id]) and conflict.evidence.shore:
        raise outdated(conflict.id)
    if decision.revision not in (None, conflict.revision):
        raise StaleRequestError(
            f"Conflict {conflict.id} is at revision {conflict.revision}, not {decision.revision}: "
            f"its evidence has changed. Look again: hawser conflicts show {conflict.id}"
        )
    await ancestors.find_ancestor(session, plans, conflict)
    was_in_set = conflict.in_set
    await act(conflict, decision, person)
    if not decision.dry_run:
        conflict.blocked_by = None
        if was_in_set:
            # Before the save this reaches the set, and after it the conflict's own workflow.
            await signal_conflicts(session, "operator_acted", [conflict.id])
        await conflicts.save(session, conflict)
        await conflicts.audit(session, conflict)
        await signal_conflicts(session, "operator_acted", [conflict.id])


async def decide_all(
    session: Session, plans: PlanCache, act: OperatorAction, decision: BulkDecision, person: str
) -> BulkResult:
    """Resolves or cancels many conflicts, and lists those that it had to skip."""
    named = decision.conflicts
    if bool(named) == bool(decision.rule or decision.node):
        raise InvalidInputError("Either name the conflicts, or choose them by rule, by node or by both.")
    undecided = await conflict_queries.undecided_conflicts(
        session, decision.node, decision.rule, MAX_BULK + 1, list(named) or None
    )
    done, skipped = [], dict.fromkeys(named.keys() - set(undecided), "There is no such conflict.")
    for identifier in undecided[:MAX_BULK]:
        own = decision.model_copy(update={"revision": named.get(identifier, decision.revision)})
        try:
            await decide(session, plans, identifier, act, own, person)
            done.append(identifier)
        except (InvalidInputError, StaleRequestError) as error:
            skipped[identifier] = str(error)
    found = await find(session, ConflictQuery(limit=MAX_BULK), done)
    return BulkResult(conflicts=found[::-1], skipped=skipped, more=len(undecided) > MAX_BULK)

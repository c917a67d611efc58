"""The operator API's routes for rules."""

from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Annotated

from fastapi import Depends, Query, Request
from pydantic import JsonValue

from api.operator.calls import Anyone, Identifier, Store, needs, new_router
from api.operator.rule_checks import check_rules
from hawser.core.base.errors import HawserError, StaleRequestError
from hawser.core.base.fields import Name
from hawser.core.operator.operating import Paging, Rollback
from hawser.core.operator.people import Role
from hawser.core.operator.publishing import (
    Applied,
    Publication,
    Reviewed,
    RolloutEntry,
    RolloutQuery,
    RuleDetail,
    RuleSummary,
    RuleUpload,
)
from hawser.core.rules.parsing import parse_rules
from hawser.core.rules.renames import ColumnRenames
from hawser.core.rules.rules import Rule, RuleFile
from hawser.core.rules.versions import CandidateVersion, consequences
from hawser.shore.shore_evidence import wait_for_shore_intake
from hawser.store.db.database import Session
from hawser.store.downlink import emission
from hawser.store.rules import assignments, proposals, rules

router = new_router()
_NO_REVIEWED_VERSION = Reviewed()


async def _approving(request: Request, caller: Anyone) -> rules.ApprovalContext:
    return rules.ApprovalContext(caller, request.app.state.settings.self_approval)


Approving = Annotated[rules.ApprovalContext, Depends(_approving)]


@router.get("/rule-schema")
async def rule_schema() -> dict[str, JsonValue]:
    """Returns the JSON Schema of a rule file."""
    return RuleFile.model_json_schema()


@router.get("/rules")
async def list_rules(store: Store, paging: Annotated[Paging, Query()]) -> list[RuleSummary]:
    """Lists rules, each with its latest and its published version."""
    return await rules.summaries(store, paging)


@router.post("/rules", dependencies=[needs(Role.AUTHOR, Role.APPROVER)])
async def apply_rules(request: Request, store: Store, approving: Approving, upload: RuleUpload) -> Applied:
    """Checks the rules, and stores new versions of all of them or of none, as one proposal.

    With `publish`, it publishes them instead. An approver who is no author may only check rules, or publish a file
    whose versions are stored already.
    """
    caller, uploaded = approving.caller, parse_rules({"rules": upload.rules})
    retiring = await rules.lacking(store, uploaded) if upload.prune else []
    candidates, warnings = await check_rules(
        request, store, uploaded, ColumnRenames(), retiring, upload.dry_run, upload.publish
    )
    candidates = await _with_renames(request, store, candidates)
    patterns = request.app.state.settings.counter_patterns
    stored = await rules.store(store, candidates, caller.name, upload.dry_run, patterns, retiring)
    # The rules are locked only now, so another publication may have come in between.
    if upload.prune and retiring != await rules.lacking(store, uploaded):
        raise StaleRequestError("Other rules were published while the file was checked. Apply it again.")
    applied = Applied(rules=stored, retired=retiring, warnings=warnings, publication=None)
    applied.differs = bool(retiring) or not all(rule.published for rule in stored)
    if upload.dry_run:
        return applied
    if not upload.publish or any(rule.changed for rule in stored):
        caller.require(Role.AUTHOR)
    if upload.publish:
        applied.publication = await proposals.publish_file(store, applied.versions, approving)
    else:
        by_name = {rule.name: rule for rule, _ in candidates}
        applied.proposal = await proposals.propose(store, applied, by_name, caller.name)
    return applied


async def _with_renames(
    request: Request, store: Session, candidates: Sequence[CandidateVersion]
) -> list[CandidateVersion]:
    """Adds their former names to the columns of the candidates' tables."""
    if await rules.has_lost_a_column(store, candidates):
        # The column may have just been renamed, so let the shore's intake read up to now.
        with suppress(HawserError):
            await wait_for_shore_intake(lambda: nullcontext(store), request.app.state.mysql)
    renames = await emission.read_renames(store)
    return [CandidateVersion(rule, renames.applied_to(table)) for rule, table in candidates]


@router.get("/rules/{name}")
async def show_rule(store: Store, name: Name) -> RuleDetail:
    """Returns a rule with its versions and its rollout."""
    return await rules.detail(store, name)


@router.get("/rules/{name}/rollout")
async def show_rollout(store: Store, name: Name, query: Annotated[RolloutQuery, Query()]) -> list[RolloutEntry]:
    """Lists, for each node, the version of the rule that it should run and the one that it runs."""
    await rules.require(store, name)
    return await assignments.rollout(store, [name], query)


@router.post("/rules/{name}/approve", dependencies=[needs(Role.APPROVER)])
async def approve_rule(
    store: Store, approving: Approving, name: Name, reviewed: Reviewed = _NO_REVIEWED_VERSION
) -> RuleSummary:
    """Approves a rule's latest version. By default, the version's author may not approve it."""
    _, version = await rules.latest_version(store, name, reviewed.version)
    await rules.approve(store, name, version, approving)
    return await rules.detail(store, name)


@router.post("/rules/{name}/publish", dependencies=[needs(Role.AUTHOR, Role.APPROVER)])
async def publish_rule(
    request: Request, store: Store, approving: Approving, name: Name, reviewed: Reviewed = _NO_REVIEWED_VERSION
) -> Publication:
    """Publishes a rule's latest version. If nobody has approved it yet, the caller must be allowed to approve it."""
    rule, version = await rules.latest_version(store, name, reviewed.version)
    return await _publish(request, store, approving, "publish", rule, version)


@router.post("/rules/{name}/rollback", dependencies=[needs(Role.APPROVER)])
async def roll_back(
    request: Request, store: Store, approving: Approving, name: Name, to: Rollback | None = None
) -> Publication:
    """Publishes an earlier version of a rule again: by default, the one that was published before the present one."""
    rule, version = await rules.earlier_version(store, name, to.version if to else None)
    return await _publish(request, store, approving, "rollback", rule, version)


async def _publish(
    request: Request, store: Session, approving: rules.ApprovalContext, verb: str, rule: Rule, version: int
) -> Publication:
    """Checks a stored version again, since its table or the policy may have changed, and publishes it."""
    candidates, warnings = await check_rules(request, store, [rule], await emission.read_renames(store))
    effects = list(consequences((await rules.published(store)).get(rule.name), rule, candidates[0].shore_table))
    publication = await rules.publication(store, await rules.publish(store, {rule.name: version}, approving, verb))
    return publication.model_copy(update={"warnings": warnings, "consequences": effects})


@router.post("/rules/{name}/retire", dependencies=[needs(Role.APPROVER)])
async def retire_rule(store: Store, approving: Approving, name: Name) -> Publication:
    """Stops a rule. Changes that it has already captured still arrive."""
    return await rules.publication(store, await rules.retire(store, name, approving))


@router.get("/publications/{publication}")
async def show_publication(store: Store, publication: Identifier) -> Publication:
    """Returns a publication with the progress of its rollout."""
    return await rules.publication(store, publication)

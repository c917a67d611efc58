"""The operator API's routes for rules, with the checks that need the shore's own MySQL."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Annotated

from fastapi import Depends, Query, Request
from pydantic import JsonValue

from api.operator.calls import Anyone, Author, Identifier, Store, needs, new_router
from hawser.core.base.errors import HawserError, Problem, RulesRefusedError, suggest
from hawser.core.base.fields import Name
from hawser.core.operator.drafting import DraftContext, choose_tables, draft_rule_file
from hawser.core.operator.operating import (
    Applied,
    DraftRequest,
    Paging,
    Publication,
    Reviewed,
    Rollback,
    RolloutEntry,
    RolloutQuery,
    RuleDetail,
    RuleDraft,
    RuleSummary,
    RuleUpload,
)
from hawser.core.operator.people import Role
from hawser.core.rows.schema import Table
from hawser.core.rules.checks import check_on_shore, missing_table, unencodable_filter
from hawser.core.rules.filters import conditions
from hawser.core.rules.parsing import parse_rules
from hawser.core.rules.plan import bind_test
from hawser.core.rules.renames import ColumnRenames
from hawser.core.rules.rules import Rule, RuleFile, refers_to_node
from hawser.core.rules.versions import CandidateVersion, consequences
from hawser.shore.shore_evidence import wait_for_shore_intake
from hawser.site.capture.connect import captures_database
from hawser.site.mysql.catalog import read_tables, visible_tables
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.text import can_compare
from hawser.store.db.database import Session
from hawser.store.downlink import emission
from hawser.store.nodes import identity
from hawser.store.rules import assignments, rules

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


@router.post("/rules")
async def apply_rules(
    request: Request, store: Store, person: Author, approving: Approving, upload: RuleUpload
) -> Applied:
    """Checks the rules, and stores new versions of all of them or of none. With `publish`, it also publishes them."""
    candidates, problems = await _check_rules(request, parse_rules({"rules": upload.rules}), ColumnRenames())
    problems += _unknown_node_warnings(candidates, await identity.node_ids(store))
    _raise_if_refused(problems)
    if await rules.has_lost_a_column(store, candidates):
        # The column may have just been renamed, so let the shore's intake read up to now.
        with suppress(HawserError):
            await wait_for_shore_intake(lambda: nullcontext(store), request.app.state.mysql)
    renames = await emission.read_renames(store)
    candidates = [CandidateVersion(rule, renames.applied_to(table)) for rule, table in candidates]
    stored = await rules.store(store, candidates, person, upload.dry_run, request.app.state.settings.counter_patterns)
    publication = None
    if upload.publish and not upload.dry_run:
        publication = await rules.publish(store, {rule.name: rule.version for rule in stored}, approving)
    return Applied(rules=stored, warnings=problems, publication=publication)


def _unknown_node_warnings(candidates: Sequence[CandidateVersion], nodes: Sequence[str]) -> list[Problem]:
    warnings = []
    for rule, _ in candidates:
        for at, node in enumerate(rule.nodes or ()):
            if node not in nodes:
                message = f'names the node "{node}", which has not been added. {suggest(node, nodes)}'.strip()
                warnings.append(Problem(rule.name, ("nodes", at), message, warning=True))
    return warnings


def _raise_if_refused(problems: list[Problem]) -> None:
    if any(not problem.warning for problem in problems):
        raise RulesRefusedError(problems)


async def _check_rules(
    request: Request, uploaded: Sequence[Rule], renames: ColumnRenames
) -> tuple[list[CandidateVersion], list[Problem]]:
    """Checks rules against the shore's tables, its capture and its policy on sensitive columns.

    Only a version that is stored already may name a column as it was before a rename, so `renames` is empty for an
    upload.
    """
    candidates, problems = [], []
    capture = await request.app.state.capture.settings() if any(rule.sent_by("shore") for rule in uploaded) else {}
    async with request.app.state.mysql.connection() as mysql:
        uploaded = [rule.folded_on("shore") if mysql.folds_names else rule for rule in uploaded]
        tables = await read_tables(mysql, {rule.shore_table for rule in uploaded})
        for rule in uploaded:
            if (table := tables.get(rule.shore_table)) is None:
                problems.append(missing_table(rule, rule.shore_table, "the shore", await visible_tables(mysql)))
                continue
            table = renames.applied_to(table)
            candidates.append(CandidateVersion(rule, table))
            table_problems = check_on_shore(rule, table)
            problems += table_problems
            problems += request.app.state.policy.problems(rule)
            if rule.sensitive and not request.app.state.settings.evidence_key:
                message = (
                    "has sensitive columns, so the shore needs the setting evidence_key to encrypt their evidence."
                )
                problems.append(Problem(rule.name, ("sensitive",), message))
            if rule.sent_by("shore") and all(problem.warning for problem in table_problems):
                problems += await _check_shore_as_source(mysql, rule, table, capture)
    return candidates, problems


async def _check_shore_as_source(mysql: MySQL, rule: Rule, table: Table, capture: Mapping[str, str]) -> list[Problem]:
    """Checks that the shore captures the rule's table, and that MySQL can compare the filter's fixed values."""
    if not captures_database(capture, table.name.database):
        message = f"reads {table.name}, which the shore does not capture. Add its database to HAWSER_DATABASES."
        return [Problem(rule.name, ("table",), message)]
    fixed = (condition for condition in conditions(rule.filter_on("shore")) if not refers_to_node(condition))
    tests = [bind_test(condition, table[condition.column], 0, {}) for condition in fixed]
    return [] if await can_compare(mysql, tests) else [unencodable_filter(rule, "the shore")]


@router.post("/rule-drafts", dependencies=[needs(Role.AUTHOR)])
async def draft_rules(request: Request, store: Store, body: DraftRequest) -> RuleDraft:
    """Drafts a rule file for the shore's tables as they are now. Nothing is stored."""
    async with request.app.state.mysql.connection() as mysql:
        tables = await read_tables(mysql, choose_tables(body.tables, await visible_tables(mysql)))
        innodb_tables = [name for name, table in tables.items() if table.engine == "InnoDB"]
        has_rows = any([await mysql.rows(f"SELECT 1 FROM {name.sql} LIMIT 1") for name in innodb_tables])
    capture = {} if body.direction == "up" else await request.app.state.capture.settings()
    uncaptured = {name.database for name in tables if not captures_database(capture, name.database)}
    ships = await identity.node_ids(store, revoked=False)
    published = list((await rules.published(store)).values())
    state = request.app.state
    context = DraftContext(has_rows, ships, published, uncaptured, state.policy, state.settings.counter_patterns)
    return draft_rule_file(body, tables, context)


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
    candidates, problems = await _check_rules(request, [rule], await emission.read_renames(store))
    _raise_if_refused(problems)
    effects = list(consequences((await rules.published(store)).get(rule.name), rule, candidates[0].shore_table))
    publication = await rules.publication(store, await rules.publish(store, {rule.name: version}, approving, verb))
    return publication.model_copy(update={"warnings": problems, "consequences": effects})


@router.post("/rules/{name}/retire", dependencies=[needs(Role.APPROVER)])
async def retire_rule(store: Store, approving: Approving, name: Name) -> Publication:
    """Stops a rule. Changes that it has already captured still arrive."""
    return await rules.publication(store, await rules.retire(store, name, approving))


@router.get("/publications/{publication}")
async def show_publication(store: Store, publication: Identifier) -> Publication:
    """Returns a publication with the progress of its rollout."""
    return await rules.publication(store, publication)

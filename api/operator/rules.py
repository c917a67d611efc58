"""The operator API's calls about rules, and the checks that need the shore's own MySQL."""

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
from hawser.shore.shore_evidence import catch_up_shore
from hawser.site.capture.connect import captures_database
from hawser.site.mysql.catalog import read_tables, visible_tables
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.text import can_compare
from hawser.store.db.database import Session
from hawser.store.downlink import emission
from hawser.store.nodes import identity
from hawser.store.rules import assignments, rules

router = new_router()
_UNSEEN = Reviewed()


async def _approving(request: Request, caller: Anyone) -> rules.Approving:
    return rules.Approving(caller, request.app.state.settings.self_approval)


Approving = Annotated[rules.Approving, Depends(_approving)]


@router.get("/rule-schema")
async def rule_schema() -> dict[str, JsonValue]:
    """The JSON Schema of a rule file."""
    return RuleFile.model_json_schema()


@router.get("/rules")
async def list_rules(store: Store, paging: Annotated[Paging, Query()]) -> list[RuleSummary]:
    return await rules.summaries(store, paging)


@router.post("/rules")
async def apply_rules(request: Request, store: Store, person: Author, by: Approving, upload: RuleUpload) -> Applied:
    """Checks the rules and stores new versions, all or none."""
    candidates, problems = await _check(request, parse_rules({"rules": upload.rules}), ColumnRenames())
    known = await identity.node_ids(store)
    for rule, _ in candidates:
        for at, node in enumerate(rule.nodes or ()):
            if node not in known:
                message = f'names the node "{node}", which has not been added. {suggest(node, known)}'.strip()
                problems.append(Problem(rule.name, ("nodes", at), message, warning=True))
    if any(not problem.warning for problem in problems):
        raise RulesRefusedError(problems)
    if await rules.has_lost_a_column(store, candidates):
        # It may have been renamed a moment ago.
        with suppress(HawserError):
            await catch_up_shore(lambda: nullcontext(store), request.app.state.mysql)
    renames = await emission.read_renames(store)
    candidates = [CandidateVersion(rule, renames.applied_to(table)) for rule, table in candidates]
    stored = await rules.store(store, candidates, person, upload.dry_run, request.app.state.settings.counter_patterns)
    publication = None
    if upload.publish and not upload.dry_run:
        publication = await rules.publish(store, {rule.name: rule.version for rule in stored}, by)
    return Applied(rules=stored, warnings=problems, publication=publication)


async def _check(
    request: Request, uploaded: Sequence[Rule], renames: ColumnRenames
) -> tuple[list[CandidateVersion], list[Problem]]:
    """Only a version that is stored already may name a column as it was before one of the `renames`."""
    candidates, problems = [], []
    capture = await request.app.state.capture.settings() if any(rule.sent_by("shore") for rule in uploaded) else {}
    async with request.app.state.mysql.connection() as mysql:
        uploaded = [rule.folded_on("shore") if mysql.folds_names else rule for rule in uploaded]
        tables = await read_tables(mysql, {rule.shore_table for rule in uploaded})
        for rule in uploaded:
            if (table := tables.get(rule.shore_table)) is None:
                problems.append(missing_table(rule, rule.shore_table, "the shore", await visible_tables(mysql)))
                continue
            candidates.append(CandidateVersion(rule, table := renames.applied_to(table)))
            problems += (found := check_on_shore(rule, table))
            problems += request.app.state.policy.problems(rule)
            if rule.sensitive and not request.app.state.settings.evidence_key:
                message = (
                    "has sensitive columns, so the shore needs the setting evidence_key to encrypt their evidence."
                )
                problems.append(Problem(rule.name, ("sensitive",), message))
            if rule.sent_by("shore") and all(problem.warning for problem in found):
                problems += await _check_source(mysql, rule, table, capture)
    return candidates, problems


async def _check_source(mysql: MySQL, rule: Rule, table: Table, capture: Mapping[str, str]) -> list[Problem]:
    if not captures_database(capture, table.name.database):
        message = f"reads {table.name}, which the shore does not capture. Add its database to HAWSER_DATABASES."
        return [Problem(rule.name, ("table",), message)]
    fixed = (each for each in conditions(rule.filter_on("shore")) if not refers_to_node(each))
    legible = await can_compare(mysql, [bind_test(each, table[each.column], 0, {}) for each in fixed])
    return [] if legible else [unencodable_filter(rule, "the shore")]


@router.post("/rule-drafts", dependencies=[needs(Role.AUTHOR)])
async def draft_rules(request: Request, store: Store, wish: DraftRequest) -> RuleDraft:
    """A rule file for the shore's tables as they are. Nothing is stored."""
    async with request.app.state.mysql.connection() as mysql:
        tables = await read_tables(mysql, choose_tables(wish.tables, await visible_tables(mysql)))
        real = [name for name, table in tables.items() if table.engine == "InnoDB"]
        has_rows = any([await mysql.rows(f"SELECT 1 FROM {name.sql} LIMIT 1") for name in real])
    capture = {} if wish.direction == "up" else await request.app.state.capture.settings()
    uncaptured = {name.database for name in tables if not captures_database(capture, name.database)}
    ships, published = await identity.node_ids(store, revoked=False), list((await rules.published(store)).values())
    state = request.app.state
    shore = DraftContext(has_rows, ships, published, uncaptured, state.policy, state.settings.counter_patterns)
    return draft_rule_file(wish, tables, shore)


@router.get("/rules/{name}")
async def show_rule(store: Store, name: Name) -> RuleDetail:
    return await rules.detail(store, name)


@router.get("/rules/{name}/rollout")
async def show_rollout(store: Store, name: Name, query: Annotated[RolloutQuery, Query()]) -> list[RolloutEntry]:
    await rules.require(store, name)
    return await assignments.rollout(store, [name], query)


@router.post("/rules/{name}/approve", dependencies=[needs(Role.APPROVER)])
async def approve_rule(store: Store, by: Approving, name: Name, seen: Reviewed = _UNSEEN) -> RuleSummary:
    """The latest version. By default not by its author."""
    await rules.approve(store, name, (await rules.latest(store, name, seen.version))[1], by)
    return await rules.detail(store, name)


@router.post("/rules/{name}/publish", dependencies=[needs(Role.AUTHOR, Role.APPROVER)])
async def publish_rule(
    request: Request, store: Store, by: Approving, name: Name, seen: Reviewed = _UNSEEN
) -> Publication:
    """Publishes the latest version. If nobody has approved it, the caller must be allowed to."""
    return await _publish(request, store, by, "publish", *await rules.latest(store, name, seen.version))


@router.post("/rules/{name}/rollback", dependencies=[needs(Role.APPROVER)])
async def roll_back(
    request: Request, store: Store, by: Approving, name: Name, to: Rollback | None = None
) -> Publication:
    """Publishes an earlier version again."""
    return await _publish(request, store, by, "rollback", *await rules.earlier(store, name, to.version if to else None))


async def _publish(
    request: Request, store: Session, by: rules.Approving, verb: str, rule: Rule, version: int
) -> Publication:
    # Its table, or the policy, may have changed since it was stored.
    candidates, problems = await _check(request, [rule], await emission.read_renames(store))
    if any(not problem.warning for problem in problems):
        raise RulesRefusedError(problems)
    effects = list(consequences((await rules.published(store)).get(rule.name), rule, candidates[0].shore_table))
    found = await rules.publication(store, await rules.publish(store, {rule.name: version}, by, verb))
    return found.model_copy(update={"warnings": problems, "consequences": effects})


@router.post("/rules/{name}/retire", dependencies=[needs(Role.APPROVER)])
async def retire_rule(store: Store, by: Approving, name: Name) -> Publication:
    return await rules.publication(store, await rules.retire(store, name, by))


@router.get("/publications/{publication}")
async def show_publication(store: Store, publication: Identifier) -> Publication:
    return await rules.publication(store, publication)

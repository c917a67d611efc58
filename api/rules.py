"""The operator API's calls about rules, and the checks that need the shore's own MySQL."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from fastapi import Path, Request
from pydantic import JsonValue

from api.calls import Person, Store, new_router
from hawser.core.checks import check_on_shore, illegible_filter, missing_table, no_initial_load
from hawser.core.errors import Problem, RulesRefusedError, suggest
from hawser.core.filters import conditions
from hawser.core.operating import Applied, Publication, RuleDetail, RuleSummary, RuleUpload
from hawser.core.plan import bind_test
from hawser.core.rules import Name, Rule, RuleFile, names_node, parse_rules
from hawser.core.schema import Table
from hawser.site.catalog import read_tables, visible_tables
from hawser.site.connect import captures
from hawser.site.mysql import MySQL
from hawser.site.text import can_compare
from hawser.store import assignments, rules, status
from hawser.store.database import Session

router = new_router()


@router.get("/rule-schema")
async def rule_schema() -> dict[str, JsonValue]:
    """The JSON Schema of a rule file."""
    return RuleFile.model_json_schema()


@router.get("/rules")
async def list_rules(store: Store) -> list[RuleSummary]:
    return await rules.summaries(store)


@router.post("/rules")
async def apply_rules(request: Request, store: Store, person: Person, upload: RuleUpload) -> Applied:
    """Checks the rules and stores new versions, all or none."""
    candidates, problems = await _check(request, store, parse_rules({"rules": upload.rules}))
    known = [node.id for node in await status.nodes(store)]
    for rule, _ in candidates:
        for at, node in enumerate(rule.nodes or ()):
            if node not in known:
                message = f'names the node "{node}", which has not been added. {suggest(node, known)}'.strip()
                problems.append(Problem(rule.name, ("nodes", at), message, warning=True))
    if any(not problem.warning for problem in problems):
        raise RulesRefusedError(problems)
    stored = await rules.store(store, candidates, person, upload.dry_run)
    publication = None
    if upload.publish and not upload.dry_run:
        publication = await rules.publish(store, {rule.name: rule.version for rule in stored}, person)
    return Applied(rules=stored, warnings=problems, publication=publication)


async def _check(
    request: Request, store: Session, uploaded: Sequence[Rule]
) -> tuple[list[rules.Candidate], list[Problem]]:
    candidates, problems = [], []
    sends = any(rule.sent_by("shore") for rule in uploaded)
    capture, running = (await request.app.state.capture.settings(), await rules.published(store)) if sends else ({}, {})
    async with request.app.state.mysql.connection() as mysql:
        tables = await read_tables(mysql, {rule.shore_table for rule in uploaded})
        for rule in uploaded:
            if (table := tables.get(rule.shore_table)) is None:
                problems.append(missing_table(rule, rule.shore_table, "the shore", await visible_tables(mysql)))
                continue
            candidates.append(rules.Candidate(rule, table))
            problems += (found := check_on_shore(rule, table))
            if rule.sent_by("shore") and all(problem.warning for problem in found):
                problems += await _check_source(mysql, rule, table, running.get(rule.name), capture)
    return candidates, problems


async def _check_source(
    mysql: MySQL, rule: Rule, table: Table, earlier: Rule | None, capture: Mapping[str, str]
) -> list[Problem]:
    if not captures(capture, table.name.database):
        message = f"reads {table.name}, which the shore does not capture. Add its database to database.include.list."
        return [Problem(rule.name, ("table",), message)]
    fixed = (each for each in conditions(rule.filter_on("shore")) if not names_node(each))
    if not await can_compare(mysql, [bind_test(each, table[each.column], 0, {}) for each in fixed]):
        return [illegible_filter(rule, "the shore")]
    loads = rule.loads_from("shore") and not (earlier and rule.within(earlier))
    occupied = loads and await mysql.rows(f"SELECT 1 FROM {table.name.sql} LIMIT 1")
    return [no_initial_load(rule, table, "the shore")] if occupied else []


@router.get("/rules/{name}")
async def show_rule(store: Store, name: Name) -> RuleDetail:
    summary, versions = await rules.versions(store, name)
    return RuleDetail(**dict(summary), versions=versions, nodes=await assignments.rollout(store, [name]))


@router.post("/rules/{name}/publish")
async def publish_rule(request: Request, store: Store, person: Person, name: Name) -> Publication:
    """Approves and publishes the latest version."""
    rule, version = await rules.latest(store, name)
    # Rows may have come into its table since it was stored.
    _, problems = await _check(request, store, [rule]) if rule.sent_by("shore") else ([], [])
    if any(not problem.warning for problem in problems):
        raise RulesRefusedError(problems)
    found = await rules.publication(store, await rules.publish(store, {name: version}, person))
    return found.model_copy(update={"warnings": problems})


@router.post("/rules/{name}/retire")
async def retire_rule(store: Store, person: Person, name: Name) -> Publication:
    return await rules.publication(store, await rules.retire(store, name, person))


@router.get("/publications/{publication}")
async def show_publication(store: Store, publication: Annotated[int, Path(ge=0, lt=2**62)]) -> Publication:
    return await rules.publication(store, publication)

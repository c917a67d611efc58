"""Checks rules against all that the shore knows: its own MySQL and capture, its policy, and the ships."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from fastapi import Request

from hawser.core.apply.triggers import indirect_warnings, trigger_warnings
from hawser.core.base.errors import Problem, RulesRefusedError, suggest
from hawser.core.operator import foresight
from hawser.core.operator.foresight import EnrolledShip
from hawser.core.operator.ownership import sharing_warnings
from hawser.core.rows.schema import Table
from hawser.core.rules.checks import check_on_shore, missing_table, unencodable_filter
from hawser.core.rules.filters import conditions
from hawser.core.rules.plan import bind_test
from hawser.core.rules.policies import Flaw
from hawser.core.rules.related.chain import followed_keys, parents_of
from hawser.core.rules.related.checks import ambiguous_parent_problems, reference_notices
from hawser.core.rules.renames import ColumnRenames
from hawser.core.rules.row_keys import own_key_problems
from hawser.core.rules.rules import Rule, refers_to_node
from hawser.core.rules.versions import CandidateVersion
from hawser.shore import shore_keys
from hawser.site.capture.connect import captures_database
from hawser.site.mysql.catalog import read_keys_and_triggers, read_tables, visible_tables
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.text import can_compare
from hawser.store.db.database import Session
from hawser.store.nodes import identity
from hawser.store.rules import rule_queries, rules


class CheckedRules(NamedTuple):
    """Rules that the shore accepts, each with its table."""

    candidates: list[CandidateVersion]
    warnings: list[Problem]


async def check_rules(
    request: Request,
    store: Session,
    uploaded: Sequence[Rule],
    renames: ColumnRenames,
    retiring: Collection[str] = (),
    dry_run: bool = False,
    publishing: bool = True,
) -> CheckedRules:
    """Checks rules that would be published together, while those in `retiring` stop. Raises if one is refused.

    Only a version that is stored already may name a column as it was before a rename, so `renames` is empty for an
    upload. For rules that are to be published now, it also records the floors of their interleaved keys.
    """
    candidates, problems = [], []
    replaced = {*retiring, *(rule.name for rule in uploaded)}
    others = [rule for name, rule in (await rules.published(store)).items() if name not in replaced]
    ships = await rule_queries.enrolled_ships(store)
    capture = await request.app.state.capture.settings() if any(rule.sent_by("shore") for rule in uploaded) else {}
    async with request.app.state.mysql.connection() as mysql:
        uploaded = [rule.folded_on("shore") if mysql.folds_names else rule for rule in uploaded]
        catalog = await read_keys_and_triggers(mysql)
        tables = await read_tables(mysql, {rule.shore_table for rule in uploaded}, catalog)
        for rule in uploaded:
            if (table := tables.get(rule.shore_table)) is None:
                problems.append(missing_table(rule, rule.shore_table, "the shore", await visible_tables(mysql)))
                continue
            candidate = CandidateVersion(rule, renames.applied_to(table))
            candidates.append(candidate)
            table_problems = check_on_shore(*candidate)
            problems += [*table_problems, *_policy_problems(request, rule)]
            if all(problem.warning for problem in table_problems):
                problems += await _check_shore_as_source(mysql, *candidate, capture)
                problems += await _foresee_refusals(mysql, candidate, ships, dry_run)
        problems += await shore_keys.key_problems(mysql, candidates, publishing)
        followed = {key.parent for candidate in candidates for key in followed_keys(*candidate)}
        tables |= await read_tables(mysql, followed.difference(tables), catalog)
    problems += [problem for candidate in candidates for problem in ambiguous_parent_problems(*candidate, tables)]
    problems += _own_key_problems(candidates, others)
    for rule, _ in candidates:
        problems += trigger_warnings(rule, [*others, *uploaded], catalog.triggers, "shore")
        problems += indirect_warnings(rule, others, catalog.triggers, "shore")
    problems += sharing_warnings(candidates, others, catalog.foreign_keys)
    running = await rules.running_with(store, candidates, retiring)
    published = await rules.running_with(store, [])
    problems += reference_notices({rule.name for rule in uploaded}, running, published, catalog.foreign_keys)
    problems += _uncaptured_parents(candidates, running, capture)
    problems += _unknown_node_warnings(uploaded, await identity.node_ids(store))
    if any(not problem.warning for problem in problems):
        raise RulesRefusedError(problems)
    if publishing and not dry_run:
        async with request.app.state.mysql.connection() as mysql:
            await shore_keys.record_floors(store, mysql, candidates)
    return CheckedRules(candidates, problems)


def _own_key_problems(candidates: Sequence[CandidateVersion], others: Sequence[Rule]) -> list[Problem]:
    """Checks each candidate against the published rules and the candidates before it, so that no pair counts twice."""
    problems: list[Problem] = []
    earlier = list(others)
    for rule, table in candidates:
        problems.extend(own_key_problems(rule, table, earlier, "shore", "the shore"))
        earlier.append(rule)
    return problems


def _uncaptured_parents(
    candidates: Sequence[CandidateVersion], running: Mapping[str, CandidateVersion], capture: Mapping[str, str]
) -> list[Problem]:
    """Checks that the shore would see the moves of a parent whose own rule only goes up."""
    return [
        Problem(
            rule.name,
            ("follows",),
            f"follows {table.name}, which the shore does not capture. Add its database to HAWSER_DATABASES.",
        )
        for rule, _ in candidates
        if rule.sent_by("shore")
        for _, table in parents_of(rule.name, running)
        if not captures_database(capture, table.name.database)
    ]


def _policy_problems(request: Request, rule: Rule) -> list[Problem]:
    problems = list(request.app.state.policy.problems(rule))
    if rule.sensitive and not request.app.state.settings.evidence_key:
        message = "has sensitive columns, so the shore needs the setting evidence_key to encrypt their evidence."
        problems.append(Problem(rule.name, ("sensitive",), message))
    return problems


async def _check_shore_as_source(mysql: MySQL, rule: Rule, table: Table, capture: Mapping[str, str]) -> list[Problem]:
    """Checks that the shore captures a table that it sends, and that MySQL can compare the filter's fixed values."""
    if not rule.sent_by("shore"):
        return []
    if not captures_database(capture, table.name.database):
        message = f"reads {table.name}, which the shore does not capture. Add its database to HAWSER_DATABASES."
        return [Problem(rule.name, ("table",), message)]
    fixed = (condition for condition in conditions(rule.filter_on("shore")) if not refers_to_node(condition))
    tests = [bind_test(condition, table[condition.column], 0, {}) for condition in fixed]
    return [] if await can_compare(mysql, tests) else [unencodable_filter(rule, "the shore")]


async def _foresee_refusals(
    mysql: MySQL, candidate: CandidateVersion, enrolled: Sequence[EnrolledShip], dry_run: bool
) -> list[Problem]:
    """Returns the refusals that the enrolled ships would give.

    A flaw that only some ships have fails a dry run. Otherwise it is a warning, so that one ship with a wrong attribute
    cannot keep a rule from the whole fleet.
    """
    rule = candidate.rule
    if problems := foresight.refusals_by_every_ship(candidate):
        return problems
    ships = [ship for ship in enrolled if rule.covers(ship.id)]
    flaws = {ship.id: foresight.attribute_flaws(candidate, ship) for ship in ships if rule.node_references}
    for ship in ships if rule.node_references else ():
        if not await can_compare(mysql, foresight.attribute_tests(candidate, ship)):
            message = f"compares a column with a value of {ship.id} that the column's character set cannot hold."
            flaws[ship.id].append(Flaw(("filter",), f"{message} Change the attribute."))
    is_warning = not dry_run and not all(flaws.values())
    return [*foresight.summarise(rule, flaws, is_warning), *foresight.old_client_warnings(rule, ships)]


def _unknown_node_warnings(uploaded: Sequence[Rule], nodes: Sequence[str]) -> list[Problem]:
    warnings = []
    for rule in uploaded:
        for at, node in enumerate(rule.nodes or ()):
            if node not in nodes:
                message = f'names the node "{node}", which has not been added. {suggest(node, nodes)}'.strip()
                warnings.append(Problem(rule.name, ("nodes", at), message, warning=True))
    return warnings

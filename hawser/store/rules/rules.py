"""Immutable rule versions, and their publication."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import yaml
from asyncpg import Record
from pydantic import TypeAdapter

from hawser.core.base.errors import (
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
    RulesRefusedError,
    StaleRequestError,
    suggest,
)
from hawser.core.operator.operating import (
    Paging,
    Publication,
    RolloutQuery,
    RuleDetail,
    RuleSummary,
    RuleVersion,
    StoredRule,
)
from hawser.core.operator.people import Caller, Role
from hawser.core.rows.schema import Table
from hawser.core.rules.checks import check_overlap
from hawser.core.rules.counters import counter_problems
from hawser.core.rules.plan import mapped_part
from hawser.core.rules.rules import Rule
from hawser.core.rules.versions import CandidateVersion, consequences, differences
from hawser.core.snapshots.record import Purpose
from hawser.store.db import db_queries
from hawser.store.db.database import Session
from hawser.store.db.signals import signal_publications
from hawser.store.rules import loads, rule_queries
from hawser.store.rules.assignments import read_version, rollout

_TABLE = TypeAdapter(Table)


async def _refuse_overlaps(session: Session, candidates: Sequence[CandidateVersion]) -> None:
    names = {candidate.rule.name for candidate in candidates}
    others = [read_version(row).rule for row in await rule_queries.published_versions(session) if row.rule not in names]
    problems = []
    for candidate in candidates:
        problems += check_overlap(candidate.rule, others, candidate.find_column)
        others.append(candidate.rule)
    if problems:
        raise RulesRefusedError(problems)


async def has_lost_a_column(session: Session, candidates: Sequence[CandidateVersion]) -> bool:
    """Whether the published version of one of the rules lists a column that the shore's table now lacks."""
    running = await published(session)
    listed = ((table, running[rule.name].columns) for rule, table in candidates if rule.name in running)
    return any(not table.find(item.target) for table, columns in listed for item in columns)


async def store(
    session: Session,
    candidates: Sequence[CandidateVersion],
    author: str,
    dry_run: bool,
    counter_patterns: Sequence[str],
) -> list[StoredRule]:
    """A rule gets a new version when it, or the shore's columns that it fills, differ from its latest."""
    await rule_queries.lock_rules(session)
    await _refuse_overlaps(session, candidates)
    latest = {row.rule: row for row in await rule_queries.latest_versions(session, None, None)}
    new = {
        rule.name
        for rule, table in candidates
        if rule.name not in latest or read_version(latest[rule.name]) != (rule, mapped_part(rule, table))
    }
    # A version that is stored already goes on as it was approved.
    if problems := [
        it for each in candidates if each.rule.name in new for it in counter_problems(*each, counter_patterns)
    ]:
        raise RulesRefusedError(problems)
    running, stored = await published(session), []
    for rule, table in candidates:
        row, target, changed = latest.get(rule.name), mapped_part(rule, table), rule.name in new
        version = (row.version if row else 0) + changed
        before = running.get(rule.name) or (read_version(row).rule if row else None)
        lines = list(differences(before, rule)) if before else []
        if changed and before and not lines:
            lines = ["~ the shore's table has changed"]
        if changed and not dry_run:
            definition = rule.model_dump(mode="json", exclude_none=True)
            await rule_queries.add_version(session, rule.name, version, definition, _TABLE.dump_python(target), author)
            await _audit(
                session,
                author,
                "store",
                rule.name,
                version,
                "; ".join(differences(before or rule, rule, literals=False)),
            )
        effects = list(consequences(running.get(rule.name), rule, table)) if running.get(rule.name) != rule else []
        stored.append(
            StoredRule(name=rule.name, version=version, changed=changed, differences=lines, consequences=effects)
        )
    return stored


async def _audit(session: Session, person: str, verb: str, name: str, version: int | None, detail: str = "") -> None:
    subject = f"rule {name}" + (f", version {version}" if version else "")
    await db_queries.audit(session, person, f"rule.{verb}", None, name, subject, detail)


class Approving(NamedTuple):
    """Who asks for an approval, and whether policy lets an author approve their own version."""

    caller: Caller
    own_versions: bool


async def approve(session: Session, name: str, version: int, by: Approving) -> None:
    """Unless somebody has."""
    row, person = (await _versions(session, name))[version - 1], by.caller.name
    if row["approver"]:
        return
    if not by.caller.has(Role.APPROVER) or (row["author"] == person and not by.own_versions):
        why = "wrote it" if by.caller.has(Role.APPROVER) else "is no approver"
        raise ForbiddenError(
            f'Version {version} of rule "{name}" needs approval, and {person} {why}. '
            f"Store it without --publish, and have an approver run: hawser rules approve {name}"
        )
    if await rule_queries.approve(session, name, version, person):
        sensitive = ", ".join(read_version(row).rule.sensitive)
        await _audit(session, person, "approve", name, version, sensitive and f"with the sensitive columns {sensitive}")


async def publish(session: Session, versions: Mapping[str, int | None], by: Approving, verb: str = "publish") -> int:
    """Approves the versions, and leaves the rest to the Publication workflow. None retires a rule."""
    for name, version in versions.items():
        if version:
            await approve(session, name, version, by)
        await (rule_queries.publish(session, name, version) if version else rule_queries.retire(session, name))
        await _audit(session, by.caller.name, verb, name, version)
    identifier = int(await rule_queries.add_publication(session, versions, by.caller.name))
    await signal_publications(session, "approved", [identifier])
    return identifier


async def latest(session: Session, name: str, reviewed: int | None) -> tuple[Rule, int]:
    """The latest version, if it may run beside the published rules."""
    await rule_queries.lock_rules(session)
    row = (await _versions(session, name))[-1]
    if reviewed not in (None, row["version"]):
        raise StaleRequestError(f'Rule "{name}" is at version {row["version"]}, not {reviewed}. Look at it again.')
    return await _runnable(session, row)


async def earlier(session: Session, name: str, version: int | None) -> tuple[Rule, int]:
    """One that has been published: by default the last before the one that is now."""
    await rule_queries.lock_rules(session)
    rows = await _versions(session, name)
    now, former = rows[0]["published_version"], [row for row in rows if row["state"] == "retired"]
    if now is None and version is None:
        raise InvalidInputError(f'Rule "{name}" is not published. Publish it, or name a version with --to.')
    if chosen := [row for row in former if (row["version"] == version if version else row["version"] < (now or 0))]:
        return await _runnable(session, chosen[-1])
    which = f"no version {version}" if version else f"no version before {now}"
    raise InvalidInputError(f'Rule "{name}" has {which} that was published earlier. See: hawser rules show {name}')


async def _runnable(session: Session, row: Record) -> tuple[Rule, int]:
    await _refuse_overlaps(session, [read_version(row)])
    return read_version(row).rule, row["version"]


async def retire(session: Session, name: str, by: Approving) -> int:
    await rule_queries.lock_rules(session)
    await _versions(session, name)
    return await publish(session, {name: None}, by, "retire")


async def publication(session: Session, identifier: int) -> Publication:
    row = await rule_queries.publication(session, identifier)
    if row is None:
        raise NotFoundError(f"There is no publication {identifier}.")
    now = dict(map(tuple, await rule_queries.published_numbers(session, list(row.versions))))
    overtaken = [rule for rule, version in row.versions.items() if now.get(rule) != version]
    own = [rule for rule in row.versions if rule not in overtaken]
    nodes = await rollout(session, own)
    # After the nodes' answers, since each can give the shore a switch to make.
    offered = row.offered and await rule_queries.shore_has_switched(session, list(row["versions"]))
    started = await loads.current(session, None, own, Purpose.LOAD, row.created_at) if own else []
    found = {"nodes": nodes, "offered": offered, "overtaken": overtaken, "loads": started}
    return Publication.model_validate({**row, **found})


async def published(session: Session) -> dict[str, Rule]:
    return {row.rule: read_version(row).rule for row in await rule_queries.published_versions(session)}


async def summaries(session: Session, paging: Paging) -> list[RuleSummary]:
    return [_summary(row) for row in await rule_queries.latest_versions(session, paging.after, paging.limit)]


async def require(session: Session, name: str) -> None:
    if not await rule_queries.has_rule(session, name):
        await _versions(session, name)


async def detail(session: Session, name: str) -> RuleDetail:
    rows = await _versions(session, name)
    written = [read_version(row).rule for row in rows]
    running = written[version - 1] if (version := rows[0]["published_version"]) else None
    versions = [
        RuleVersion.model_validate(
            {**row, "text": _text(rule), "differences": list(differences(before, rule)) if before else []}
        )
        for row, rule, before in zip(rows, written, [None, *written], strict=False)
    ]
    return RuleDetail(
        **dict(_summary(rows[-1])),
        versions=versions,
        consequences=[] if version == len(rows) else list(consequences(running, *read_version(rows[-1]))),
        rollout=dict(map(tuple, await rule_queries.rollout_counts(session, name))),
        nodes=await rollout(session, [name], RolloutQuery(limit=100)),
    )


def _text(rule: Rule) -> str:
    return yaml.safe_dump({"rules": [rule.as_written()]}, allow_unicode=True, sort_keys=False, default_flow_style=None)


async def _versions(session: Session, name: str) -> list[Record]:
    if rows := await rule_queries.versions_of(session, name):
        return rows
    known = [row.rule for row in await rule_queries.latest_versions(session, None, None)]
    raise NotFoundError(f'There is no rule "{name}". {suggest(name, known, "See `hawser rules list`.")}')


def _summary(row: Record) -> RuleSummary:
    rule = Rule.model_validate(row["definition"])
    return RuleSummary(
        name=rule.name,
        version=row["version"],
        published_version=row["published_version"],
        state="published" if row["state"] == "retired" and row["published_version"] else row["state"],
        table=rule.table.ship if rule.table.ship == rule.table.shore else f"{rule.table.ship} > {rule.table.shore}",
        direction=rule.direction,
        priority=rule.priority,
    )

"""Stores, approves, publishes and describes rule versions. A version never changes once it is stored."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import yaml
from pydantic import TypeAdapter

from hawser.core.base.errors import (
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
    Problem,
    RulesRefusedError,
    StaleRequestError,
    suggest,
)
from hawser.core.operator.operating import Paging
from hawser.core.operator.people import Caller, Role
from hawser.core.operator.publishing import Publication, RolloutQuery, RuleDetail, RuleSummary, RuleVersion, StoredRule
from hawser.core.rows.schema import Table
from hawser.core.rules.checks import check_overlap, key_note_problems
from hawser.core.rules.counters import counter_problems
from hawser.core.rules.plan import mapped_part
from hawser.core.rules.related.checks import family_problems
from hawser.core.rules.rules import Rule
from hawser.core.rules.versions import CandidateVersion, consequences, differences
from hawser.core.snapshots.record import Purpose
from hawser.store.db import db_queries
from hawser.store.db.database import Session
from hawser.store.db.signals import signal_publications
from hawser.store.rules import loads, proposal_queries, rule_queries
from hawser.store.rules.assignments import read_version, rollout
from hawser.store.rules.rule_queries import StoredVersion, VersionWithState

_TABLE = TypeAdapter(Table)
_PROBLEMS = TypeAdapter(list[Problem])


class ApprovalContext(NamedTuple):
    """The person who approves or publishes, and whether policy lets authors approve their own versions."""

    caller: Caller
    own_versions: bool


class NumberedRule(NamedTuple):
    """One stored version of a rule, and its number."""

    rule: Rule
    version: int


async def running_with(
    session: Session, candidates: Sequence[CandidateVersion], retiring: Collection[str] = ()
) -> dict[str, CandidateVersion]:
    """Returns the rules that would run, by name, if the candidates were published and `retiring` were retired."""
    running = {row.rule: read_version(row) for row in await rule_queries.published_versions(session)}
    staying = {name: version for name, version in running.items() if name not in retiring}
    return staying | {candidate.rule.name: candidate for candidate in candidates}


async def _refuse_broken_families(
    session: Session, candidates: Sequence[CandidateVersion], retiring: Collection[str]
) -> None:
    if problems := family_problems(await running_with(session, candidates, retiring)):
        raise RulesRefusedError(problems)


async def refuse_overlaps(
    session: Session, candidates: Sequence[CandidateVersion], retiring: Collection[str] = ()
) -> None:
    """Raises if a candidate could handle the same rows as another candidate, or as a published rule that stays."""
    names = {*retiring, *(candidate.rule.name for candidate in candidates)}
    others = [read_version(row).rule for row in await rule_queries.published_versions(session) if row.rule not in names]
    problems = []
    for candidate in candidates:
        problems += check_overlap(candidate.rule, others, candidate.find_column)
        others.append(candidate.rule)
    if problems:
        raise RulesRefusedError(problems)


def _refuse_new(candidates: Sequence[CandidateVersion], counter_patterns: Sequence[str]) -> None:
    """Raises for what a stored version may have, but no new one: an undeclared counter, or keys that can clash."""
    problems = [problem for rule, table in candidates for problem in counter_problems(rule, table, counter_patterns)]
    problems += [problem for rule, table in candidates for problem in key_note_problems(rule, table)]
    if problems:
        raise RulesRefusedError(problems)


async def has_lost_a_column(session: Session, candidates: Sequence[CandidateVersion]) -> bool:
    """Returns whether the published version of one of the rules lists a column that the shore's table now lacks."""
    running = await published(session)
    listed = ((table, running[rule.name].columns) for rule, table in candidates if rule.name in running)
    return any(not table.find(item.target) for table, columns in listed for item in columns)


async def store(
    session: Session,
    candidates: Sequence[CandidateVersion],
    author: str,
    dry_run: bool,
    counter_patterns: Sequence[str],
    retiring: Collection[str] = (),
) -> list[StoredRule]:
    """Stores a new version of each rule that differs from its latest, in itself or in the shore's columns that it maps.

    Returns a description of each rule's version, whether new or not. A dry run stores nothing. `retiring` names the
    rules that stop when these versions are published.
    """
    await rule_queries.lock_rules(session)
    await refuse_overlaps(session, candidates, retiring)
    await _refuse_broken_families(session, candidates, retiring)
    latest_rows = {row.rule: row for row in await rule_queries.latest_versions(session, None, None)}
    changed = {
        rule.name
        for rule, table in candidates
        if rule.name not in latest_rows or read_version(latest_rows[rule.name]) != (rule, mapped_part(rule, table))
    }
    # A version that is stored already is not checked again: it goes on as it was approved.
    _refuse_new([candidate for candidate in candidates if candidate.rule.name in changed], counter_patterns)
    running = await published(session)
    results = []
    for candidate in candidates:
        name = candidate.rule.name
        row = latest_rows.get(name)
        previous = running.get(name) or (read_version(row).rule if row else None)
        version = row.version if row else 0
        if name in changed:
            version += 1
            if not dry_run:
                await _add_version(session, candidate, version, previous, author)
        stored = _describe_stored(candidate, version, name in changed, previous, running.get(name))
        stored.published = row is not None and row.published_version == version
        results.append(stored)
    return results


async def _add_version(
    session: Session, candidate: CandidateVersion, version: int, previous: Rule | None, author: str
) -> None:
    rule, table = candidate
    definition = rule.model_dump(mode="json", exclude_none=True)
    target = _TABLE.dump_python(mapped_part(rule, table))
    await rule_queries.add_version(session, rule.name, version, definition, target, author)
    changes = "; ".join(differences(previous or rule, rule, literals=False))
    await _audit(session, author, "store", rule.name, version, changes)


def _describe_stored(
    candidate: CandidateVersion, version: int, changed: bool, previous: Rule | None, running: Rule | None
) -> StoredRule:
    """Says how a version differs from `previous`, and what it does to existing rows if it replaces `running`."""
    rule, table = candidate
    lines = list(differences(previous, rule)) if previous else []
    if changed and previous and not lines:
        lines = ["~ the shore's table has changed"]
    effects = list(consequences(running, rule, table)) if running != rule else []
    return StoredRule(name=rule.name, version=version, changed=changed, differences=lines, consequences=effects)


async def _audit(session: Session, person: str, verb: str, name: str, version: int | None, detail: str = "") -> None:
    subject = f"rule {name}" + (f", version {version}" if version else "")
    await db_queries.audit(session, person, f"rule.{verb}", None, name, subject, detail)


async def approve(session: Session, name: str, version: int, by: ApprovalContext) -> None:
    """Approves a version, unless somebody already has. Raises if the person may not approve it."""
    row = (await _versions(session, name))[version - 1]
    if row.approver:
        return
    person = by.caller.name
    if not by.caller.has(Role.APPROVER) or (row.author == person and not by.own_versions):
        why = "wrote it" if by.caller.has(Role.APPROVER) else "is no approver"
        raise ForbiddenError(
            f'Version {version} of rule "{name}" needs approval, and {person} {why}. '
            f"Apply the file without --publish, and have an approver run: hawser rules review"
        )
    if await rule_queries.approve(session, name, version, person):
        sensitive = ", ".join(read_version(row).rule.sensitive)
        await _audit(session, person, "approve", name, version, sensitive and f"with the sensitive columns {sensitive}")


async def publish(
    session: Session, versions: Mapping[str, int | None], by: ApprovalContext, verb: str = "publish"
) -> int:
    """Approves and publishes the versions, and returns the publication's id. A version of None retires its rule.

    The Publication workflow then offers the versions to the nodes. `verb` names the action in the audit trail.
    """
    for name, version in versions.items():
        if version:
            await approve(session, name, version, by)
            await rule_queries.publish(session, name, version)
        else:
            await rule_queries.retire(session, name)
        await _audit(session, by.caller.name, verb if version else "retire", name, version)
    await _refuse_broken_families(session, (), ())
    await proposal_queries.close_proposals(session, versions, are_published=True)
    identifier = await rule_queries.add_publication(session, versions, by.caller.name)
    await signal_publications(session, "approved", [identifier])
    return identifier


async def latest_version(session: Session, name: str, reviewed: int | None) -> NumberedRule:
    """Locks the rules, and returns this rule's latest version.

    Raises if that is not the version that the caller has `reviewed`, or if it may not run beside the published rules.
    """
    await rule_queries.lock_rules(session)
    row = (await _versions(session, name))[-1]
    if reviewed not in (None, row.version):
        raise StaleRequestError(f'Rule "{name}" is at version {row.version}, not {reviewed}. Look at it again.')
    return await _checked_for_overlaps(session, row)


async def earlier_version(session: Session, name: str, version: int | None) -> NumberedRule:
    """Locks the rules, and returns a version that was once published: by default, the last before the published one."""
    await rule_queries.lock_rules(session)
    rows = await _versions(session, name)
    current = rows[0].published_version
    if current is None and version is None:
        raise InvalidInputError(f'Rule "{name}" is not published. Publish it, or name a version with --to.')
    wanted = [version] if version else range(current or 0)
    if matches := [row for row in rows if row.state == "retired" and row.version in wanted]:
        return await _checked_for_overlaps(session, matches[-1])
    which = f"no version {version}" if version else f"no version before {current}"
    raise InvalidInputError(f'Rule "{name}" has {which} that was published earlier. See: hawser rules show {name}')


async def _checked_for_overlaps(session: Session, row: StoredVersion) -> NumberedRule:
    candidate = read_version(row)
    await refuse_overlaps(session, [candidate])
    return NumberedRule(candidate.rule, row.version)


async def retire(session: Session, name: str, by: ApprovalContext) -> int:
    """Withdraws a rule from all nodes, and returns the id of the publication that does so."""
    await rule_queries.lock_rules(session)
    await _versions(session, name)
    return await publish(session, {name: None}, by)


async def publication(session: Session, identifier: int) -> Publication:
    """Returns a publication, with the rollout and the loads of those rules that no later publication has changed."""
    row = await rule_queries.publication(session, identifier)
    if row is None:
        raise NotFoundError(f"There is no publication {identifier}.")
    published_now = dict(await rule_queries.published_numbers(session, list(row.versions)))
    overtaken = [rule for rule, version in row.versions.items() if published_now.get(rule) != version]
    in_force = [rule for rule in row.versions if rule not in overtaken]
    nodes = await rollout(session, in_force)
    # This is read after the nodes' answers, because each answer can give the shore another switch to make.
    offered = row.offered and await rule_queries.shore_has_switched(session, list(row.versions))
    return Publication(
        id=identifier,
        versions=row.versions,
        offered=offered,
        finished=row.finished,
        nodes=nodes,
        overtaken=overtaken,
        loads=await loads.current(session, None, in_force, Purpose.LOAD, row.created_at) if in_force else [],
    )


async def published(session: Session) -> dict[str, Rule]:
    """Returns the published version of each rule, by name."""
    return {row.rule: read_version(row).rule for row in await rule_queries.published_versions(session)}


async def lacking(session: Session, uploaded: Sequence[Rule]) -> list[str]:
    """Returns the names of the published rules that a file lacks, in order."""
    names = {rule.name for rule in uploaded}
    return [row.rule for row in await rule_queries.published_versions(session) if row.rule not in names]


async def summaries(session: Session, paging: Paging) -> list[RuleSummary]:
    return [_summary(row) for row in await rule_queries.latest_versions(session, paging.after, paging.limit)]


async def require(session: Session, name: str) -> None:
    """Raises `NotFoundError` unless a rule has that name."""
    if not await rule_queries.has_rule(session, name):
        await _versions(session, name)


async def detail(session: Session, name: str) -> RuleDetail:
    """Returns a rule with all its versions, and the first page of its rollout."""
    rows = await _versions(session, name)
    parsed = [read_version(row).rule for row in rows]
    published_version = rows[0].published_version
    running = parsed[published_version - 1] if published_version else None
    versions = [
        RuleVersion(
            version=row.version,
            state=row.state,
            author=row.author,
            approver=row.approver,
            created_at=row.created_at,
            definition=row.definition,
            text=as_rule_file(rule),
            differences=list(differences(previous, rule)) if previous else [],
        )
        for row, rule, previous in zip(rows, parsed, [None, *parsed], strict=False)
    ]
    warnings = _PROBLEMS.validate_python(await proposal_queries.last_warnings(session, name, len(rows)) or [])
    return RuleDetail(
        **dict(_summary(rows[-1])),
        versions=versions,
        differences=list(differences(running, parsed[-1])) if running else [],
        consequences=[] if published_version == len(rows) else list(consequences(running, *read_version(rows[-1]))),
        warnings=[warning for warning in warnings if warning.rule == name and published_version != len(rows)],
        rollout=dict(await rule_queries.rollout_counts(session, name)),
        nodes=await rollout(session, [name], RolloutQuery(limit=100)),
    )


def as_rule_file(rule: Rule) -> str:
    return yaml.safe_dump({"rules": [rule.as_written()]}, allow_unicode=True, sort_keys=False, default_flow_style=None)


async def _versions(session: Session, name: str) -> list[VersionWithState]:
    """Returns a rule's versions, oldest first. If there is no such rule, the error suggests a similar name."""
    if rows := await rule_queries.versions_of(session, name):
        return rows
    names = [row.rule for row in await rule_queries.latest_versions(session, None, None)]
    raise NotFoundError(f'There is no rule "{name}". {suggest(name, names, "See `hawser rules list`.")}')


def _summary(row: VersionWithState) -> RuleSummary:
    """Summarises a rule from its latest version. A rule that was rolled back to an earlier one counts as published."""
    rule = Rule.model_validate(row.definition)
    return RuleSummary(
        name=rule.name,
        version=row.version,
        published_version=row.published_version,
        state="published" if row.state == "retired" and row.published_version else row.state,
        table=rule.table.ship if rule.table.ship == rule.table.shore else f"{rule.table.ship} > {rule.table.shore}",
        direction=rule.direction,
        priority=rule.priority,
    )

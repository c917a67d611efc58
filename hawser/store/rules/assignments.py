"""Which rule versions each node should run, and what it has answered."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime, timedelta

from asyncpg import Record
from pydantic import TypeAdapter

from hawser.core.base.units import format_duration
from hawser.core.link.protocol import OFFLINE_AFTER_SECONDS, PollRequest, RuleOffer, RulesAnswer
from hawser.core.operator.operating import RolloutEntry, RolloutQuery
from hawser.core.rows.schema import Table
from hawser.core.rules.capabilities import OfferableVersion, choose_versions, required_level
from hawser.core.rules.plan import Assignment
from hawser.core.rules.rules import Rule
from hawser.core.rules.versions import BoundVersion, CandidateVersion, required_load
from hawser.core.snapshots.record import Purpose
from hawser.store.db import db_queries, journal
from hawser.store.db.database import Channel, Session
from hawser.store.db.signals import signal_publications
from hawser.store.rules import rule_queries
from hawser.store.snapshots import snapshots

OFFLINE_AFTER = timedelta(seconds=OFFLINE_AFTER_SECONDS)
_TABLE = TypeAdapter(Table)


def read_version(row: Record) -> CandidateVersion:
    return CandidateVersion(Rule.model_validate(row["definition"]), _TABLE.validate_python(row["target"]))


class _Versions:
    """Reads each rule version once, however many nodes have it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._read: dict[tuple[str, int], OfferableVersion] = {}
        self.rows: dict[tuple[str, int], Record] = {}

    def add(self, row: Record) -> OfferableVersion:
        place, candidate = (row["rule"], row["version"]), read_version(row)
        self.rows[place] = row
        self._read[place] = OfferableVersion(row["version"], candidate, required_level(candidate.rule))
        return self._read[place]

    async def get(self, rule: str, number: int) -> OfferableVersion:
        return self._read.get((rule, number)) or self.add((await rule_queries.version(self._session, rule, number))[0])

    async def had_by(self, node: str) -> dict[str, list[OfferableVersion]]:
        had = defaultdict(list)
        for rule, number, active in await rule_queries.versions_had(self._session, node):
            had[rule].append((await self.get(rule, number))._replace(active=active))
        return had


async def _choose(
    session: Session, versions: _Versions, only_node: str | None
) -> Iterable[tuple[str, str, OfferableVersion, dict[str, str]]]:
    """Gives each node, rule, version and bindings that should run. Records the versions that are withheld."""
    published = {row.rule: versions.add(row) for row in await rule_queries.published_versions(session)}
    wanted, withheld = [], []
    for node, attributes, retired, level in await rule_queries.lock_nodes(session, only_node):
        chosen = {name: each for name, each in published.items() if not retired and each.candidate.rule.covers(node)}
        if any(each.level > level for each in chosen.values()):
            chosen, reasons = choose_versions(node, level, chosen, await versions.had_by(node))
            withheld += [(node, name, published[name].number, *why) for name, why in reasons.items()]
        values = {**attributes, "id": node}
        for name, version in chosen.items():
            references = version.candidate.rule.node_references
            wanted.append((node, name, version, {each: values[each] for each in references if each in values}))
    await rule_queries.drop_withheld(session, only_node)
    await rule_queries.add_withheld(session, withheld)
    return wanted


async def offer(session: Session, only_node: str | None = None, ask_again: Collection[str] = ()) -> None:
    """Brings assignments in line with the published rules. Nodes that refused one of `ask_again` check it anew."""
    await rule_queries.lock_rules(session)
    versions = _Versions(session)
    wanted = await _choose(session, versions, only_node)
    current = {(row.node, row["rule"]): row for row in await rule_queries.wanted_assignments(session, only_node)}
    new, again = [], []
    for node, name, version, bindings in wanted:
        row = current.get((node, name))
        if row is None or (row.version, row["bindings"]) != (version.number, bindings):
            new.append(
                {"node": node, "rule": name, "version": version.number, "bindings": bindings, "level": version.level}
            )
        elif current.pop((node, name)).state == "refused" and name in ask_again:
            again.append(row)
    await rule_queries.withdraw(session, [row.id for row in current.values()])
    await rule_queries.ask_again(session, [row.id for row in again])
    assigned = await rule_queries.assign(session, new)
    await _plan_loads(session, assigned, current, versions)
    changed = {row.node for row in (*assigned, *again, *current.values())}
    await rule_queries.raise_revisions(session, list(changed))
    await session.notify(Channel.POLLS, *changed)
    await session.notify(Channel.RULES, "")


async def set_client_level(session: Session, node: str, level: int) -> None:
    """Offers a ship whose client was upgraded or rolled back what it can run now."""
    async with session.transaction():
        await rule_queries.lock_rules(session)
        await rule_queries.set_client_level(session, node, level)
        await offer(session, node)
        await signal_open_publications(session)


async def _plan_loads(
    session: Session,
    assigned: Sequence[Record],
    withdrawn: Mapping[tuple[str, str], Record],
    versions: _Versions,
) -> None:
    for node, name in withdrawn.keys() - {(row["node"], row["rule"]) for row in assigned}:
        await snapshots.cancel(session, node, name, "The rule no longer runs on this node")
        await journal.set_alert(session, "drift", node, name, None)
    jobs = []
    for identifier, node, name, number, bindings in assigned:
        before, (rule, table) = withdrawn.get((node, name)), (await versions.get(name, number)).candidate
        assignment, old = {**versions.rows[name, number], "id": identifier, "node": node}, None
        if before and before["never_ran"]:
            await snapshots.cancel(session, node, name, "The node refused that version", Purpose.LOAD)
        elif before:
            old = BoundVersion((await versions.get(name, before["version"])).candidate.rule, before["bindings"])
        if wanted := required_load(BoundVersion(rule, bindings), old, table):
            jobs += snapshots.loads_for(assignment, wanted)
        window = rule.dataset_window
        if window and window.on_slide == "delete" and window != (old and old.rule.dataset_window):
            jobs.append(snapshots.new(assignment, Purpose.SLIDE))
    await snapshots.add(session, jobs)


async def read_offer(session: Session, node: str, known: PollRequest) -> RuleOffer:
    revision, wanted, unknown = await rule_queries.offer(session, node, known.last_assignment, known.level) or (
        0,
        [],
        [],
    )
    stored = [Assignment.model_validate(dict(row)) for row in await db_queries.assignments(session, unknown)]
    assignments = [each.model_copy(update={"rule": each.rule.for_ship()}) for each in stored]
    return RuleOffer(revision=revision, wanted=wanted, assignments=assignments)


async def save_answer(session: Session, node: str, answer: RulesAnswer, current_revision: int) -> None:
    await rule_queries.save_answer(session, node, answer.model_dump(mode="json"), answer.revision == current_revision)
    await session.notify(Channel.RULES, "")
    await session.notify(Channel.POLLS, node)
    await signal_open_publications(session)
    await snapshots.wake(session, [node])


async def signal_open_publications(session: Session) -> None:
    await signal_publications(
        session, "node_answered", [row.id for row in await rule_queries.open_publications(session)]
    )


def absence(row: Record) -> str | None:
    now: datetime = row["now"]
    if not row["enrolled"]:
        return "Retired." if row.get("retired") else "Revoked." if row["revoked"] else "Not enrolled yet."
    if row["last_seen"] is None:
        return "Enrolled, but its client has not called yet."
    return (
        None
        if row["online"]
        else f"Offline: last seen {format_duration((now - row['last_seen']).total_seconds())} ago."
    )


async def rollout(session: Session, rules: Collection[str], query: RolloutQuery | None = None) -> list[RolloutEntry]:
    entries, page = [], (query.after, query.limit, query.behind) if query else (None, None, False)
    for row in await rule_queries.rollout(session, list(rules), OFFLINE_AFTER, *page):
        entries.append(entry := RolloutEntry.model_validate(dict(row)))
        if entry.state == "refused":
            entry.reason = "\n".join(map(str, entry.problems))
        elif entry.state == "waiting":
            entry.reason = f"Has not answered. {absence(row) or row.trouble or 'It is checking its table.'}"
    return entries

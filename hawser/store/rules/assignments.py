"""Decides which rule versions each node should run, offers them, and records the node's answers.

An assignment is one rule version on one node. Each change to a node's assignments raises its rules revision, so that
its next poll gets a new offer. The ship answers the offer in its heartbeats.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Protocol

from pydantic import JsonValue, TypeAdapter

from hawser.core.base.units import format_duration
from hawser.core.link.protocol import OFFLINE_AFTER_SECONDS, PollRequest, RuleOffer, RulesAnswer
from hawser.core.operator.publishing import RolloutEntry, RolloutQuery
from hawser.core.rows.schema import Table
from hawser.core.rules.capabilities import OfferableVersion, choose_versions, required_level
from hawser.core.rules.plan import Assignment
from hawser.core.rules.related.chain import ParentChains, resolve_chains
from hawser.core.rules.rules import Rule
from hawser.core.rules.versions import BoundVersion, CandidateVersion, required_load
from hawser.core.snapshots.record import Purpose
from hawser.store.db import db_queries, journal
from hawser.store.db.database import Channel, Session
from hawser.store.db.signals import signal_publications
from hawser.store.rules import key_queries, rule_queries
from hawser.store.rules.rule_queries import (
    AddedAssignment,
    NewAssignment,
    NodeProfile,
    NodeRollout,
    OfferedIds,
    StoredVersion,
    WantedAssignment,
    WithheldVersion,
)
from hawser.store.snapshots import snapshots
from hawser.store.snapshots.snapshot_queries import RunningAssignment

OFFLINE_AFTER = timedelta(seconds=OFFLINE_AFTER_SECONDS)
_TABLE = TypeAdapter(Table)
_CHAINS = TypeAdapter(ParentChains)
_ResolvedChains = dict[str, tuple[ParentChains, dict[str, JsonValue]]]
"""Each rule's parent chains, also as they are stored."""


def read_version(row: StoredVersion) -> CandidateVersion:
    """Parses the rule and the shore's table of a stored version."""
    return CandidateVersion(Rule.model_validate(row.definition), _TABLE.validate_python(row.target))


class _VersionCache:
    """Reads and parses each rule version once, however many nodes have it."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._parsed: dict[tuple[str, int], OfferableVersion] = {}
        self._chains: dict[tuple[tuple[str, int], ...], _ResolvedChains] = {}
        self.rows: dict[tuple[str, int], StoredVersion] = {}
        """The versions that have been read, by rule and number."""

    def add(self, row: StoredVersion) -> OfferableVersion:
        candidate = read_version(row)
        version = OfferableVersion(row.version, candidate, required_level(candidate.rule))
        self.rows[row.rule, row.version] = row
        self._parsed[row.rule, row.version] = version
        return version

    async def get(self, rule: str, number: int) -> OfferableVersion:
        return self._parsed.get((rule, number)) or self.add(await rule_queries.version(self._session, rule, number))

    def chains(self, chosen: Mapping[str, OfferableVersion]) -> _ResolvedChains:
        """Returns the parent chains of the versions that one node is to run. Most nodes run the same versions."""
        numbers = tuple((rule, version.number) for rule, version in chosen.items())
        if numbers not in self._chains:
            rules = {rule: version.candidate for rule, version in chosen.items()}
            self._chains[numbers] = {
                rule: (chains, _CHAINS.dump_python(chains, mode="json", exclude_defaults=True))
                for rule in rules
                if (chains := resolve_chains(rule, rules))
            }
        return self._chains[numbers]

    async def on_node(self, node: str) -> dict[str, list[OfferableVersion]]:
        """Returns the versions of each rule that the node runs or was last offered, newest first."""
        by_rule = defaultdict(list)
        for row in await rule_queries.versions_on_node(self._session, node):
            version = await self.get(row.rule, row.version)
            by_rule[row.rule].append(version._replace(active=row.active))
        return by_rule


async def offer(session: Session, only_node: str | None = None, recheck_refused: Collection[str] = ()) -> None:
    """Brings the assignments of one node, or of all, in line with the published rules, and plans their loads.

    A node that has refused one of the rules in `recheck_refused` checks that rule again.
    """
    await rule_queries.lock_rules(session)
    versions = _VersionCache(session)
    wanted = await _choose_assignments(session, versions, only_node)
    # Those that are still wanted are removed from this below.
    withdrawn = {(row.node, row.rule): row for row in await rule_queries.wanted_assignments(session, only_node)}
    new, rechecked = [], []
    for assignment in wanted:
        current = withdrawn.get((assignment["node"], assignment["rule"]))
        if current is None or not _is_same(current, assignment):
            new.append(assignment)
            continue
        del withdrawn[current.node, current.rule]
        if current.state == "refused" and current.rule in recheck_refused:
            rechecked.append(current)
    await rule_queries.withdraw(session, [row.id for row in withdrawn.values()])
    await rule_queries.clear_refusals(session, [row.id for row in rechecked])
    added = await rule_queries.add_assignments(session, new)
    await _cancel_snapshots_of_dropped_rules(session, added, withdrawn)
    await _plan_loads(session, added, withdrawn, versions)
    changed_rows: list[AddedAssignment | WantedAssignment] = [*added, *rechecked, *withdrawn.values()]
    changed_nodes = {row.node for row in changed_rows}
    await rule_queries.raise_revisions(session, list(changed_nodes))
    await session.notify(Channel.POLLS, *changed_nodes)
    await session.notify(Channel.RULES, "")


def _is_same(stored: WantedAssignment, new: NewAssignment) -> bool:
    return (stored.version, stored.bindings, stored.parents) == (new["version"], new["bindings"], new["parents"])


async def _choose_assignments(session: Session, versions: _VersionCache, only_node: str | None) -> list[NewAssignment]:
    """Locks the nodes, and returns all the assignments that they should have. Records the withheld versions."""
    published = {row.rule: versions.add(row) for row in await rule_queries.published_versions(session)}
    wanted, withheld = [], []
    for node in await rule_queries.lock_nodes(session, only_node):
        chosen = {
            rule: version
            for rule, version in published.items()
            if not node.retired and version.candidate.rule.covers(node.id)
        }
        if any(version.level > node.client_level for version in chosen.values()):
            chosen, reasons = choose_versions(node.id, node.client_level, chosen, await versions.on_node(node.id))
            for rule, why in reasons.items():
                withheld.append(WithheldVersion(node.id, rule, published[rule].number, why.features, why.problems))
        # A rule that follows another runs only where that one does.
        parents = versions.chains(chosen)
        wanted += [_assignment_for(node, rule, chosen[rule], *parents[rule]) for rule in parents]
    await rule_queries.drop_withheld(session, only_node)
    await rule_queries.add_withheld(session, withheld)
    return wanted


def _assignment_for(
    node: NodeProfile, rule: str, version: OfferableVersion, chains: ParentChains, parents: dict[str, JsonValue]
) -> NewAssignment:
    """Binds the `$node.` references of a version, and of its parents, to the node's values."""
    values = {**node.attributes, "id": node.id}
    names = (*version.candidate.rule.node_references, *sorted(chains.attributes))
    bindings = {name: values[name] for name in names if name in values}
    return NewAssignment(
        node=node.id, rule=rule, version=version.number, bindings=bindings, parents=parents, level=version.level
    )


async def _cancel_snapshots_of_dropped_rules(
    session: Session, added: Sequence[AddedAssignment], withdrawn: Mapping[tuple[str, str], WantedAssignment]
) -> None:
    """Cancels the snapshots, and clears the alerts of drift, of each withdrawn assignment that no new one replaces."""
    for node, rule in withdrawn.keys() - {(row.node, row.rule) for row in added}:
        await snapshots.cancel(session, node, rule, "The rule no longer runs on this node")
        await journal.set_alert(session, "drift", node, rule, None)
        await journal.set_alert(session, "trigger_changed_row", node, rule, None)


async def _plan_loads(
    session: Session,
    added: Sequence[AddedAssignment],
    withdrawn: Mapping[tuple[str, str], WantedAssignment],
    versions: _VersionCache,
) -> None:
    """Stores the loads and the slide that each new assignment needs, given the one that it replaces."""
    planned = []
    for row in added:
        rule, table = (await versions.get(row.rule, row.version)).candidate
        stored = versions.rows[row.rule, row.version]
        assignment = RunningAssignment(row.id, row.node, row.rule, "waiting", stored.definition, stored.target)
        replaced = withdrawn.get((row.node, row.rule))
        old = None
        if replaced and replaced.never_ran:
            await snapshots.cancel(session, row.node, row.rule, "The node refused that version", Purpose.LOAD)
        elif replaced:
            old_rule = (await versions.get(row.rule, replaced.version)).candidate.rule
            old = BoundVersion(old_rule, replaced.bindings, _CHAINS.validate_python(replaced.parents))
        if required := required_load(
            BoundVersion(rule, row.bindings, _CHAINS.validate_python(row.parents)), old, table
        ):
            planned += snapshots.loads_for(assignment, required)
        window = rule.dataset_window
        if window and window.on_slide == "delete" and (old is None or window != old.rule.dataset_window):
            planned.append(snapshots.new(assignment, Purpose.SLIDE))
    await snapshots.add(session, planned)


async def set_client_level(session: Session, node: str, level: int) -> None:
    """Records that a ship's client was upgraded or rolled back, and offers the ship what it can run now."""
    async with session.transaction():
        await rule_queries.lock_rules(session)
        await rule_queries.set_client_level(session, node, level)
        await offer(session, node)
        await signal_open_publications(session)


async def read_offer(session: Session, node: str, poll: PollRequest) -> RuleOffer:
    """Returns the node's current offer, with the assignments that the polling ship does not have yet."""
    ids = await rule_queries.offered_ids(session, node, poll.last_assignment, poll.level) or OfferedIds(0, [], [])
    stored = [Assignment.model_validate(dict(row)) for row in await db_queries.assignments(session, ids.unknown)]
    notes = await key_queries.unchecked_notes(session, ids.unknown) if stored else []
    for_ship = [
        # Only the ship knows whether its key is AUTO_INCREMENT, and it takes the sentence as leave to run the version.
        it.model_copy(update={"rule": (it.rule.without_key_note() if it.id in notes else it.rule).for_ship()})
        for it in stored
    ]
    share = await key_queries.key_share(session, node)
    key_share = share if share.floors else None
    return RuleOffer(revision=ids.rules_revision, wanted=ids.wanted, assignments=for_ship, key_share=key_share)


async def save_answer(session: Session, node: str, answer: RulesAnswer, current_revision: int) -> None:
    """Records which assignments a ship runs and which it refuses, and wakes whatever waits for that answer."""
    await rule_queries.save_answer(session, node, answer.model_dump(mode="json"), answer.revision == current_revision)
    await session.notify(Channel.RULES, "")
    await session.notify(Channel.POLLS, node)
    await signal_open_publications(session)
    await snapshots.wake(session, [node])


async def signal_open_publications(session: Session) -> None:
    """Makes the workflow of each unfinished publication count the nodes' answers again."""
    await signal_publications(session, "node_answered", await rule_queries.open_publications(session))


class NodePresence(Protocol):
    """A query's row that says whether a node is in contact with the shore. It may also have a field `retired`."""

    @property
    def enrolled(self) -> bool: ...
    @property
    def revoked(self) -> bool: ...
    @property
    def online(self) -> bool: ...
    @property
    def last_seen(self) -> datetime | None: ...
    @property
    def now(self) -> datetime: ...


def absence_reason(node: NodePresence) -> str | None:
    """Returns a sentence for users on why the node is not in contact, or None if it is online."""
    if not node.enrolled:
        if getattr(node, "retired", False):
            return "Retired."
        return "Revoked." if node.revoked else "Not enrolled yet."
    if node.last_seen is None:
        return "Enrolled, but its client has not called yet."
    if node.online:
        return None
    return f"Offline: last seen {format_duration((node.now - node.last_seen).total_seconds())} ago."


async def rollout(session: Session, rules: Collection[str], query: RolloutQuery | None = None) -> list[RolloutEntry]:
    """Returns how far each node has got with each of the rules: one page of nodes, or with no query all of them."""
    if query:
        rows = await rule_queries.rollout(session, list(rules), OFFLINE_AFTER, query.after, query.limit, query.behind)
    else:
        rows = await rule_queries.rollout(session, list(rules), OFFLINE_AFTER)
    return list(map(_rollout_entry, rows))


def _rollout_entry(row: NodeRollout) -> RolloutEntry:
    entry = RolloutEntry.model_validate(row._asdict())
    if entry.state == "refused":
        entry.reason = "\n".join(map(str, entry.problems))
    elif entry.state == "waiting":
        entry.reason = f"Has not answered. {absence_reason(row) or row.capture_reason or 'It is checking its table.'}"
    return entry

"""Which rule versions each node should run, and what it has answered."""

from collections.abc import Collection
from datetime import timedelta

from hawser.core.operating import RolloutEntry
from hawser.core.plan import Assignment, Plan
from hawser.core.protocol import OFFLINE_AFTER_SECONDS, RuleOffer, RulesAnswer
from hawser.core.rules import Rule
from hawser.store import journal
from hawser.store.database import Channel, Session

OFFLINE_AFTER = timedelta(seconds=OFFLINE_AFTER_SECONDS)
_MAX_CACHED_PLANS = 20_000


async def offer(session: Session, only_node: str | None = None, ask_again: Collection[str] = ()) -> None:
    """Brings assignments in line with the published rules. Nodes that refused one of `ask_again` check it anew."""
    await session.run("lock_rules")
    published = [
        (row["version"], Rule.model_validate(row["definition"])) for row in await session.all("published_versions")
    ]
    references = {rule.name: rule.node_references() for _, rule in published}
    nodes = await session.all("lock_nodes", only_node)
    current = {(row["node"], row["rule"]): row for row in await session.all("wanted_assignments", only_node)}
    new, again = [], []
    for node, attributes in nodes:
        values = {**attributes, "id": node}
        for version, rule in published:
            if not rule.covers(node):
                continue
            bindings = {name: values[name] for name in references[rule.name] if name in values}
            row = current.get((node, rule.name))
            if row is None or (row["version"], row["bindings"]) != (version, bindings):
                new.append((node, rule.name, version, bindings))
            elif current.pop((node, rule.name))["state"] == "refused" and rule.name in ask_again:
                again.append(row)
    await session.run("withdraw", [row["id"] for row in current.values()])
    await session.run("ask_again", [row["id"] for row in again])
    await session.run_many("assign", new)
    changed = {*(item[0] for item in new), *(row["node"] for row in (*again, *current.values()))}
    await session.run("raise_revisions", list(changed))
    await session.notify(Channel.NEWS, *changed)
    await session.notify(Channel.RULES, "")


async def read_offer(session: Session, node: str, last_known: int) -> RuleOffer:
    revision, wanted, unknown = await session.one("offer", node, last_known) or (0, [], [])
    rows = await session.all("assignments", unknown)
    return RuleOffer(
        revision=revision, wanted=wanted, assignments=[Assignment.model_validate(dict(row)) for row in rows]
    )


async def save_answer(session: Session, node: str, answer: RulesAnswer, current_revision: int) -> None:
    await session.run("save_answer", node, answer.model_dump(mode="json"), answer.revision == current_revision)
    await session.notify(Channel.RULES, "")
    await signal_publications(session)


async def signal_publications(session: Session) -> None:
    await journal.signal(session, "publication", [row["id"] for row in await session.all("open_publications")])


async def rollout(session: Session, rules: Collection[str]) -> list[RolloutEntry]:
    return [RolloutEntry.model_validate(dict(row)) for row in await session.all("rollout", list(rules), OFFLINE_AFTER)]


class Plans:
    """Assignments never change, so their plans can be kept."""

    def __init__(self) -> None:
        self._plans: dict[int, Plan] = {}

    async def get(self, session: Session, identifiers: Collection[int]) -> dict[int, Plan]:
        if len(self._plans) > _MAX_CACHED_PLANS:
            self._plans.clear()
        found = {identifier: self._plans[identifier] for identifier in identifiers if identifier in self._plans}
        if missing := [identifier for identifier in identifiers if identifier not in found]:
            for row in await session.all("assignments", missing):
                found[row["id"]] = self._plans[row["id"]] = Plan(Assignment.model_validate(dict(row)))
        return found

    async def one(self, session: Session, identifier: int) -> Plan:
        return (await self.get(session, [identifier]))[identifier]

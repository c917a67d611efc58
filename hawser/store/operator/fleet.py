"""The fleet at a glance, and a node's figures over time. Neither works out any flow's status, so both stay quick."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import timedelta

from asyncpg import Record

from hawser.core.base.units import format_duration, plural
from hawser.core.operator.alerts import ALERT_CONDITIONS, SEVERITIES, Trouble, advice
from hawser.core.operator.overview import Fleet, FleetNode, FleetQuery, Sample
from hawser.store.db.database import Session
from hawser.store.operator import operator_queries
from hawser.store.rules.assignments import OFFLINE_AFTER, absence

_SHOWN_TROUBLES = 4
_NO_WORKER_AFTER = timedelta(minutes=1)
_NOTICE = SEVERITIES.index("notice")
# The first sample of each such stretch is kept that long.
_TIERS = ((3600, timedelta(days=30)), (300, timedelta(days=1)), (1, timedelta(hours=1)))


def _gravity(kinds: Iterable[str]) -> int:
    return min((SEVERITIES.index(advice(kind).severity) for kind in kinds), default=len(SEVERITIES))


def _states(row: Record) -> Iterator[tuple[str, str]]:
    if row["awaiting"]:
        yield "conflicts", f"{plural(row['awaiting'], 'conflict')} to decide."
    if row["paused"]:
        yield "paused", "Capture goes on."
    if not row["revoked"] and "silent_ship" not in row["kinds"] and (why := absence(row)):
        yield "offline" if row["enrolled"] else "not_enrolled", why


async def overview(session: Session, query: FleetQuery) -> Fleet:
    rows, wanted = await operator_queries.fleet(session, OFFLINE_AFTER), query.search.strip().casefold()
    gravities = {row.id: _gravity([*row["kinds"], *dict(_states(row))]) for row in rows}
    matching = [
        row
        for row in rows
        if any(wanted in text.casefold() for text in (row.id, *row["attributes"].values()))
        if {"all": True, "problems": gravities[row.id] < _NOTICE, "offline": not row["online"]}[query.show]
    ]
    page = sorted(matching, key=lambda row: gravities[row.id])[query.offset : query.offset + query.limit]
    names, by_gravity = [row.id for row in page], sorted(ALERT_CONDITIONS, key=lambda kind: _gravity([kind]))
    alerts: defaultdict[str | None, list[Trouble]] = defaultdict(list)
    for row in await operator_queries.gravest_alerts(session, names, by_gravity, _SHOWN_TROUBLES):
        alerts[row.node].append(Trouble.model_validate(dict(row)))
    pending = {(node, way): count for node, way, count in await operator_queries.pending_of_nodes(session, names)}

    def shown(row: Record) -> FleetNode:
        states = [Trouble(kind=kind, node=row["id"], message=message) for kind, message in _states(row)]
        troubles = sorted([*alerts[row["id"]], *states], key=lambda each: _gravity([each.kind]))[:_SHOWN_TROUBLES]
        counts = {f"pending_{way}": pending.get((row["id"], way), 0) for way in ("up", "down")}
        more = row["alerts"] + len(states) - len(troubles)
        return FleetNode.model_validate({**row, **counts, "troubles": troubles, "more_troubles": max(0, more)})

    if (idle := await operator_queries.since_review(session)) > _NO_WORKER_AFTER:
        message = f"Nothing has been applied, and no alert reviewed, for {format_duration(idle.total_seconds())}."
        alerts[None].insert(0, Trouble(kind="no_worker", message=message))
    return Fleet(
        total=len(rows),
        online=sum(row.online for row in rows),
        with_problems=sum(gravity < _NOTICE for gravity in gravities.values()),
        awaiting_conflicts=sum(row.awaiting for row in rows),
        shore=alerts[None],
        matching=len(matching),
        nodes=list(map(shown, page)),
    )


async def sample(session: Session, every: timedelta) -> None:
    for last, now in await operator_queries.take_turn(session, "samples", every):
        kept = next((kept for step, kept in _TIERS if last.timestamp() // step != now.timestamp() // step), every)
        await operator_queries.add_samples(session, last, kept)
        await operator_queries.drop_samples(session)


async def history(session: Session, node: str, span: timedelta) -> list[Sample]:
    tier = min((kept for _, kept in _TIERS if kept >= span), default=_TIERS[0][1])
    return [Sample.model_validate(dict(row)) for row in await operator_queries.samples(session, node, span, tier)]

"""A node's settings in versions, its pause, and what its link has cost."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta

from pydantic import JsonValue, ValidationError

from hawser.core.base.errors import InvalidInputError, NotFoundError
from hawser.core.link.node_config import NodeConfig, NodeSettings
from hawser.core.operator.operating import SettingsVersion, UsageEntry, UsageQuery
from hawser.store.db import db_queries
from hawser.store.db.database import Channel, Session
from hawser.store.nodes import node_queries

_DEFAULT_DAYS = 31


async def read(session: Session, node: str) -> NodeConfig:
    """Without its expiries."""
    if (row := await node_queries.governance(session, node)) is None:
        raise NotFoundError(f'There is no node "{node}". See `hawser nodes list`.')
    return NodeConfig.model_validate(dict(row))


async def versions(session: Session, node: str, after: int = 0, limit: int | None = None) -> list[SettingsVersion]:
    rows = await node_queries.settings_versions(session, node, after, limit)
    return [SettingsVersion.model_validate(dict(row)) for row in rows]


async def change(session: Session, node: str, changes: Mapping[str, JsonValue], person: str) -> None:
    """Null gives a setting, or a part of the quota, its default."""
    await node_queries.lock_node(session, node)
    current = (await read(session, node)).settings
    merged = current.model_dump(mode="json") | dict(changes)
    if isinstance(given := changes.get("quota"), dict):
        quota = (current.quota.model_dump() if current.quota else {}) | given
        merged["quota"] = (
            {name: each for name, each in quota.items() if each is not None}
            if quota.get("warn") or quota.get("hard")
            else None
        )
    if unknown := changes.keys() - NodeSettings.model_fields.keys():
        raise InvalidInputError(f"A node has no setting {', '.join(sorted(unknown))}.")
    try:
        settings = NodeSettings.model_validate({name: each for name, each in merged.items() if each is not None})
    except ValidationError as error:
        faults = (f"{item['loc'][0]}: {item.get('ctx', {}).get('error') or item['msg']}" for item in error.errors())
        raise InvalidInputError(f"Invalid {'; '.join(faults)}.") from None
    if settings != current:
        await _add(session, node, settings, len(await versions(session, node)), person, "node.set")


async def roll_back(session: Session, node: str, to: int | None, person: str) -> None:
    """It makes a new version. Another rollback then goes further back."""
    await node_queries.lock_node(session, node)
    known = await versions(session, node)
    if not known or (to or 0) > len(known):
        raise InvalidInputError(f"{node} has no such earlier settings. See: hawser nodes show {node}")
    if version := known[-1].previous if to is None else to:
        await _add(session, node, known[version - 1].settings, known[version - 1].previous, person, "node.rollback")
    else:
        await _add(session, node, NodeSettings(), 0, person, "node.rollback")


async def _add(session: Session, node: str, settings: NodeSettings, previous: int, person: str, action: str) -> None:
    version = await node_queries.add_settings(session, node, settings.model_dump(mode="json"), previous, person)
    await db_queries.audit(session, person, action, node, None, f"node {node}, settings {version}", str(settings))
    await session.notify(Channel.POLLS, node)


async def set_paused(session: Session, node: str, paused: bool, person: str) -> None:
    if await node_queries.set_paused(session, node, paused):
        await db_queries.audit(
            session, person, "node.pause" if paused else "node.resume", node, None, f"node {node}", ""
        )
        await session.notify(Channel.POLLS, node)


async def usage(session: Session, query: UsageQuery) -> list[UsageEntry]:
    # A ship's clock may be ahead.
    until = query.until or datetime.now(UTC).date() + timedelta(days=1)
    since = query.since or until - min(timedelta(days=_DEFAULT_DAYS), until - until.min)
    try:
        day, node, rule = (query.after or f"{since},,").split(",")
        after = date.fromisoformat(day), node, rule
    except ValueError:
        raise InvalidInputError("Give `after` as a day, a node and a rule, such as 2026-01-31,ship-1,jobs.") from None
    rows = await node_queries.usage(session, query.node, query.rule, since, until, *after, query.limit)
    return [UsageEntry.model_validate(dict(row)) for row in rows]

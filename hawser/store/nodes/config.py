"""Reads and changes a node's config, and reports its link usage. Each change of settings is kept as a version."""

from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta

from pydantic import JsonValue, ValidationError

from hawser.core.base.errors import InvalidInputError, NotFoundError
from hawser.core.link.node_config import NodeConfig, NodeSettings
from hawser.core.operator.operating import SettingsVersion, UsageEntry, UsageQuery
from hawser.store.db import db_queries
from hawser.store.db.database import Channel, Session
from hawser.store.nodes import node_queries

_DEFAULT_USAGE_DAYS = 31


async def read(session: Session, node: str) -> NodeConfig:
    """Returns a node's config, without its expiry orders."""
    config = await node_queries.node_config(session, node)
    if config is None:
        raise NotFoundError(f'There is no node "{node}". See `hawser nodes list`.')
    return config


async def versions(session: Session, node: str, after: int = 0, limit: int | None = None) -> list[SettingsVersion]:
    """Returns the versions of a node's settings, oldest first. Version 0, the defaults, is not among them."""
    return await node_queries.settings_versions(session, node, after, limit)


async def change(session: Session, node: str, changes: Mapping[str, JsonValue], person: str) -> None:
    """Applies changes to a node's settings, and stores the result as a new version if it differs."""
    await node_queries.lock_node(session, node)
    current = (await read(session, node)).settings
    settings = _with_changes(current, changes)
    if settings != current:
        current_version = len(await versions(session, node))
        await _add_version(session, node, settings, current_version, person, "node.set")


def _with_changes(current: NodeSettings, changes: Mapping[str, JsonValue]) -> NodeSettings:
    """Returns the changed settings, validated. None resets a setting, or a part of the quota, to its default."""
    if unknown := changes.keys() - NodeSettings.model_fields.keys():
        raise InvalidInputError(f"A node has no setting {', '.join(sorted(unknown))}.")
    merged = current.model_dump(mode="json") | dict(changes)
    if isinstance(quota_changes := changes.get("quota"), dict):
        quota = (current.quota.model_dump() if current.quota else {}) | quota_changes
        merged["quota"] = _without_nulls(quota) if quota.get("warn") or quota.get("hard") else None
    try:
        return NodeSettings.model_validate(_without_nulls(merged))
    except ValidationError as error:
        faults = (f"{item['loc'][0]}: {item.get('ctx', {}).get('error') or item['msg']}" for item in error.errors())
        raise InvalidInputError(f"Invalid {'; '.join(faults)}.") from None


def _without_nulls(values: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in values.items() if value is not None}


async def roll_back(session: Session, node: str, to: int | None, person: str) -> None:
    """Stores earlier settings as a new version: those of version `to`, or else those before the current ones.

    The new version inherits `previous` from the one that it copies, so another rollback goes further back.
    """
    await node_queries.lock_node(session, node)
    history = await versions(session, node)
    if not history or (to or 0) > len(history):
        raise InvalidInputError(f"{node} has no such earlier settings. See: hawser nodes show {node}")
    version = history[-1].previous if to is None else to
    if version:
        earlier = history[version - 1]
        await _add_version(session, node, earlier.settings, earlier.previous, person, "node.rollback")
    else:
        await _add_version(session, node, NodeSettings(), 0, person, "node.rollback")


async def _add_version(
    session: Session, node: str, settings: NodeSettings, previous: int, person: str, action: str
) -> None:
    """Stores and audits a version of the settings, and wakes the ship's poll. The caller holds the node's lock."""
    version = await node_queries.add_settings(session, node, settings.model_dump(mode="json"), previous, person)
    await db_queries.audit(session, person, action, node, None, f"node {node}, settings {version}", str(settings))
    await session.notify(Channel.POLLS, node)


async def set_paused(session: Session, node: str, paused: bool, person: str) -> None:
    """Pauses or resumes a node's transfer. Does nothing if the node is in that state already."""
    if await node_queries.set_paused(session, node, paused):
        action = "node.pause" if paused else "node.resume"
        await db_queries.audit(session, person, action, node, None, f"node {node}", "")
        await session.notify(Channel.POLLS, node)


async def usage(session: Session, query: UsageQuery) -> list[UsageEntry]:
    """Returns a page of link usage by day, node and rule."""
    # The default ends tomorrow, because a ship's clock may be ahead.
    until = query.until or datetime.now(UTC).date() + timedelta(days=1)
    since = query.since or until - min(timedelta(days=_DEFAULT_USAGE_DAYS), until - date.min)
    try:
        day, after_node, after_rule = (query.after or f"{since},,").split(",")
        after_day = date.fromisoformat(day)
    except ValueError:
        raise InvalidInputError("Give `after` as a day, a node and a rule, such as 2026-01-31,ship-1,jobs.") from None
    return await node_queries.usage(
        session, query.node, query.rule, since, until, after_day, after_node, after_rule, query.limit
    )

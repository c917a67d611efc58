"""Remembers the keys whose commands the ship has set aside, until a command or a verdict for the key takes effect.

The two ends' rows are known to differ at such a key, so the load tolerance excuses no mismatch there. If the command
was an insert, the key *collides*: each end may have a different record under it. A command that refers to a colliding
key means the shore's record, and must not be applied. A row that the shore has kept back can be older than the verdict,
so a collision is remembered until the shore has caught up.
"""

from collections import defaultdict
from collections.abc import Collection
from enum import IntEnum
from typing import NamedTuple

from hawser.core.apply.inbox import Settlement
from hawser.core.apply.renumbering import new_key_of
from hawser.core.apply.tolerance import DISPUTED, rules_behind, rules_healing
from hawser.core.rows.changes import SET_ASIDE, SUPERSEDED, ApplyStatus, Change, Operation
from hawser.core.rules.plan import Plan
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.text import identify
from ship_agent.storage import queries
from ship_agent.storage.records import ShipSnapshots
from ship_agent.storage.state import ShipState


class _KeyEffect(IntEnum):
    """What the outcome of a command means for the command's key."""

    SET_ASIDE = 1
    COLLIDES = 2
    RELEASED = 3
    """The command or verdict has taken effect."""
    VACATED = 4
    """A verdict has moved the ship's record, and with it the ship's own writes, to another key."""


class _KeyUpdate(NamedTuple):
    """One command's effect on its key. Updates sort in the order of their commands."""

    seq: int
    identity: bytes
    rule: str
    effect: _KeyEffect


async def record(state: ShipState, mysql: MySQL, settlement: Settlement) -> None:
    """Records the keys that the batch has set aside, and releases those for which it has taken effect.

    The caller advances the stream only afterwards, so a crash makes this run again, which does no harm.
    """
    updates = []
    for assignment, effects in _effects_by_assignment(state, settlement).items():
        plan = settlement.batch.plans[assignment]
        identities = await identify(mysql, plan, (change.key for change, _ in effects))
        updates += [
            _KeyUpdate(change.seq, identities[change.key], plan.rule.name, effect) for change, effect in effects
        ]
    if not any(
        update.effect != _KeyEffect.RELEASED or queries.is_set_aside(state, update.identity) for update in updates
    ):
        return
    with state.transaction():
        for update in sorted(updates):
            if update.effect == _KeyEffect.VACATED:
                queries.delete_own_write(state, update.identity)
            if update.effect in (_KeyEffect.RELEASED, _KeyEffect.VACATED):
                _release(state, update.identity)
            else:
                queries.put_set_aside(state, update.identity, update.rule, update.effect == _KeyEffect.COLLIDES)


def _effects_by_assignment(state: ShipState, settlement: Settlement) -> dict[int, list[tuple[Change, _KeyEffect]]]:
    """Returns the batch's finished commands that set a key aside or may release one, each with its effect."""
    rules_with_keys = set(queries.rules_with_keys_set_aside(state))
    healing_rules = rules_healing(state.get(ShipSnapshots).loading, "shore")
    effects = defaultdict(list)
    for change in settlement.finished:
        plan = settlement.batch.plans[change.assignment]
        status, reason = settlement.outcome.exceptions.get(change.seq, (ApplyStatus.APPLIED, ""))
        if plan.rule.two_way and (effect := _set_aside_effect(plan, change, status, reason, healing_rules)):
            rules_with_keys.add(plan.rule.name)
            effects[change.assignment].append((change, effect))
        elif status == ApplyStatus.APPLIED and new_key_of(change):
            effects[change.assignment].append((change, _KeyEffect.VACATED))
        elif (
            plan.rule.name in rules_with_keys
            and change.operation <= Operation.VERDICT
            and status in (ApplyStatus.APPLIED, ApplyStatus.ALREADY)
        ):
            effects[change.assignment].append((change, _KeyEffect.RELEASED))
    return effects


def _set_aside_effect(
    plan: Plan, change: Change, status: int, reason: str, healing_rules: Collection[str]
) -> _KeyEffect | None:
    """Returns how a command of a two-way rule sets its key aside, or None if it does not."""
    may_be_new = change.operation == Operation.INSERT or (
        change.baseline == DISPUTED and plan.rule.name in healing_rules
    )
    # A catch-up will bring the shore's record later, and by then the ship may have one of its own under the key.
    arrives_later = reason == SUPERSEDED and bool(plan.assignment.target.referenced)
    # The same holds while an insert only waits for another row.
    if may_be_new and (status in SET_ASIDE or arrives_later):
        return _KeyEffect.COLLIDES
    if change.operation <= Operation.DELETE and status in SET_ASIDE:
        return _KeyEffect.SET_ASIDE
    return None


def _release(state: ShipState, identity: bytes) -> None:
    """Deletes the key, except that a collision is only marked as decided while the shore has rows kept back."""
    if not (_is_shore_behind(state) and queries.mark_collision_decided(state, identity)):
        queries.delete_set_aside(state, identity)


def delete_decided_collisions(state: ShipState) -> None:
    """Deletes the collisions that have had their verdict, unless the shore still has rows kept back."""
    if not _is_shore_behind(state):
        queries.delete_decided_collisions(state)


def _is_shore_behind(state: ShipState) -> bool:
    return bool(rules_behind(state.get(ShipSnapshots).loading, "shore"))

"""The ship's rule versions, kept in memory since they never change."""

from __future__ import annotations

from functools import lru_cache

from hawser.core.capture.cursor import Cursor
from hawser.core.rules.plan import Plan
from ship_agent.storage import queries
from ship_agent.storage.records import ActiveRules
from ship_agent.storage.state import ShipState


@lru_cache(maxsize=2000)
def plan(state: ShipState, assignment: int) -> Plan:
    return Plan(state.assignment(assignment))


def forget() -> None:
    plan.cache_clear()
    _current.cache_clear()


def current(state: ShipState) -> dict[str, Plan]:
    """By rule: the active version, or else the last that it was given. That governs the rule's whole backlog."""
    return _current(state, state.get(Cursor).rules_generation, queries.last_assignment_id(state))


@lru_cache(maxsize=1)
def _current(state: ShipState, _generation: int, _last_assignment: int) -> dict[str, Plan]:
    identifiers = (*queries.latest_assignment_of_each_rule(state), *state.get(ActiveRules).rules)
    return {plan(state, each).rule.name: plan(state, each) for each in identifiers}

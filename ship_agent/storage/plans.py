"""A cache of the plans of the ship's assignments. An assignment never changes, so its plan can stay in memory."""

from functools import lru_cache

from hawser.core.capture.cursor import Cursor
from hawser.core.rules.plan import Plan
from ship_agent.storage import queries
from ship_agent.storage.records import ActiveRules
from ship_agent.storage.state import ShipState


@lru_cache(maxsize=2000)
def plan(state: ShipState, assignment: int) -> Plan:
    return Plan(state.assignment(assignment))


def clear_cache() -> None:
    """Empties the cache. Call it when the state has been emptied, or when the case of its table names has changed."""
    plan.cache_clear()
    _current.cache_clear()


def current(state: ShipState) -> dict[str, Plan]:
    """Returns each rule's active plan, or else its latest, by rule name. That plan governs the rule's whole backlog."""
    return _current(state, state.get(Cursor).rules_generation, queries.last_assignment_id(state))


@lru_cache(maxsize=1)
def _current(state: ShipState, _generation: int, _last_assignment: int) -> dict[str, Plan]:
    """Computes `current`. The unused parameters are the cache's key."""
    assignments = (*queries.latest_assignment_of_each_rule(state), *state.get(ActiveRules).rules)
    return {plan(state, assignment).rule.name: plan(state, assignment) for assignment in assignments}

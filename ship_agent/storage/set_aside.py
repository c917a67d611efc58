"""Remembers the keys whose commands the ship has set aside, until a command or a verdict for the key takes effect.

The ends' rows differ there, so a load excuses no mismatch. If the command was an insert, each end may have a record of
its own under the key. A command that refers to such a key means the shore's record, and must not be applied. A row that
the shore has kept back can be older than the verdict, so such a key is remembered until the shore has caught up.
"""

from collections import defaultdict

from hawser.core.apply.streams import ApplyBatch, Outcome
from hawser.core.apply.tolerance import DISPUTED, rules_behind, rules_healing
from hawser.core.rows.changes import SET_ASIDE, SUPERSEDED, ApplyStatus, Change, Operation
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.text import identify
from ship_agent.storage import queries
from ship_agent.storage.records import Snapshots
from ship_agent.storage.state import ShipState


async def record(state: ShipState, mysql: MySQL, load: ApplyBatch, outcome: Outcome) -> None:
    """Comes before the stream moves on. After a crash it is simply done again."""
    rules = set(queries.rules_with_keys_set_aside(state))
    healing = rules_healing(state.get(Snapshots).loading, "shore")
    # With each change, whether it collides. That is None if it has taken effect.
    by_assignment = defaultdict[int, list[tuple[Change, bool | None]]](list)
    for change in load.split(outcome)[0]:
        plan, (fate, reason) = (
            load.plans[change.assignment],
            outcome.exceptions.get(change.seq, (ApplyStatus.APPLIED, "")),
        )
        # The ship may have a record under the key by the time that a catch-up brings the shore's.
        is_late = reason == SUPERSEDED and bool(plan.assignment.target.referenced)
        may_be_new = change.operation == Operation.INSERT or (change.baseline == DISPUTED and plan.rule.name in healing)
        collides = may_be_new and (fate == ApplyStatus.CLASH or is_late)
        if plan.rule.two_way and (collides or (change.operation <= Operation.DELETE and fate in SET_ASIDE)):
            rules.add(plan.rule.name)
            by_assignment[change.assignment].append((change, collides))
        elif (
            plan.rule.name in rules
            and change.operation <= Operation.VERDICT
            and fate in (ApplyStatus.APPLIED, ApplyStatus.ALREADY)
        ):
            by_assignment[change.assignment].append((change, None))
    steps = []
    for assignment, own in by_assignment.items():
        plan = load.plans[assignment]
        identities = await identify(mysql, plan, (change.key for change, _ in own))
        steps += [(change.seq, identities[change.key], plan.rule.name, step) for change, step in own]
    if any(step is not None or queries.is_set_aside(state, key) for _, key, _, step in steps):
        with state.transaction():
            for _, key, name, step in sorted(steps):
                _release(state, key) if step is None else queries.put_set_aside(state, key, name, step)


def _release(state: ShipState, key: bytes) -> None:
    if not (_is_shore_behind(state) and queries.mark_collision_decided(state, key)):
        queries.delete_set_aside(state, key)


def forget_decided(state: ShipState) -> None:
    if not _is_shore_behind(state):
        queries.delete_decided_collisions(state)


def _is_shore_behind(state: ShipState) -> bool:
    return bool(rules_behind(state.get(Snapshots).loading, "shore"))

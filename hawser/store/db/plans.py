"""Loads assignments from PostgreSQL, and caches the plans that are built from them."""

from collections.abc import Collection

from hawser.core.rules.plan import Plan
from hawser.store.db import db_queries
from hawser.store.db.database import Session

_MAX_CACHED_PLANS = 20_000


class PlanCache:
    """A cache of plans by assignment id. An assignment never changes, so a cached plan is never out of date."""

    def __init__(self) -> None:
        self._plans: dict[int, Plan] = {}

    async def get(self, session: Session, identifiers: Collection[int]) -> dict[int, Plan]:
        """Returns the plans of these assignments, by id. An unknown id is left out."""
        if len(self._plans) > _MAX_CACHED_PLANS:
            self._plans.clear()
        plans = {identifier: self._plans[identifier] for identifier in identifiers if identifier in self._plans}
        if missing := [identifier for identifier in identifiers if identifier not in plans]:
            for assignment in await db_queries.assignments(session, missing):
                plans[assignment.id] = self._plans[assignment.id] = Plan(assignment)
        return plans

    async def running(self, session: Session, node: str) -> list[Plan]:
        """Returns a plan for each of the node's rules: of its active version, or else the newest that has not ended."""
        identifiers = await db_queries.running_assignment_ids(session, node)
        return list((await self.get(session, identifiers)).values())

    async def one(self, session: Session, identifier: int) -> Plan:
        return (await self.get(session, [identifier]))[identifier]

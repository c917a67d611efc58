"""A cache of the plans that the shore works from."""

from collections.abc import Collection

from hawser.core.rules.plan import Assignment, Plan
from hawser.store.db import db_queries
from hawser.store.db.database import Session

_MAX_CACHED_PLANS = 20_000


class Plans:
    """Assignments never change, so their plans can be kept."""

    def __init__(self) -> None:
        self._plans: dict[int, Plan] = {}

    async def get(self, session: Session, identifiers: Collection[int]) -> dict[int, Plan]:
        if len(self._plans) > _MAX_CACHED_PLANS:
            self._plans.clear()
        found = {identifier: self._plans[identifier] for identifier in identifiers if identifier in self._plans}
        if missing := [identifier for identifier in identifiers if identifier not in found]:
            for row in await db_queries.assignments(session, missing):
                found[row.id] = self._plans[row["id"]] = Plan(Assignment.model_validate(dict(row)))
        return found

    async def running(self, session: Session, node: str) -> list[Plan]:
        """Gives the version that the node runs of each of its rules."""
        identifiers = [row.id for row in await db_queries.running_assignment_ids(session, node)]
        return list((await self.get(session, identifiers)).values())

    async def one(self, session: Session, identifier: int) -> Plan:
        return (await self.get(session, [identifier]))[identifier]

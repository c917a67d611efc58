"""The activities of the Publication workflow."""

from collections import Counter

from temporalio import activity

from hawser.store.db.database import Database
from hawser.store.rules import assignments, rules
from workflows.signatures import COUNT_ANSWERS, OFFER, Answers

_MAX_INDEXED_RULES = 25


class Publishing:
    def __init__(self, database: Database) -> None:
        self._database = database

    @activity.defn(name=OFFER)
    async def offer(self, publication: int) -> list[str]:
        """Gives as many of its rules' names as a search attribute holds."""
        async with self._database.transaction() as session:
            if (found := await session.one("publication", publication)) is None:
                return []
            if not found["offered"]:
                await assignments.offer(session, ask_again=found["versions"])
                await session.run("mark_offered", publication)
        return list(found["versions"])[:_MAX_INDEXED_RULES]

    @activity.defn(name=COUNT_ANSWERS)
    async def count_answers(self, publication: int) -> Answers:
        async with self._database.session() as session:
            # A PostgreSQL that was restored may not have it.
            if not await session.one("publication", publication):
                return Answers(0, 0, 0)
            states = Counter(entry.state for entry in (await rules.publication(session, publication)).nodes)
            if not states["waiting"]:
                await session.run("mark_finished", publication)
        return Answers(states["active"], states["refused"], states["waiting"])

"""The activities of the Publication workflow."""

from collections import Counter

from activities.lifecycles.definitions import implements
from hawser.core.base.errors import NotFoundError
from hawser.store.db.database import Database
from hawser.store.rules import assignments, rule_queries, rules
from workflows.publication import (
    COUNT_ANSWERS,
    FINISH_PUBLICATION,
    OFFER_VERSIONS,
    READ_PUBLICATION,
    Answers,
    PublicationView,
)


class PublicationActivities:
    """Offers a publication's versions once, and counts the answers as often as it is asked."""

    def __init__(self, database: Database) -> None:
        self._database = database

    @implements(READ_PUBLICATION)
    async def read_publication(self, publication: int) -> PublicationView:
        async with self._database.session() as session:
            row = await rule_queries.publication(session, publication)
        if row is None:
            raise NotFoundError(f"There is no publication {publication}.")
        return PublicationView(list(row.versions), row.approver, row.created_at, row.offered)

    @implements(OFFER_VERSIONS)
    async def offer_versions(self, publication: int) -> None:
        async with self._database.transaction() as session:
            row = await rule_queries.publication(session, publication)
            if row and not row.offered:
                await assignments.offer(session, recheck_refused=row.versions)
                await rule_queries.mark_offered(session, publication)

    @implements(COUNT_ANSWERS)
    async def count_answers(self, publication: int) -> Answers:
        async with self._database.session() as session:
            states = Counter(entry.state for entry in (await rules.publication(session, publication)).nodes)
        return Answers(states["active"], states["refused"], states["waiting"])

    @implements(FINISH_PUBLICATION)
    async def finish_publication(self, publication: int) -> None:
        async with self._database.session() as session:
            await rule_queries.mark_finished(session, publication)

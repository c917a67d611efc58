"""Reads one rule's captured rows, many at a time, asking MySQL what only it knows about their text."""

from collections.abc import Sequence

from hawser.core.filters import Passing
from hawser.core.mapping import Mapper
from hawser.core.plan import Plan
from hawser.core.schema import Table
from hawser.core.values import Row
from hawser.site.debezium import RowDecoder, RowEvent
from hawser.site.mysql import MySQLPool
from hawser.site.text import passing_values, transcode


class Translator:
    """For one assignment and one shape of its source table."""

    def __init__(self, plan: Plan, source: Table) -> None:
        self.mapper = Mapper(plan, source)
        self._decoder = RowDecoder(self.mapper.source_columns)

    async def read(self, pool: MySQLPool, events: Sequence[RowEvent]) -> tuple[list[Row | None], Passing]:
        """Each event's row before and row after, in turn, and what MySQL says of them for the filter."""
        decode = self._decoder.decode
        rows = [decode(image) for event in events for image in (event.before, event.after)]
        for at, charset in self._decoder.foreign:
            if texts := {text for row in rows if row and isinstance(text := row[at], bytes)}:
                async with pool.connection() as mysql:
                    values = await transcode(mysql, charset, texts)
                rows = [
                    (*row[:at], values[text], *row[at + 1 :]) if row and isinstance(text := row[at], bytes) else row
                    for row in rows
                ]
        if not any(test.collated for test in self.mapper.filter.tests):
            return rows, {}
        async with pool.connection() as mysql:
            return rows, await passing_values(mysql, self.mapper.filter, [row for row in rows if row])

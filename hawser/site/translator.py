"""Reads one rule's captured rows, many at a time, asking MySQL what only it knows about their text."""

from collections.abc import Sequence
from typing import NamedTuple

from hawser.core.filters import Passing, Test
from hawser.core.mapping import Mapper
from hawser.core.values import Row
from hawser.site.debezium import RowDecoder, RowEvent
from hawser.site.mysql import MySQLPool
from hawser.site.text import identify, passing_values, transcode


class Reading(NamedTuple):
    images: list[tuple[Row | None, Row | None]]
    """Each event's row before and row after."""
    passing: Passing
    identities: dict[Row, bytes]
    """Of their keys, on a two-way rule."""


class Translator:
    """For one version of a rule and one shape of its source table."""

    def __init__(self, mapper: Mapper, tests: Sequence[Test]) -> None:
        self.mapper, self._tests = mapper, [test for test in tests if test.collated]
        self._decoder = RowDecoder(mapper.source_columns)

    async def read(self, pool: MySQLPool, events: Sequence[RowEvent]) -> Reading:
        decode, plan = self._decoder.decode, self.mapper.plan
        rows = [decode(image) for event in events for image in (event.before, event.after)]
        for at, charset in self._decoder.foreign:
            if texts := {text for row in rows if row and isinstance(text := row[at], bytes)}:
                async with pool.connection() as mysql:
                    values = await transcode(mysql, charset, texts)
                rows = [
                    (*row[:at], values[text], *row[at + 1 :]) if row and isinstance(text := row[at], bytes) else row
                    for row in rows
                ]
        images = list(zip(rows[::2], rows[1::2], strict=True))
        if not self._tests and not plan.rule.two_way:
            return Reading(images, {}, {})
        present = [row for row in rows if row]
        async with pool.connection() as mysql:
            identities = await identify(mysql, plan, map(self.mapper.key, present)) if plan.rule.two_way else {}
            return Reading(images, await passing_values(mysql, self._tests, present), identities)

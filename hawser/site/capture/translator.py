"""Reads one rule's captured rows, many at a time, asking MySQL what only it knows about their text."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from hawser.core.rows.changes import KEPT, Operation
from hawser.core.rows.schema import Table
from hawser.core.rows.values import Row
from hawser.core.rules.filters import Passing, Test
from hawser.core.rules.mapping import Draft, Mapper, Unavailable, operation_of
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End, Rule
from hawser.site.capture.debezium import Image, RowDecoder, RowEvent
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.text import identify, passing_values, transcode


class Reading(NamedTuple):
    images: list[tuple[Row | None, Row | None]]
    """Each event's row before and row after."""
    passing: Passing
    identities: dict[Row, bytes]
    """Of their keys, if the rule tracks its writes."""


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
        if not self._tests and not plan.tracks_writes:
            return Reading(images, {}, {})
        present = [row for row in rows if row]
        async with pool.connection() as mysql:
            identities = await identify(mysql, plan, map(self.mapper.key, present)) if plan.tracks_writes else {}
            return Reading(images, await passing_values(mysql, self._tests, present), identities)


class Keeper:
    """Reads only the keys of a blocked rule's changes, and of rows logged in part. One that it cannot read is empty."""

    def __init__(self, plan: Plan, table: Table, end: End) -> None:
        self._readers: tuple[Mapper, RowDecoder] | None = None
        bare = {
            "columns": plan.items[: plan.key_width],
            **dict.fromkeys(("filter", "business_time", "dataset_window", "expiry")),
        }
        rule = Rule.model_validate(plan.rule.model_dump() | bare)
        with suppress(KeyError, ValueError):
            mapper = Mapper(Plan(plan.assignment.model_copy(update={"rule": rule})), table, end)
            self._readers = None if table.outdated else (mapper, RowDecoder(mapper.source_columns))

    def _key(self, image: Image | None) -> Row | None:
        if image is None or self._readers is None:
            return None if image is None else ()
        mapper, decoder = self._readers
        row = decoder.decode(image) or ()
        foreign = any(isinstance(row[at], bytes) for at, _ in decoder.foreign)
        return () if foreign or None in row or Unavailable in map(type, row) else mapper.key(row)

    def drafts(self, event: RowEvent) -> Iterator[Draft]:
        old, new = self._key(event.before), self._key(event.after)
        if old is None or new is None or old == new:
            yield Draft(operation_of(event.before, event.after), old or new or (), fault=KEPT)
        else:
            yield Draft(Operation.DELETE, old, fault=KEPT)
            yield Draft(Operation.INSERT, new, fault=KEPT)


def edited_keys(plan: Plan, table: Table, end: End, events: Sequence[RowEvent]) -> set[Row]:
    """Gives the keys whose listed columns those writes on a one-way rule's target have changed.

    A key that cannot be read is empty, and stands for any. `table` may be out of date: no target's DDL is followed.
    """
    names = {name.lower() for item in plan.items if (name := item.name_on(end))}
    keeper, keys = Keeper(plan, table, end), set[Row]()
    for event in (each for each in events if each.may_change(names)):
        try:
            keys.update(draft.key for draft in keeper.drafts(event))
        except (TypeError, ValueError, AttributeError):
            keys.add(())
    return keys

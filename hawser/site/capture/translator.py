"""Decodes one rule's captured rows, many at a time, and asks MySQL to convert and compare their text."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from hawser.core.rows.changes import KEY_ONLY, Operation
from hawser.core.rows.schema import Column, Table
from hawser.core.rows.values import Row
from hawser.core.rules.filters import ColumnTest, PassingValues
from hawser.core.rules.mapping import ChangeDraft, Mapper, Unavailable, operation_of, selects
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End, Rule
from hawser.site.capture.debezium import Image, RowDecoder, RowEvent
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.text import identify, passing_values, transcode

_UNKNOWN_KEY: Row = ()
"""Stands for a key that cannot be read, and so could be any key."""


class DecodedRows(NamedTuple):
    """The decoded rows of some events, with what MySQL has said about their text."""

    mapper: Mapper
    """The mapper whose `source_columns` the rows have."""
    images: list[tuple[Row | None, Row | None]]
    """The row before and the row after each event."""
    passing: PassingValues
    """The values that pass each filter test that needs a collation."""
    identities: dict[Row, bytes]
    """The identity of each key, if the rule tracks its writes."""
    events: Sequence[RowEvent]

    def selected(self, index: int) -> tuple[bool, bool] | None:
        """Returns whether the plan's own node has the row before and after one event.

        Returns None if the event only carries the row along with a parent, and that does not concern this node.
        """
        mapper, event, (before, after) = self.mapper, self.events[index], self.images[index]
        was_in, is_in = selects(mapper.filter, before, self.passing), selects(mapper.filter, after, self.passing)
        if not event.scopes:
            return was_in, is_in
        chain = mapper.chain
        if chain.name not in event.scopes:
            return None if event.is_carried else (was_in, is_in)
        group = chain.group_name(mapper.plan.assignment.bindings)
        had_parent, has_parent = (group in scope for scope in event.scopes[chain.name])
        was_in, is_in = was_in and had_parent, is_in and has_parent
        return (was_in, is_in) if was_in or is_in or not event.is_carried else None


class EventDecoder:
    """Decodes the row events of one rule version, for one shape of its source table."""

    def __init__(self, mapper: Mapper, tests: Sequence[ColumnTest]) -> None:
        self.mapper = mapper
        self._tests = [test for test in tests if test.collated]
        self._decoder = RowDecoder(mapper.source_columns)

    async def read(self, pool: MySQLPool, events: Sequence[RowEvent]) -> DecodedRows:
        plan = self.mapper.plan
        rows = await _decode(pool, self._decoder, [image for event in events for image in (event.before, event.after)])
        images = list(zip(rows[::2], rows[1::2], strict=True))
        if not self._tests and not plan.tracks_writes:
            return DecodedRows(self.mapper, images, {}, {}, events)
        present = [row for row in rows if row]
        async with pool.connection() as mysql:
            identities = await identify(mysql, plan, map(self.mapper.key, present)) if plan.tracks_writes else {}
            passing = await passing_values(mysql, self._tests, present)
        return DecodedRows(self.mapper, images, passing, identities, events)


async def decode_images(pool: MySQLPool, columns: Sequence[Column], images: Sequence[Image | None]) -> list[Row | None]:
    """Returns those columns of each image as a row."""
    return await _decode(pool, RowDecoder(columns), images)


async def _decode(pool: MySQLPool, decoder: RowDecoder, images: Sequence[Image | None]) -> list[Row | None]:
    rows = list(map(decoder.decode, images))
    for position, charset in decoder.non_utf8:
        rows = await _transcode_column(pool, rows, position, charset)
    return rows


async def _transcode_column(pool: MySQLPool, rows: list[Row | None], position: int, charset: str) -> list[Row | None]:
    """Returns the rows with one column's bytes converted from `charset` by MySQL."""
    if not (texts := {text for row in rows if row and isinstance(text := row[position], bytes)}):
        return rows
    async with pool.connection() as mysql:
        values = await transcode(mysql, charset, texts)
    return [
        (*row[:position], values[text], *row[position + 1 :])
        if row and isinstance(text := row[position], bytes)
        else row
        for row in rows
    ]


class KeyReader:
    """Reads only the keys of row events: for a rule that is blocked, and for rows that were logged in part."""

    def __init__(self, plan: Plan, table: Table, end: End) -> None:
        self._readers: tuple[Mapper, RowDecoder] | None = None
        key_only = {
            "columns": plan.column_rules[: plan.key_width],
            **dict.fromkeys(("filter", "follows", "business_time", "dataset_window", "expiry")),
        }
        rule = Rule.model_validate(plan.rule.model_dump() | key_only)
        with suppress(KeyError, ValueError):
            mapper = Mapper(Plan(plan.assignment.model_copy(update={"rule": rule})), table, end)
            self._readers = None if table.outdated else (mapper, RowDecoder(mapper.source_columns))

    def _key(self, image: Image | None) -> Row | None:
        if image is None:
            return None
        if self._readers is None:
            return _UNKNOWN_KEY
        mapper, decoder = self._readers
        row = decoder.decode(image) or ()
        needs_transcoding = any(isinstance(row[position], bytes) for position, _ in decoder.non_utf8)
        return _UNKNOWN_KEY if needs_transcoding or None in row or Unavailable in map(type, row) else mapper.key(row)

    def drafts(self, event: RowEvent) -> Iterator[ChangeDraft]:
        """Yields changes that have only a key. A catch-up sends their rows later."""
        old, new = self._key(event.before), self._key(event.after)
        if old is None or new is None or old == new:
            yield ChangeDraft(operation_of(event.before, event.after), old or new or _UNKNOWN_KEY, fault=KEY_ONLY)
        else:
            yield ChangeDraft(Operation.DELETE, old, fault=KEY_ONLY)
            yield ChangeDraft(Operation.INSERT, new, fault=KEY_ONLY)


def edited_keys(plan: Plan, table: Table, end: End, events: Sequence[RowEvent]) -> set[Row]:
    """Returns the keys whose listed columns the events may have changed, on the target of a one-way rule.

    The empty key stands for any key. `table` may be out of date, because intake does not follow the DDL of a target.
    """
    names = {name.lower() for item in plan.column_rules if (name := item.name_on(end))}
    key_reader = KeyReader(plan, table, end)
    keys: set[Row] = set()
    for event in events:
        if not event.may_change(names):
            continue
        try:
            keys.update(draft.key for draft in key_reader.drafts(event))
        except (TypeError, ValueError, AttributeError):
            keys.add(_UNKNOWN_KEY)
    return keys

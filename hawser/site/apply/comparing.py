"""Answers a chunk on the target: compares its digests, writes its rows, or trims the dataset window.

This runs inside the applier's transaction, at the chunk's place in the stream. So the target has applied exactly the
changes that the chunk reflects.
"""

import time
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace

from hawser.core.base.errors import RowFaultError
from hawser.core.messages.chunks import (
    BLOCK_ROWS,
    COLUMN_DIGEST_BYTES,
    Block,
    Chunk,
    Comparison,
    Detail,
    Difference,
    KeyRange,
    Mismatch,
    Mode,
    TargetValues,
    UnequalBlock,
    column_digests,
    digest_as_int,
)
from hawser.core.rows.changes import MAX_CHANGE_BYTES
from hawser.core.rows.schema import ForeignKey
from hawser.core.rows.values import Row
from hawser.core.rules.dataset import Bounds
from hawser.core.rules.mapping import value_bytes
from hawser.core.rules.plan import Plan
from hawser.site.apply.broken_keys import explain_failed_deletes, missing_parent
from hawser.site.apply.filling import write_chunk_rows
from hawser.site.apply.missing_parents import may_lack_parent
from hawser.site.apply.peer_state import PeerStateCache
from hawser.site.apply.retention import retained_parents
from hawser.site.mysql.catalog import orphan_conditions
from hawser.site.mysql.connection import FOREIGN_KEY_ERRORS, MySQLError
from hawser.site.mysql.paging import PAGE_ROWS
from hawser.site.mysql.shapes import TableBinder
from hawser.site.mysql.statements import TargetTable
from hawser.site.mysql.text import other_spellings

_MAX_LISTED = 2000
_MAX_TRIMMED = 10_000
_MAX_REASON_CHARS = 1000
_MAX_VALUE_BYTES = 4 << 20


class ChunkComparer:
    """Answers one chunk. It trusts nothing in the chunk."""

    def __init__(self, shapes: TableBinder, target: TargetTable, chunk: Chunk, seen: int, peer: PeerStateCache) -> None:
        self._shapes, self._mysql = shapes, shapes.mysql
        self._target, self._chunk, self._seen, self._peer = target, chunk, seen, peer
        self._plan, self._width = target.plan, target.plan.key_width
        self._skip = set(chunk.skipped_keys)
        self._listed_keys: set[Row] = set()
        """The target's keys that the search for extra rows has come across."""

    async def compare(self) -> Comparison:
        """Does what the chunk's mode asks for, and returns the comparison. Raises if the chunk is malformed."""
        chunk = self._chunk
        if chunk.coverage.failure:
            return Comparison(chunk.coverage)
        self._validate()
        if chunk.mode == Mode.TRIM:
            return await self._trim()
        if chunk.mode == Mode.ORPHANS:
            return await self._orphans()
        if chunk.mode in (Mode.CHECK, Mode.REPAIR):
            return await self._check_keys()
        if chunk.mode == Mode.ROWS:
            return await self._load_rows()
        return await self._compare_blocks() if chunk.block_rows > 1 else await self._compare_rows()

    def _validate(self) -> None:
        chunk, target = self._chunk, self._target
        ends = (end for block in chunk.blocks for end in block.span if end is not None)
        if not (
            0 < len(chunk.key_order) == len(set(chunk.key_order).intersection(target.key_positions))
            and len(chunk.keys) == len(chunk.digests)
            and all(target.detector.accepts_key(chunk.key_order, end) for end in ends)
        ):
            raise RowFaultError("the chunk does not have the rule's key")
        if chunk.window and not target.detector.accepts(self._plan.window_position, chunk.window[:2]):
            raise RowFaultError("the chunk does not have the rule's dataset window")

    async def _check_keys(self) -> Comparison:
        """Reports which of the chunk's keys differ, in as much detail as the chunk asks for."""
        chunk = self._chunk
        differences, spellings = await self._differences()
        details, unfinished = await self._details(differences, spellings) if chunk.detail else ((), ())
        to_repair = [difference.key for difference in differences] if chunk.detail == Detail.VALUES else []
        edited = await self._peer.edited_on_target(self._plan, to_repair)
        return Comparison(
            chunk.coverage, differences=differences, target_values=details, suspects=unfinished, edited=edited
        )

    async def _load_rows(self) -> Comparison:
        """Writes the chunk's rows. The suspects are its faulty rows, the rows not made equal, and the extra rows."""
        chunk = self._chunk
        source_keys = {*chunk.keys, *zip(*chunk.values[: self._width], strict=False)}
        extras, unlisted = await self._extras(source_keys)
        present = self._listed_keys if chunk.extras and not unlisted else None
        result = await write_chunk_rows(self._mysql, self._target, chunk, self._seen, self._peer, present)
        suspects = (*chunk.keys, *result.suspects, *extras)
        return Comparison(
            chunk.coverage,
            rows=len(source_keys),
            written=result.written,
            suspects=suspects,
            unfinished_spans=unlisted,
            broken_key=(result.broken_key or "")[:_MAX_REASON_CHARS],
            altered=(result.altered or "")[:_MAX_REASON_CHARS],
        )

    async def _compare_rows(self) -> Comparison:
        """Compares a digest for each row. The suspects are the rows that differ, and the extra rows."""
        chunk = self._chunk
        extras, unlisted = await self._extras(set(chunk.keys))
        digests = await self._digests()
        unequal = (key for key, digest in zip(chunk.keys, chunk.digests, strict=True) if digests.get(key) != digest)
        return Comparison(chunk.coverage, rows=len(chunk.keys), suspects=(*unequal, *extras), unfinished_spans=unlisted)

    async def _pages(self, span: KeyRange, expected: int) -> AsyncGenerator[list[Row], None]:
        """Yields the target's rows in a key range page by page, without those that the chunk says to skip."""
        inside = [self._target.window_condition(Bounds(*self._chunk.window))] if self._chunk.window else []
        pager = self._target.pager(self._chunk.key_order, *inside)
        async for page, _ in pager.pages(self._mysql, span, min(PAGE_ROWS, expected) + 1):
            rows = await self._compared_rows(self._target.to_plan_rows(page))
            yield [row for row in rows if row[: self._width] not in self._skip] if self._skip else rows

    async def _compared_rows(self, rows: list[Row]) -> list[Row]:
        """Returns the rows in the scope, and those that a ship has below a retained parent without retaining them.

        After a gap, a parent may leave a ship before a comparison has found that its descendants must leave too.
        """
        target, store = self._target, self._peer.retained_rows
        inside = await target.rows_in_scope(self._mysql, rows)
        if not (store and target.parent_tables and len(inside) < len(rows)):
            return inside
        parents = await retained_parents(self._shapes, self._plan, store, await self._peer.running_plans())
        below = await target.keys_below(self._mysql, rows, parents)
        keys = {row[: self._width] for row in inside}
        keys.update(key for key in below if not self._peer.is_retained(self._plan, key))
        return [row for row in rows if row[: self._width] in keys]

    async def _compare_blocks(self) -> Comparison:
        """Compares the row count and digest of each block. Also reports if the target is almost empty after them."""
        chunk = self._chunk
        equal, unequal = 0, []
        for block in chunk.blocks:
            count, digest = (0, 0) if block.digest is None else await self._block_digest(block)
            if (count, digest) == (block.rows, block.digest):
                equal += block.rows
            else:
                unequal.append(UnequalBlock(block.span, block.rows, count))
        ahead = KeyRange(chunk.blocks[-1].span.through) if chunk.blocks and chunk.block_rows == BLOCK_ROWS else None
        is_bare = (
            ahead is not None
            and await self._target.pager(chunk.key_order).count(self._mysql, ahead, BLOCK_ROWS) < BLOCK_ROWS
        )
        rows = sum(block.rows for block in chunk.blocks)
        return Comparison(chunk.coverage, equal, rows=rows, unequal=tuple(unequal), target_nearly_empty=is_bare)

    async def _block_digest(self, block: Block) -> tuple[int, int]:
        """Returns the count and digest of the target's rows in a block. It stops once it has more than the source."""
        count = digest = 0
        async with aclosing(self._pages(block.span, block.rows)) as pages:
            async for rows in pages:
                count += len(rows)
                if count > block.rows:
                    break
                for row in rows:
                    digest ^= digest_as_int(self._plan.digest(row))
        return count, digest

    async def _extras(self, source_keys: Collection[Row]) -> tuple[list[Row], tuple[KeyRange, ...]]:
        """Returns the keys in the chunk's ranges that only the target has, and the ranges that it did not get to."""
        extras: list[Row] = []
        spans = [block.span for block in self._chunk.blocks if self._chunk.extras]
        for index, span in enumerate(spans):
            async with aclosing(self._pages(span, PAGE_ROWS)) as pages:
                async for rows in pages:
                    keys = [row[: self._width] for row in rows]
                    self._listed_keys.update(keys)
                    extras += [key for key in keys if key not in source_keys]
                    if len(extras) >= _MAX_LISTED:
                        resume = tuple(rows[-1][part] for part in self._chunk.key_order)
                        return extras, (span._replace(after=resume), *spans[index + 1 :])
        return extras, ()

    async def _digests(self) -> dict[Row, bytes]:
        """Returns the digests of the target's rows with the chunk's keys, by the target's own spelling of each key."""
        target, width = self._target, self._width
        source_digests = {
            key: digest
            for key, digest in zip(self._chunk.keys, self._chunk.digests, strict=True)
            if target.detector.accepts_key(range(width), key)
        }
        digests: dict[Row, bytes] = {}
        sort_keys = [tuple(key[position] for position in target.key_positions) for key in source_digests]
        async for _, page in target.pager().lookups(self._mysql, sort_keys):
            rows = target.to_plan_rows(page)
            # A ship may have retained the parent of a row that should have left before it.
            covered = target.rows_in_filter if target.end == "ship" else target.rows_in_scope
            in_scope = set(await covered(self._mysql, rows))
            # A ship trusts the shore that a key is in its scope, as its applier does.
            digests |= {
                row[:width]: self._plan.digest(row)
                for row in rows
                if row in in_scope or (target.end == "ship" and source_digests.get(row[:width]) is not None)
            }
        return digests

    async def _differences(self) -> tuple[tuple[Difference, ...], dict[Row, Row]]:
        """Returns the differences, and the target's spelling of each key that it spells differently."""
        chunk = self._chunk
        digests = await self._digests()
        spellings = await other_spellings(self._mysql, self._plan, chunk.keys, digests)
        differences = []
        for key, digest in zip(chunk.keys, chunk.digests, strict=True):
            baseline = digests.get(spellings.get(key, key))
            is_retained = digest is None and self._peer.is_retained(self._plan, spellings.get(key, key))
            if baseline != digest and len(key) == self._width and not is_retained:
                mismatch = Mismatch.EXTRA if digest is None else Mismatch.DIFFERENT if baseline else Mismatch.MISSING
                differences.append(Difference(key, int(mismatch), baseline))
        # A write of this end that the source had not seen is still on its way there, so it is no difference.
        unseen = await self._peer.written_since(self._plan, [difference.key for difference in differences], self._seen)
        if unseen and chunk.detail == Detail.VALUES:
            # A write to a row that has left a ship's scope is never sent. Its conflict needs the ship's row.
            unseen -= await self._peer.keys_in_conflict(self._plan, unseen)
        return tuple(difference for difference in differences if difference.key not in unseen), spellings

    async def _details(
        self, differences: Sequence[Difference], spellings: Mapping[Row, Row]
    ) -> tuple[tuple[TargetValues, ...], tuple[Row, ...]]:
        """Returns the columns in which the rows differ, and the keys that did not fit and must be checked again."""
        chunk, target = self._chunk, self._target
        source_digests = dict(zip(chunk.keys, chunk.column_digests, strict=False))
        remaining = {spellings.get(item.key, item.key): item for item in differences if item.baseline}
        sort_keys = [tuple(key[position] for position in target.key_positions) for key in remaining]
        details: list[TargetValues] = []
        free_bytes = _MAX_VALUE_BYTES
        async for _, page in target.pager().lookups(self._mysql, sort_keys):
            for row in target.to_plan_rows(page):
                if free_bytes <= 0:
                    return tuple(details), tuple(item.key for item in remaining.values())
                item = remaining.pop(row[: self._width], None)
                # A row that has changed since it was compared is not repaired, so none of its values is replaced.
                if item and item.baseline == self._plan.digest(row):
                    digests = source_digests.get(item.key, b"")
                    details.append(_differing_columns(self._plan, item.key, row, digests, chunk.detail))
                    free_bytes -= sum(map(value_bytes, details[-1].values or ()))
        return tuple(details), ()

    async def _trim(self) -> Comparison:
        """Deletes the rows that are outside the dataset window by the clocks of both ends."""
        target, chunk = self._target, self._chunk
        window = self._plan.window(time.time())
        if not (window and chunk.window and self._plan.trims and len(chunk.blocks) == 1):
            raise RowFaultError("the rule does not delete the rows outside its dataset window")
        outside = f"{target.window_condition(window.joined(Bounds(*chunk.window)))} IS NOT TRUE"
        read = deleted = 0
        async with aclosing(target.pager(chunk.key_order, outside).pages(self._mysql, chunk.blocks[0].span)) as pages:
            async for page, is_last in pages:
                rows = target.to_plan_rows(page)
                if keys := [row[: self._width] for row in await target.rows_in_scope(self._mysql, rows)]:
                    await self._delete(keys, outside)
                read += len(rows)
                deleted += len(keys)
                if read >= _MAX_TRIMMED and not is_last:
                    remainder = KeyRange(tuple(rows[-1][part] for part in chunk.key_order))
                    return Comparison(chunk.coverage, written=deleted, unfinished_spans=(remainder,))
        return Comparison(chunk.coverage, written=deleted)

    async def _delete(self, keys: list[Row], condition: str) -> None:
        try:
            await self._mysql.rows(self._target.delete(keys, condition))
        except MySQLError as error:
            if error.code not in FOREIGN_KEY_ERRORS:
                raise
            raise RowFaultError(await explain_failed_deletes(self._shapes, self._target, error, keys)) from None

    async def _orphans(self) -> Comparison:
        """Reports up to a page of rows whose parents are missing as suspects, and the foreign key of the first."""
        target = self._target
        running = await self._peer.running_plans()
        needed = tuple(key for key in target.table.foreign_keys if _needs_parent(target, key, running))
        if not (conditions := list(orphan_conditions(replace(target.table, foreign_keys=needed)))):
            return Comparison(self._chunk.coverage)
        pager = target.pager(orphans=True)
        stored = await pager.first(self._mysql, KeyRange(), f"({' OR '.join(conditions)})", limit=PAGE_ROWS)
        rows = await target.rows_in_scope(self._mysql, target.to_plan_rows(stored))
        rows = [row for row in rows if not self._peer.is_retained(self._plan, row[: self._width])]
        broken_key = await missing_parent(self._mysql, target, rows[0]) if rows else None
        keys = tuple(row[: self._width] for row in rows)
        return Comparison(self._chunk.coverage, suspects=keys, broken_key=(broken_key or "")[:_MAX_REASON_CHARS])


def _needs_parent(target: TargetTable, key: ForeignKey, running: Sequence[Plan]) -> bool:
    """Returns whether a row that lacks this parent is an orphan. A cascade may have deleted the source's row."""
    is_doubtful = key.on_delete == "CASCADE" and not target.plan.rule.only_refers_by(key.columns, target.end)
    return is_doubtful or not may_lack_parent(target, key, running)


def _differing_columns(plan: Plan, key: Row, row: Row, source_digests: bytes, detail: int) -> TargetValues:
    """Returns the columns of a row whose digests differ from the source's, with their values if those are wanted."""
    columns = tuple(
        position
        for position, digest in enumerate(column_digests(plan, row))
        if not source_digests.startswith(digest, position * COLUMN_DIGEST_BYTES)
    )
    values = tuple(row[position] for position in columns)
    fits = sum(map(value_bytes, values)) <= MAX_CHANGE_BYTES
    return TargetValues(key, columns, values if detail == Detail.VALUES and fits else None)

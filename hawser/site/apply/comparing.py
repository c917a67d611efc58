"""A target's answer to a chunk, made inside the applier's transaction at the chunk's place in the stream."""

import time
from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from contextlib import aclosing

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
    Unequal,
    column_digests,
    fold,
)
from hawser.core.rows.changes import MAX_CHANGE_BYTES
from hawser.core.rows.values import Row
from hawser.core.rules.dataset import Bounds
from hawser.core.rules.mapping import value_bytes
from hawser.core.rules.plan import Plan
from hawser.site.apply.filling import fill
from hawser.site.apply.peer_state import PeerStateCache
from hawser.site.mysql.catalog import orphan_conditions
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.paging import PAGE_ROWS
from hawser.site.mysql.statements import Target
from hawser.site.mysql.text import respelled

_MAX_LISTED = 2000
_MAX_TRIMMED = 10_000
_MAX_HELD_BYTES = 4 << 20


class Comparer:
    """For one chunk. It trusts nothing in it."""

    def __init__(self, mysql: MySQL, target: Target, chunk: Chunk, seen: int, memory: PeerStateCache) -> None:
        self._mysql, self._target, self._chunk, self._seen, self._memory = mysql, target, chunk, seen, memory
        self._plan, self._width, self._skip = target.plan, target.plan.key_width, set(chunk.skip)
        self._met: set[Row] = set()
        """The keys that the search for extras came across."""

    async def compare(self) -> Comparison:
        chunk, empty = self._chunk, Comparison(self._chunk.coverage)
        if chunk.coverage.failure:
            return empty
        ends = (end for block in chunk.blocks for end in block.span if end is not None)
        if not (
            0 < len(chunk.order) == len(set(chunk.order).intersection(self._target.key_positions))
            and len(chunk.keys) == len(chunk.digests)
            and all(self._target.detector.accepts_key(chunk.order, end) for end in ends)
        ):
            raise RowFaultError("the chunk does not have the rule's key")
        if chunk.window and not self._target.detector.accepts(self._plan.window_position, chunk.window[:2]):
            raise RowFaultError("the chunk does not have the rule's dataset window")
        if chunk.mode == Mode.TRIM:
            return await self._trim()
        if chunk.mode == Mode.LINKS:
            return empty._replace(suspects=await self._orphans())
        if chunk.mode in (Mode.CHECK, Mode.REPAIR):
            differences, spellings = await self._check()
            details, left = await self._details(differences, spellings) if chunk.detail else ((), ())
            to_mend = [each.key for each in differences] if chunk.detail == Detail.VALUES else []
            edited = await self._memory.edited(self._plan, to_mend)
            return empty._replace(differences=differences, held=details, suspects=left, edited=edited)
        if chunk.mode == Mode.ROWS:
            known = {*chunk.keys, *zip(*chunk.values[: self._width], strict=False)}
            extras, unlisted = await self._extras(known)
            present = self._met if chunk.extras and not unlisted else None
            written, suspects = await fill(self._mysql, self._target, chunk, self._seen, self._memory, present)
            suspects = (*chunk.keys, *suspects, *extras)
            return empty._replace(rows=len(known), written=written, suspects=suspects, unlisted=unlisted)
        if chunk.step > 1:
            return await self._survey()
        extras, unlisted = await self._extras(set(chunk.keys))
        held = await self._digests()
        suspects = tuple(key for key, digest in zip(chunk.keys, chunk.digests, strict=True) if held.get(key) != digest)
        return empty._replace(rows=len(chunk.keys), suspects=(*suspects, *extras), unlisted=unlisted)

    async def _rows(self, span: KeyRange, expected: int) -> AsyncGenerator[list[Row], None]:
        inside = [self._target.within(Bounds(*self._chunk.window))] if self._chunk.window else []
        pager = self._target.pager(self._chunk.order, *inside)
        async for page, _ in pager.pages(self._mysql, span, min(PAGE_ROWS, expected) + 1):
            rows = await self._target.within_scope(self._mysql, self._target.in_plans_terms(page))
            yield [row for row in rows if row[: self._width] not in self._skip] if self._skip else rows

    async def _survey(self) -> Comparison:
        chunk, equal, unequal = self._chunk, 0, []
        for block in chunk.blocks:
            held, digest = (0, 0) if block.digest is None else await self._sum(block)
            if (held, digest) == (block.rows, block.digest):
                equal += block.rows
            else:
                unequal.append(Unequal(block.span, block.rows, held))
        ahead = KeyRange(chunk.blocks[-1].span.through) if chunk.blocks and chunk.step == BLOCK_ROWS else None
        bare = (
            ahead is not None
            and await self._target.pager(chunk.order).count(self._mysql, ahead, BLOCK_ROWS) < BLOCK_ROWS
        )
        rows = sum(block.rows for block in chunk.blocks)
        return Comparison(chunk.coverage, equal, rows=rows, unequal=tuple(unequal), bare=bare)

    async def _sum(self, block: Block) -> tuple[int, int]:
        held = digest = 0
        async with aclosing(self._rows(block.span, block.rows)) as pages:
            async for rows in pages:
                held += len(rows)
                if held > block.rows:
                    break
                for row in rows:
                    digest ^= fold(self._plan.digest(row))
        return held, digest

    async def _extras(self, known: Collection[Row]) -> tuple[list[Row], tuple[KeyRange, ...]]:
        """The target's keys in the chunk's spans that are not known, and the spans that it did not get to."""
        extras: list[Row] = []
        spans = [block.span for block in self._chunk.blocks if self._chunk.extras]
        for at, span in enumerate(spans):
            async with aclosing(self._rows(span, PAGE_ROWS)) as pages:
                async for rows in pages:
                    self._met.update(keys := [row[: self._width] for row in rows])
                    extras += [key for key in keys if key not in known]
                    if len(extras) >= _MAX_LISTED:
                        resume = tuple(rows[-1][part] for part in self._chunk.order)
                        return extras, (span._replace(after=resume), *spans[at + 1 :])
        return extras, ()

    async def _digests(self) -> dict[Row, bytes]:
        """Of the target's rows with the chunk's keys, as it spells them."""
        target, held = self._target, dict[Row, bytes]()
        positions, whole = target.key_positions, range(self._width)
        wanted = {
            key: digest
            for key, digest in zip(self._chunk.keys, self._chunk.digests, strict=True)
            if target.detector.accepts_key(whole, key)
        }
        async for _, page in target.pager().lookups(
            self._mysql, [tuple(key[at] for at in positions) for key in wanted]
        ):
            rows = target.in_plans_terms(page)
            own = set(await target.within_scope(self._mysql, rows))
            # A ship takes the shore's word that a key is its own, as its applier does.
            held |= {
                row[: self._width]: self._plan.digest(row)
                for row in rows
                if row in own or (target.end == "ship" and wanted.get(row[: self._width]) is not None)
            }
        return held

    async def _check(self) -> tuple[tuple[Difference, ...], dict[Row, Row]]:
        """Also gives the target's spelling of each key that it spells otherwise."""
        chunk, held, differences = self._chunk, await self._digests(), []
        spellings = await respelled(self._mysql, self._plan, chunk.keys, held)
        for key, digest in zip(chunk.keys, chunk.digests, strict=True):
            if (baseline := held.get(spellings.get(key, key))) != digest and len(key) == self._width:
                mismatch = Mismatch.EXTRA if digest is None else Mismatch.DIFFERENT if baseline else Mismatch.MISSING
                differences.append(Difference(key, int(mismatch), baseline))
        # A write of this end that the source had not seen is still on its way there.
        unseen = await self._memory.written_since(self._plan, [each.key for each in differences], self._seen)
        if unseen and chunk.detail == Detail.VALUES:
            # A write to a row that has left a ship's scope is never sent. Its conflict needs the ship's row.
            unseen -= await self._memory.in_conflict(self._plan, unseen)
        return tuple(each for each in differences if each.key not in unseen), spellings

    async def _details(
        self, differences: Sequence[Difference], spellings: Mapping[Row, Row]
    ) -> tuple[tuple[TargetValues, ...], tuple[Row, ...]]:
        """Says where the rows differ. Also gives the keys that one comparison has no room for, to be checked again."""
        chunk, target, found, room = self._chunk, self._target, list[TargetValues](), _MAX_HELD_BYTES
        theirs = dict(zip(chunk.keys, chunk.column_digests, strict=False))
        left = {spellings.get(each.key, each.key): each for each in differences if each.baseline}
        bounds = [tuple(key[at] for at in target.key_positions) for key in left]
        async for _, page in target.pager().lookups(self._mysql, bounds):
            for row in target.in_plans_terms(page):
                if room <= 0:
                    return tuple(found), tuple(each.key for each in left.values())
                # A row that has changed since it was compared is not repaired, so nothing of it is replaced.
                if (each := left.pop(row[: self._width], None)) and each.baseline == self._plan.digest(row):
                    found.append(_held(self._plan, each.key, row, theirs.get(each.key, b""), chunk.detail))
                    room -= sum(map(value_bytes, found[-1].values or ()))
        return tuple(found), ()

    async def _trim(self) -> Comparison:
        """Only what is outside by both ends' clocks."""
        target, chunk, own = self._target, self._chunk, self._plan.window(time.time())
        if not (own and chunk.window and self._plan.trims and len(chunk.blocks) == 1):
            raise RowFaultError("the rule does not delete the rows outside its dataset window")
        outside = f"{target.within(own.joined(Bounds(*chunk.window)))} IS NOT TRUE"
        read = deleted = 0
        async with aclosing(target.pager(chunk.order, outside).pages(self._mysql, chunk.blocks[0].span)) as pages:
            async for page, last in pages:
                rows = target.in_plans_terms(page)
                if keys := [row[: self._width] for row in await target.within_scope(self._mysql, rows)]:
                    await self._mysql.rows(target.delete(keys, outside))
                read, deleted = read + len(rows), deleted + len(keys)
                if read >= _MAX_TRIMMED and not last:
                    rest = KeyRange(tuple(rows[-1][part] for part in chunk.order))
                    return Comparison(chunk.coverage, written=deleted, unlisted=(rest,))
        return Comparison(chunk.coverage, written=deleted)

    async def _orphans(self) -> tuple[Row, ...]:
        target = self._target
        if not (conditions := list(orphan_conditions(target.table))):
            return ()
        found = await target.pager().first(self._mysql, KeyRange(), f"({' OR '.join(conditions)})", limit=PAGE_ROWS)
        return tuple(row[: self._width] for row in await target.within_scope(self._mysql, target.in_plans_terms(found)))


def _held(plan: Plan, key: Row, row: Row, theirs: bytes, detail: int) -> TargetValues:
    columns = tuple(
        at for at, own in enumerate(column_digests(plan, row)) if not theirs.startswith(own, at * COLUMN_DIGEST_BYTES)
    )
    values = tuple(row[at] for at in columns)
    can_travel = sum(map(value_bytes, values)) <= MAX_CHANGE_BYTES
    return TargetValues(key, columns, values if detail == Detail.VALUES and can_travel else None)

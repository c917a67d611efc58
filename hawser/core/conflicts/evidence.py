"""What the shore knows of both sides of a conflict. Each step says whether it brought something new."""

from enum import StrEnum
from typing import Any, NamedTuple, Self, TypeVar

from hawser.core.base.formats import RecordFormat, from_fields
from hawser.core.rows.values import Row
from hawser.core.rules.conversion import convert
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End

_FORMAT = RecordFormat("A conflict's evidence", 1)
_Part = TypeVar("_Part", bound=NamedTuple)


class Version(NamedTuple):
    """One form of the row. `row` is None where there is no row."""

    row: Row | None
    writer: str
    written_ms: int | None = None
    seq: int = 0
    """Of the write, among its end's changes. 0 if it is not known."""


class Postponed(NamedTuple):
    """A change that clashed with nothing in its own row, but could not be applied because of another row."""

    end: End
    baseline: bytes | None
    duplicate: bool = False
    """The other row has the same unique key. Otherwise a foreign key ties the two."""
    parents: tuple[bytes, ...] = ()
    """The identities of the shore's rows that it refers to."""
    has_parents: bool = False
    """The shore has each row that it refers to, so only a conflict over one of those can be in its way."""
    ship_seq: int | None = None
    """Of the ship's change, or of its report that it has set the shore's aside."""


class Rival(NamedTuple):
    """The shore's row that has another primary key than the ship's, and the same unique key."""

    key: Row
    identity: bytes


class Edit(NamedTuple):
    """Changes of the ship that the shore has not applied, each made on the result of the one before."""

    assignment: int
    """Its rows have that version's columns."""
    baseline: bytes | None
    seen: int
    """Both are those of the first change."""
    first: Row | None
    last: Row | None
    """The results of the first change and of the last."""
    changed: tuple[int, ...] = ()
    """The columns that the changes after the first have changed."""
    decided: bool = False
    """A verdict rests on it, so it takes no further change."""
    counted: bool = False
    """A verdict has applied it on the shore, so its last row is the ancestor of the ship's later changes."""


class Ancestry(NamedTuple):
    """The last row that both ends had, and what each has made of it."""

    row: Row
    ship: Row | None
    shore: Row | None
    ship_changed: tuple[int, ...]
    shore_changed: tuple[int, ...]
    """Both include a column that was changed and then changed back."""


class Unseen(StrEnum):
    """Whose row may hold writes that no capture has reported."""

    SHIP = "ship"
    SHORE = "shore"
    UNKNOWN = "unknown"
    """Both may, or one may have gone back in time. Nothing shows which row both ends last had."""


class Evidence(NamedTuple):
    ship: Version | None = None
    """The ship's row. None while it is being fetched."""
    shore: Version | None = None
    """The shore's row. None until it has been read."""
    ship_refused: Version | None = None
    shore_refused: Version | None = None
    """Each end's latest result that the other refused. It may be in neither table any more."""
    ship_seq: int = 0
    shore_seq: int = 0
    """The evidence covers each end's writes up to these."""
    two_inserts: bool = False
    foreign_row: bool = False
    """The shore's row is outside the ship's scope, so the ship must learn nothing of it."""
    obstacle: str | None = None
    """Why no strategy may decide."""
    postponed: Postponed | None = None
    edits: tuple[Edit, ...] = ()
    ancestry: Ancestry | None = None
    rival: Rival | None = None
    cause: str | None = None
    """Why a change was set aside, if the two rows do not show that."""
    superseded_rows: tuple[Row, ...] = ()
    """Both ends' rows before the last verdict that the shore applied. The ship may still have either, and edit it."""
    deleted_on: tuple[End, ...] = ()
    """The ends whose delete was set aside. Their cascades have run, also if they have inserted the key again."""
    earlier_rows: tuple[Row, ...] = ()
    """What the ship had written before a cascade removed its row. Neither end has these any more."""
    unseen: str | None = None
    """An `Unseen`, after a gap or a restore. No strategy decides a clash then."""
    unmatched: bool = False
    """It was opened after a gap, and no change shows that the two rows began as one."""

    @property
    def two_records(self) -> bool:
        """Whether the ends may each have a record of their own under the key.

        That is so if both have inserted it, or one has deleted it and has a row again. A postponed insert may be the
        only one. After a gap, the inserts may not have been seen.
        """
        if self.unmatched and not self.ancestry and (self.shore is None or self.shore.row):
            return True
        has_row = {end: bool(it and it.row) for end, it in (("ship", self.ship_refused), ("shore", self.shore))}
        if any(has_row[end] for end in self.deleted_on):
            return True
        return self.two_inserts and (not self.postponed or has_row["shore" if self.postponed.end == "ship" else "ship"])

    def side(self, plan: Plan, end: End) -> Version | None:
        """What that end last wrote. This is its row, unless a change of the other end has overwritten that."""
        if end == "shore":
            if (
                self.shore
                and self.shore_refused
                and self.shore_refused.seq == self.shore.seq
                and self._was_overwritten(plan)
            ):
                return self.shore._replace(row=self.shore_refused.row)
            return self.shore
        shores = {plan.baseline(version.row) for version in (self.shore, self.shore_refused) if version}
        overwritten = self.ship and self.ship_refused and plan.baseline(self.ship.row) in shores
        return self.ship_refused if overwritten else self.ship

    def _was_overwritten(self, plan: Plan) -> bool:
        """Whether the shore's row is one that the ship gave it. A move or a cascade changes it with no command too."""
        ship, row = self.ship and self.ship.row, self.shore and self.shore.row
        if row is None:
            # A ship that has only postponed the command had not deleted the row.
            only_postponed = self.postponed and self.postponed.end == "shore"
            return not (ship or (self.ship_refused and self.ship_refused.row) or only_postponed)
        return not self.foreign_row and plan.baseline(row) in {
            plan.baseline(ship),
            *(it.baseline for it in self.edits[:1]),
        }

    def all_equal(self, plan: Plan) -> bool:
        """Equal rows still differ from the right one while the shore has not counted the ship's additions."""
        baselines = {plan.baseline(version.row) for version in self[:4] if isinstance(version, Version)}
        if not (self.ship and self.shore) or len(baselines) > 1:
            return False
        may_have_added = self.ship_refused or self.unseen == Unseen.SHIP
        if not (plan.additive and self.ship.row and may_have_added) or self.two_inserts:
            return True
        found = self.ancestry
        return found is not None and plan.additive.isdisjoint(plan.changed(found.row, found.ship))

    def with_change(self, plan: Plan, written: Version | None, seq: int) -> Self:
        """A ship's change that was recorded instead of applied. It always raises the revision."""
        refused = written if plan.rule.two_way else None
        # Whether the two rows still share a unique key must be read again.
        return self._replace(ship=written, ship_refused=refused, ship_seq=seq, shore=None if self.rival else self.shore)

    def with_unseen(self, unseen: Unseen | None) -> Self:
        if unseen is None:
            return self
        return self._replace(unseen=str(unseen if self.unseen in (None, unseen) else Unseen.UNKNOWN))

    def opened_with(self, unseen: Unseen | None) -> Self:
        """Completes a new conflict's evidence. A captured update shows a common row, unless both ends are behind."""
        new, ship = self.with_unseen(unseen), self.ship
        is_unmatched = new.unseen and ship and ship.row and (new.unseen == Unseen.UNKNOWN or not ship.written_ms)
        return new._replace(unmatched=bool(is_unmatched and not self.postponed))

    def with_delete(self, end: End) -> Self:
        return self if end in self.deleted_on else self._replace(deleted_on=(*self.deleted_on, end))

    def with_edit(self, plan: Plan, baseline: bytes | None, seen: int, row: Row | None) -> Self:
        """Notes what a change was made on and what it made. A run of changes takes no more room than one."""
        last = self.edits[-1] if self.edits else None
        if not last or last.decided or (last.assignment, plan.baseline(last.last)) != (plan.assignment.id, baseline):
            return self._replace(edits=(*self.edits, Edit(plan.assignment.id, baseline, seen, row, row)))
        changed = tuple(sorted({*last.changed, *plan.changed(last.last, row)}))
        return self._replace(edits=(*self.edits[:-1], last._replace(last=row, changed=changed)))

    def with_report(self, plan: Plan, found: Version, refused: Version | None, seq: int) -> tuple[Self, bool]:
        """The row that a command met on the ship."""
        moved = self.ship is None or plan.baseline(self.ship.row) != plan.baseline(found.row)
        shore = self.side(plan, "shore")
        # A command that a later write of the shore has superseded says nothing new, nor one that has been read there.
        unknown = bool(
            refused and shore and refused.seq >= shore.seq and plan.baseline(refused.row) != plan.baseline(shore.row)
        )
        ship = found if moved else self.ship
        updated = self._replace(ship=ship, shore_refused=refused or self.shore_refused, ship_seq=seq)
        return updated, moved or (unknown and not (self.foreign_row and refused and refused.row is None))

    def after_verdict(self, applied: bool | None, ship_then: Version | None) -> Self:
        """Gives the evidence for a successor. `applied` says whether the shore applied the verdict, if known.

        `ship_then` is the row that the verdict rested on. A later one may hold a write that no change has brought.
        """
        decided, later = [it for it in self.edits if it.decided], [it for it in self.edits if not it.decided]
        edits, rows = self.edits, self.superseded_rows
        if applied is None and decided:
            # No row has this baseline, so the successor has no ancestor, and nothing is counted twice.
            edits = (decided[-1]._replace(baseline=None, counted=False), *later)
        elif applied and decided:
            # The verdict has also dealt with the shore's writes so far.
            edits = (
                decided[-1]._replace(seen=self.shore_seq, first=decided[-1].last, changed=(), counted=True),
                *later,
            )
            known = self.ancestry and ship_then
            rows = tuple(it.row for it in (self.shore, known) if it and it.row)
        return self._replace(shore=None, foreign_row=False, edits=edits, ancestry=None, superseded_rows=rows)

    def converted(self, source: Plan, target: Plan) -> Self:
        """Gives it in another version's columns. The shore's row must be read again."""
        ship, refused = (
            it and it._replace(row=convert(it.row, source, target)) for it in (self.ship, self.ship_refused)
        )
        unread = self._replace(shore=None, shore_refused=None, ancestry=None, superseded_rows=(), earlier_rows=())
        return unread._replace(ship=ship, ship_refused=refused)

    def pack(self) -> bytes:
        return _FORMAT.pack(*self)

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        fields = _FORMAT.unpack(packed)
        found = from_fields(cls, [*(_part(Version, version) for version in fields[:4]), *fields[4:]])
        return found._replace(
            postponed=_part(Postponed, found.postponed),
            edits=tuple(from_fields(Edit, edit) for edit in found.edits),
            ancestry=_part(Ancestry, found.ancestry),
            rival=_part(Rival, found.rival),
        )


def _part(form: type[_Part], fields: Any) -> _Part | None:
    return from_fields(form, fields) if fields else None

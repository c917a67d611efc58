"""A conflict's evidence: what the shore knows about both ends' rows, and about the writes that made them.

Evidence is immutable, and each `with_` method returns it with one more observation. It is packed by position, so a new
field must go at the end of its class.
"""

from enum import StrEnum
from typing import Any, NamedTuple, Self, TypeVar

from hawser.core.base.formats import RecordFormat, from_fields
from hawser.core.capture.freed_keys import REUSED_PARENT
from hawser.core.rows.values import Row
from hawser.core.rules.conversion import convert_row
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End

_FORMAT = RecordFormat("A conflict's evidence", 1)
_Part = TypeVar("_Part", bound=NamedTuple)


class ObservedRow(NamedTuple):
    """The row as one write has left it, or as it was read."""

    row: Row | None
    """None if there is no row."""
    writer: str
    written_ms: int | None = None
    seq: int = 0
    """The write's seq among its end's changes, or 0 if that is not known."""


class PostponedChange(NamedTuple):
    """A change that clashed with nothing in its own row, but could not be applied because of another row."""

    end: End
    """The end that made the change."""
    baseline: bytes | None
    duplicate: bool = False
    """Whether the other row has the same unique key. Otherwise a foreign key joins the two rows."""
    parents: tuple[bytes, ...] = ()
    """The identities of the shore's rows that the change refers to."""
    has_parents: bool = False
    """Whether the shore has every row that the change refers to. Only a conflict over one of those can then stop it."""
    ship_seq: int | None = None
    """The seq of the ship's change, or of the ship's answer that it has set the shore's change aside."""


class Rival(NamedTuple):
    """The shore's row that has the same unique key as the ship's row, but another primary key."""

    key: Row
    identity: bytes


class ShipEdit(NamedTuple):
    """A run of the ship's changes that the shore has not applied, each made on the result of the one before."""

    assignment: int
    """The assignment whose columns `first` and `last` have."""
    baseline: bytes | None
    """The first change's baseline."""
    seen: int
    """The first change's `seen`."""
    first: Row | None
    """The first change's result."""
    last: Row | None
    """The last change's result."""
    changed: tuple[int, ...] = ()
    """The columns that were changed after the first change."""
    decided: bool = False
    """Whether a verdict rests on this edit. A further change then starts a new one."""
    counted: bool = False
    """Whether a verdict has applied this edit on the shore. `last` is then the ancestor of the ship's later changes."""


class Ancestry(NamedTuple):
    """The three rows of a merge, and the columns that each end has changed, also if it has changed them back."""

    row: Row
    """The ancestor: the last row that both ends had."""
    ship: Row | None
    shore: Row | None
    ship_changed: tuple[int, ...]
    shore_changed: tuple[int, ...]


class UncapturedOn(StrEnum):
    """The end whose row may have writes that its capture has not reported."""

    SHIP = "ship"
    SHORE = "shore"
    UNKNOWN = "unknown"
    """Both ends may have such writes, or one may have gone back in time. Nothing shows which row both last had."""


class Evidence(NamedTuple):
    """Everything that a strategy or a person decides one conflict on."""

    ship: ObservedRow | None = None
    """The ship's row. None while it is being fetched."""
    shore: ObservedRow | None = None
    """The shore's row. None until it has been read."""
    set_aside_change: ObservedRow | None = None
    """The result of the ship's latest change that the shore has set aside. It may be in neither table any more."""
    set_aside_command: ObservedRow | None = None
    """The result of the shore's latest command that the ship has set aside. It may be in neither table any more."""
    ship_seq: int = 0
    """The evidence covers the ship's writes up to this seq."""
    shore_seq: int = 0
    """The evidence covers the shore's writes up to this seq."""
    two_inserts: bool = False
    """Whether an insert was set aside, so that each end may have inserted the key."""
    outside_scope: bool = False
    """Whether the shore's row is outside the ship's scope. The ship must then learn nothing about it."""
    obstacle: str | None = None
    """Why no strategy may decide, as a sentence for users."""
    postponed: PostponedChange | None = None
    edits: tuple[ShipEdit, ...] = ()
    ancestry: Ancestry | None = None
    rival: Rival | None = None
    cause: str | None = None
    """Why a change was set aside, if the two rows do not show that."""
    superseded_rows: tuple[Row, ...] = ()
    """Both ends' rows before the last verdict that the shore applied. The ship may still have either, and edit it."""
    deleted_on: tuple[End, ...] = ()
    """The ends whose delete was set aside. Their cascades have run, also if they have inserted the key again."""
    earlier_rows: tuple[Row, ...] = ()
    """What the ship had written before a cascade removed its row. Neither end has these rows any more."""
    uncaptured_on: str | None = None
    """An `UncapturedOn`, after a gap or a restore. No strategy decides a clash then."""
    unmatched: bool = False
    """Whether the conflict was opened after a gap, and no change shows that the two rows began as one."""
    refusal: str | None = None
    """Why a related row has kept a change or a verdict from being written. It may end in a key: see `with_key`."""
    vacated: bool = False
    """Whether the ship's last change has moved its record to a new key, for a verdict that keeps two records."""
    parent_resets: int = 0
    """How often `with_unknown_parents` has been applied."""
    shore_parents: tuple[bytes, ...] = ()
    """If there may be two records, the identities of the rows that the shore's refers to."""
    decided_key: Row | None = None
    """The new key from a person's verdict to keep both records, if that has expired and should be made again."""

    @property
    def two_records(self) -> bool:
        """Whether each end may have a record of its own under the key, rather than a version of the same record.

        That is so if both ends have inserted the key, or if one has deleted it and has a row again. After a gap, the
        inserts may not have been captured.
        """
        if self.unmatched and not self.ancestry and (self.shore is None or self.shore.row):
            return True
        has_row = {"ship": bool(_row_of(self.set_aside_change)), "shore": bool(_row_of(self.shore))}
        if any(has_row[end] for end in self.deleted_on):
            return True
        # A postponed insert may be the only insert, unless the other end has a row too.
        return self.two_inserts and (not self.postponed or has_row["shore" if self.postponed.end == "ship" else "ship"])

    def last_written(self, plan: Plan, end: End) -> ObservedRow | None:
        """Returns what that end last wrote. That is its row, unless a change of the other end has overwritten it."""
        return self._last_written_on_shore(plan) if end == "shore" else self._last_written_on_ship(plan)

    def _last_written_on_ship(self, plan: Plan) -> ObservedRow | None:
        shore_digests = {plan.baseline(version.row) for version in (self.shore, self.set_aside_command) if version}
        is_overwritten = self.ship and self.set_aside_change and plan.baseline(self.ship.row) in shore_digests
        return self.set_aside_change if is_overwritten else self.ship

    def _last_written_on_shore(self, plan: Plan) -> ObservedRow | None:
        shore, refused = self.shore, self.set_aside_command
        if shore and refused and refused.seq == shore.seq and self._is_shore_row_from_ship(plan):
            return shore._replace(row=refused.row)
        return shore

    def _is_shore_row_from_ship(self, plan: Plan) -> bool:
        """Returns whether a change of the ship has made the shore's row.

        That it differs from the shore's last command is not enough: a move or a cascade changes it with no command too.
        """
        ship, shore = _row_of(self.ship), _row_of(self.shore)
        if shore is None:
            # A ship that has only postponed the command had not deleted the row.
            only_postponed = self.postponed and self.postponed.end == "shore"
            return not (ship or _row_of(self.set_aside_change) or only_postponed)
        ship_digests = {plan.baseline(ship), *(edit.baseline for edit in self.edits[:1])}
        return not self.outside_scope and plan.baseline(shore) in ship_digests

    def all_equal(self, plan: Plan) -> bool:
        """Returns whether both rows and both refused results are the same, so that there is nothing to decide.

        Equal rows do not count while the shore has yet to add the ship's differences to a counter.
        """
        versions = (self.ship, self.shore, self.set_aside_change, self.set_aside_command)
        digests = {plan.baseline(version.row) for version in versions if version}
        if not (self.ship and self.shore) or len(digests) > 1:
            return False
        if self.outside_scope and self.two_inserts:
            # Two ships' children can be equal, while their parents are two records with one key.
            return False
        may_have_added = self.set_aside_change or self.uncaptured_on == UncapturedOn.SHIP
        if not (plan.additive and self.ship.row and may_have_added) or self.two_inserts:
            return True
        ancestry = self.ancestry
        return ancestry is not None and plan.additive.isdisjoint(plan.changed(ancestry.row, ancestry.ship))

    def with_change(self, plan: Plan, written: ObservedRow | None, seq: int) -> Self:
        """Adds a ship's change that the shore has set aside. That always raises the conflict's revision.

        `written` is the change's result, or None if the whole row must still be fetched.
        """
        refused = written if plan.rule.two_way else None
        # With a rival, the shore's row is read again to see whether the two rows still share a unique key.
        return self._replace(
            ship=written, set_aside_change=refused, ship_seq=seq, shore=None if self.rival else self.shore
        )

    def with_unknown_parents(self) -> Self:
        """Forgets what a postponed change has referred to, and what followed from that, so that it is read again.

        A row that has followed its parent to a new key no longer depends on the old one.
        """
        if not (self.postponed and self.ship):
            return self
        postponed = self.postponed._replace(parents=(), has_parents=False)
        # No reading can show again that another parent's key was reused.
        obstacle, resets = self.obstacle if self.obstacle == REUSED_PARENT else None, self.parent_resets + 1
        return self._replace(postponed=postponed, shore=None, obstacle=obstacle, refusal=None, parent_resets=resets)

    def with_uncaptured(self, uncaptured_on: UncapturedOn | None) -> Self:
        """Adds that an end may have uncaptured writes. If the other end may too, the result is UNKNOWN."""
        if uncaptured_on is None:
            return self
        return self._replace(
            uncaptured_on=str(uncaptured_on if self.uncaptured_on in (None, uncaptured_on) else UncapturedOn.UNKNOWN)
        )

    def opened_with(self, uncaptured_on: UncapturedOn | None) -> Self:
        """Completes a new conflict's evidence with the end that may have uncaptured writes, and sets `unmatched`.

        A captured update of the ship shows that the two rows began as one, unless both ends are in doubt.
        """
        new, ship = self.with_uncaptured(uncaptured_on), self.ship
        is_unmatched = (
            new.uncaptured_on
            and ship
            and ship.row
            and (new.uncaptured_on == UncapturedOn.UNKNOWN or not ship.written_ms)
        )
        return new._replace(unmatched=bool(is_unmatched and not self.postponed))

    def with_delete(self, end: End) -> Self:
        """Adds that a delete which that end made was set aside."""
        return self if end in self.deleted_on else self._replace(deleted_on=(*self.deleted_on, end))

    def with_edit(self, plan: Plan, baseline: bytes | None, seen: int, row: Row | None) -> Self:
        """Adds what a ship's change was made on, and the `row` that it made.

        A change that was made on the last edit's result extends that edit, so a long run takes no more room than one.
        """
        edit = self.edits[-1] if self.edits else None
        if not edit or edit.decided or (edit.assignment, plan.baseline(edit.last)) != (plan.assignment.id, baseline):
            return self._replace(edits=(*self.edits, ShipEdit(plan.assignment.id, baseline, seen, row, row)))
        changed = tuple(sorted({*edit.changed, *plan.changed(edit.last, row)}))
        return self._replace(edits=(*self.edits[:-1], edit._replace(last=row, changed=changed)))

    def with_answer(self, plan: Plan, on_ship: ObservedRow, refused: ObservedRow | None, seq: int) -> tuple[Self, bool]:
        """Adds a ship's answer: the row that a command found there, and the result that the ship refused.

        Also returns whether the answer shows anything new, which raises the conflict's revision.
        """
        ship_has_changed = self.ship is None or plan.baseline(self.ship.row) != plan.baseline(on_ship.row)
        shore = self.last_written(plan, "shore")
        # A command shows nothing new if a later write has superseded it, or if its row has been read on the shore.
        is_new_command = bool(
            refused and shore and refused.seq >= shore.seq and plan.baseline(refused.row) != plan.baseline(shore.row)
        )
        # Nor does the delete that only takes a row out of the ship's scope.
        only_leaves_scope = self.outside_scope and refused and refused.row is None
        ship = on_ship if ship_has_changed else self.ship
        updated = self._replace(ship=ship, set_aside_command=refused or self.set_aside_command, ship_seq=seq)
        return updated, ship_has_changed or (is_new_command and not only_leaves_scope)

    def after_verdict(self, applied: bool | None, ship_then: ObservedRow | None) -> Self:
        """Returns the evidence for the successor of a conflict whose verdict has expired.

        `applied` says whether the shore applied the verdict, or is None if that is not known. `ship_then` is the ship's
        row that the verdict rested on. A later one cannot serve, as it may have a write that no change has brought.
        """
        decided = [edit for edit in self.edits if edit.decided]
        later = [edit for edit in self.edits if not edit.decided]
        edits, rows = self.edits, self.superseded_rows
        if applied is None and decided:
            # No row has this baseline, so the successor has no ancestor, and nothing is counted twice.
            edits = (decided[-1]._replace(baseline=None, counted=False), *later)
        elif applied and decided:
            # The verdict has also dealt with the shore's writes so far.
            counted = decided[-1]._replace(seen=self.shore_seq, first=decided[-1].last, changed=(), counted=True)
            edits = (counted, *later)
            rows = tuple(filter(None, (_row_of(self.shore), _row_of(ship_then) if self.ancestry else None)))
        return self._replace(shore=None, outside_scope=False, edits=edits, ancestry=None, superseded_rows=rows)

    def converted(self, source: Plan, target: Plan) -> Self:
        """Returns the evidence in the columns of another version of the rule. The shore's row must be read again."""
        ship, refused = (
            version and version._replace(row=convert_row(version.row, source, target))
            for version in (self.ship, self.set_aside_change)
        )
        unread = self._replace(shore=None, set_aside_command=None, ancestry=None, superseded_rows=(), earlier_rows=())
        return unread._replace(ship=ship, set_aside_change=refused)

    def pack(self) -> bytes:
        return _FORMAT.pack(*self)

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        fields = _FORMAT.unpack(packed)
        evidence = from_fields(cls, [*(_unpack_part(ObservedRow, version) for version in fields[:4]), *fields[4:]])
        return evidence._replace(
            postponed=_unpack_part(PostponedChange, evidence.postponed),
            edits=tuple(from_fields(ShipEdit, edit) for edit in evidence.edits),
            ancestry=_unpack_part(Ancestry, evidence.ancestry),
            rival=_unpack_part(Rival, evidence.rival),
        )


def _row_of(version: ObservedRow | None) -> Row | None:
    return version.row if version else None


def _unpack_part(form: type[_Part], fields: Any) -> _Part | None:
    return from_fields(form, fields) if fields else None

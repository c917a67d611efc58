"""What the shore knows of both sides of a conflict. Each step says whether it brought something new."""

from typing import NamedTuple, Self

from hawser.core.formats import RecordFormat, from_fields
from hawser.core.plan import Plan
from hawser.core.rules import End
from hawser.core.values import Row

_FORMAT = RecordFormat("A conflict's evidence", 1)


class Version(NamedTuple):
    """One form of the row. `row` is None where there is no row."""

    row: Row | None
    writer: str
    written_ms: int | None = None
    seq: int = 0
    """Of the write, among its end's changes. 0 if it is not known."""


class Postponed(NamedTuple):
    """A change that clashed with nothing, but failed on a foreign key while a related table was in conflict."""

    end: End
    baseline: bytes | None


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
    """The shore has a row with this key, outside the ship's scope. For this ship there is none."""
    obstacle: str | None = None
    """Why no strategy may decide."""
    postponed: Postponed | None = None

    def side(self, plan: Plan, end: End) -> Version | None:
        """What that end last wrote. This is its row, unless a change of the other end has overwritten that."""
        if end == "shore":
            if self.shore and self.shore_refused and self.shore_refused.seq == self.shore.seq:
                return self.shore._replace(row=self.shore_refused.row)
            return self.shore
        shores = {plan.baseline(version.row) for version in (self.shore, self.shore_refused) if version}
        overwritten = self.ship and self.ship_refused and plan.baseline(self.ship.row) in shores
        return self.ship_refused if overwritten else self.ship

    def all_equal(self, plan: Plan) -> bool:
        baselines = {plan.baseline(version.row) for version in self[:4] if isinstance(version, Version)}
        return bool(self.ship and self.shore) and len(baselines) == 1

    def with_change(self, plan: Plan, written: Version | None, seq: int) -> Self:
        """A ship's change that was recorded instead of applied. It always raises the revision."""
        refused = written if plan.rule.two_way else None
        return self._replace(ship=written, ship_refused=refused, ship_seq=seq)

    def with_report(self, plan: Plan, found: Version, refused: Version | None, seq: int) -> tuple[Self, bool]:
        """The row that a command met on the ship."""
        moved = self.ship is None or plan.baseline(self.ship.row) != plan.baseline(found.row)
        shore = self.side(plan, "shore")
        # A command that a later write of the shore has superseded says nothing new.
        unknown = bool(
            refused and shore and refused.seq >= shore.seq and plan.baseline(refused.row) != plan.baseline(shore.row)
        )
        ship = found if moved else self.ship
        return self._replace(ship=ship, shore_refused=refused or self.shore_refused, ship_seq=seq), moved or unknown

    def pack(self) -> bytes:
        return _FORMAT.pack(*self)

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        fields = _FORMAT.unpack(packed)
        versions = [version and from_fields(Version, version) for version in fields[:4]]
        found = from_fields(cls, [*versions, *fields[4:]])
        return found._replace(postponed=found.postponed and from_fields(Postponed, found.postponed))

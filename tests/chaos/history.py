"""What happened in a run, simulated or real, in terms that owe nothing to Hawser's code."""

from dataclasses import dataclass, field
from typing import NamedTuple

SHORE = "shore"


class Row(NamedTuple):
    vessel: int
    value: int


class Table(NamedTuple):
    """Its rule has the same name."""

    name: str
    direction: str
    private: bool
    """Ship N has only the rows of vessel N."""
    loads: bool = False
    coalesces: bool = False

    def as_seen_by(self, site, row):
        return row if row and (site == SHORE or not self.private or site == f"ship-{row.vessel}") else None


class Write(NamedTuple):
    """One row operation, as its database has logged it."""

    site: str
    table: str
    key: int
    before: Row | None
    after: Row | None
    by_hawser: bool
    at: float
    under_rule: bool = True


class Result(NamedTuple):
    """What Hawser says has become of a ship's change, or of a command for a ship."""

    id: str
    table: str
    key: int
    ship: str
    direction: str
    origin: str
    seq: int
    result: str


class Verdict(NamedTuple):
    at: float
    ship_row: Row | None
    shore_row: Row | None
    row: Row | None


class Conflict(NamedTuple):
    id: int
    table: str
    key: int
    ship: str
    supersedes: int | None
    state: str
    verdict: Verdict | None


class Checkpoint(NamedTuple):
    ship: str
    direction: str
    seq: int
    finished: frozenset[str]
    """The ids that had a result, looked up after the checkpoint was."""


class Acknowledgement(NamedTuple):
    ship: str
    table: str
    seq: int
    stored: int
    """The last that the shore had committed, looked up afterwards."""


@dataclass
class History:
    ships: list[str]
    tables: list[Table]
    writes: list[Write] = field(default_factory=list)
    """A site's writes to one key are in their order."""
    results: list[Result] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    acknowledgements: list[Acknowledgement] = field(default_factory=list)
    rows: dict[tuple[str, str, int], tuple] = field(default_factory=dict)
    """At the end, by site, table and key: the vessel, the value, and the other synced columns."""

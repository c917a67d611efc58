"""The history of a simulated or real run: the checkers' input. It uses none of Hawser's types."""

from dataclasses import dataclass, field
from typing import NamedTuple

SHORE = "shore"


class Row(NamedTuple):
    """The two columns by which the row checker compares rows."""

    vessel: int
    value: int


class Table(NamedTuple):
    """A business table, with the settings of its rule. The rule has the table's name."""

    name: str
    direction: str
    private: bool
    """Whether ship N has only the rows of vessel N."""
    loads: bool = False
    """Whether the rule has an initial load."""
    coalesces: bool = False

    def as_seen_by(self, site, row):
        """Returns the row if it is in the site's scope, and otherwise None."""
        return row if row and (site == SHORE or not self.private or site == f"ship-{row.vessel}") else None


class Write(NamedTuple):
    """One row operation, as its database logged it."""

    site: str
    table: str
    key: int
    before: Row | None
    after: Row | None
    by_hawser: bool
    at: float
    under_rule: bool = True
    """Whether the rule was known to be active on the site. If it was, the write must get a result."""


class Result(NamedTuple):
    """The result that Hawser recorded for a ship's change, or for a command to a ship."""

    id: str
    table: str
    key: int
    ship: str
    direction: str
    origin: str
    seq: int
    result: str


class Verdict(NamedTuple):
    """A conflict's verdict: when it was made, the two rows in its evidence, and the row that it chose."""

    at: float
    ship_row: Row | None
    shore_row: Row | None
    row: Row | None


class Conflict(NamedTuple):
    """A conflict as Hawser recorded it."""

    id: int
    table: str
    key: int
    ship: str
    supersedes: int | None
    state: str
    verdict: Verdict | None


class Checkpoint(NamedTuple):
    """A sample of the checkpoint of one ship and direction, taken during the run."""

    ship: str
    direction: str
    seq: int
    finished: frozenset[str]
    """The ids of the changes that had a result. They were read after the checkpoint."""


class Acknowledgement(NamedTuple):
    """A sample of the last `seq` of a rule that the shore had acknowledged to a ship, taken during the run."""

    ship: str
    table: str
    seq: int
    stored: int
    """The last `seq` that the shore had committed. It was read after the acknowledgement."""


@dataclass
class History:
    """Everything that was written, recorded and sampled in one run."""

    ships: list[str]
    tables: list[Table]
    writes: list[Write] = field(default_factory=list)
    """The writes of all sites. One site's writes to one key are in commit order."""
    results: list[Result] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)
    checkpoints: list[Checkpoint] = field(default_factory=list)
    acknowledgements: list[Acknowledgement] = field(default_factory=list)
    rows: dict[tuple[str, str, int], tuple] = field(default_factory=dict)
    """The final rows, by site, table and key: the vessel, the value, and the other synced columns."""

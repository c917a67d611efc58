"""What the shore knows when it mends a rule after an end has written rows that its capture did not report."""

from datetime import UTC, datetime, timedelta

from pydantic import BaseModel

MAX_CONFLICTS = 1000
"""A healing that would open more opens none, and leaves those rows to a repair."""
MAX_PROBES_A_DAY = 7
"""A probe is the comparison that tells whether a halted rule can heal by itself."""
MAX_TARGET_EDITS = 100_000
"""Each end remembers so many of its application's writes to the targets of one-way rules."""
_FEW_DELETES = 100


class Healing(BaseModel):
    cause: str
    """A sentence."""
    restored: bool = False
    """The source may have gone back in time, so its rows may be older than the target's."""
    replayed: bool = False
    """The ship gets again some commands that it may have applied already."""
    after_halt: bool = False
    of_target: bool = False
    """It is the target of a one-way rule that has fallen behind, and the source's capture is whole."""
    deletes_due: bool = False
    """The tables that refer to this one have been mended, so its own deletes can follow."""
    waiting_deletes: int = 0
    waiting_conflicts: int = 0
    """Both count rows that are too many to mend without a person."""

    def joined(self, later: "Healing") -> "Healing":
        """For a second cause that comes before the first has been mended."""
        first = self if self.restored and not later.restored else later
        return Healing(
            cause=first.cause,
            restored=first.restored,
            replayed=self.replayed or later.replayed,
            after_halt=self.after_halt or later.after_halt,
            of_target=self.of_target and later.of_target,
        )


def dated(sentence: str) -> str:
    """Gives what follows the name of an end in a cause. Its time tells one gap from the next."""
    return f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC: {sentence}"[:900]


def are_too_many_deletes(deletes: int, rows: int) -> bool:
    """Whether they are over half of the target's rows, or over a tenth of them and more than a hundred."""
    return 2 * deletes > rows or (10 * deletes > rows and deletes > _FEW_DELETES)


def probe_delay(earlier_today: int) -> timedelta | None:
    """A session that keeps halting its rule must not keep the link busy. Gives None once it is left to a person."""
    return timedelta(seconds=4**earlier_today - 1) if earlier_today < MAX_PROBES_A_DAY else None

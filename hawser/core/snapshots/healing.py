"""The state and the limits of a healing.

A healing is a catch-up of a whole rule, after one end has written rows that its capture did not report, as in a gap.
The shore compares the ends and repairs the rows that differ, unless that would be too much to do without a person.
"""

from datetime import UTC, datetime, timedelta

from pydantic import BaseModel

MAX_CONFLICTS = 1000
"""A healing that would open more conflicts than this opens none, and leaves those rows to a person's repair."""
MAX_PROBES_A_DAY = 7
"""A probe is a verification that shows whether a halted rule can heal by itself."""
MAX_TARGET_EDITS = 100_000
"""How many of its application's writes to the targets of one-way rules each end remembers."""
_FEW_DELETES = 100


class Healing(BaseModel):
    """Why a rule is being healed, and what the healing has left to do. It is part of a snapshot record."""

    cause: str
    """What has happened, as a sentence for users."""
    restored: bool = False
    """Whether the source may have gone back in time, so that its rows may be older than the target's."""
    replayed: bool = False
    """Whether the ship gets some commands again that it may have applied already, as in a new epoch."""
    after_halt: bool = False
    """Whether the cause is a halt of the rule."""
    of_target: bool = False
    """Whether it is the target of a one-way rule that has fallen behind, while the source's capture missed nothing."""
    deletes_due: bool = False
    """Whether the tables that refer to this one have been repaired, so that its own deletes can follow."""
    waiting_deletes: int = 0
    """The number of rows that were not deleted, because so many deletes need a person."""
    waiting_conflicts: int = 0
    """The number of rows that did not become conflicts, because there were more than `MAX_CONFLICTS`."""

    def combined_with(self, later: "Healing") -> "Healing":
        """Returns one healing for this cause and a later one. It names the later, unless only this is a restore."""
        named = self if self.restored and not later.restored else later
        return Healing(
            cause=named.cause,
            restored=named.restored,
            replayed=self.replayed or later.replayed,
            after_halt=self.after_halt or later.after_halt,
            of_target=self.of_target and later.of_target,
        )


def with_timestamp(sentence: str) -> str:
    """Puts the time before a sentence, for use in a cause after the end's name. It tells one gap from the next."""
    return f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC: {sentence}"[:900]


def are_too_many_deletes(deletes: int, rows: int) -> bool:
    """Returns whether the deletes are over half of the target's rows, or over a tenth and more than a hundred."""
    return 2 * deletes > rows or (10 * deletes > rows and deletes > _FEW_DELETES)


def probe_delay(earlier_today: int) -> timedelta | None:
    """Returns how long the next probe waits, given the number of earlier ones, or None if a person must take over.

    The delay grows, so that a MySQL session that keeps halting its rule does not keep the link busy.
    """
    return timedelta(seconds=4**earlier_today - 1) if earlier_today < MAX_PROBES_A_DAY else None

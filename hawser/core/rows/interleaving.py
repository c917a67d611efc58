"""Interleaved keys: each site generates only the AUTO_INCREMENT values that are its offset plus a multiple of one step.

A range for each site would not work, because a synced row with a higher key moves the target's counter into its range.
"""

from pydantic import BaseModel, ConfigDict, Field

from hawser.core.rows.schema import Column

STEP = 2000
"""The same on every site. It leaves room for 1,000 ships, and for nearly as many that replace them."""
SHORE_OFFSET = 1
_FEWEST_KEYS = 100_000
"""A column that has room for fewer keys than this at the step is of no use."""
_AMPLE_KEYS = 10**9


class KeyShare(BaseModel):
    """The keys that one site may generate. The multiples of the step are no site's: verdicts use those."""

    model_config = ConfigDict(frozen=True)

    step: int = Field(STEP, ge=1)
    offset: int
    floors: dict[str, int] = {}
    """By rule, a value that the site's new keys must exceed. Rows that the site does not have may use any lower one."""

    @property
    def is_available(self) -> bool:
        """Whether the site has an offset. It has none if the fleet has had more sites than the step allows."""
        return self.offset < self.step

    @property
    def sql(self) -> str:
        """The statement that gives a MySQL server this step and offset, also after a restart."""
        return f"SET PERSIST auto_increment_increment = {self.step}, auto_increment_offset = {self.offset};"


def next_multiple(key: int) -> int:
    """Returns the lowest positive multiple of the step that is above the key."""
    return (max(key, 0) // STEP + 1) * STEP


def keys_left(column: Column, counter: int = 1) -> int:
    """Returns how many more keys one site can generate in a column whose counter has that value."""
    return max(0, column.integer_range[1] - counter + 1) // STEP


def is_too_small(column: Column) -> bool:
    return keys_left(column) < _FEWEST_KEYS


def is_ample(column: Column) -> bool:
    return keys_left(column) >= _AMPLE_KEYS


def is_running_out(column: Column, counter: int) -> bool:
    """Returns whether half of the column's range is used, or the column never had enough room."""
    return counter > column.integer_range[1] // 2 or is_too_small(column)

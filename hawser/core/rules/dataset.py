"""A dataset window at one moment, in the terms of its column's values."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from zoneinfo import ZoneInfo

from hawser.core.base.units import parse_seconds
from hawser.core.rows.values import Value
from hawser.core.rules.rules import DatasetWindow


@dataclass(frozen=True)
class Bounds:
    start: str
    end: str
    start_included: bool = True

    def holds(self, value: Value) -> bool:
        """The spelling of dates sorts as they do. NULL is outside."""
        if not isinstance(value, str):
            return False
        return (self.start <= value if self.start_included else self.start < value) and value <= self.end

    def joined(self, other: Bounds) -> Bounds:
        return Bounds(min(self.start, other.start), max(self.end, other.end), self.start_included)


def spelled(seconds: float, column_type: str, zone: str) -> str:
    """A moment as such a column would hold it."""
    moment = datetime.fromtimestamp(int(seconds), UTC if column_type == "timestamp" else ZoneInfo(zone))
    return f"{moment:%Y-%m-%d}" if column_type == "date" else f"{moment:%Y-%m-%d %H:%M:%S}"


@lru_cache(maxsize=256)
def bounds(window: DatasetWindow, column_type: str, now_seconds: int) -> Bounds:
    moments = now_seconds - window.seconds, now_seconds + parse_seconds(window.future_skew)
    start, end = (spelled(each, column_type, window.timezone) for each in moments)
    return Bounds(start, end, window.boundary == "inclusive")


def slide_seconds(window: DatasetWindow) -> float:
    """How often the target follows it."""
    return min(3600, max(5, window.seconds / 24))


def is_within(one: DatasetWindow | None, other: DatasetWindow | None) -> bool:
    """Whether `other` surely holds all that `one` does. None holds everything."""
    if one is None or other is None:
        return other is None
    return (
        (one.column.lower(), one.timezone) == (other.column.lower(), other.timezone)
        and (one.seconds, one.boundary == "inclusive") <= (other.seconds, other.boundary == "inclusive")
        and parse_seconds(one.future_skew) <= parse_seconds(other.future_skew)
    )

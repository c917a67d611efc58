"""Dataset windows, which limit a rule to recent rows: the dates that a window covers at a given moment."""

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
    """The start and the end of a dataset window at one moment, spelled like the values of its column."""

    start: str
    end: str
    start_included: bool = True

    def contains(self, value: Value) -> bool:
        """Returns whether a date is inside. Dates are compared as text, which sorts in date order. NULL is outside."""
        if not isinstance(value, str):
            return False
        return (self.start <= value if self.start_included else self.start < value) and value <= self.end

    def joined(self, other: Bounds) -> Bounds:
        """Returns the smallest bounds that cover both."""
        return Bounds(min(self.start, other.start), max(self.end, other.end), self.start_included)


def format_moment(seconds: float, column_type: str, zone: str) -> str:
    """Returns a Unix time as a DATE, DATETIME or TIMESTAMP column holds it. A TIMESTAMP is always in UTC."""
    moment = datetime.fromtimestamp(int(seconds), UTC if column_type == "timestamp" else ZoneInfo(zone))
    return f"{moment:%Y-%m-%d}" if column_type == "date" else f"{moment:%Y-%m-%d %H:%M:%S}"


@lru_cache(maxsize=256)
def window_bounds(window: DatasetWindow, column_type: str, now_seconds: int) -> Bounds:
    start = format_moment(now_seconds - window.seconds, column_type, window.timezone)
    end = format_moment(now_seconds + parse_seconds(window.future_skew), column_type, window.timezone)
    return Bounds(start, end, window.boundary == "inclusive")


def slide_seconds(window: DatasetWindow) -> float:
    """Returns the time between two slides, which bring the target's rows into line with the moving window."""
    return min(3600, max(5, window.seconds / 24))


def is_within(inner: DatasetWindow | None, outer: DatasetWindow | None) -> bool:
    """Returns whether `outer` is certain to contain every row that `inner` does. No window means every row."""
    if inner is None or outer is None:
        return outer is None
    return (
        (inner.column.lower(), inner.timezone) == (outer.column.lower(), outer.timezone)
        and (inner.seconds, inner.boundary == "inclusive") <= (outer.seconds, outer.boundary == "inclusive")
        and parse_seconds(inner.future_skew) <= parse_seconds(outer.future_skew)
    )

"""Transfer windows: the times of day, in a node's own time zone, at which its changes may be sent."""

from __future__ import annotations

import re
import unicodedata
from bisect import bisect_left
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

from hawser.core.base.units import format_wait

_DAY_MINUTES = 24 * 60
_WINDOW = re.compile(r"(\d\d?):([0-5]\d) ?[-~\u2013\u2014] ?(\d\d?):([0-5]\d)", re.ASCII)

Windows = tuple[str, ...]
"""Windows such as "22:00-06:00". The list is open while any one of them is."""


class _Window(NamedTuple):
    """One window, in minutes since midnight. If it ends before it starts, it runs across midnight."""

    start: int
    end: int

    def contains(self, minute: int) -> bool:
        if self.start < self.end:
            return self.start <= minute < self.end
        return minute >= self.start or minute < self.end


@lru_cache(maxsize=1000)
def _parse_window(text: str) -> _Window:
    if match := _WINDOW.fullmatch(" ".join(unicodedata.normalize("NFKC", text).split())):
        start = int(match[1]) * 60 + int(match[2])
        end = int(match[3]) * 60 + int(match[4])
        if start == end < _DAY_MINUTES:
            raise ValueError(f'"{text}" could mean never or always. For the whole day, write 00:00-24:00')
        if start < _DAY_MINUTES and end <= _DAY_MINUTES:
            return _Window(start, end)
    raise ValueError(f'"{text}" is not a window such as 22:00-06:00')


def normal_window(text: str) -> str:
    """Returns a window in its standard spelling, HH:MM-HH:MM."""
    return "-".join(f"{minute // 60:02}:{minute % 60:02}" for minute in _parse_window(text))


class TransferGate(NamedTuple):
    """Decides when a rule's changes may be sent on a node: while the node's windows and the rule's are both open.

    An hour that daylight saving repeats counts twice.
    """

    windows: tuple[Windows, ...] = ()
    """The lists that must all be open. With no list, the gate is always open."""
    zone: str = "UTC"

    def is_open(self, now: datetime) -> bool:
        local = now.astimezone(ZoneInfo(self.zone))
        minute = local.hour * 60 + local.minute
        return all(any(_parse_window(text).contains(minute) for text in windows) for windows in self.windows)

    def next_change(self, now: datetime) -> datetime | None:
        """Returns when the gate next opens or closes, or None if it never does."""
        is_open = self.is_open(now)
        moment = now.astimezone(UTC).replace(second=0, microsecond=0)
        while self.windows and moment < now + timedelta(days=3):
            moment = self._next_edge(moment)
            if self.is_open(moment) != is_open:
                return moment
        return None

    def _next_edge(self, moment: datetime) -> datetime:
        """Returns the next start or end of a window, or the zone's next change of UTC offset if that comes first."""
        zone = ZoneInfo(self.zone)
        local = moment.astimezone(zone)
        edges = (edge for windows in self.windows for text in windows for edge in _parse_window(text))
        minutes_to_edge = min((edge - local.hour * 60 - local.minute - 1) % _DAY_MINUTES + 1 for edge in edges)

        def offset_has_changed(minutes: int) -> bool:
            return (moment + timedelta(minutes=minutes)).astimezone(zone).utcoffset() != local.utcoffset()

        return moment + timedelta(minutes=bisect_left(range(minutes_to_edge), True, key=offset_has_changed))

    def wait_reason(self, now: datetime) -> str | None:
        """Returns a status reason that says why the gate is closed and when it opens, or None if it is open."""
        if self.is_open(now):
            return None
        if (opens := self.next_change(now)) is None:
            return "Waiting for a transfer window: the node's and the rule's are never open together."
        local = opens.astimezone(ZoneInfo(self.zone))
        left = format_wait((opens - now).total_seconds())
        return f"Waiting for the transfer window: opens {local:%H:%M} {self.zone}, in {left}."

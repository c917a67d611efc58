"""Transfer windows: times of day on a node's own clock."""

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
_SPAN = re.compile(r"(\d\d?):([0-5]\d) ?[-~\u2013\u2014] ?(\d\d?):([0-5]\d)", re.ASCII)

Windows = tuple[str, ...]
"""Open during any of them."""


@lru_cache(maxsize=1000)
def _minutes(text: str) -> tuple[int, int]:
    match = _SPAN.fullmatch(" ".join(unicodedata.normalize("NFKC", text).split()))
    start, end = (int(match[at]) * 60 + int(match[at + 1]) for at in (1, 3)) if match else (-1, -1)
    if not (0 <= start < _DAY_MINUTES and end <= _DAY_MINUTES):
        raise ValueError(f'"{text}" is not a window such as 22:00-06:00')
    if start == end:
        raise ValueError(f'"{text}" could mean never or always. For the whole day, write 00:00-24:00')
    return start, end


def normal_window(text: str) -> str:
    return "-".join(f"{minute // 60:02}:{minute % 60:02}" for minute in _minutes(text))


class Gate(NamedTuple):
    """Open while the node's windows and the rule's both are. An hour that daylight saving repeats counts twice."""

    windows: tuple[Windows, ...] = ()
    zone: str = "UTC"

    def is_open(self, now: datetime) -> bool:
        local = now.astimezone(ZoneInfo(self.zone))
        minute = local.hour * 60 + local.minute
        return all(
            any(
                start <= minute < end if start < end else not end <= minute < start
                for start, end in map(_minutes, each)
            )
            for each in self.windows
        )

    def changes_at(self, now: datetime) -> datetime | None:
        """When it next opens or closes, if ever."""
        is_open, moment = self.is_open(now), now.astimezone(UTC).replace(second=0, microsecond=0)
        while self.windows and moment < now + timedelta(days=3):
            if self.is_open(moment := self._next_edge(moment)) != is_open:
                return moment
        return None

    def _next_edge(self, moment: datetime) -> datetime:
        """Or the zone's change of offset, if that comes first."""
        zone = ZoneInfo(self.zone)
        local = moment.astimezone(zone)
        edges = (edge for each in self.windows for text in each for edge in _minutes(text))
        ahead = min((edge - local.hour * 60 - local.minute - 1) % _DAY_MINUTES + 1 for edge in edges)

        def has_shifted(minutes: int) -> bool:
            return (moment + timedelta(minutes=minutes)).astimezone(zone).utcoffset() != local.utcoffset()

        return moment + timedelta(minutes=bisect_left(range(ahead), True, key=has_shifted))

    def wait(self, now: datetime) -> str | None:
        """Why nothing passes now."""
        if self.is_open(now):
            return None
        if (opens := self.changes_at(now)) is None:
            return "Waiting for a transfer window: the node's and the rule's are never open together."
        local, left = opens.astimezone(ZoneInfo(self.zone)), format_wait((opens - now).total_seconds())
        return f"Waiting for the transfer window: opens {local:%H:%M} {self.zone}, in {left}."

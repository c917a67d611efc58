"""When a backlog will be through: a range, or why there is none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from statistics import fmean, pstdev
from typing import NamedTuple

from pydantic import BaseModel, Field

from hawser.core.base.units import format_duration, format_size
from hawser.core.link.scheduler import WEIGHTS, Lane

SAMPLE_SECONDS = 5
MAX_SAMPLES = 360
MIN_SAMPLES = 4
_BLOCKS = 8
_HORIZON = timedelta(days=366)
_UNCONFIRMED = timedelta(seconds=15)
"""So much of a backlog may have crossed already, with its results still to come."""
_LAST_RESULT = timedelta(seconds=5)


class Pace(BaseModel):
    """Confirmed throughput while there was something to send, in compressed bytes a second."""

    seconds: int = Field(0, ge=0, lt=2**31)
    mean: int = Field(0, ge=0, lt=2**40)
    spread: float = Field(0, ge=0, le=100)
    """How much it has varied, as a share of the mean."""

    @classmethod
    def of(cls, samples: Sequence[float]) -> Pace:
        if not any(samples):
            return cls(seconds=SAMPLE_SECONDS * len(samples))
        # Results come in lumps, and a link's moods last minutes. So it is whole stretches that are compared.
        width = max(2, len(samples) // _BLOCKS)
        blocks = [fmean(samples[max(0, end - width) : end]) for end in range(len(samples), width - 1, -width)] or [0]
        mean = fmean(samples)
        return cls(seconds=SAMPLE_SECONDS * len(samples), mean=round(mean), spread=round(pstdev(blocks) / mean, 2))

    def rates(self, limit: int | None) -> tuple[float, float]:
        """The fastest and the slowest that the future is likely to average."""
        # A short look may have missed the link's bad spells, or its good ones.
        factor = 1.05 + 2 * self.spread + 30 / (self.seconds + 60)
        return max(self.mean, min(self.mean * factor, limit or float("inf"))), self.mean / factor


class Demand(NamedTuple):
    """In compressed bytes."""

    size_bytes: float
    inflow_per_second: float = 0


class Forecast(NamedTuple):
    eta: tuple[datetime, datetime] | None
    basis: str


def forecast(demands: Mapping[Lane, Demand], pace: Pace, limit: int | None, now: datetime) -> dict[Lane, Forecast]:
    """For lanes that share a link."""
    if pace.seconds < MIN_SAMPLES * SAMPLE_SECONDS or not pace.mean:
        why = "nothing has been confirmed in" if pace.seconds and not pace.mean else "too few samples, from"
        return dict.fromkeys(demands, Forecast(None, f"Cannot be predicted: {why} {pace.seconds} s of transfer."))
    early, late = (_finishes(demands, rate, now) for rate in pace.rates(limit))
    found = {}
    for lane, demand in demands.items():
        ahead = sum(
            each.size_bytes for other, each in demands.items() if WEIGHTS[other.priority] > WEIGHTS[lane.priority]
        )
        parts = [
            f"about {format_size(demand.size_bytes)} to send at this priority",
            f"{format_size(ahead)} ahead of it",
            f"{format_size(demand.inflow_per_second)}/s coming in",
            f"{format_size(pace.mean)}/s confirmed over {format_duration(pace.seconds)} of transfer",
            f"limit {format_size(limit)}/s" if limit else "no limit",
            *(f"window {' '.join(each)} {lane.gate.zone}" for each in lane.gate.windows),
        ]
        if lane in early and lane in late:
            eta = max(now, early[lane] - _UNCONFIRMED), late[lane] + _LAST_RESULT
            found[lane] = Forecast(eta, f"From {'; '.join(parts)}.")
        else:
            growing = any(each.inflow_per_second for each in demands.values())
            why = "the backlog grows, or barely shrinks" if growing else "it would take over a year"
            found[lane] = Forecast(None, f"Cannot be predicted: {why}. There is {'; '.join(parts)}.")
    return found


def _finishes(demands: Mapping[Lane, Demand], rate: float, now: datetime) -> dict[Lane, datetime]:
    """Plays the scheduler forward, from one window's edge or emptied lane to the next."""
    left, finishes, moment = {lane: each.size_bytes for lane, each in demands.items()}, dict[Lane, datetime](), now
    wanted = {lane for lane, size in left.items() if size}
    while wanted - finishes.keys() and moment < now + _HORIZON:
        gates = {lane.gate for lane in left}
        is_open = {gate for gate in gates if gate.is_open(moment)}
        served = _divide(rate, {lane: demands[lane] for lane in left if lane.gate in is_open}, left)
        net = {lane: served.get(lane, 0) - demands[lane].inflow_per_second for lane in left}
        edges = [(edge - moment).total_seconds() for gate in gates if (edge := gate.changes_at(moment))]
        ends = [left[lane] / net[lane] for lane in left if left[lane] and net[lane] > 0]
        seconds = min([*edges, *ends, _HORIZON.total_seconds()])
        moment += timedelta(seconds=seconds)
        for lane in left:
            left[lane] -= net[lane] * seconds
            if left[lane] < 1:
                left[lane] = 0
                finishes.setdefault(lane, moment)
    return finishes


def _divide(rate: float, demands: Mapping[Lane, Demand], left: Mapping[Lane, float]) -> dict[Lane, float]:
    """By weight. A lane with no backlog takes only what comes in, if its share is that much."""
    served: dict[Lane, float] = {}
    while rest := [lane for lane in demands if lane not in served]:
        by_priority = defaultdict(list)
        for lane in rest:
            by_priority[lane.priority].append(lane)
        unit = (rate - sum(served.values())) / sum(WEIGHTS[each] for each in by_priority)
        shares = {lane: unit * WEIGHTS[lane.priority] / len(by_priority[lane.priority]) for lane in rest}
        modest = [lane for lane in rest if not left[lane] and demands[lane].inflow_per_second <= shares[lane]]
        served |= {lane: demands[lane].inflow_per_second for lane in modest} or shares
    return served

"""Predicts when a backlog will be delivered, as a range of times, or says why that cannot be predicted.

It simulates the scheduler twice, at the fastest and at the slowest throughput that the recent samples make likely.
"""

from __future__ import annotations

from collections import Counter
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
_STRETCHES = 8
_HORIZON = timedelta(days=366)
_UNCONFIRMED = timedelta(seconds=15)
"""Taken off the early end of a range: this much of a backlog may have been sent, with its results still to come."""
_LAST_RESULT = timedelta(seconds=5)
"""Added to the late end of a range, for the last result to come back."""


class Throughput(BaseModel):
    """A link's confirmed throughput while there was something to send, in compressed bytes a second."""

    seconds: int = Field(0, ge=0, lt=2**31)
    """The time that the samples cover."""
    mean: int = Field(0, ge=0, lt=2**40)
    spread: float = Field(0, ge=0, le=100)
    """The standard deviation, as a share of the mean."""

    @classmethod
    def of(cls, samples: Sequence[float]) -> Throughput:
        """Summarises throughput samples that were taken every `SAMPLE_SECONDS`, oldest first."""
        seconds = SAMPLE_SECONDS * len(samples)
        if not any(samples):
            return cls(seconds=seconds)
        # Results arrive in bursts, and a link stays good or bad for minutes. So the spread is that of longer stretches.
        width = max(2, len(samples) // _STRETCHES)
        stretches = [fmean(samples[end - width : end]) for end in range(len(samples), width - 1, -width)] or [0]
        mean = fmean(samples)
        return cls(seconds=seconds, mean=round(mean), spread=round(pstdev(stretches) / mean, 2))

    def likely_rates(self, limit: int | None) -> tuple[float, float]:
        """Returns the highest and the lowest rate that the link is likely to average from now on."""
        # The last term widens the range after a short measurement, which may have missed the bad or the good periods.
        factor = 1.05 + 2 * self.spread + 30 / (self.seconds + 60)
        return max(self.mean, min(self.mean * factor, limit or float("inf"))), self.mean / factor


class Demand(NamedTuple):
    """A lane's backlog, and how fast new changes join it, in compressed bytes."""

    size_bytes: float
    inflow_per_second: float = 0


class Forecast(NamedTuple):
    """When a lane's backlog will be delivered."""

    eta: tuple[datetime, datetime] | None
    """The earliest and the latest likely time."""
    basis: str
    """A sentence for users: what the ETA was computed from, or why there is none."""


def forecast(
    demands: Mapping[Lane, Demand], throughput: Throughput, limit: int | None, now: datetime
) -> dict[Lane, Forecast]:
    """Returns a forecast for each of the lanes, which share one direction of one link."""
    if throughput.seconds < MIN_SAMPLES * SAMPLE_SECONDS or not throughput.mean:
        why = "nothing has been confirmed in" if throughput.seconds and not throughput.mean else "too few samples, from"
        return dict.fromkeys(demands, Forecast(None, f"Cannot be predicted: {why} {throughput.seconds} s of transfer."))
    early, late = (_finish_times(demands, rate, now) for rate in throughput.likely_rates(limit))
    forecasts = {}
    for lane in demands:
        basis = _describe_basis(lane, demands, throughput, limit)
        if lane in early and lane in late:
            eta = max(now, early[lane] - _UNCONFIRMED), late[lane] + _LAST_RESULT
            forecasts[lane] = Forecast(eta, f"From {basis}.")
        else:
            growing = any(demand.inflow_per_second for demand in demands.values())
            why = "the backlog grows, or barely shrinks" if growing else "it would take over a year"
            forecasts[lane] = Forecast(None, f"Cannot be predicted: {why}. There is {basis}.")
    return forecasts


def _describe_basis(lane: Lane, demands: Mapping[Lane, Demand], throughput: Throughput, limit: int | None) -> str:
    demand = demands[lane]
    ahead = sum(demands[other].size_bytes for other in demands if WEIGHTS[other.priority] > WEIGHTS[lane.priority])
    parts = [
        f"about {format_size(demand.size_bytes)} to send at this priority",
        f"{format_size(ahead)} ahead of it",
        f"{format_size(demand.inflow_per_second)}/s coming in",
        f"{format_size(throughput.mean)}/s confirmed over {format_duration(throughput.seconds)} of transfer",
        f"limit {format_size(limit)}/s" if limit else "no limit",
        *(f"window {' '.join(windows)} {lane.gate.zone}" for windows in lane.gate.windows),
    ]
    return "; ".join(parts)


def _finish_times(demands: Mapping[Lane, Demand], rate: float, now: datetime) -> dict[Lane, datetime]:
    """Simulates the scheduler at that rate, and returns when each lane is first empty, if that is within a year."""
    left = {lane: demand.size_bytes for lane, demand in demands.items()}
    backlogged = {lane for lane, size in left.items() if size}
    finishes: dict[Lane, datetime] = {}
    moment = now
    while backlogged - finishes.keys() and moment < now + _HORIZON:
        open_lanes = {lane: demand for lane, demand in demands.items() if lane.gate.is_open(moment)}
        served = _divide_rate(rate, open_lanes, left)
        drain_rates = {lane: served.get(lane, 0) - demands[lane].inflow_per_second for lane in left}
        seconds = _seconds_until_rates_change(left, drain_rates, moment)
        moment += timedelta(seconds=seconds)
        for lane in left:
            left[lane] -= drain_rates[lane] * seconds
            if left[lane] < 1:
                left[lane] = 0
                finishes.setdefault(lane, moment)
    return finishes


def _seconds_until_rates_change(left: Mapping[Lane, float], drain_rates: Mapping[Lane, float], now: datetime) -> float:
    """Returns how long it is until a transfer window opens or closes, or a lane runs empty."""
    gates = {lane.gate for lane in left}
    window_edges = [(edge - now).total_seconds() for gate in gates if (edge := gate.next_change(now))]
    lane_ends = [left[lane] / drain_rates[lane] for lane in left if left[lane] and drain_rates[lane] > 0]
    return min([*window_edges, *lane_ends, _HORIZON.total_seconds()])


def _divide_rate(rate: float, demands: Mapping[Lane, Demand], left: Mapping[Lane, float]) -> dict[Lane, float]:
    """Divides the link's rate among the lanes by the weights of their priorities.

    A lane with no backlog takes only its inflow, if that is within its share. The other lanes divide what remains.
    """
    served: dict[Lane, float] = {}
    while unserved := [lane for lane in demands if lane not in served]:
        lane_counts = Counter(lane.priority for lane in unserved)
        unit = (rate - sum(served.values())) / sum(WEIGHTS[priority] for priority in lane_counts)
        shares = {lane: unit * WEIGHTS[lane.priority] / lane_counts[lane.priority] for lane in unserved}
        satisfied = [lane for lane in unserved if not left[lane] and demands[lane].inflow_per_second <= shares[lane]]
        served |= {lane: demands[lane].inflow_per_second for lane in satisfied} or shares
    return served

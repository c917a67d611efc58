"""Seeded simulations of links whose rate fluctuates, which show how often the ETA's range contains the true finish.

Each kind of link yields, for each sample period, its rate as a share of the nominal rate.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice
from math import exp, sqrt
from random import Random
from statistics import median
from typing import NamedTuple

from hawser.core.base.windows import TransferGate
from hawser.core.link.eta import MAX_SAMPLES, SAMPLE_SECONDS, Demand, Throughput, forecast
from hawser.core.link.scheduler import Lane, PriorityShares

_RATE = 32 << 10


def _steady(random: Random) -> Iterator[float]:
    while True:
        yield random.uniform(0.9, 1.1)


def _drifting(random: Random) -> Iterator[float]:
    """Yields a rate that drifts by about a third, with a memory of two minutes."""
    keep = exp(-SAMPLE_SECONDS / 120)
    level = random.gauss(0, 0.3)
    while True:
        level = keep * level + sqrt(1 - keep**2) * random.gauss(0, 0.3)
        yield exp(level)


def _shared(random: Random) -> Iterator[float]:
    """Yields the rate of a link of which the crew takes up to three quarters, for about a minute at a time."""
    while True:
        yield from [random.uniform(0.25, 1)] * round(1 + random.expovariate(SAMPLE_SECONDS / 60))


def _fading(random: Random) -> Iterator[float]:
    """Yields the full rate for about three minutes, and then nothing for about half a minute."""
    while True:
        for level, seconds in ((1, 180), (0, 30)):
            yield from [level] * round(random.expovariate(SAMPLE_SECONDS / seconds))


LINK_KINDS: dict[str, Callable[[Random], Iterator[float]]] = {
    "steady": _steady,
    "drifting": _drifting,
    "shared": _shared,
    "fading": _fading,
}


class EtaAccuracy(NamedTuple):
    """How good the ETA was over many trials."""

    predicted: float
    """The share of the trials that had an ETA."""
    inside: float
    """The share of the ETAs whose range contained the true finish."""
    median_width: float
    """The median width of the range, as a share of the true time left."""


class _TrialResult(NamedTuple):
    """Whether one ETA's range contained the true finish, and its width as a share of the true time left."""

    inside: bool
    width: float


def _trial(link: Iterator[float], random: Random) -> _TrialResult | None:
    """Forecasts a backlog, and then simulates its transfer. Returns None if the forecast has no ETA.

    The backlog has low priority and takes ten minutes to three hours. It may be behind one of high priority, and it may
    have a transfer window.
    """
    samples = [_RATE * share for share in islice(link, random.randrange(12, MAX_SAMPLES))]
    start = moment = datetime(2026, 1, 10, tzinfo=UTC) + timedelta(minutes=random.randrange(1440))
    high = Lane("high", TransferGate())
    low = Lane("low", TransferGate(random.choice([(), (), (("20:00-08:00",),)])))
    left = {low: _RATE * random.uniform(600, 10_800), high: _RATE * random.choice([0, 600.0])}
    eta = forecast({lane: Demand(size) for lane, size in left.items()}, Throughput.of(samples), None, start)[low].eta
    if eta is None:
        return None
    shares = PriorityShares()
    while left[low] > 0:
        waiting = {lane.priority: lane for lane, size in left.items() if size > 0 and lane.gate.is_open(moment)}
        if not waiting:
            moment = low.gate.next_change(moment) or moment
            continue
        first = shares.order(waiting)[0]
        size = round(_RATE * SAMPLE_SECONDS * next(link))
        shares.spend(first, size, waiting)
        left[waiting[first]] -= size
        moment += timedelta(seconds=SAMPLE_SECONDS)
    early, late = eta
    return _TrialResult(inside=early <= moment <= late, width=(late - early) / (moment - start))


def measure_eta_accuracy(kind: str, count: int) -> EtaAccuracy:
    """Runs `count` trials on one kind of link, each with its own seed."""
    attempts = (_trial(LINK_KINDS[kind](random), random) for random in map(Random, range(count)))
    results = [result for result in attempts if result]
    return EtaAccuracy(
        predicted=len(results) / count,
        inside=sum(1 for result in results if result.inside) / len(results),
        median_width=median(result.width for result in results),
    )

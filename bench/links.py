"""Seeded simulations of links that fluctuate, to see how often the ETA's range holds the true finish."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import islice
from math import exp, sqrt
from random import Random
from statistics import median
from typing import NamedTuple

from hawser.core.base.windows import Gate
from hawser.core.link.eta import MAX_SAMPLES, SAMPLE_SECONDS, Demand, Pace, forecast
from hawser.core.link.scheduler import Lane, Shares

_RATE = 32 << 10


def _steady(random: Random) -> Iterator[float]:
    while True:
        yield random.uniform(0.9, 1.1)


def _drifting(random: Random) -> Iterator[float]:
    """By about a third, with a memory of two minutes."""
    keep, level = exp(-SAMPLE_SECONDS / 120), random.gauss(0, 0.3)
    while True:
        level = keep * level + sqrt(1 - keep**2) * random.gauss(0, 0.3)
        yield exp(level)


def _shared(random: Random) -> Iterator[float]:
    """The crew takes up to three quarters of it, for a minute or so at a time."""
    while True:
        yield from [random.uniform(0.25, 1)] * round(1 + random.expovariate(SAMPLE_SECONDS / 60))


def _fading(random: Random) -> Iterator[float]:
    """Half a minute of nothing after about three of a clear sky."""
    while True:
        for level, seconds in ((1, 180), (0, 30)):
            yield from [level] * round(random.expovariate(SAMPLE_SECONDS / seconds))


KINDS: dict[str, Callable[[Random], Iterator[float]]] = {
    "steady": _steady,
    "drifting": _drifting,
    "shared": _shared,
    "fading": _fading,
}


class Trials(NamedTuple):
    predicted: float
    inside: float
    median_width: float
    """As a share of the true time left."""


def _trial(link: Iterator[float], random: Random) -> tuple[bool, float] | None:
    """A low backlog of ten minutes to three hours, perhaps behind a high one, and perhaps with a window."""
    samples = [_RATE * each for each in islice(link, random.randrange(12, MAX_SAMPLES))]
    start = moment = datetime(2026, 1, 10, tzinfo=UTC) + timedelta(minutes=random.randrange(1440))
    high, low = Lane("high", Gate()), Lane("low", Gate(random.choice([(), (), (("20:00-08:00",),)])))
    left = {low: _RATE * random.uniform(600, 10_800), high: _RATE * random.choice([0, 600.0])}
    eta = forecast({lane: Demand(size) for lane, size in left.items()}, Pace.of(samples), None, start)[low].eta
    if eta is None:
        return None
    shares = Shares()
    while left[low] > 0:
        waiting = {lane.priority: lane for lane, size in left.items() if size > 0 and lane.gate.is_open(moment)}
        if not waiting:
            moment = low.gate.changes_at(moment) or moment
            continue
        first, size = shares.order(waiting)[0], round(_RATE * SAMPLE_SECONDS * next(link))
        shares.spend(first, size, waiting)
        left[waiting[first]] -= size
        moment += timedelta(seconds=SAMPLE_SECONDS)
    return eta[0] <= moment <= eta[1], (eta[1] - eta[0]) / (moment - start)


def trials(kind: str, count: int) -> Trials:
    randoms = map(Random, range(count))
    found = [each for random in randoms if (each := _trial(KINDS[kind](random), random))]
    return Trials(len(found) / count, sum(it[0] for it in found) / len(found), median(it[1] for it in found))

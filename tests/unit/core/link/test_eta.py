"""The forecast of when a backlog will be delivered, given priorities, transfer windows and a varying link."""

from datetime import UTC, datetime, timedelta

import pytest

from bench.harness.link_simulation import LINK_KINDS, measure_eta_accuracy
from hawser.core.base.windows import TransferGate
from hawser.core.link.eta import Demand, Throughput, forecast
from hawser.core.link.scheduler import Lane

NOON = datetime(2026, 1, 10, 12, tzinfo=UTC)
HIGH, LOW, NIGHT = (
    Lane("high", TransferGate()),
    Lane("low", TransferGate()),
    Lane("low", TransferGate((("22:00-06:00",),))),
)
RATE = 128 << 10
STEADY = Throughput.of([0.96 * RATE] * 360)


def hours(demands, lane, pace=STEADY):
    """Returns the lane's ETA in hours from now."""
    return [(moment - NOON) / timedelta(hours=1) for moment in forecast(demands, pace, RATE, NOON)[lane].eta]


@pytest.mark.parametrize("kind", LINK_KINDS)
def test_the_true_finish_is_inside_the_range_nine_times_in_ten(kind):
    result = measure_eta_accuracy(kind, 150)
    assert result.predicted >= 0.8
    assert result.inside >= 0.9
    assert result.median_width < (0.25 if kind == "steady" else 1.6)


def test_ac_016_ten_gib_go_in_three_nights():
    early, late = hours({NIGHT: Demand(10 << 30)}, NIGHT)
    # At the limit it is 22.8 hours of transfer: two nights of 8, and most of a third.
    assert early == pytest.approx(10 + 48 + 6.8, abs=0.1)
    assert early + 0.9 < late < 10 + 72 + 2
    basis = forecast({NIGHT: Demand(10 << 30)}, STEADY, RATE, NOON)[NIGHT].basis
    assert all(
        part in basis for part in ("10 GiB", "122.9 KiB/s confirmed over 30 min", "limit 128 KiB/s", "22:00-06:00")
    )


def test_the_backlog_and_inflow_of_a_higher_priority_delay_the_eta():
    demands = {HIGH: Demand(RATE * 3600), LOW: Demand(RATE * 3600)}
    assert (hours(demands, HIGH)[0], hours(demands, LOW)[0]) == pytest.approx((17 / 16, 2), abs=0.01)
    assert hours({HIGH: Demand(0, RATE / 2), LOW: Demand(RATE * 3600)}, LOW)[0] == pytest.approx(2, abs=0.01)


@pytest.mark.parametrize(
    ("demand", "pace", "reason"),
    [
        (Demand(1 << 20), Throughput.of([RATE] * 3), "too few samples"),
        (Demand(1 << 20), Throughput.of([0] * 30), "nothing has been confirmed"),
        (Demand(1 << 20, RATE), STEADY, "the backlog grows"),
        (Demand(1 << 50), STEADY, "over a year"),
    ],
)
def test_there_is_no_eta_without_a_basis(demand, pace, reason):
    eta, basis = forecast({LOW: demand}, pace, RATE, NOON)[LOW]
    assert (eta, reason in basis) == (None, True)

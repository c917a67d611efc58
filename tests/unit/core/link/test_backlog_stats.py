"""The ETA and the reason for waiting that a flow's status gives."""

from datetime import UTC, datetime, timedelta

import pytest

from hawser.core.link.backlog_stats import BacklogStats
from hawser.core.link.eta import Throughput
from hawser.core.link.node_config import NodeConfig, NodeSettings
from hawser.core.link.protocol import Backlog
from tests.unit.samples import rule

NOW = datetime(2026, 3, 31, 10, 48, tzinfo=UTC)
# After compression, this takes an hour to send.
BACKLOG = Backlog(pending_events=41_208, pending_bytes=7_200_000, ratio=0.5)
STEADY = Throughput(seconds=600, mean=1000)
PLAIN = NodeConfig()


def stats(jobs_rule=None, backlog=BACKLOG, node_config=PLAIN, throughput=STEADY, offline=False) -> BacklogStats:
    rules = {"jobs": jobs_rule or rule()}
    return BacklogStats("up", rules, {"jobs": backlog}, node_config, throughput, now=NOW, as_of=NOW, offline=offline)


def test_the_eta_is_a_range_around_the_compressed_size_at_the_confirmed_rate():
    early, late = (moment - NOW for moment in stats().figures("jobs", blocked=False).eta)
    assert timedelta(minutes=45) < early < timedelta(hours=1) < late < timedelta(minutes=75)


@pytest.mark.parametrize(
    ("fields", "blocked", "reason"),
    [
        ({"offline": True}, False, "the ship is offline"),
        ({"node_config": NodeConfig(paused=True)}, False, "the rule is paused"),
        ({}, True, "the rule is blocked"),
        ({"throughput": Throughput(seconds=15, mean=1000)}, False, "too few samples"),
        ({"backlog": BACKLOG.model_copy(update={"inflow": 4000})}, False, "grow"),
    ],
)
def test_the_eta_is_null_with_the_reason_when_it_cannot_be_known(fields, blocked, reason):
    figures = stats(**fields).figures("jobs", blocked)
    assert (figures.eta, reason in figures.eta_basis) == (None, True)


def test_a_closed_window_says_when_it_opens_in_the_ships_zone_and_delays_the_eta():
    singapore = NodeConfig(settings=NodeSettings(timezone="Asia/Singapore"))
    closed = stats(rule(transfer_window=["22:00-06:00"]), node_config=singapore)
    assert closed.window_reason("jobs").endswith(
        "22:00 Asia/Singapore, in 3 h 12 min. 41,208 changes (6.9 MiB) queued."
    )
    assert closed.figures("jobs", blocked=False).eta[0] > NOW + timedelta(hours=3, minutes=12 + 45)

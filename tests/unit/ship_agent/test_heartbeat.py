"""A heartbeat leaves out only what the shore has counted, and new figures make one due."""

import json
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from hawser.clock import Clock
from hawser.core.link.protocol import CaptureStatus, HeartbeatResponse
from ship_agent.link.heartbeat import HeartbeatSender
from ship_agent.link.meter import ALL_TRAFFIC, Meter
from ship_agent.storage.records import ActiveRules, Health
from ship_agent.storage.state import ShipState


@pytest.mark.parametrize("disk_is_full", [False, True])
@pytest.mark.parametrize("late", [False, True])
async def test_the_rules_are_sent_again_only_after_a_heartbeat_that_came_late(tmp_path, late, disk_is_full):
    sent = []

    async def call(_path, body, _response_type):
        sent.append(json.loads(body))
        return HeartbeatResponse(now_ms=int(time.time() * 1000), late=late)

    def fail(_record):
        raise sqlite3.OperationalError("database or disk is full")

    with closing(ShipState(tmp_path, create=True)) as state:
        state.put(ActiveRules(revision=3))
        if disk_is_full:
            state.put = fail
        link = SimpleNamespace(call=call, meter=SimpleNamespace(save=lambda _state: None))
        sender = HeartbeatSender(state, link, Clock(), Health())
        for capture_state in ("starting", "streaming"):
            assert await sender.send_if_due(CaptureStatus(state=capture_state))
    assert ["rules" in heartbeat for heartbeat in sent] == [True, late]


async def test_a_rules_bytes_are_reported_at_once_if_the_last_heartbeat_had_them_only_in_the_total(tmp_path):
    sent = []

    async def call(_path, body, _response_type):
        sent.append(json.loads(body))
        return HeartbeatResponse(now_ms=int(time.time() * 1000))

    with closing(ShipState(tmp_path, create=True)) as state:
        meter = Meter(Clock())
        sender = HeartbeatSender(state, SimpleNamespace(call=call, meter=meter), Clock(), Health())
        for rule, size_bytes in ((ALL_TRAFFIC, 100_000), ("logs", 99_000), ("logs", 100)):
            meter.count(rule, up=size_bytes)
            await sender.send_if_due(CaptureStatus(state="streaming"))
    reported = [(used.get("rule", ALL_TRAFFIC), used["up"]) for heartbeat in sent for used in heartbeat["usage"]]
    assert reported == [(ALL_TRAFFIC, 100_000), ("logs", 99_000)]

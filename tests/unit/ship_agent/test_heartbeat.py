"""A heartbeat leaves out only what the shore has counted."""

import json
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import pytest

from hawser.clock import Clock
from hawser.core.link.protocol import CaptureStatus, HeartbeatResponse
from ship_agent.link.heartbeat import HeartbeatSender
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

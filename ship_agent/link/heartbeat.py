"""The heartbeat. It goes when something has changed, and says only what has."""

from __future__ import annotations

import secrets
import sqlite3
from contextlib import suppress

from hawser import __version__
from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import Cursor
from hawser.core.link.node_config import NodeConfig
from hawser.core.link.protocol import (
    HEARTBEAT_SECONDS,
    Backlog,
    CaptureStatus,
    Heartbeat,
    HeartbeatNumber,
    HeartbeatResponse,
    MarkerCount,
    RulesAnswer,
    Usage,
)
from ship_agent.link import gauges
from ship_agent.link.clock import Clock
from ship_agent.link.http import Link
from ship_agent.link.poll_response import refuse_if_overtaken
from ship_agent.storage import inbox, outbox, queries
from ship_agent.storage.records import ActiveRules, Counted, Health, Progress, Readings, Reported
from ship_agent.storage.state import ShipState

_UNTOLD_BYTES = 4 << 10
_CREEP_BYTES = 32 << 10
_NEW_REASON_SECONDS = 15
_LINK_SHARE = 0.02
"""Of the node's limit, for figures that are not urgent."""


class HeartbeatSender:
    """For as long as every report arrives."""

    def __init__(self, state: ShipState, link: Link, clock: Clock, health: Health) -> None:
        self._state, self._link, self._clock, self._health = state, link, clock, health
        self._rules: RulesAnswer | None = None
        self._backlogs: dict[str, Backlog] = {}
        self._notices: list[str] = []
        self._reason: str | None = None
        self._essentials: object = None
        self._told_at = self._rests_until = self._deaf_since = 0.0
        self.recover: str | None = None

    async def report(self, capture: CaptureStatus) -> bool:
        """Gives whether there was reason to."""
        state, now = self._state, self._clock.monotonic()
        # With a full disk there is most reason to report.
        with suppress(sqlite3.OperationalError):
            self._link.meter.save(state)
        report, backlogs, usage = self._compose(capture), gauges.backlogs(state), queries.unreported_usage(state)
        rules = report.rules
        essentials = (
            *(
                rules,
                report.parked,
                report.barrier,
                report.retries,
                report.config_revision,
                report.alarms,
                report.giving_way,
            ),
            *(report.counted, capture.state, capture.notices, report.markers.incarnation),
        )
        moved = any(_has_moved(self._backlogs.get(rule, Backlog()), each) for rule, each in backlogs.items())
        moved = moved or sum(row[4] for row in usage if not row[1]) > _UNTOLD_BYTES
        # Only a receipt says when to recover, and a ship that waits for that asks less and less often.
        deaf = report.overtaken or self.recover
        self._deaf_since = (self._deaf_since or now) if deaf else 0
        period = min(HEARTBEAT_SECONDS, (now - self._deaf_since) / 4) if deaf else HEARTBEAT_SECONDS
        # A stall's reason only counts the seconds.
        if capture.state != "stalled" and capture.reason != self._reason:
            period = min(period, _NEW_REASON_SECONDS)
        due = (moved and now >= self._rests_until) or now - self._told_at >= period
        if (essentials == self._essentials or (report.overtaken and self._told_at)) and not due:
            return False
        report.rules = None if rules == self._rules else rules
        if capture.notices and capture.notices == self._notices:
            report.capture, report.same_notices = capture.model_copy(update={"notices": []}), True
        report.backlogs = {rule: each for rule, each in backlogs.items() if self._backlogs.get(rule) != each}
        report.usage = [Usage(day=day, rule=rule, up=up, down=down) for day, rule, up, down, _ in usage]
        body = report.model_dump_json(exclude_defaults=True).encode()
        receipt = await self._link.call("report", body, HeartbeatResponse)
        # The shore read its clock at some moment of the call.
        ahead, doubt = self._clock.now().timestamp() - receipt.now_ms / 1000, self._clock.monotonic() - now
        is_off = abs(ahead) - doubt > gauges.CLOCK_TOLERANCE_SECONDS
        self._health.clock_ahead_seconds = round(ahead / 60) * 60 if is_off else 0
        self.recover, self._told_at = receipt.recover, now
        if receipt.behind:
            with suppress(HawserError):
                refuse_if_overtaken(state, proven=True)
            return True
        with suppress(sqlite3.OperationalError), state.transaction():
            state.put(Reported(acknowledged=report.heartbeat_number.number, next_tag=secrets.token_hex(4)))
            if receipt.late:
                return True
            for each in report.usage:
                queries.mark_usage_reported(state, each.day.isoformat(), each.rule, each.up + each.down)
            queries.delete_old_usage(state, self._clock.now().date().isoformat())
        limit = state.get(NodeConfig).settings.up_limit
        self._rules, self._backlogs, self._essentials = rules, backlogs, essentials
        self._notices, self._reason = capture.notices, capture.reason
        self._rests_until = now + max(len(body) / (limit * _LINK_SHARE) if limit else 0, receipt.delay_ms / 1000)
        return True

    def _compose(self, capture: CaptureStatus) -> Heartbeat:
        state = self._state
        cursor, active, readings, flows = (
            state.get(Cursor),
            state.get(ActiveRules),
            state.get(Readings),
            outbox.flows(state),
        )
        positions = {identifier: rule.position for identifier, rule in active.rules.items()}
        (received, checkpoint), reported = outbox.positions(state), state.get(Reported)
        return Heartbeat(
            client_version=__version__,
            capture=capture,
            heartbeat_number=HeartbeatNumber(
                number=reported.acknowledged + 1,
                tag=reported.next_tag,
                tried_ms=int(self._clock.now().timestamp() * 1000),
            ),
            markers=MarkerCount(total=sum(cursor.marker_counts.values()), incarnation=cursor.incarnation),
            overtaken=state.get(Progress).overtaken,
            barrier=cursor.barrier,
            barrier_seq=cursor.barrier_seq,
            barrier_seqs={rule: seq for rule, seq in cursor.barrier_seqs.items() if flows[rule].finished < seq},
            received=received,
            checkpoint=checkpoint,
            config_revision=state.get(NodeConfig).revision,
            retries=self._health.retries,
            last_error=self._health.last_error,
            last_error_at=self._health.last_error_at,
            rules=RulesAnswer(
                revision=active.revision, active=positions, refused=active.refused, blocked=active.blocked
            ),
            parked=inbox.parked_rules(state),
            giving_way=readings.giving_way,
            alarms=readings.alarms,
            pace_up=readings.pace_up,
            pace_down=readings.pace_down,
            queue_bytes=gauges.queue_bytes(state),
            free_disk_bytes=readings.free_disk_bytes,
            counted=state.get(Counted).expiries,
        )


def _has_moved(told: Backlog, now: Backlog) -> bool:
    """Pulses make the estimate of its share of Kafka creep. That can wait for the heartbeat."""
    creep_bytes = abs(now.queue_bytes - told.queue_bytes)
    return creep_bytes > _CREEP_BYTES or now.model_copy(update={"queue_bytes": told.queue_bytes}) != told

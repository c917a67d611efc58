"""Sends the ship's heartbeats. One goes at once for an urgent change, after a delay for new figures, and else rarely.

To save bytes, a heartbeat leaves out the rules, notices and backlogs that the shore already has.
"""

import secrets
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import suppress

from hawser import __version__
from hawser.clock import Clock
from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import Cursor
from hawser.core.link.key_report import KeyReport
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
from ship_agent.link.http import Link
from ship_agent.link.poll_response import raise_if_state_is_copy
from ship_agent.storage import inbox, outbox, queries
from ship_agent.storage.queries import UnreportedUsage
from ship_agent.storage.records import (
    ActiveRules,
    ExpiryCounts,
    GaugeReadings,
    Health,
    HeartbeatNumbering,
    ResultProgress,
    TriggerWarnings,
)
from ship_agent.storage.state import ShipState

_CLOCK_TOLERANCE_SECONDS = 60
_UNREPORTED_USAGE_BYTES = 4 << 10
"""More unreported traffic than this counts as a new figure."""
_QUEUE_DRIFT_BYTES = 32 << 10
"""Pulses make the estimate of a rule's bytes in Kafka drift. Only a larger change counts as a new figure."""
_NEW_REASON_SECONDS = 15
"""The longest period while the capture has a reason that the shore lacks."""
_LINK_SHARE = 0.02
"""The share of the node's upload limit that heartbeats may use for figures that are not urgent."""


class HeartbeatSender:
    """Sends heartbeats, and remembers what the shore has. A failed call leaves that unknown: make a new sender."""

    def __init__(self, state: ShipState, link: Link, clock: Clock, health: Health) -> None:
        self._state, self._link, self._clock, self._health = state, link, clock, health
        self._delivered: Heartbeat | None = None
        """The last heartbeat that the shore has counted, with nothing left out."""
        self._sent_at: float | None = None
        self._figures_delay_end = 0.0
        self._awaiting_recovery_since: float | None = None
        self.when_to_recover: str | None = None
        """When the shore wants the ship to start a new epoch, by its last response."""

    async def send_if_due(self, capture: CaptureStatus) -> bool:
        """Sends a heartbeat if one is due, and returns whether it did."""
        now = self._clock.monotonic()
        # A full disk must not stop the heartbeat, which is how the shore learns of it.
        with suppress(sqlite3.OperationalError):
            self._link.meter.save(self._state)
        heartbeat, usage = self._compose(capture), queries.unreported_usage(self._state)
        if not self._is_due(heartbeat, usage, now):
            return False
        heartbeat.usage = [Usage(day=row.day, rule=row.rule, up=row.up, down=row.down) for row in usage]
        body = self._without_repeats(heartbeat).model_dump_json(exclude_defaults=True).encode()
        response = await self._link.call("report", body, HeartbeatResponse)
        self._compare_clocks(response, started_at=now)
        self.when_to_recover, self._sent_at = response.recover, now
        if response.behind:
            with suppress(HawserError):
                raise_if_state_is_copy(self._state, proven=True)
        elif self._record_response(heartbeat, response):
            self._delivered = heartbeat
            limit = self._state.get(NodeConfig).settings.up_limit
            own_delay_seconds = len(body) / (limit * _LINK_SHARE) if limit else 0
            self._figures_delay_end = now + max(own_delay_seconds, response.delay_ms / 1000)
        return True

    def _is_due(self, heartbeat: Heartbeat, usage: Sequence[UnreportedUsage], now: float) -> bool:
        period_seconds = self._period_seconds(heartbeat, now)
        if self._sent_at is None or now - self._sent_at >= period_seconds:
            return True
        delivered = self._delivered
        # A rule's bytes are counted when their call ends, so an earlier heartbeat may have had them only in the total.
        has_new_figures = any(row.unreported_bytes > _UNREPORTED_USAGE_BYTES for row in usage) or _backlogs_differ(
            delivered.backlogs if delivered else {}, heartbeat.backlogs
        )
        if has_new_figures and now >= self._figures_delay_end:
            return True
        # An old copy's heartbeats may never be counted, so they would always look urgent.
        return not heartbeat.state_is_copy and (not delivered or _urgent_fields(heartbeat) != _urgent_fields(delivered))

    def _period_seconds(self, heartbeat: Heartbeat, now: float) -> float:
        """Returns the longest time between two heartbeats, and notes since when the ship has awaited a recovery."""
        period_seconds: float = HEARTBEAT_SECONDS
        if heartbeat.state_is_copy or self.when_to_recover:
            # Only a heartbeat's response says when to recover, so the ship asks often at first, and then less often.
            self._awaiting_recovery_since = self._awaiting_recovery_since or now
            period_seconds = min(period_seconds, (now - self._awaiting_recovery_since) / 4)
        else:
            self._awaiting_recovery_since = None
        delivered_reason = self._delivered.capture.reason if self._delivered else None
        # A stall's reason changes all the time, since it counts the seconds.
        if heartbeat.capture.state != "stalled" and heartbeat.capture.reason != delivered_reason:
            period_seconds = min(period_seconds, _NEW_REASON_SECONDS)
        return period_seconds

    def _without_repeats(self, heartbeat: Heartbeat) -> Heartbeat:
        """Returns a copy of the heartbeat without the rules, notices and backlogs that the shore already has."""
        short, delivered = heartbeat.model_copy(), self._delivered
        if not delivered:
            return short
        if heartbeat.rules == delivered.rules:
            short.rules = None
        if heartbeat.capture.notices and heartbeat.capture.notices == delivered.capture.notices:
            short.capture = heartbeat.capture.model_copy(update={"notices": []})
            short.same_notices = True
        short.backlogs = {
            rule: backlog for rule, backlog in heartbeat.backlogs.items() if delivered.backlogs.get(rule) != backlog
        }
        return short

    def _compare_clocks(self, response: HeartbeatResponse, started_at: float) -> None:
        """Notes how far the ship's clock is from the shore's, in whole minutes, if that is beyond the tolerance."""
        ahead_seconds = self._clock.now().timestamp() - response.now_ms / 1000
        # The shore read its clock at some moment of the call.
        uncertainty_seconds = self._clock.monotonic() - started_at
        is_off = abs(ahead_seconds) - uncertainty_seconds > _CLOCK_TOLERANCE_SECONDS
        self._health.clock_ahead_seconds = round(ahead_seconds / 60) * 60 if is_off else 0

    def _record_response(self, heartbeat: Heartbeat, response: HeartbeatResponse) -> bool:
        """Stores the heartbeat's number and marks its usage as reported. Returns False if it came too late to count."""
        state = self._state
        with suppress(sqlite3.OperationalError), state.transaction():
            state.put(HeartbeatNumbering(acknowledged=heartbeat.heartbeat_number.number, next_tag=secrets.token_hex(4)))
            if not response.late:
                for usage in heartbeat.usage:
                    queries.mark_usage_reported(state, usage.day.isoformat(), usage.rule, usage.up + usage.down)
                queries.delete_old_usage(state, self._clock.now().date().isoformat())
        return not response.late

    def _compose(self, capture: CaptureStatus) -> Heartbeat:
        """Returns a heartbeat with everything but the usage."""
        state = self._state
        cursor, active, readings = state.get(Cursor), state.get(ActiveRules), state.get(GaugeReadings)
        flows, positions, reported = outbox.flows(state), outbox.positions(state), state.get(HeartbeatNumbering)
        return Heartbeat(
            client_version=__version__,
            capture=capture,
            heartbeat_number=HeartbeatNumber(
                number=reported.acknowledged + 1,
                tag=reported.next_tag,
                tried_ms=int(self._clock.now().timestamp() * 1000),
            ),
            markers=MarkerCount(total=sum(cursor.marker_counts.values()), incarnation=cursor.incarnation),
            state_is_copy=state.get(ResultProgress).state_is_copy,
            barrier=cursor.barrier,
            barrier_seq=cursor.barrier_seq,
            barrier_seqs={rule: seq for rule, seq in cursor.barrier_seqs.items() if flows[rule].finished < seq},
            received=positions.received,
            checkpoint=positions.checkpoint,
            config_revision=state.get(NodeConfig).revision,
            retries=self._health.retries,
            last_error=self._health.last_error,
            last_error_at=self._health.last_error_at,
            rules=RulesAnswer(
                revision=active.revision,
                active={assignment: rule.position for assignment, rule in active.rules.items()},
                refused=active.refused,
                blocked=active.blocked,
                warnings={
                    key: own for key, own in state.get(TriggerWarnings).by_assignment.items() if key in active.rules
                },
            ),
            backlogs=gauges.backlogs(state),
            parked=inbox.parked_rules(state),
            paused_by_quota=readings.giving_way,
            alarms=[*readings.alarms, *state.get(KeyReport).alarms],
            throughput_up=readings.pace_up,
            throughput_down=readings.pace_down,
            queue_bytes=gauges.queue_bytes(state),
            free_disk_bytes=readings.free_disk_bytes,
            counted=state.get(ExpiryCounts).expiries,
        )


def _urgent_fields(heartbeat: Heartbeat) -> tuple[object, ...]:
    """Returns the fields whose change the shore should learn of at once."""
    return (
        heartbeat.rules,
        heartbeat.parked,
        heartbeat.barrier,
        heartbeat.retries,
        heartbeat.config_revision,
        heartbeat.alarms,
        heartbeat.paused_by_quota,
        heartbeat.counted,
        heartbeat.capture.state,
        heartbeat.capture.notices,
        heartbeat.markers.incarnation,
    )


def _backlogs_differ(delivered: Mapping[str, Backlog], current: Mapping[str, Backlog]) -> bool:
    """Returns whether any rule's backlog has changed by more than the drift of its `queue_bytes`."""
    for rule, backlog in current.items():
        before = delivered.get(rule, Backlog())
        if abs(backlog.queue_bytes - before.queue_bytes) > _QUEUE_DRIFT_BYTES:
            return True
        if backlog.model_copy(update={"queue_bytes": before.queue_bytes}) != before:
            return True
    return False

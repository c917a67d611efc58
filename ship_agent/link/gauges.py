"""Samples the backlog every few seconds: how fast it moves, what it will cost, and how it stands to its quotas."""

from __future__ import annotations

import shutil
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hawser.core.base.units import format_duration
from hawser.core.capture.cursor import Cursor
from hawser.core.link import quotas
from hawser.core.link.eta import MAX_SAMPLES, Pace
from hawser.core.link.node_config import NodeConfig, NodeSettings
from hawser.core.link.protocol import Alarm, Backlog
from hawser.core.messages import wire
from hawser.core.rows.changes import Batch
from hawser.core.rules.rules import Rule
from hawser.settings import ShipSettings
from ship_agent.link.clock import Clock
from ship_agent.storage import encoded_batches, outbox, plans, queries
from ship_agent.storage.queries import OutboxFlow
from ship_agent.storage.records import Health, Inbox, Readings, ShoreBacklogs, Trimmed
from ship_agent.storage.state import ShipState

CLOCK_TOLERANCE_SECONDS = 60
_INFLOW_SECONDS = 30
_SAMPLE_BYTES = 128 << 10
_CUT_BYTES = 1 << 20
"""Where a sample ends inside a large transaction."""
_RESAMPLE_SECONDS = 60
_NEAR_SHARE = 0.8


def backlogs(state: ShipState) -> dict[str, Backlog]:
    """Of the way up. The counts are of this moment, and the estimates from the last sample."""
    return _backlogs(state, outbox.flows(state), state.get(Readings))


def _backlogs(state: ShipState, flows: Mapping[str, OutboxFlow], readings: Readings) -> dict[str, Backlog]:
    found, events = {}, sum(flow.pending_events for flow in flows.values())
    # Kafka also holds markers, and tables that no rule reads. Those count only against the node's quota.
    each_bytes = min(readings.record_bytes, readings.kafka_bytes // (events or 1))
    for rule, flow in flows.items():
        if flow.captured or flow.outside_events:
            found[rule] = backlog = Backlog.model_validate(flow._asdict())
        if flow.pending_events:
            backlog.ratio, backlog.inflow = readings.ratios.get(rule, 1), readings.inflows.get(rule, 0)
            backlog.queue_bytes = flow.pending_bytes + _rounded(each_bytes * flow.pending_events)
            backlog.oldest_business_time, backlog.newest_business_time = queries.business_time_range(state, rule)
    return found


def queue_bytes(state: ShipState) -> int:
    return state.get(Readings).kafka_bytes + sum(flow.pending_bytes for flow in outbox.flows(state).values())


def _rounded(size_bytes: float) -> int:
    """So that a backlog that stands still is not reported again."""
    return round(float(f"{size_bytes:.2g}"))


class _Speedometer:
    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=MAX_SAMPLES)
        self._limit: int | None = None
        self._was_busy = False

    def sample(self, size_bytes: float, seconds: float, busy: bool, limit: int | None) -> Pace:
        """Only a spell that both began and ended with work to do shows what the link can."""
        if limit != self._limit:
            self._samples.clear()
            self._limit, self._was_busy = limit, False
        if busy and self._was_busy:
            self._samples.append(size_bytes / seconds)
        self._was_busy = busy
        return Pace.of(list(self._samples))


class Gauges:
    def __init__(self, state: ShipState, settings: ShipSettings, clock: Clock) -> None:
        self._state, self._settings, self._clock = state, settings, clock
        self._up, self._down = _Speedometer(), _Speedometer()
        self._history = deque([(clock.monotonic(), outbox.flows(state))])
        self._applied_bytes = state.get(Inbox).applied_bytes
        self._sampled: dict[str, tuple[float, int, float]] = {}
        self.pressed = False
        """It is near its quota, so Kafka keeps no second copy of what the outbox holds."""

    def read(self, queue_end: int, in_touch: bool, commands_ready: bool) -> bool:
        """Gives whether its alarms have changed."""
        state, now, flows = self._state, self._clock.monotonic(), outbox.flows(self._state)
        governance, before, cursor = state.get(NodeConfig), state.get(Readings), state.get(Cursor)
        rules = {name: plan.rule for name, plan in plans.current(state).items()}
        record_bytes = cursor.read_bytes // (cursor.offset or 1)
        unread_bytes = max(0, queue_end - (cursor.offset or 0)) * record_bytes
        readings = Readings(
            ratios={rule: self._ratio(flow, now) for rule, flow in flows.items() if flow.pending_events},
            inflows=self._inflows(flows, now),
            # A change has its own record, and one that ends its transaction.
            record_bytes=_rounded(2 * record_bytes),
            kafka_bytes=max(0, cursor.read_bytes - state.get(Trimmed).read_bytes) + unread_bytes,
            free_disk_bytes=_free_bytes([self._settings.state_dir, self._settings.kafka_dir]),
        )
        own = _backlogs(state, flows, readings)
        readings.alarms = list(self._alarms(governance.settings, rules, own, readings))
        pending = {rule: each.pending_events for rule, each in own.items()}
        readings.giving_way = quotas.giving_way(readings.alarms, rules, pending)

        last_at, last = self._history[-1]
        confirmed = sum(
            (_finished_bytes(flow) - _finished_bytes(last.get(rule, OutboxFlow(rule))))
            * readings.ratios.get(rule, before.ratios.get(rule, 1))
            for rule, flow in flows.items()
        )
        moving = [
            flow
            for rule, flow in flows.items()
            if flow.pending_events and (confirmed or flow.received < flow.last_seq)
            if governance.settings.gate(rules[rule]).is_open(self._clock.now()) and rule not in readings.giving_way
        ]
        works, seconds, mailbox = in_touch and not governance.paused, max(now - last_at, 0.001), state.get(Inbox)
        readings.pace_up = self._up.sample(confirmed, seconds, works and bool(moving), governance.settings.up_limit)
        applied, self._applied_bytes = mailbox.applied_bytes - self._applied_bytes, mailbox.applied_bytes
        busy = works and (commands_ready or bool(queries.oldest_inbox_batch(state, "main")))
        readings.pace_down = self._down.sample(applied, seconds, busy, governance.settings.down_limit)
        self._history.append((now, flows))
        state.put(readings)
        return (readings.alarms, readings.giving_way) != (before.alarms, before.giving_way)

    def _inflows(self, flows: Mapping[str, OutboxFlow], now: float) -> dict[str, int]:
        while len(self._history) > 1 and now - self._history[1][0] >= _INFLOW_SECONDS:
            self._history.popleft()
        since, then = self._history[0]
        seconds = max(_INFLOW_SECONDS, now - since)
        grown = {
            rule: flow.captured_bytes - then.get(rule, OutboxFlow(rule)).captured_bytes for rule, flow in flows.items()
        }
        return {rule: _rounded(size / seconds) for rule, size in grown.items() if size}

    def _ratio(self, flow: OutboxFlow, now: float) -> float:
        """Packs the start of the backlog, as sending it would."""
        at, size_bytes, ratio = self._sampled.get(flow.rule, (now, 0, 1.0))
        moved = flow.pending_bytes != size_bytes and now - at >= _RESAMPLE_SECONDS
        if moved or flow.pending_bytes > 2 * size_bytes:
            packer, _, _ = encoded_batches.pack(
                self._state, {flow.rule: flow.finished}, _SAMPLE_BYTES, cut_bytes=_CUT_BYTES
            )
            if packer.read_bytes:
                body = wire.encode(Batch(1, packer.changes(tell_spared=True)), self._settings.compression)
                ratio = min(100, round(len(body) / packer.read_bytes, 4))
                self._sampled[flow.rule] = now, flow.pending_bytes, ratio
        return ratio

    def _alarms(
        self, settings: NodeSettings, rules: Mapping[str, Rule], own: Mapping[str, Backlog], readings: Readings
    ) -> Iterator[Alarm]:
        total = readings.kafka_bytes + sum(each.pending_bytes for each in own.values())
        whole = [
            *quotas.node_alarms(settings.quota, total),
            *quotas.disk_alarms(settings.min_free_disk, readings.free_disk_bytes or 0),
        ]
        near = bool(whole or list(quotas.node_alarms(settings.quota, round(total / _NEAR_SHARE))))
        self.pressed = near or (self.pressed and any(each.pending_events for each in own.values()))
        yield from whole
        for rule, backlog in own.items():
            yield from quotas.rule_alarms(rules[rule], backlog.queue_bytes, "ship")
        for rule, backlog in self._state.get(ShoreBacklogs).backlogs.items():
            yield from quotas.rule_alarms(rules[rule], backlog.queue_bytes, "shore") if rule in rules else ()
        health = self._state.get(Health)
        yield from quotas.binlog_alarms(health.retention_seconds, health.behind_seconds)
        if ahead := health.clock_ahead_seconds:
            amount = f"{format_duration(abs(ahead))} {'ahead of' if ahead > 0 else 'behind'} the shore's"
            yield Alarm(kind="clock", message=f"The ship's clock is {amount}, so its windows are off. Set it.")


def _finished_bytes(flow: OutboxFlow) -> int:
    return flow.captured_bytes - flow.pending_bytes


def _free_bytes(folders: Sequence[Path | None]) -> int:
    return min(shutil.disk_usage(folder).free for folder in folders if folder)

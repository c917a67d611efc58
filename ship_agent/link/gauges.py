"""Samples the backlog every few seconds: how fast it moves, how well it compresses, and whether it exceeds a quota.

Each sample is stored as a state record, from which the heartbeat and `hawser-ship status` take their figures.
"""

import shutil
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from hawser.clock import Clock
from hawser.core.apply.streams import MAIN_STREAM
from hawser.core.base.units import format_duration
from hawser.core.capture.cursor import Cursor
from hawser.core.link import quotas
from hawser.core.link.eta import MAX_SAMPLES, Throughput
from hawser.core.link.node_config import NodeConfig, NodeSettings
from hawser.core.link.protocol import Alarm, Backlog
from hawser.core.messages import wire
from hawser.core.rows.changes import Batch
from hawser.core.rules.rules import Rule
from hawser.settings import ShipSettings
from ship_agent.storage import encoded_batches, outbox, plans, queries
from ship_agent.storage.queries import OutboxFlow
from ship_agent.storage.records import GaugeReadings, Health, Inbox, KafkaTrimPoint, ShoreBacklogs
from ship_agent.storage.state import ShipState

_INFLOW_SECONDS = 30
"""The time over which a rule's inflow is averaged."""
_RATIO_SAMPLE_BYTES = 128 << 10
"""How much of a rule's backlog is encoded to estimate its compression ratio."""
_RATIO_CUT_BYTES = 1 << 20
"""Where that sample ends inside a large transaction."""
_RESAMPLE_SECONDS = 60
_NEAR_QUOTA_SHARE = 0.8


def backlogs(state: ShipState) -> dict[str, Backlog]:
    """Returns each rule's backlog towards the shore. The counts are current; the estimates are from the last sample."""
    return _backlogs(state, outbox.flows(state), state.get(GaugeReadings))


def _backlogs(state: ShipState, flows: Mapping[str, OutboxFlow], readings: GaugeReadings) -> dict[str, Backlog]:
    pending_events = sum(flow.pending_events for flow in flows.values())
    # Kafka also has markers, and tables that no rule reads. Those count only against the node's quota.
    kafka_bytes_per_change = min(readings.record_bytes, readings.kafka_bytes // (pending_events or 1))
    by_rule = {}
    for rule, flow in flows.items():
        if flow.captured or flow.outside_events:
            by_rule[rule] = backlog = Backlog.model_validate(flow._asdict())
        if flow.pending_events:
            backlog.ratio, backlog.inflow = readings.ratios.get(rule, 1), readings.inflows.get(rule, 0)
            backlog.queue_bytes = flow.pending_bytes + _rounded(kafka_bytes_per_change * flow.pending_events)
            backlog.oldest_business_time, backlog.newest_business_time = queries.business_time_range(state, rule)
    return by_rule


def queue_bytes(state: ShipState) -> int:
    """Returns the bytes in Kafka and the outbox together, which count against the node's quota."""
    return state.get(GaugeReadings).kafka_bytes + sum(flow.pending_bytes for flow in queries.outbox_flows(state))


def _rounded(size_bytes: float) -> int:
    """Rounds an estimate to two significant digits, so that a backlog that stands still is not reported again."""
    return round(float(f"{size_bytes:.2g}"))


class _FlowSample(NamedTuple):
    """Each rule's flow at one moment."""

    taken_at: float
    flows: Mapping[str, OutboxFlow]

    def flow(self, rule: str) -> OutboxFlow:
        return self.flows.get(rule, OutboxFlow(rule))


class _RatioSample(NamedTuple):
    """A rule's compression ratio, with the time and the size of the backlog at which it was measured."""

    taken_at: float
    pending_bytes: int
    ratio: float


class _ThroughputGauge:
    """Measures one direction of the link. It starts over whenever that direction's limit changes."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=MAX_SAMPLES)
        self._limit: int | None = None
        self._was_busy = False

    def sample(self, size_bytes: float, seconds: float, busy: bool, limit: int | None) -> Throughput:
        """Adds an interval and returns the pace. Only an interval that began and ended busy shows the link's speed."""
        if limit != self._limit:
            self._samples.clear()
            self._limit, self._was_busy = limit, False
        if busy and self._was_busy:
            self._samples.append(size_bytes / seconds)
        self._was_busy = busy
        return Throughput.of(list(self._samples))


class Gauges:
    """Takes the samples, and keeps the recent ones from which rates are worked out."""

    def __init__(self, state: ShipState, settings: ShipSettings, clock: Clock) -> None:
        self._state, self._settings, self._clock = state, settings, clock
        self._up, self._down = _ThroughputGauge(), _ThroughputGauge()
        self._history = deque([_FlowSample(clock.monotonic(), outbox.flows(state))])
        self._applied_bytes = state.get(Inbox).applied_bytes
        self._ratios: dict[str, _RatioSample] = {}
        self.is_near_quota = False
        """Whether the node is near its quota or short of disk, so that Kafka should keep no copy of the outbox.

        It stays true until the outbox is empty.
        """

    def take_sample(self, queue_end: int, link_is_up: bool, commands_ready: bool) -> bool:
        """Takes a sample and stores it. Returns whether the alarms, or the rules that a quota pauses, have changed."""
        state = self._state
        sample = _FlowSample(self._clock.monotonic(), outbox.flows(state))
        config, previous = state.get(NodeConfig), state.get(GaugeReadings)
        rules = {name: plan.rule for name, plan in plans.current(state).items()}

        readings = self._measure_backlog(sample, queue_end)
        up_backlogs = _backlogs(state, sample.flows, readings)
        readings.alarms = [
            *self._check_node_quota(config.settings, up_backlogs, readings),
            *self._rule_alarms(rules, up_backlogs),
            *_health_alarms(state.get(Health)),
        ]
        pending_events = {rule: backlog.pending_events for rule, backlog in up_backlogs.items()}
        readings.giving_way = quotas.paused_by_quota(readings.alarms, rules, pending_events)

        may_transfer = link_is_up and not config.paused
        seconds = max(sample.taken_at - self._history[-1].taken_at, 0.001)
        confirmed_bytes = self._confirmed_bytes(sample, previous.ratios | readings.ratios)
        is_sending = any(
            config.settings.gate(rules[rule]).is_open(self._clock.now()) and rule not in readings.giving_way
            for rule, flow in sample.flows.items()
            if flow.pending_events and (confirmed_bytes or flow.received < flow.last_seq)
        )
        up_limit, down_limit = config.settings.up_limit, config.settings.down_limit
        readings.pace_up = self._up.sample(confirmed_bytes, seconds, may_transfer and is_sending, up_limit)
        readings.pace_down = self._sample_down(seconds, may_transfer, commands_ready, down_limit)

        self._history.append(sample)
        state.put(readings)
        return (readings.alarms, readings.giving_way) != (previous.alarms, previous.giving_way)

    def _measure_backlog(self, sample: _FlowSample, queue_end: int) -> GaugeReadings:
        """Returns new readings with the sizes, the compression ratios and the inflows."""
        cursor = self._state.get(Cursor)
        mean_record_bytes = cursor.read_bytes // (cursor.offset or 1)
        unread_bytes = max(0, queue_end - (cursor.offset or 0)) * mean_record_bytes
        pending = [flow for flow in sample.flows.values() if flow.pending_events]
        return GaugeReadings(
            ratios={flow.rule: self._compression_ratio(flow, sample.taken_at) for flow in pending},
            inflows=self._inflows(sample),
            # A change has its own record, and one that ends its transaction.
            record_bytes=_rounded(2 * mean_record_bytes),
            kafka_bytes=max(0, cursor.read_bytes - self._state.get(KafkaTrimPoint).read_bytes) + unread_bytes,
            free_disk_bytes=_free_bytes([self._settings.state_dir, self._settings.kafka_dir]),
        )

    def _inflows(self, sample: _FlowSample) -> dict[str, int]:
        """Returns the bytes a second that each rule has lately added to the outbox, and drops older samples."""
        while len(self._history) > 1 and sample.taken_at - self._history[1].taken_at >= _INFLOW_SECONDS:
            self._history.popleft()
        oldest = self._history[0]
        seconds = max(_INFLOW_SECONDS, sample.taken_at - oldest.taken_at)
        added = {rule: flow.captured_bytes - oldest.flow(rule).captured_bytes for rule, flow in sample.flows.items()}
        return {rule: _rounded(size_bytes / seconds) for rule, size_bytes in added.items() if size_bytes}

    def _compression_ratio(self, flow: OutboxFlow, now: float) -> float:
        """Estimates a rule's ratio by encoding the start of its backlog, as sending would. Reuses a recent result."""
        last = self._ratios.get(flow.rule, _RatioSample(now, 0, 1.0))
        is_outdated = flow.pending_bytes != last.pending_bytes and now - last.taken_at >= _RESAMPLE_SECONDS
        if not is_outdated and flow.pending_bytes <= 2 * last.pending_bytes:
            return last.ratio
        after_seqs = {flow.rule: flow.finished}
        packer = encoded_batches.pack(self._state, after_seqs, _RATIO_SAMPLE_BYTES, cut_bytes=_RATIO_CUT_BYTES)
        if not packer.read_bytes.total():
            return last.ratio
        body = wire.encode(Batch(1, packer.changes(list_skipped=True)), self._settings.compression)
        ratio = min(100, round(len(body) / packer.read_bytes.total(), 4))
        self._ratios[flow.rule] = _RatioSample(now, flow.pending_bytes, ratio)
        return ratio

    def _confirmed_bytes(self, sample: _FlowSample, ratios: Mapping[str, float]) -> float:
        """Estimates the compressed bytes of the changes that have had their results since the last sample."""
        last = self._history[-1]
        return sum(
            (_finished_bytes(flow) - _finished_bytes(last.flow(rule))) * ratios.get(rule, 1)
            for rule, flow in sample.flows.items()
        )

    def _sample_down(self, seconds: float, may_transfer: bool, commands_ready: bool, limit: int | None) -> Throughput:
        """Returns the pace from the shore, measured by the commands that have been applied since the last sample."""
        total_bytes = self._state.get(Inbox).applied_bytes
        applied_bytes = total_bytes - self._applied_bytes
        self._applied_bytes = total_bytes
        busy = may_transfer and (commands_ready or queries.oldest_inbox_batch(self._state, MAIN_STREAM) is not None)
        return self._down.sample(applied_bytes, seconds, busy, limit)

    def _check_node_quota(
        self, settings: NodeSettings, up_backlogs: Mapping[str, Backlog], readings: GaugeReadings
    ) -> list[Alarm]:
        """Returns the alarms of the node's quota and of its disk, and notes whether the node is near its quota."""
        total_bytes = readings.kafka_bytes + sum(backlog.pending_bytes for backlog in up_backlogs.values())
        alarms = [
            *quotas.node_alarms(settings.quota, total_bytes),
            *quotas.disk_alarms(settings.min_free_disk, readings.free_disk_bytes or 0),
        ]
        is_near = bool(alarms or list(quotas.node_alarms(settings.quota, round(total_bytes / _NEAR_QUOTA_SHARE))))
        self.is_near_quota = is_near or (
            self.is_near_quota and any(backlog.pending_events for backlog in up_backlogs.values())
        )
        return alarms

    def _rule_alarms(self, rules: Mapping[str, Rule], up_backlogs: Mapping[str, Backlog]) -> Iterator[Alarm]:
        """Yields the alarms of each rule's quota, for its backlog on the ship and for that on the shore."""
        for rule, backlog in up_backlogs.items():
            yield from quotas.rule_alarms(rules[rule], backlog.queue_bytes, "ship")
        for rule, backlog in self._state.get(ShoreBacklogs).backlogs.items():
            if rule in rules:
                yield from quotas.rule_alarms(rules[rule], backlog.queue_bytes, "shore")


def _health_alarms(health: Health) -> Iterator[Alarm]:
    """Yields the alarms for a binlog that may expire before it is read, and for a wrong clock."""
    yield from quotas.binlog_alarms(health.retention_seconds, health.behind_seconds)
    if ahead := health.clock_ahead_seconds:
        amount = f"{format_duration(abs(ahead))} {'ahead of' if ahead > 0 else 'behind'} the shore's"
        yield Alarm(kind="clock", message=f"The ship's clock is {amount}, so its windows are off. Set it.")


def _finished_bytes(flow: OutboxFlow) -> int:
    return flow.captured_bytes - flow.pending_bytes


def _free_bytes(folders: Sequence[Path | None]) -> int:
    return min(shutil.disk_usage(folder).free for folder in folders if folder)

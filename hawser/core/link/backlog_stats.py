"""Computes each rule's backlog size, reason for waiting and ETA. The shore and the ship show the same figures."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Literal

from pydantic import BaseModel, Field

from hawser.core.base.units import format_duration, format_size, plural
from hawser.core.link.eta import Demand, Forecast, Throughput, forecast
from hawser.core.link.node_config import NodeConfig
from hawser.core.link.protocol import Alarm, Backlog
from hawser.core.link.scheduler import Lane
from hawser.core.rules.dataset import Bounds, window_bounds
from hawser.core.rules.rules import Rule

Direction = Literal["up", "down"]
_ESTIMATES = {
    "up": "Counted in the ship's outbox. Compressed: by packing a sample. Queue: the outbox, and Kafka's records at "
    "their mean size before compression.",
    "down": "Counted in the shore's commands. Compressed: at the ratio of the last large batch, or else as stored.",
}


class BacklogFigures(BaseModel):
    """One rule's backlog in one direction, with an estimate of when it will have been delivered."""

    priority: str
    pending_events: int
    pending_bytes: int = Field(description="Before compression.")
    compressed_bytes: int
    queue_bytes: int = Field(description="The bytes that count against the rule's quota.")
    oldest_business_time: str | None
    newest_business_time: str | None
    outside_events: int = Field(description="Changes outside the rule's dataset window, which were not sent.")
    outside_bytes: int
    dataset_window: Bounds | None
    expired: int = Field(description="Changes that ended as EXPIRED_APPROVED.")
    merged: int = Field(description="Changes that were merged into another change, or that cancelled out.")
    throughput: int | None = Field(description="Confirmed, compressed bytes a second in this direction.")
    as_of: datetime | None = Field(description="When the source last sampled the backlog.")
    estimate_basis: str
    eta: tuple[datetime, datetime] | None = Field(
        description="The earliest and latest time by which the backlog of this priority will be delivered."
    )
    eta_basis: str


@dataclass
class BacklogStats:
    """The backlogs of all rules in one direction of one node's link. Every mapping is by rule name."""

    direction: Direction
    rules: Mapping[str, Rule]
    backlogs: Mapping[str, Backlog]
    node_config: NodeConfig
    throughput: Throughput
    now: datetime
    as_of: datetime | None
    """When the backlogs were sampled."""
    offline: bool
    alarms: list[Alarm] = field(default_factory=list)
    paused_by_quota: Mapping[str, str] = field(default_factory=dict)
    """The reason for each rule that a quota has paused."""

    def _lane(self, rule: str) -> Lane:
        return Lane.of(self.rules[rule], self.node_config.settings)

    def pause_reason(self, rule: str) -> str | None:
        """Returns why the rule's transfer is paused, or None if it is not."""
        if self.node_config.paused:
            return "The node's transfer is paused until `hawser nodes resume`. Capture goes on."
        return self.paused_by_quota.get(rule)

    def quota_reason(self, rule: str) -> str | None:
        """Returns the message of a hard quota that blocks the rule in this direction, or None if there is none."""
        for alarm in self.alarms:
            direction = "down" if alarm.kind.startswith("shore") else "up"
            if alarm.action == "block" and alarm.rule in (None, rule) and direction == self.direction:
                return alarm.message
        return None

    def window_reason(self, rule: str) -> str | None:
        """Returns a sentence that says when the rule's transfer window opens, or None if it is open."""
        backlog = self.backlogs.get(rule, Backlog())
        wait = self._lane(rule).gate.wait_reason(self.now)
        queued = f"{plural(backlog.pending_events, 'change')} ({format_size(backlog.pending_bytes)}) queued."
        return wait and f"{wait} {queued}"

    @cached_property
    def _forecasts(self) -> dict[Lane, Forecast]:
        demands: dict[Lane, Demand] = {}
        for rule, backlog in self.backlogs.items():
            if rule in self.rules and (backlog.pending_events or backlog.inflow) and not self.pause_reason(rule):
                lane, ratio = self._lane(rule), backlog.ratio
                size, inflow = demands.get(lane, Demand(0))
                demands[lane] = Demand(size + backlog.pending_bytes * ratio, inflow + backlog.inflow * ratio)
        settings = self.node_config.settings
        limit = settings.up_limit if self.direction == "up" else settings.down_limit
        return forecast(demands, self.throughput, limit, self.now)

    def _forecast(self, rule: str, blocked: bool) -> Forecast:
        if self.offline:
            age = self.as_of and f" The figures are {format_duration((self.now - self.as_of).total_seconds())} old."
            return Forecast(None, f"Cannot be predicted: the ship is offline.{age or ''}")
        if not self.backlogs.get(rule, Backlog()).pending_events:
            return Forecast(None, "Nothing is pending.")
        if blocked or self.pause_reason(rule):
            return Forecast(None, f"Cannot be predicted: the rule is {'blocked' if blocked else 'paused'}.")
        return self._forecasts[self._lane(rule)]

    def figures(self, rule: str, blocked: bool) -> BacklogFigures:
        backlog = self.backlogs.get(rule, Backlog())
        window = self.rules[rule].dataset_window
        eta, basis = self._forecast(rule, blocked)
        return BacklogFigures.model_validate(
            {
                **dict(backlog),
                "priority": self.rules[rule].priority,
                "compressed_bytes": round(backlog.pending_bytes * backlog.ratio),
                "dataset_window": window and window_bounds(window, "datetime", int(self.now.timestamp())),
                "throughput": self.throughput.mean if self.throughput.seconds else None,
                "as_of": self.as_of,
                "estimate_basis": _ESTIMATES[self.direction],
                "eta": eta,
                "eta_basis": basis,
            }
        )

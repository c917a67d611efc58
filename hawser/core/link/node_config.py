"""What the shore sets for a node's link and disk. The ship stores it, and so enforces it with no shore in reach."""

from __future__ import annotations

from typing import Annotated, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from hawser.core.base.fields import Size, TransferWindows, Zone
from hawser.core.base.units import format_size
from hawser.core.base.windows import Gate
from hawser.core.rules.rules import Quota, Rule

MIN_LIMIT = 1 << 10
Limit = Annotated[int, Field(ge=MIN_LIMIT, lt=2**40, description="Bytes a second on the TCP stream.")]


class NodeSettings(BaseModel):
    model_config = ConfigDict(frozen=True)

    up_limit: Limit | None = None
    down_limit: Limit | None = None
    timezone: Zone = "UTC"
    transfer_window: TransferWindows = ()
    quota: Quota | None = Field(None, description="For the whole backlog.")
    min_free_disk: Size = Field(256 << 20, description="A hard limit. The warning comes at four times as much.")

    def gate(self, rule: Rule) -> Gate:
        windows = () if rule.bypass_window else (self.transfer_window, rule.transfer_window)
        return Gate(tuple(filter(None, windows)), self.timezone)

    def __str__(self) -> str:
        up, down = (f"{format_size(limit)}/s" if limit else "unlimited" for limit in (self.up_limit, self.down_limit))
        parts = [f"up {up}", f"down {down}", f"time zone {self.timezone}"]
        if self.transfer_window:
            parts.append(f"transfer window {' '.join(self.transfer_window)}")
        if quota := self.quota:
            warn, hard = (format_size(size) if size else "off" for size in (quota.warn, quota.hard))
            parts.append(f"quota warn {warn}, hard {hard} ({quota.action})")
        return ", ".join([*parts, f"free disk {format_size(self.min_free_disk)}"])


class ExpiryOrder(BaseModel):
    """Ends one rule's unsent changes from before a business time."""

    id: int
    rule: str
    column: str
    cutoff: str
    keeps_deletes: bool
    dry_run: bool = False
    through: int | None = None
    """The last seq that was counted. It takes effect only once the shore has put that count on record."""


class NodeConfig(BaseModel):
    KEY: ClassVar[str] = "Governance"

    revision: int = 0
    settings: NodeSettings = NodeSettings()
    paused: bool = False
    expiries: list[ExpiryOrder] = []

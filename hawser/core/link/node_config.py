"""The link limits, disk limits, pause and expiry orders that the shore sets for a ship.

The ship stores them, so it can enforce them while the shore is out of reach.
"""

from __future__ import annotations

from typing import Annotated, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from hawser.core.base.fields import Size, TransferWindows, Zone
from hawser.core.base.units import format_size
from hawser.core.base.windows import TransferGate
from hawser.core.rules.rules import Quota, Rule

MIN_LIMIT = 1 << 10
Limit = Annotated[int, Field(ge=MIN_LIMIT, lt=2**40, description="Bytes a second on the TCP stream.")]


class NodeSettings(BaseModel):
    """A node's limits for its link and its disk."""

    model_config = ConfigDict(frozen=True)

    up_limit: Limit | None = None
    down_limit: Limit | None = None
    timezone: Zone = "UTC"
    transfer_window: TransferWindows = ()
    quota: Quota | None = Field(None, description="The quota for the backlog of all rules together.")
    min_free_disk: Size = Field(
        256 << 20, description="The hard limit for free disk. A warning comes at four times as much."
    )

    def gate(self, rule: Rule) -> TransferGate:
        """Returns the transfer windows that must all be open for the rule's changes to travel."""
        windows = () if rule.bypass_window else (self.transfer_window, rule.transfer_window)
        return TransferGate(tuple(filter(None, windows)), self.timezone)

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
    """An order not to send one rule's backlog from before a business time."""

    id: int
    rule: str
    column: str
    cutoff: str
    """The business time before which changes expire, spelled as the values of `column` are."""
    keeps_deletes: bool
    dry_run: bool = False
    through: int | None = None
    """The last seq that the source counted for this order. None until the shore has recorded that count, and until
    then nothing expires."""


class NodeConfig(BaseModel):
    """Everything that the shore sets for one ship, apart from its rules. Each change raises `revision`."""

    KEY: ClassVar[str] = "Governance"

    revision: int = 0
    settings: NodeSettings = NodeSettings()
    paused: bool = False
    expiries: list[ExpiryOrder] = []

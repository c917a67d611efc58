"""The operator API's models for snapshots: loads, verifications and repairs."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from hawser.core.base.fields import MAX_IDS, MAX_PAGE, AnyCase, Count, Name, ShortText
from hawser.core.rules.rules import End
from hawser.core.snapshots.record import Purpose, SnapshotStatus

SnapshotAction = Literal["pause", "resume", "retry"]


class Snapshot(BaseModel):
    """One comparison of a rule's rows between a ship and the shore, such as a load, a verification or a repair."""

    id: int
    purpose: Purpose
    rule: str
    version: int
    since: int = Field(exclude=True, default=0)
    """The id of the earliest assignment that the snapshot may run under. It is not part of the API."""
    node: str
    direction: Literal["up", "down"]
    two_way: bool = Field(False, description="Whether its rule goes both ways, so that a repair must name its source.")
    state: SnapshotStatus
    summary: str = Field(description="What the snapshot waits for, how far it is, or how it ended.")
    waits_for: int | None
    halt: str | None = Field(description="Why the source's changes are kept back until a person has acted.")
    cause: str | None = Field(None, description="The gap, restore or uncaptured write that it heals.")
    actor: str
    online: bool
    deferred: str | None = Field(description="Why it makes no progress: the node is paused, or the window is closed.")
    start_position: str | None = Field(description="Where the rule's changes start in the source's binlog.")
    rows_done: int
    rows_total: int = Field(description="The rows to compare. It is an estimate until the snapshot is done.")
    rows_written: int
    rows_outside: int = Field(description="The source's rows outside the dataset window, which are not compared.")
    rows_trimmed: int = Field(
        description="The target's rows that were deleted because they are outside the dataset window."
    )
    rows_per_second: float | None
    seconds_left: float | None
    missing: int = Field(description="Rows that the target lacks, counted before any repair.")
    extra: int = Field(description="Rows that only the target has.")
    different: int
    differing: dict[str, int] = Field({}, description="How many of the different rows differ in each column.")
    effect: str | None = Field(
        None, description="What it replaces and deletes. For a verification, what a repair would replace and delete."
    )
    unmended: int
    deletes: bool
    extras_sought: bool = Field(
        description="False if extra rows were not sought, because the target cannot tell whose they are."
    )
    created_at: datetime
    progress_at: datetime | None
    finished_at: datetime | None


class DifferingKey(BaseModel):
    """The key of a row that a snapshot found to differ. `mended` says whether the row has been repaired."""

    id: int
    key: str
    kind: Literal["missing", "extra", "different"]
    mended: bool


class Replacement(BaseModel):
    """The values that a row had on the target when a repair, a resend or a catch-up set out to replace or delete it."""

    id: int
    key: str
    deleted: bool
    values: dict[str, str | None] = Field(description="The old values of the columns that differed, as text or null.")


class Selection(BaseModel):
    """Selects by rule, by node, or by both. With neither, it selects all."""

    rule: Name | None = None
    node: Name | None = None


class LoadSelection(Selection):
    """Selects the snapshots to pause, resume or retry: by id, rule or node. With none of these, it selects all."""

    id: Count | None = None


class SnapshotQuery(Selection):
    """Selects snapshots, newest first. For the next page, give the last id as `before`."""

    id: list[Count] = Field([], max_length=MAX_IDS)
    purpose: Purpose | None = None
    limit: int = Field(100, ge=1, le=MAX_PAGE)
    before: Count | None = None


class Verification(Selection):
    """A request to compare the two ends' rows for a rule, a node or all of them, and optionally to repair them."""

    repair: bool = False
    source: AnyCase[End] | None = Field(
        None, description="The end whose rows are right. A repair of a two-way rule needs it."
    )
    allow_deletes: bool = False
    dry_run: bool = Field(
        False, description="Only verifies. The snapshot's `effect` then says what the repair would do."
    )


class Resending(Selection):
    """A request to send the current rows of rejected changes again."""

    key: ShortText | None = None
    id: ShortText | None = Field(None, description="The id of one rejected change or command.")

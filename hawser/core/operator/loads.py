"""What the operator API takes and gives about snapshots: loads, verifications and repairs."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from hawser.core.base.fields import MAX_IDS, MAX_PAGE, AnyCase, Count, Name, Sentence
from hawser.core.rules.rules import End
from hawser.core.snapshots.record import Purpose, SnapshotStatus

Verb = Literal["pause", "resume", "retry"]


class Snapshot(BaseModel):
    id: int
    purpose: Purpose
    rule: str
    version: int
    since: int = Field(exclude=True, default=0)
    node: str
    direction: Literal["up", "down"]
    state: SnapshotStatus
    summary: str = Field(description="What it waits for, how far it is, or how it ended.")
    waits_for: int | None
    halt: str | None = Field(description="Why the source's changes are kept back until a person has acted.")
    cause: str | None = Field(None, description="The gap, restore or unseen write that it heals.")
    actor: str
    online: bool
    deferred: str | None = Field(description="Why it does not move: a pause of the node, or a closed window.")
    start_position: str | None = Field(description="Where the rule's changes start in the source's binlog.")
    rows_done: int
    rows_total: int = Field(description="An estimate until it is done.")
    rows_written: int
    rows_outside: int = Field(description="The source's rows outside the dataset window, which are not compared.")
    rows_trimmed: int = Field(description="The target's rows outside it that were deleted.")
    rows_per_second: float | None
    seconds_left: float | None
    missing: int = Field(description="Rows that the target lacks, counted before any repair.")
    extra: int = Field(description="Rows that only the target has.")
    different: int
    differing: dict[str, int] = Field({}, description="How many of the different rows differ in each column.")
    effect: str | None = Field(
        None, description="What it replaces and deletes, or for a verification what a repair would."
    )
    unmended: int
    deletes: bool
    extras_sought: bool = Field(description="False if the target's rows cannot be told from those of others.")
    created_at: datetime
    progress_at: datetime | None
    finished_at: datetime | None


class DifferingKey(BaseModel):
    id: int
    key: str
    kind: Literal["missing", "extra", "different"]
    mended: bool


class Replacement(BaseModel):
    """What the target had when a repair, a resend or a catch-up set out to mend its row."""

    id: int
    key: str
    deleted: bool
    values: dict[str, str | None] = Field(description="Of the columns that differed, as text or null.")


class Selection(BaseModel):
    rule: Name | None = None
    node: Name | None = None


class LoadSelection(Selection):
    id: Count | None = None


class SnapshotQuery(Selection):
    """Newest first. For the next page, give the last id as `before`."""

    id: list[Count] = Field([], max_length=MAX_IDS)
    purpose: Purpose | None = None
    limit: int = Field(100, ge=1, le=MAX_PAGE)
    before: Count | None = None


class Verification(Selection):
    repair: bool = False
    source: AnyCase[End] | None = Field(None, description="Whose rows are right. A repair of a two-way rule needs it.")
    allow_deletes: bool = False
    dry_run: bool = Field(False, description="Makes a repair a verification, whose `effect` says what it would do.")


class Resending(Selection):
    key: Sentence | None = None
    id: Sentence | None = Field(None, description="Of one rejected change or command.")

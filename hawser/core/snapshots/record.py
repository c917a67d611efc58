"""The stored state of a snapshot. `status_text.py` describes it to users.

A snapshot is one comparison of a rule's rows on a ship and on the shore. Unless it is a verification, it also repairs
the target's rows from the source's. Initial loads, repairs, catch-ups and healings are all snapshots.
"""

from datetime import datetime, timedelta
from enum import StrEnum
from typing import Self

from pydantic import BaseModel

from hawser.core.base.errors import full_stop
from hawser.core.base.pacing import ChunkSize
from hawser.core.base.transitions import Transition
from hawser.core.conflicts.record import AUTOMATIC
from hawser.core.link.protocol import LoadingRule
from hawser.core.rows.schema import Table
from hawser.core.rules.rules import End, Rule
from hawser.core.snapshots.healing import Healing

_FIRST_RETRY_SECONDS = 5
_MAX_RETRY_SECONDS = 3600
# A longer time without progress is an outage, and does not count towards the rate.
_MAX_COUNTED_SILENCE_SECONDS = 60
_KEPT_TRANSITIONS = 10
_LONGEST_TRUSTED_RETRY_SECONDS = 86400


class Purpose(StrEnum):
    """Why a snapshot runs."""

    LOAD = "load"
    VERIFY = "verify"
    REPAIR = "repair"
    RESEND = "resend"
    """Repairs the keys of rejected changes."""
    CATCH_UP = "catch_up"
    """Repairs the keys whose changes a blocked source has kept back."""
    SLIDE = "slide"
    """Follows a dataset window: brings the rows that time has moved into it, and may delete those that it has left."""


class SnapshotStatus(StrEnum):
    """The state of a snapshot. One that has FAILED is tried again, unless it has `finished_at`."""

    WAITING = "waiting"
    RUNNING = "running"
    PAUSED = "paused"
    FAILED = "failed"
    DONE = "done"
    CANCELLED = "cancelled"


class Phase(StrEnum):
    """A stage of a snapshot. Each lasts until all its chunk requests have been answered. `phases.py` has the order."""

    RESUMING = "resuming"
    """A catch-up waits for its source to read the table again."""
    TRIMMING = "trimming"
    """A slide deletes the target's rows that have left the dataset window."""
    COMPARING = "comparing"
    REPAIRING = "mending"
    """The rows that differ are repaired."""
    FILLED = "filled"
    """The rows have arrived. The snapshot waits for related tables, such as the rest of a cycle of foreign keys."""
    LINKING = "linking"
    """The target's rows that break a foreign key are found and repaired."""
    RELINKING = "relinking"
    """Foreign keys are checked once more, since LINKING has found rows that broke one."""


_FILLING_PHASES = (None, Phase.RESUMING, Phase.TRIMMING, Phase.COMPARING, Phase.REPAIRING)


class SnapshotRecord(BaseModel):
    """One snapshot: what it must do, its state, and its counts. It is a row of the table `snapshots`.

    The record is stored as JSON whose keys SQL queries read, so its fields cannot be renamed.
    """

    id: int = 0
    """0 until the record has been stored."""
    node: str
    rule: str
    purpose: Purpose
    source: End
    since: int
    """The earliest assignment that the snapshot may run under."""
    actor: str
    """The person who started the snapshot, or `AUTOMATIC`."""
    table: str = ""
    """The table's name on the target."""
    shore_table: str = ""
    parents: list[str] = []
    """The shore's tables that `shore_table` refers to by foreign keys."""
    two_way: bool = False
    new_rows: bool = False
    """Whether a load may bring rows that the target does not have yet."""
    added: list[str] = []
    """The shore's names of the columns that a load fills in the rows that the target already has."""
    only_values: bool = False
    """Whether to bring only the values that the source has given the added columns, and leave other differences."""
    lost: list[str] = []
    """The columns that were dropped and added again on the source of a one-way rule."""
    deletes: bool = False
    """Whether a repair may delete the target's rows that the source lacks."""
    only_missing: bool = False
    """Whether to repair only the rows that the target lacks."""
    only_orphans: bool = False
    """Whether to repair only the target's rows that have no parent there."""
    early_children: list[str] = []
    """The rules whose rows have reached the target before the parents that this snapshot brings."""
    disputes: bool = False
    """Whether each row that the snapshot would write becomes a conflict instead."""
    halt: str | None = None
    """Why the source's changes are kept back until a person has verified or repaired the rule."""
    keeps: bool = False
    """Whether the shore, as the source, is keeping the rule's changes back."""
    healing: Healing | None = None
    """Set on a catch-up that repairs any key, and on a probe: a verification that shows whether a halt can heal."""
    probes_for: str | None = None
    """The cause of the halt, if a probe may end the halt."""
    has_new_keys: bool = False
    """Whether more keys have been kept back since the catch-up took its keys, so that it needs another pass."""

    state: SnapshotStatus = SnapshotStatus.WAITING
    phase: Phase | None = None
    assignment: int | None = None
    """The assignment that the snapshot runs under, or None until it is bound to one."""
    start_position: str | None = None
    """The source's binlog position at which that assignment's changes start."""
    columns: list[int] = []
    """The positions of the columns to fill, if the snapshot fills only some."""
    extras: bool = False
    """Whether the target looks for rows that the source lacks."""
    locks: bool = False
    """Whether the source reads with row locks, as it must after a halt."""
    since_seconds: int = 0
    """For a slide, the Unix time from which it reads the dataset window. Otherwise 0."""
    waits_for: int | None = None
    """The id of the snapshot that this one waits for."""
    reason: str | None = None
    """Why the snapshot is waiting, has failed or was cancelled."""
    failures: int = 0
    retry_at: datetime | None = None
    followed: bool = False
    """Whether the snapshot has been given a workflow."""
    limit_bytes: int = ChunkSize().limit_bytes
    """The size limit of the next chunk."""

    rows_done: int = 0
    rows_total: int = 0
    rows_written: int = 0
    rows_outside: int = 0
    """The source's rows outside the dataset window."""
    rows_trimmed: int = 0
    """The target's rows that a slide has deleted."""
    busy_seconds: float = 0
    """The time spent so far, without outages."""
    missing: int = 0
    """The rows that only the source has."""
    extra: int = 0
    """The rows that only the target has."""
    different: int = 0
    differing: dict[str, int] = {}
    """How many of the different rows differ in each column, as far as the ends' releases can tell."""
    effect: str | None = None
    """A sentence on what the snapshot replaces and deletes on the target. For a verification, what a repair would."""
    unmended: int = 0
    """The rows that differ and have not been repaired."""
    unmended_before: int = 0
    """`unmended` at the start of this round of repairs."""
    written_before: int = 0
    """`rows_written` at the start of this round of repairing orphans."""
    orphans: int = 0
    """The target's rows that were found to break a foreign key."""
    broken_key: str | None = None
    """The foreign key and the key of the last row that was found to have no parent on the target."""
    created_at: datetime | None = None
    compared_at: datetime | None = None
    """When the comparison started."""
    progress_at: datetime | None = None
    finished_at: datetime | None = None
    transitions: list[Transition] = []
    """The latest changes of state or phase. The workflow's history has all of them."""

    def record_transition(self, by: str, now: datetime, note: str) -> None:
        """Adds the present state and phase to `transitions`, unless they are the last ones there."""
        last = self.transitions[-1] if self.transitions else None
        phase = None if self.finished_at else self.phase
        if last and (last.state, last.phase) == (self.state, phase):
            return
        if not self.id:
            entry = Transition(1, self.state, by, now, note)
        elif last is None:
            entry = Transition(1, self.state, "an earlier release", None, phase=phase)
        else:
            entry = Transition(last.number + 1, self.state, by, now, note, phase)
        self.transitions = [*self.transitions, entry][-_KEPT_TRANSITIONS:]

    def bound_to(self, rule: Rule, shore_table: Table) -> Self:
        """Copies the tables and the direction of a rule version into this record, and returns the record."""
        self.table = rule.table.shore if self.target == "shore" else rule.table.ship
        self.shore_table = str(shore_table.name)
        self.parents = list(map(str, shore_table.parents))
        self.two_way = rule.two_way
        return self

    @property
    def target(self) -> End:
        return "shore" if self.source == "ship" else "ship"

    @property
    def is_filling(self) -> bool:
        """Whether rows are still to come."""
        return self.finished_at is None and self.phase in _FILLING_PHASES

    @property
    def fills_columns(self) -> bool:
        """Whether this is a load that brings new columns, and no rows."""
        return self.purpose == Purpose.LOAD and bool(self.added) and not self.new_rows

    @property
    def retries_on_failure(self) -> bool:
        """Whether a failure is retried, because the rule needs the snapshot or no person would start it again.

        A slide is not retried, because the next one is due soon.
        """
        if self.purpose in (Purpose.VERIFY, Purpose.REPAIR):
            return self.actor == AUTOMATIC
        return self.purpose != Purpose.SLIDE

    @property
    def only_given_keys(self) -> bool:
        """Whether the snapshot repairs only the keys that it was given."""
        return self.purpose in (Purpose.CATCH_UP, Purpose.RESEND)

    @property
    def compares_everything(self) -> bool:
        """Whether the snapshot compares every row and column."""
        is_partial = self.purpose in (Purpose.RESEND, Purpose.SLIDE) or self.only_orphans
        return not is_partial and (self.purpose != Purpose.LOAD or self.new_rows)

    @property
    def is_repair(self) -> bool:
        """Whether this is a repair, a resend or a catch-up, which replace values that the target had."""
        return self.purpose in (Purpose.REPAIR, Purpose.RESEND, Purpose.CATCH_UP)

    @property
    def is_probe(self) -> bool:
        return self.purpose == Purpose.VERIFY and self.healing is not None

    @property
    def follows_halt(self) -> bool:
        return bool(self.halt or (self.healing and self.healing.after_halt))

    @property
    def has_postponed_deletes(self) -> bool:
        return self.purpose == Purpose.CATCH_UP and self.healing is not None and not self.healing.deletes_due

    @property
    def in_line(self) -> bool:
        """Whether the snapshot is unfinished, and waits neither for a person to end a halt nor for a retry."""
        return not (self.finished_at or self.halt or self.retry_at)

    @property
    def can_move(self) -> bool:
        """Whether the snapshot is bound to a rule version, and waits for no person and no timer."""
        return self.assignment is not None and self.in_line and self.state != SnapshotStatus.PAUSED

    def retry_in_seconds(self, now: datetime) -> float | None:
        """Returns the time until the next try: 0 if it is due, or None if no retry is planned."""
        if self.retry_at is None:
            return None
        seconds = (self.retry_at - now).total_seconds()
        # A time far ahead was set while the clock was wrong.
        return seconds if 0 < seconds < _LONGEST_TRUSTED_RETRY_SECONDS else 0

    @property
    def loading_rule(self) -> LoadingRule | None:
        """The differences that the target's applier must expect during this load or catch-up, if any."""
        behind = self.purpose == Purpose.CATCH_UP
        if not (behind or self.purpose == Purpose.LOAD) or not (self.is_filling or self.added or self.healing):
            return None
        return LoadingRule(
            rule=self.rule,
            # A healing covers every version, since an older backlog also meets the rows that were written in a gap.
            since=None if self.healing else self.since,
            source=self.source,
            table=self.table,
            new_rows=self.new_rows and self.is_filling,
            added=self.added,
            behind=behind,
            lost=self.lost if behind else [],
        )

    @property
    def loading_rules(self) -> list[LoadingRule]:
        """The differences that both ends' appliers must expect during this snapshot.

        After a restore either end's row may be the newer one, so no change is accepted on its `seen` alone.
        """
        own = self.loading_rule
        if own is None:
            return []
        if not (self.healing and self.healing.restored):
            return [own]
        return [own, own.model_copy(update={"source": self.target})] if self.two_way else []

    @property
    def rows_per_second(self) -> float | None:
        return self.rows_done / self.busy_seconds if self.rows_done and self.busy_seconds else None

    @property
    def seconds_left(self) -> float | None:
        rate = self.rows_per_second
        return max(0, self.rows_total - self.rows_done) / rate if rate and not self.finished_at else None

    def record_progress(self, now: datetime) -> None:
        """Counts the time since the last progress as busy. While rows are still to come, it also resets `failures`."""
        self.busy_seconds += min(_MAX_COUNTED_SILENCE_SECONDS, (now - (self.progress_at or now)).total_seconds())
        self.progress_at = now
        if self.is_filling:
            self.failures = 0

    def start_over(self) -> None:
        """Forgets the progress, so that the snapshot starts again from its first phase. A paused one stays paused."""
        self.phase = self.reason = self.retry_at = self.waits_for = None
        self.state = SnapshotStatus.PAUSED if self.state == SnapshotStatus.PAUSED else SnapshotStatus.WAITING
        self.rows_done = self.rows_total = self.missing = self.extra = self.different = self.unmended = 0
        self.busy_seconds = self.orphans = self.failures = 0
        self.differing = {}
        self.effect = self.broken_key = None
        self.has_new_keys = False
        if self.healing:
            self.healing.deletes_due = False
            self.healing.waiting_deletes = self.healing.waiting_conflicts = 0

    def wait(self, reason: str, other: int | None = None) -> None:
        """Makes the snapshot wait. `other` is the id of the snapshot that it waits for, if there is one."""
        self.state = SnapshotStatus.WAITING
        self.reason = reason
        self.waits_for = other

    def resume(self, now: datetime) -> None:
        """Ends a wait, a pause or the delay before a retry."""
        self.state = SnapshotStatus.RUNNING if self.phase else SnapshotStatus.WAITING
        self.progress_at = now
        self.reason = self.retry_at = self.waits_for = None

    def fail(self, reason: str, now: datetime) -> None:
        """Records a failure: plans a retry with back-off, or finishes a snapshot that is not retried."""
        if not self.retries_on_failure:
            self.finish(SnapshotStatus.FAILED, now, reason)
        elif self.state != SnapshotStatus.PAUSED:
            delay = min(_MAX_RETRY_SECONDS, _FIRST_RETRY_SECONDS * 2 ** min(self.failures, 20))
            self.state = SnapshotStatus.FAILED
            self.reason = full_stop(reason)
            self.retry_at = now + timedelta(seconds=delay)
            self.failures += 1

    def finish(self, state: SnapshotStatus, now: datetime, reason: str | None = None) -> None:
        self.state = state
        self.finished_at = now
        self.reason = reason and full_stop(reason)
        self.waits_for = self.retry_at = None

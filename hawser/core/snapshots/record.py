"""A snapshot: one comparison of a rule's rows on a node and on the shore, with whatever it mends."""

from collections.abc import Mapping
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Self

from pydantic import BaseModel

from hawser.core.base.errors import full_stop
from hawser.core.base.pacing import ChunkSize
from hawser.core.base.transitions import Transition
from hawser.core.base.units import format_duration, plural
from hawser.core.conflicts.record import AUTOMATIC
from hawser.core.link.protocol import LoadingRule
from hawser.core.rows.schema import Table
from hawser.core.rules.rules import End, Rule
from hawser.core.snapshots.healing import MAX_CONFLICTS, Healing

_FIRST_RETRY_SECONDS = 5
_LAST_RETRY_SECONDS = 3600
# A longer silence is an outage, and no part of the rate.
_SILENCE_SECONDS = 60
_MAX_NAMED = 20
_KEPT_TRANSITIONS = 10
_LONGEST_TRUSTED_RETRY_SECONDS = 86400


class Purpose(StrEnum):
    LOAD = "load"
    VERIFY = "verify"
    REPAIR = "repair"
    RESEND = "resend"
    """Mends the keys of rejected changes."""
    CATCH_UP = "catch_up"
    """Mends the keys whose changes a blocked source has kept back."""
    SLIDE = "slide"
    """Follows a dataset window: brings the rows that time has moved into it, and may delete those that it has left."""


class SnapshotStatus(StrEnum):
    WAITING = "waiting"
    RUNNING = "running"
    PAUSED = "paused"
    FAILED = "failed"
    DONE = "done"
    CANCELLED = "cancelled"


class Phase(StrEnum):
    """Each lasts until all its asks have been answered."""

    RESUMING = "resuming"
    TRIMMING = "trimming"
    COMPARING = "comparing"
    MENDING = "mending"
    FILLED = "filled"
    """It waits for the rest of a cycle of foreign keys."""
    LINKING = "linking"
    """Rows that break a foreign key are sought, and mended."""
    RELINKING = "relinking"


class SnapshotRecord(BaseModel):
    """A row of the table `snapshots`."""

    id: int = 0
    node: str
    rule: str
    purpose: Purpose
    source: End
    since: int
    """It runs under this assignment or a later one."""
    actor: str
    table: str = ""
    """On the target."""
    shore_table: str = ""
    parents: list[str] = []
    two_way: bool = False
    new_rows: bool = False
    added: list[str] = []
    only_values: bool = False
    """It only brings the values that its source has given the added columns, and leaves every other difference."""
    lost: list[str] = []
    """The columns that were dropped and added again on the source of a one-way rule."""
    deletes: bool = False
    only_missing: bool = False
    """It mends only the rows that the target lacks."""
    only_orphans: bool = False
    """It mends only the target's rows that have no parent there."""
    early_children: list[str] = []
    """The rules whose rows have reached the target before the parents that it brings."""
    disputes: bool = False
    """Each row that it would write becomes a conflict instead."""
    halt: str | None = None
    """Why the source's changes are kept back until a person has verified or repaired the rule."""
    keeps: bool = False
    """The shore, as the source, is doing so."""
    healing: Healing | None = None
    """A catch-up with this mends any key. A verification with it is a probe: it tells whether a halt can end so."""
    probes_for: str | None = None
    """The cause of its halt, if a probe may end that."""
    has_new_keys: bool = False
    """They have come since it took its keys, so it needs another pass."""

    state: SnapshotStatus = SnapshotStatus.WAITING
    phase: Phase | None = None
    assignment: int | None = None
    start_position: str | None = None
    columns: list[int] = []
    """If it only fills these."""
    extras: bool = False
    locks: bool = False
    since_seconds: int = 0
    waits_for: int | None = None
    reason: str | None = None
    failures: int = 0
    retry_at: datetime | None = None
    followed: bool = False
    limit_bytes: int = ChunkSize().limit_bytes

    rows_done: int = 0
    rows_total: int = 0
    rows_written: int = 0
    rows_outside: int = 0
    rows_trimmed: int = 0
    busy_seconds: float = 0
    missing: int = 0
    extra: int = 0
    different: int = 0
    differing: dict[str, int] = {}
    """How many of the different rows differ in each column, as far as the ends' releases can tell."""
    effect: str | None = None
    """What it replaces and deletes on the target, or for a verification what a repair would."""
    unmended: int = 0
    unmended_before: int = 0
    written_before: int = 0
    """Both are as at the start of this round of mending."""
    orphans: int = 0
    created_at: datetime | None = None
    compared_at: datetime | None = None
    progress_at: datetime | None = None
    finished_at: datetime | None = None
    transitions: list[Transition] = []
    """The latest changes of its state or phase. Its workflow's history has all."""

    def note_transition(self, by: str, now: datetime) -> None:
        """Adds its present state and phase to `transitions`, unless they are the last ones there."""
        last = self.transitions[-1] if self.transitions else None
        phase = None if self.finished_at else self.phase
        if last and (last.state, last.phase) == (self.state, phase):
            return
        if not self.id:
            entry = Transition(1, self.state, by, now, f"Its purpose is {self.purpose}, from the {self.source}.")
        elif last is None:
            entry = Transition(1, self.state, "an earlier release", None, phase=phase)
        else:
            note = "" if self.state == SnapshotStatus.RUNNING else self._progress()
            entry = Transition(last.number + 1, self.state, by, now, note, phase)
        self.transitions = [*self.transitions, entry][-_KEPT_TRANSITIONS:]

    def bound_to(self, rule: Rule, shore_table: Table) -> Self:
        self.table, self.shore_table = (
            rule.table.shore if self.target == "shore" else rule.table.ship,
            str(shore_table.name),
        )
        self.parents, self.two_way = list(map(str, shore_table.parents)), rule.two_way
        return self

    @property
    def target(self) -> End:
        return "shore" if self.source == "ship" else "ship"

    @property
    def fills(self) -> bool:
        """Rows are still to come."""
        return self.finished_at is None and self.phase in (
            None,
            Phase.RESUMING,
            Phase.TRIMMING,
            Phase.COMPARING,
            Phase.MENDING,
        )

    @property
    def fills_columns(self) -> bool:
        """It brings new columns, and no rows."""
        return self.purpose == Purpose.LOAD and bool(self.added) and not self.new_rows

    @property
    def persists(self) -> bool:
        """It is tried again after a failure, since the rule needs it or no person would start it again.

        A slide is not, because the next one is due soon.
        """
        if self.purpose in (Purpose.VERIFY, Purpose.REPAIR):
            return self.actor == AUTOMATIC
        return self.purpose != Purpose.SLIDE

    @property
    def seeks(self) -> bool:
        """It mends only the keys that it was given."""
        return self.purpose in (Purpose.CATCH_UP, Purpose.RESEND)

    @property
    def is_whole(self) -> bool:
        """It compares every row and column."""
        is_partial = self.purpose in (Purpose.RESEND, Purpose.SLIDE) or self.only_orphans
        return not is_partial and (self.purpose != Purpose.LOAD or self.new_rows)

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
        """Neither a person nor a timer has to come first."""
        return not (self.finished_at or self.halt or self.retry_at)

    @property
    def can_move(self) -> bool:
        """It is bound to a rule version, and waits for no person and no timer."""
        return self.assignment is not None and self.in_line and self.state != SnapshotStatus.PAUSED

    def retry_in_seconds(self, now: datetime) -> float | None:
        """Returns the time until its next try, which is 0 if that is due, or None if it waits for none."""
        if self.retry_at is None:
            return None
        seconds = (self.retry_at - now).total_seconds()
        # A time far ahead was set while the clock was wrong.
        return seconds if 0 < seconds < _LONGEST_TRUSTED_RETRY_SECONDS else 0

    @property
    def loading(self) -> LoadingRule | None:
        behind = self.purpose == Purpose.CATCH_UP
        if not (behind or self.purpose == Purpose.LOAD) or not (self.fills or self.added or self.healing):
            return None
        return LoadingRule(
            rule=self.rule,
            # A backlog of an earlier version meets the rows that were written in a gap too.
            since=None if self.healing else self.since,
            source=self.source,
            table=self.table,
            new_rows=self.new_rows and self.fills,
            added=self.added,
            behind=behind,
            lost=self.lost if behind else [],
        )

    @property
    def loadings(self) -> list[LoadingRule]:
        """After a restore either end's row may be the newer one, so no change passes on the word of `seen`."""
        if (own := self.loading) is None or not (self.healing and self.healing.restored):
            return [own] if own else []
        return [own, own.model_copy(update={"source": self.target})] if self.two_way else []

    @property
    def rows_per_second(self) -> float | None:
        return self.rows_done / self.busy_seconds if self.rows_done and self.busy_seconds else None

    @property
    def seconds_left(self) -> float | None:
        rate = self.rows_per_second
        return max(0, self.rows_total - self.rows_done) / rate if rate and not self.finished_at else None

    def progressed(self, now: datetime) -> None:
        self.busy_seconds += min(_SILENCE_SECONDS, (now - (self.progress_at or now)).total_seconds())
        self.progress_at, self.failures = now, 0 if self.fills else self.failures

    def start_over(self) -> None:
        self.phase = self.reason = self.retry_at = self.waits_for = None
        self.state = SnapshotStatus.PAUSED if self.state == SnapshotStatus.PAUSED else SnapshotStatus.WAITING
        self.rows_done = self.rows_total = self.missing = self.extra = self.different = self.unmended = 0
        self.busy_seconds = self.orphans = self.failures = 0
        self.differing, self.effect, self.has_new_keys = {}, None, False
        if self.healing:
            self.healing.deletes_due, self.healing.waiting_deletes, self.healing.waiting_conflicts = False, 0, 0

    def wait(self, reason: str, other: int | None = None) -> None:
        self.state, self.reason, self.waits_for = SnapshotStatus.WAITING, reason, other

    def go_on(self, now: datetime) -> None:
        self.state, self.progress_at = SnapshotStatus.RUNNING if self.phase else SnapshotStatus.WAITING, now
        self.reason = self.retry_at = self.waits_for = None

    def fail(self, reason: str, now: datetime) -> None:
        if not self.persists:
            self.finish(SnapshotStatus.FAILED, now, reason)
        elif self.state != SnapshotStatus.PAUSED:
            delay = min(_LAST_RETRY_SECONDS, _FIRST_RETRY_SECONDS * 2 ** min(self.failures, 20))
            self.state, self.reason, self.retry_at = (
                SnapshotStatus.FAILED,
                full_stop(reason),
                now + timedelta(seconds=delay),
            )
            self.failures += 1

    def finish(self, state: SnapshotStatus, now: datetime, reason: str | None = None) -> None:
        self.state, self.finished_at, self.reason = state, now, reason and full_stop(reason)
        self.waits_for = self.retry_at = None

    @property
    def found(self) -> str:
        return f"{self.missing:,} missing, {self.extra:,} extra, {self.different:,} different"

    @property
    def mends(self) -> bool:
        return self.purpose in (Purpose.REPAIR, Purpose.RESEND, Purpose.CATCH_UP)

    @property
    def lost_warning(self) -> str:
        if not (names := ", ".join(name for name in self.lost if name in self.differing or not self.differing)):
            return ""
        source, target = (self.node if end == "ship" else "the shore" for end in (self.source, self.target))
        return (
            f"On {source}, {names} was dropped and added again, so only {target} has its values. "
            f"Restore them on {source}: a repair replaces them only with --allow-deletes."
        )

    @property
    def held_back(self) -> str:
        """Says what a healing has left to a person, and what they can do."""
        if self.healing is None:
            return ""
        command = f"hawser verify {self.rule} --node {self.node} --repair"
        if count := self.healing.waiting_conflicts:
            return (
                f"Either end may be right about {count:,} rows, which is over {MAX_CONFLICTS:,} conflicts. "
                f"Say which is: {command}{' --from ship|shore' * self.two_way}."
            )
        if count := self.healing.waiting_deletes:
            target = self.node if self.target == "ship" else "the shore"
            return (
                f"Deleting {plural(count, 'row')} on {target} is left to a person. "
                f"To delete them: {command}{f' --from {self.source}' * self.two_way} --allow-deletes."
            ) + f" To bring them back: {command} --from {self.target}." * self.two_way
        return ""

    @property
    def summary(self) -> str:
        """It goes into workflow histories, so it holds no key."""
        if self.healing and not self.halt:
            return " ".join(filter(None, (self.healing.cause, self._progress(), self.held_back)))
        return self._progress()

    def _progress(self) -> str:
        rows = f"{self.rows_done:,} of about {plural(max(self.rows_done, self.rows_total), 'row')}"
        match self.state:
            case SnapshotStatus.WAITING if self.halt:
                return self.halt
            case SnapshotStatus.WAITING:
                return self.reason or "Waiting for this version to become active."
            case SnapshotStatus.PAUSED:
                return f"Paused at {rows}."
            case SnapshotStatus.FAILED:
                return f"Failed: {self.reason}{' It is tried again.' * (self.finished_at is None)}"
            case SnapshotStatus.CANCELLED:
                return f"Cancelled: {self.reason}"
            case SnapshotStatus.DONE:
                return self._outcome()
        if self.phase == Phase.RESUMING:
            return "Waiting for the source to read the table again."
        if self.phase == Phase.TRIMMING:
            return "Deleting the target's rows outside the dataset window."
        if self.phase != Phase.COMPARING:
            return f"Repairing {plural(self.unmended, 'row')}." if self.fills else "Checking foreign keys."
        rate, left = self.rows_per_second, self.seconds_left
        pace = f", {rate:,.0f} a second, {format_duration(left)} left" if rate and left is not None else ""
        return f"{'Loading' if self.purpose == Purpose.LOAD else 'Comparing'}: {rows}{pace}."

    def _outcome(self) -> str:
        text = f"Compared {plural(self.rows_done, 'row')}: {self.found}."
        if self.purpose == Purpose.LOAD:
            text = f"Loaded: {plural(self.rows_done, 'row')}, of which {self.rows_written:,} had to be written."
            text += f" The target has {plural(self.extra, 'row')} that the source lacks." * bool(self.extra)
        elif self.purpose != Purpose.VERIFY and self.missing + self.extra + self.different and not self.unmended:
            text += " All are repaired."
        if self.unmended and self.purpose != Purpose.VERIFY:
            text += f" The ends still differ in {plural(self.unmended, 'row')}."
        if self.unmended and self.lost_warning:
            text += f" {self.lost_warning}"
        if self.only_orphans:
            text = f"Checked the rows that came before their parents, and repaired {self.rows_written:,}."
        if self.purpose == Purpose.SLIDE:
            text = f"{plural(self.rows_written, 'row')} entered the window, and {self.rows_trimmed:,} were deleted."
        return text + f" Outside the dataset window, and not synced: {plural(self.rows_outside, 'row')}." * bool(
            self.rows_outside
        )


def repair_effect(job: SnapshotRecord, columns: Mapping[str, int], replaced: int, deleted: int) -> str | None:
    """Says in how many rows and in which columns values are replaced, and how many rows are deleted."""
    most = sorted(columns, key=lambda name: -columns[name])
    named = [*(f"{name} in {columns[name]:,}" for name in most[:_MAX_NAMED]), *["..."] * (len(most) > _MAX_NAMED)]
    which = ", ".join(named) or "the ship's client is too old to say in which columns, or to keep them"
    parts = [f"replace values in {plural(replaced, 'row')} ({which})"] * bool(replaced)
    parts += [f"{'' if job.mends else 'with --allow-deletes '}delete {plural(deleted, 'row')}"] * bool(deleted)
    mending = "the healing set out to" if job.healing else "this will"
    subject = mending if job.mends else f"a repair from the {job.source} would"
    return (
        f"On {job.node if job.target == 'ship' else 'the shore'}, {subject} {' and '.join(parts)}." if parts else None
    )

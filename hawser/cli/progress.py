"""Waits for snapshots and shows their progress: as a bar on a terminal, and otherwise as an occasional line."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import click

from hawser.cli.client import Api
from hawser.cli.connection import UnavailableError
from hawser.cli.output import echo
from hawser.cli.polling import polls
from hawser.core.base.fields import MAX_IDS
from hawser.core.base.units import format_duration, plural
from hawser.core.operator.loads import Snapshot

_NO_PROGRESS_SECONDS = 300
_FIRST_LINE_SECONDS = 2
_LINE_SECONDS = 10

progress_timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help=f"When to give up. Default: after {_NO_PROGRESS_SECONDS} s with no progress.",
)


class SnapshotPoll(NamedTuple):
    """The outcome of one poll: the snapshots as they are now, and whether the wait is over."""

    snapshots: Sequence[Snapshot]
    is_over: bool


def is_stuck(snapshot: Snapshot) -> bool:
    return snapshot.state in ("paused", "failed")


def any_under_way(snapshots: Sequence[Snapshot]) -> bool:
    """Returns whether an unfinished snapshot, on a connected node, will make progress without a person's help."""
    by_id = {snapshot.id: snapshot for snapshot in snapshots}

    def can_progress(snapshot: Snapshot) -> bool:
        if is_stuck(snapshot) or snapshot.deferred:
            return False
        awaited = by_id.get(snapshot.waits_for) if snapshot.waits_for else None
        return awaited is None or bool(awaited.finished_at) or can_progress(awaited)

    return any(not snapshot.finished_at and snapshot.online and can_progress(snapshot) for snapshot in snapshots)


def _progress_text(snapshots: Sequence[Snapshot], rows_done: int, rows_total: int) -> str:
    text = f"{rows_done:,} of about {plural(rows_total, 'row')}"
    running = [snapshot for snapshot in snapshots if snapshot.state == "running" and snapshot.rows_per_second]
    if running:
        rate = sum(snapshot.rows_per_second or 0 for snapshot in running)
        left = format_duration(max(snapshot.seconds_left or 0 for snapshot in running))
        text += f", {rate:,.0f} a second, {left} left"
    if len(snapshots) > 1:
        text += f"; {sum(1 for snapshot in snapshots if snapshot.finished_at)} of {len(snapshots)} done"
    return text


@contextmanager
def _progress_display(label: str) -> Iterator[Callable[[Sequence[Snapshot]], None]]:
    """Yields a function that shows the snapshots' progress on standard error."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(stderr=True)
    next_line_at = time.monotonic() + _FIRST_LINE_SECONDS
    columns = TextColumn(label), BarColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None, visible=False)

        def show(snapshots: Sequence[Snapshot]) -> None:
            nonlocal next_line_at
            done = sum(snapshot.rows_done for snapshot in snapshots)
            total = sum(max(snapshot.rows_total, snapshot.rows_done) for snapshot in snapshots)
            text = _progress_text(snapshots, done, total)
            bar.update(task, completed=done, total=total or None, description=text, visible=bool(snapshots))
            if total and not console.is_terminal and time.monotonic() >= next_line_at:
                next_line_at = time.monotonic() + _LINE_SECONDS
                echo(f"{label} [{'#' * (20 * done // total):20}] {text}", err=True)

        yield show


def wait_with_progress(label: str, poll: Callable[[], SnapshotPoll], timeout_seconds: float | None) -> None:
    """Calls `poll` and shows the progress, until the wait is over or has timed out.

    With no timeout, it gives up after `_NO_PROGRESS_SECONDS` in which no snapshot has changed.
    """
    last_states = None
    progress_at = time.monotonic()
    with _progress_display(label) as show:
        for _ in polls(float("inf") if timeout_seconds is None else timeout_seconds):
            with suppress(UnavailableError):
                snapshots, is_over = poll()
                if is_over:
                    return
                show(snapshots)
                states = [(snapshot.state, snapshot.progress_at) for snapshot in snapshots]
                if states != last_states:
                    last_states = states
                    progress_at = time.monotonic()
            if timeout_seconds is None and time.monotonic() - progress_at > _NO_PROGRESS_SECONDS:
                return


def _fetch_snapshots(api: Api, ids: Sequence[int]) -> list[Snapshot]:
    snapshots: list[Snapshot] = []
    for start in range(0, len(ids), MAX_IDS):
        page = ids[start : start + MAX_IDS]
        snapshots += reversed(api.call("GET", "/snapshots", list[Snapshot], query={"id": page, "limit": len(page)}))
    return snapshots


def follow_snapshots(
    api: Api, label: str, started: Sequence[Snapshot], timeout_seconds: float | None
) -> list[Snapshot]:
    """Waits for snapshots, and returns their last state. Prints what each will replace, as soon as that is known."""
    snapshots = list(started)
    ids = [snapshot.id for snapshot in started]
    announced: set[int] = set()

    def poll() -> SnapshotPoll:
        nonlocal snapshots
        snapshots = _fetch_snapshots(api, ids)
        for snapshot in snapshots:
            if snapshot.effect and snapshot.purpose != "verify" and snapshot.id not in announced:
                announced.add(snapshot.id)
                advice = f"To see the old values: hawser loads show {snapshot.id} --replaced"
                echo(f"{snapshot.rule}: {snapshot.effect} {advice}", err=True)
        return SnapshotPoll(snapshots, is_over=not any_under_way(snapshots))

    wait_with_progress(label, poll, timeout_seconds)
    return snapshots


def describe_snapshot(snapshot: Snapshot) -> str:
    """Returns a line that says how far the snapshot has come, and what it waits for."""
    offline = "" if snapshot.online or snapshot.finished_at else f" It goes on when {snapshot.node} connects."
    return f"{snapshot.rule} on {snapshot.node}: {snapshot.summary}{offline} {snapshot.deferred or ''}".rstrip()

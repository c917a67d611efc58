"""Waits for snapshots, with a progress bar on a terminal and a line now and then elsewhere."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import click

from hawser.cli.client import Api
from hawser.cli.connection import UnavailableError
from hawser.cli.output import say
from hawser.cli.verbs.wait import polls
from hawser.core.base.fields import MAX_IDS
from hawser.core.base.units import counted, format_duration
from hawser.core.operator.loads import Snapshot

PATIENCE_SECONDS = 300
_LINE_SECONDS = 10

patience_option = click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help=f"When to give up. Default: after {PATIENCE_SECONDS} s with no progress.",
)


def is_stuck(snapshot: Snapshot) -> bool:
    return snapshot.state in ("paused", "failed")


def under_way(snapshots: Sequence[Snapshot]) -> list[Snapshot]:
    """Those that will move without a person, on nodes that are connected."""
    by_id = {each.id: each for each in snapshots}

    def moves(snapshot: Snapshot) -> bool:
        ahead = by_id.get(snapshot.waits_for or 0)
        return not (is_stuck(snapshot) or snapshot.deferred) and (
            ahead is None or bool(ahead.finished_at) or moves(ahead)
        )

    return [each for each in snapshots if not each.finished_at and each.online and moves(each)]


def _line(snapshots: Sequence[Snapshot]) -> tuple[int, int, str]:
    done, total = (
        sum(each.rows_done for each in snapshots),
        sum(max(each.rows_total, each.rows_done) for each in snapshots),
    )
    running = [each for each in snapshots if each.state == "running" and each.rows_per_second]
    text = f"{done:,} of about {counted(total, 'row')}"
    if running:
        left = format_duration(max(each.seconds_left or 0 for each in running))
        text += f", {sum(each.rows_per_second or 0 for each in running):,.0f} a second, {left} left"
    if len(snapshots) > 1:
        text += f"; {sum(bool(each.finished_at) for each in snapshots)} of {len(snapshots)} done"
    return done, total, text


@contextmanager
def _display(verb: str) -> Iterator[Callable[[Sequence[Snapshot]], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console, told_at = Console(stderr=True), time.monotonic() - _LINE_SECONDS + 2
    columns = TextColumn(verb), BarColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None, visible=False)

        def show(snapshots: Sequence[Snapshot]) -> None:
            nonlocal told_at
            done, total, text = _line(snapshots)
            bar.update(task, completed=done, total=total or None, description=text, visible=bool(snapshots))
            if total and not console.is_terminal and time.monotonic() - told_at >= _LINE_SECONDS:
                told_at = time.monotonic()
                say(f"{verb} [{'#' * (20 * done // total):20}] {text}", err=True)

        yield show


def watch(verb: str, look: Callable[[], tuple[Sequence[Snapshot], bool]], timeout_seconds: float | None) -> None:
    """`look` gives the snapshots, and whether the wait is over."""
    standing, moved_at = None, time.monotonic()
    with _display(verb) as show:
        for _ in polls(float("inf") if timeout_seconds is None else timeout_seconds):
            with suppress(UnavailableError):
                snapshots, over = look()
                if over:
                    return
                show(snapshots)
                if standing != (standing := [(each.state, each.progress_at) for each in snapshots]):
                    moved_at = time.monotonic()
            if timeout_seconds is None and time.monotonic() - moved_at > PATIENCE_SECONDS:
                return


def follow(api: Api, verb: str, started: Sequence[Snapshot], timeout_seconds: float | None) -> list[Snapshot]:
    """Gives them as they stand at the end. Says what each is going to replace as soon as that is known."""
    found, identifiers, announced = list(started), [each.id for each in started], set[int]()

    def look() -> tuple[Sequence[Snapshot], bool]:
        pages = (identifiers[at : at + MAX_IDS] for at in range(0, len(identifiers), MAX_IDS))
        answers = [
            api.call("GET", "/snapshots", list[Snapshot], query={"id": page, "limit": len(page)}) for page in pages
        ]
        found[:] = [each for answer in answers for each in reversed(answer)]
        for each in found:
            if each.effect and each.purpose != "verify" and each.id not in announced:
                announced.add(each.id)
                say(
                    f"{each.rule}: {each.effect} To see the old values: hawser loads show {each.id} --replaced",
                    err=True,
                )
        return found, not under_way(found)

    watch(verb, look, timeout_seconds)
    return found


def standing(snapshot: Snapshot) -> str:
    away = "" if snapshot.online or snapshot.finished_at else f" It goes on when {snapshot.node} connects."
    return f"{snapshot.rule} on {snapshot.node}: {snapshot.summary}{away} {snapshot.deferred or ''}".rstrip()

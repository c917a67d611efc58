"""Waits until the rules of a publication are active and loaded, and reports how the publication ended."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from hawser.cli.client import Api
from hawser.cli.output import echo
from hawser.cli.progress import SnapshotPoll, any_under_way, describe_snapshot, is_stuck, wait_with_progress
from hawser.core.base.errors import HawserError, Problem
from hawser.core.base.units import plural
from hawser.core.operator.loads import Snapshot
from hawser.core.operator.publishing import Publication, RolloutEntry


def _relevant_loads(publication: Publication) -> list[Snapshot]:
    """Returns the loads, except cancelled ones and those of a node that refused: its refusal is reported instead."""
    refusing = {entry.node for entry in publication.nodes if entry.problems}
    return [load for load in publication.loads if load.node not in refusing and load.state != "cancelled"]


def follow_publication(api: Api, identifier: int, timeout_seconds: float | None) -> Publication:
    """Returns the publication once each connected node has answered and loaded. A timeout of 0 does not wait."""
    publication = api.call("GET", f"/publications/{identifier}", Publication)

    def poll() -> SnapshotPoll:
        nonlocal publication
        publication = api.call("GET", f"/publications/{identifier}", Publication)
        loads = _relevant_loads(publication)
        answered = not any(entry.online and entry.state == "waiting" for entry in publication.nodes)
        return SnapshotPoll(loads, is_over=publication.offered and answered and not any_under_way(loads))

    if timeout_seconds != 0:
        wait_with_progress("Loading", poll, timeout_seconds)
    return publication


def report_publication(
    publication: Publication, waited: bool, quiet: bool, locate: Callable[[Problem], str] = str
) -> None:
    """Prints how a publication ended, and raises or exits unless it succeeded on every connected node.

    With `quiet`, only failures are printed. `locate` formats a problem that a node has found in a rule.
    """
    if not waited:
        if not quiet:
            done = "Published" if any(publication.versions.values()) else "Retired"
            echo(f"{done}. `hawser rules rollout NAME` tells how far it has come.")
        return
    if not publication.offered:
        raise HawserError(
            "Timed out: no worker has taken up the publication. It goes on once the worker, Temporal "
            "and the shore's capture run."
        )
    if names := ", ".join(publication.overtaken):
        raise HawserError(f"A later publication has changed {names} meanwhile. See: hawser rules rollout NAME")
    entries = publication.nodes
    loads = _relevant_loads(publication)
    waiting = [entry for entry in entries if entry.state == "waiting"]
    unfinished = [load for load in loads if load.state != "done"]
    if not quiet:
        _print_achieved(entries, loads)
        _print_still_to_come(waiting, unfinished)
        if not entries:
            echo("Runs on no node.")
    print_ship_warnings(entries, locate)
    _exit_if_refused(entries, locate)
    _raise_if_incomplete(waiting, unfinished)


def _node_names(entries: Iterable[RolloutEntry | Snapshot]) -> str:
    return ", ".join(dict.fromkeys(entry.node for entry in entries))


def _print_achieved(entries: Sequence[RolloutEntry], loads: Sequence[Snapshot]) -> None:
    """Prints the nodes that run all of the rules, and what the finished loads have done."""
    behind = {entry.node for entry in entries if entry.state != "active"}
    behind |= {load.node for load in loads if load.state == "failed"}
    running = [entry for entry in entries if entry.node not in behind]
    if active := _node_names(entry for entry in running if entry.online):
        echo(f"Active on {active}.")
    if offline := _node_names(entry for entry in running if not entry.online):
        echo(f"Offline, and had these rules when last seen: {offline}.")
    done = [load for load in loads if load.state == "done"]
    if rows := sum(load.rows_done for load in done):
        echo(f"Loaded {plural(rows, 'row')}, of which {sum(load.rows_written for load in done):,} had to be written.")
    for load in done:
        if load.unmended or load.rows_outside:
            echo(f"{describe_snapshot(load)} See: hawser loads show {load.id}")


def _print_still_to_come(waiting: Sequence[RolloutEntry], unfinished: Sequence[Snapshot]) -> None:
    """Prints the offline nodes and the deferred loads, neither of which counts as a failure."""
    pending: list[RolloutEntry | Snapshot] = [*waiting, *unfinished]
    if offline := _node_names(item for item in pending if not item.online):
        echo(f"Still to come, when they connect: {offline}.")
    for load in unfinished:
        if load.deferred:
            echo(f"Still to come: {describe_snapshot(load)}")


def print_ship_warnings(entries: Sequence[RolloutEntry], locate: Callable[[Problem], str] = str) -> None:
    """Prints each warning of the ships once, with the ships that have it."""
    by_warning: defaultdict[str, list[RolloutEntry]] = defaultdict(list)
    for entry in entries:
        for warning in entry.warnings:
            by_warning[locate(warning)].append(entry)
    for text, ships in by_warning.items():
        echo(f"{text} This is so on {_node_names(ships)}.", err=True)


def _exit_if_refused(entries: Sequence[RolloutEntry], locate: Callable[[Problem], str]) -> None:
    if refusals := [locate(problem) for entry in entries for problem in entry.problems]:
        refusing = _node_names(entry for entry in entries if entry.problems)
        summary = f"Refused by {refusing}. A node keeps what it ran, and checks again by itself."
        echo("\n".join([*refusals, summary]), err=True)
        sys.exit(2)


def _raise_if_incomplete(waiting: Sequence[RolloutEntry], unfinished: Sequence[Snapshot]) -> None:
    """Raises if a connected node has not answered or has not loaded.

    On a node that has a deferred load, only a stuck load counts as a failure.
    """
    if slow := _node_names(entry for entry in waiting if entry.online):
        raise HawserError(f"Timed out waiting for {slow}. `hawser status` says why.")
    deferring_nodes = {load.node for load in unfinished if load.deferred}
    if late := [load for load in unfinished if load.online and (load.node not in deferring_nodes or is_stuck(load))]:
        stuck = list(filter(is_stuck, late))
        cause = "Not loaded." if stuck else "Timed out. The loads go on: see `hawser loads list`."
        raise HawserError("\n".join([*map(describe_snapshot, stuck or late), cause]))

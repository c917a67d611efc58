"""Follows a publication until its rules are active and loaded, and says how it ended."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence

from hawser.cli.client import Api
from hawser.cli.output import say
from hawser.cli.progress import is_stuck, standing, under_way, watch
from hawser.core.base.errors import HawserError, Problem
from hawser.core.base.units import counted
from hawser.core.operator.loads import Snapshot
from hawser.core.operator.operating import Publication, RolloutEntry


def _loads(publication: Publication) -> list[Snapshot]:
    """Those that matter: a node's refusal is news enough."""
    refusing = {entry.node for entry in publication.nodes if entry.problems}
    return [load for load in publication.loads if load.node not in refusing and load.state != "cancelled"]


def follow_publication(api: Api, identifier: int, timeout_seconds: float | None) -> Publication:
    publication = api.call("GET", f"/publications/{identifier}", Publication)

    def look() -> tuple[Sequence[Snapshot], bool]:
        nonlocal publication
        publication = api.call("GET", f"/publications/{identifier}", Publication)
        answered = not any(entry.online and entry.state == "waiting" for entry in publication.nodes)
        return _loads(publication), publication.offered and answered and not under_way(_loads(publication))

    if timeout_seconds != 0:
        watch("Loading", look, timeout_seconds)
    return publication


def _names(entries: Iterable[RolloutEntry | Snapshot]) -> str:
    return ", ".join(dict.fromkeys(entry.node for entry in entries))


def conclude(publication: Publication, waited: bool, quiet: bool, locate: Callable[[Problem], str] = str) -> None:
    if not waited:
        if not quiet:
            done = "Published" if any(publication.versions.values()) else "Retired"
            say(f"{done}. `hawser rules rollout NAME` tells how far it has come.")
        return
    if not publication.offered:
        raise HawserError(
            "Timed out: no worker has taken up the publication. It goes on once the worker, Temporal "
            "and the shore's capture run."
        )
    if names := ", ".join(publication.overtaken):
        raise HawserError(f"A later publication has changed {names} meanwhile. See: hawser rules rollout NAME")
    entries = publication.nodes
    late = [entry for entry in entries if entry.state == "waiting"]
    unloaded = [load for load in _loads(publication) if load.state != "done"]
    if not quiet:
        if active := _names(entry for entry in entries if entry.state == "active"):
            say(f"Active on {active}.")
        _report_loads([load for load in _loads(publication) if load.state == "done"])
        if away := _names([*(it for it in late if not it.online), *(it for it in unloaded if not it.online)]):
            say(f"Still to come, when they connect: {away}.")
        for load in unloaded:
            if load.deferred:
                say(f"Still to come: {standing(load)}")
        if not entries:
            say("Runs on no node.")
    if refusals := [locate(problem) for entry in entries for problem in entry.problems]:
        refusing = _names(entry for entry in entries if entry.problems)
        say(
            "\n".join([*refusals, f"Refused by {refusing}. A node keeps what it ran, and checks again by itself."]),
            True,
        )
        sys.exit(2)
    if slow := _names(entry for entry in late if entry.online):
        raise HawserError(f"Timed out waiting for {slow}. `hawser status` says why.")
    deferred = {load.node for load in unloaded if load.deferred}
    if unloaded := [load for load in unloaded if load.online and (load.node not in deferred or is_stuck(load))]:
        stuck = list(filter(is_stuck, unloaded))
        cause = "Not loaded." if stuck else "Timed out. The loads go on: see `hawser loads list`."
        raise HawserError("\n".join([*map(standing, stuck or unloaded), cause]))


def _report_loads(done: Sequence[Snapshot]) -> None:
    if rows := sum(load.rows_done for load in done):
        say(f"Loaded {counted(rows, 'row')}, of which {sum(load.rows_written for load in done):,} had to be written.")
    for load in done:
        if load.unmended or load.rows_outside:
            say(f"{standing(load)} See: hawser loads show {load.id}")

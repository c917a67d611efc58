"""./dev bench [NAME]"""

import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from bench.benchmarks.console import console
from bench.benchmarks.drain import drain
from bench.benchmarks.eta import eta
from bench.benchmarks.link_limits import link
from bench.benchmarks.load import load
from bench.benchmarks.outage import outage
from bench.benchmarks.postgres import postgres
from bench.benchmarks.publish import publish
from bench.benchmarks.satellite import satellite
from bench.benchmarks.ships import ships
from bench.benchmarks.startup import startup
from bench.benchmarks.wire_bytes import wire_bytes
from bench.conflicts import conflicts
from bench.latency import latency
from bench.stage import Figure, Stage
from hawser.cli.output import print_table
from hawser.sandbox.fleet import Sandbox
from hawser.sandbox.toolchain import print_progress
from hawser.terminal import json_option, print_json

_BENCHMARKS: dict[str, Callable[[Stage], Iterable[Figure]]] = {"latency": latency, "drain": drain}
_BENCHMARKS |= {"conflicts": conflicts, "publish": publish, "load": load}
_BENCHMARKS |= {"bytes": wire_bytes, "satellite": satellite, "link": link, "eta": eta, "console": console}


def _told(figures: Iterable[Figure]) -> Iterator[Figure]:
    for figure in figures:
        print_progress(f"  {figure.name}: {figure.hawser}")
        yield figure


def _on_stage(fleet: Sandbox, names: list[str]) -> Iterator[Figure]:
    try:
        fleet.up()
        print_progress("Syncing the first rows ...")
        stage = Stage(fleet)
        _ = stage.workload
        for name in names:
            print_progress(f"Measuring {name} ...")
            yield from _told(_BENCHMARKS[name](stage))
    finally:
        fleet.down(wipe=True)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*_BENCHMARKS, "ships", "outage", "postgres", "startup"]))
@click.option("--gib", default=10.0, show_default=True, help="The size of the outage's backlog.")
@json_option
def main(names: tuple[str, ...], gib: float, as_json: bool) -> None:
    """Run the benchmarks in a sandbox of their own. Exits with 1 if a target is missed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    figures: list[Figure] = []
    with TemporaryDirectory(prefix="hawser-bench-") as folder:
        if staged := [name for name in names or _BENCHMARKS if name in _BENCHMARKS]:
            figures += _on_stage(Sandbox(Path(folder)), staged)
        if "startup" in names or not names:
            figures += startup(Path(folder))
        if "ships" in names:
            figures += ships(Sandbox(Path(folder, "ships")))
        if "outage" in names:
            figures += _told(outage(Sandbox(Path(folder, "outage")), gib))
        if "postgres" in names:
            figures += postgres(Path(folder))
    if as_json:
        print_json([figure._asdict() for figure in figures])
    else:
        print_table(
            ("FIGURE", "HAWSER", "PEER", "TARGET", "MET"),
            [(*each[:4], "yes" if each.met else "NO") for each in figures],
        )
    sys.exit(0 if all(figure.met for figure in figures) else 1)


main(prog_name="./dev bench")

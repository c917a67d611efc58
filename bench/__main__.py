"""`./dev bench [NAME]`: runs benchmarks, and prints their figures."""

import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from bench.benchmarks.conflicts import conflicts
from bench.benchmarks.console import console
from bench.benchmarks.drain import drain
from bench.benchmarks.eta import eta
from bench.benchmarks.latency import latency
from bench.benchmarks.link_limits import link
from bench.benchmarks.load import load
from bench.benchmarks.outage import outage
from bench.benchmarks.postgres import postgres
from bench.benchmarks.publish import publish
from bench.benchmarks.satellite import satellite
from bench.benchmarks.ships import ships
from bench.benchmarks.startup import startup
from bench.benchmarks.wire_bytes import wire_bytes
from bench.harness.testbed import Figure, Testbed
from hawser.cli.output import print_table
from hawser.sandbox.sandbox import Sandbox
from hawser.sandbox.toolchain import print_progress
from hawser.terminal import json_option, print_json

# These share one testbed. With no names given, they run in this order, and then `startup`.
_BENCHMARKS: dict[str, Callable[[Testbed], Iterable[Figure]]] = {
    "latency": latency,
    "drain": drain,
    "conflicts": conflicts,
    "publish": publish,
    "load": load,
    "bytes": wire_bytes,
    "satellite": satellite,
    "link": link,
    "eta": eta,
    "console": console,
}


def _announced(figures: Iterable[Figure]) -> Iterator[Figure]:
    """Passes the figures on, and prints each as soon as it is measured."""
    for figure in figures:
        print_progress(f"  {figure.name}: {figure.hawser}")
        yield figure


def _run_on_testbed(sandbox: Sandbox, names: list[str]) -> Iterator[Figure]:
    try:
        sandbox.up()
        print_progress("Syncing the first rows ...")
        testbed = Testbed(sandbox)
        _ = testbed.workload
        for name in names:
            print_progress(f"Measuring {name} ...")
            yield from _announced(_BENCHMARKS[name](testbed))
    finally:
        sandbox.down(wipe=True)


def _run(names: Sequence[str], folder: Path, gib: float) -> Iterator[Figure]:
    if on_testbed := [name for name in names if name in _BENCHMARKS]:
        yield from _run_on_testbed(Sandbox(folder), on_testbed)
    if "startup" in names:
        yield from startup(folder)
    if "ships" in names:
        yield from ships(Sandbox(folder / "ships"))
    if "outage" in names:
        yield from _announced(outage(Sandbox(folder / "outage"), gib))
    if "postgres" in names:
        yield from postgres(folder)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice([*_BENCHMARKS, "ships", "outage", "postgres", "startup"]))
@click.option("--gib", default=10.0, show_default=True, help="The size of the outage's backlog.")
@json_option
def main(names: tuple[str, ...], gib: float, as_json: bool) -> None:
    """Run the benchmarks in a sandbox of their own. Exits with 1 if a target is missed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with TemporaryDirectory(prefix="hawser-bench-") as folder:
        figures = list(_run(names or (*_BENCHMARKS, "startup"), Path(folder), gib))
    if as_json:
        print_json([figure._asdict() for figure in figures])
    else:
        print_table(
            ("FIGURE", "HAWSER", "PEER", "TARGET", "MET"),
            [
                (figure.name, figure.hawser, figure.peer, figure.target, "yes" if figure.met else "NO")
                for figure in figures
            ],
        )
    sys.exit(0 if all(figure.met for figure in figures) else 1)


main(prog_name="./dev bench")

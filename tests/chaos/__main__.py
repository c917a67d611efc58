"""The command `./dev chaos`, which makes chaos runs or a soak test on a sandbox of its own."""

import shutil
import signal
import sys
from pathlib import Path
from tempfile import mkdtemp

import click

from hawser.cli.output import print_table
from hawser.sandbox.sandbox import Sandbox
from tests.chaos.chaos_run import run_chaos
from tests.chaos.checker import check
from tests.chaos.soak import soak
from tests.integration.harness.world import World


def _check_and_report(name, history):
    """Checks the history, prints the outcome, and returns whether a promise is broken."""
    broken, effects = check(history), sum(write.by_hawser for write in history.writes)
    counts = f"{len(history.writes) - effects:,} writes, {effects:,} effects, {len(history.conflicts):,} conflicts"
    click.echo(f"{name}: {counts}: {'BROKEN' if broken else 'every promise kept'}")
    for promise, detail in broken[:20]:
        click.echo(f"  {promise}: {detail}")
    return bool(broken)


def _run_seed(world, seed):
    """Makes one chaos run, and returns whether a promise is broken. If so, the run's data is left in place."""
    if not (broken := _check_and_report(f"Seed {seed}", run_chaos(world, seed))):
        world.restore()
    return broken


@click.command()
@click.option("--runs", default=20, show_default=True)
@click.option("--first", default=0, show_default=True, help="The seed of the first run.")
@click.option("--soak", "minutes", type=click.IntRange(3), metavar="MINUTES", help="Instead, look for what grows.")
def main(runs, first, minutes):
    """Kill, freeze and cut off real servers under writes, and check the promises. Exits with 1 if one is broken."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    fleet, failed = Sandbox(folder := Path(mkdtemp(prefix="hawser-chaos-"))), True
    try:
        fleet.up(ships=2)
        if minutes:
            history, sizes = soak(World(fleet, folder), minutes)
            rows = [(size, *peaks, "GROWS" if grows else "") for size, (peaks, grows) in sizes.items()]
            print_table(("PEAK OF", "FIRST THIRD", "SECOND", "LAST", ""), rows)
            failed = _check_and_report("The soak", history) or any(grows for _, grows in sizes.values())
        else:
            failed = any(_run_seed(World(fleet, folder), seed) for seed in range(first, first + runs))
    finally:
        fleet.down(wipe=False)
        click.echo(f"The logs and the data stay in {folder}.") if failed else shutil.rmtree(folder)
    sys.exit(1 if failed else 0)


main(prog_name="./dev chaos")

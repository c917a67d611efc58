"""The command `./dev simulate`, which runs a range of seeds and prints a summary."""

import signal
import sys
from collections import Counter

import click

from tests.chaos.simulation.mutants import MUTANTS
from tests.chaos.simulation.seeds import simulator


@click.command()
@click.option("--seeds", default=10_000, show_default=True, help="How many.")
@click.option("--step", default=1, show_default=True, help="With 8, only the first seed's workload runs.")
@click.option("--first", default=0, show_default=True)
@click.option("--seed", type=int, help="Run only this one, and print all that happens.")
@click.option("--mutant", type=click.Choice(list(MUTANTS)), help="Take this safeguard out of Hawser.")
@click.option("--processes", type=click.IntRange(1), help="Default: one for each core.")
def main(seeds, step, first, seed, mutant, processes):
    """Run simulated fleets through faults, and check the promises. Exits with 1 if one is broken."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    chosen, counts, failures = range(first, first + seeds * step, step) if seed is None else [seed], Counter(), 0
    places, crashed = set(), set()
    with simulator(processes) as start:
        for done, future in enumerate([start(number, mutant, seed is not None) for number in chosen], 1):
            outcome = future.result()
            counts, places, crashed = counts + outcome.counts, places | outcome.places, crashed | outcome.crashed
            if outcome.broken:
                failures += 1
                click.echo(outcome)
            if done % 500 == 0:
                click.echo(f"{done:,} seeds so far ...", err=True)
    click.echo(", ".join(f"{name}: {count:,}" for name, count in sorted(counts.items())))
    click.echo(f"Crashes fell at {len(crashed)} of the {len(places)} places before and after a commit.")
    if seed is None:
        for place in sorted(places - crashed):
            click.echo(f"  None fell {place}")
    click.echo(f"{len(chosen) - failures:,} of {len(chosen):,} seeds keep every promise.")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main(prog_name="./dev simulate")

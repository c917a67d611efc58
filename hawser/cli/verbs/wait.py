"""hawser wait"""

import sys
import time
from collections.abc import Iterator

import click

from hawser.cli.client import Api
from hawser.cli.connection import UnavailableError
from hawser.cli.output import say
from hawser.core.operator.operating import Barriers, Outstanding
from hawser.terminal import json_option, print_json

timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(min=0),
    default=300,
    show_default=True,
    metavar="SECONDS",
    help="When to give up.",
)


def polls(timeout_seconds: float) -> Iterator[bool]:
    """Paces a wait. Each turn says whether it is the last."""
    started = time.monotonic()
    while (waited := time.monotonic() - started) < timeout_seconds:
        yield False
        time.sleep(min(1.0, 0.05 + waited / 20))
    yield True


@click.command()
@click.option("--node", help="Only this node.")
@timeout_option
@json_option
def wait(node: str | None, timeout: float, as_json: bool) -> None:
    """It also waits for all that followed from those changes."""
    api = Api()
    barriers = api.call("POST", "/barriers", Barriers, query={"node": node})
    outstanding: dict[str, str] = {}
    for last in polls(timeout):
        try:
            answer = api.call("POST", "/barriers/outstanding", Outstanding, barriers, {"explain": last})
            outstanding, barriers = answer.outstanding, answer.next
        except UnavailableError:
            if last:
                raise
            continue
        if not outstanding:
            break
    if as_json:
        print_json({"done": not outstanding, "outstanding": outstanding})
    elif outstanding:
        say("\n".join([f"Timed out after {timeout:g} s.", *(" ".join(item) for item in outstanding.items())]), err=True)
    else:
        say("Every change has its result.")
    sys.exit(1 if outstanding else 0)

"""`hawser wait`: waits until every change committed before now has its result."""

import sys

import click

from hawser.cli.client import Api
from hawser.cli.connection import UnavailableError
from hawser.cli.output import echo
from hawser.cli.polling import polls, timeout_option
from hawser.core.operator.operating import Barriers, Outstanding
from hawser.terminal import json_option, print_json


@click.command()
@click.option("--node", help="Only this node.")
@timeout_option
@json_option
def wait(node: str | None, timeout: float, as_json: bool) -> None:
    """It also waits for all that followed from those changes, and fails if a load has failed."""
    api = Api()
    barriers = api.call("POST", "/barriers", Barriers, query={"node": node})
    outstanding: dict[str, str] = {}
    failed: dict[str, str] = {}
    for is_last in polls(timeout):
        try:
            response = api.call("POST", "/barriers/outstanding", Outstanding, barriers, {"explain": is_last})
            outstanding, failed, barriers = response.outstanding, response.failed, response.next
        except UnavailableError:
            if is_last:
                raise
            continue
        if not outstanding:
            break
    if as_json:
        print_json({"done": not (outstanding or failed), "outstanding": outstanding, "failed": failed})
    elif outstanding:
        lines = [" ".join(item) for item in outstanding.items()]
        echo("\n".join([f"Timed out after {timeout:g} s.", *lines]), err=True)
    elif failed:
        lines = [" ".join(item) for item in failed.items()]
        echo("\n".join([*lines, "Remove the cause, and then run: hawser loads retry"]), err=True)
    else:
        echo("Every change has its result.")
    sys.exit(1 if outstanding or failed else 0)

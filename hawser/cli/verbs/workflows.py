"""`hawser workflows`: replays Temporal's histories against this release's workflow code."""

import asyncio
import sys
from pathlib import Path

import click

from hawser.cli.output import echo
from hawser.cli.verbs.doctor import shore_config
from hawser.terminal import config_option, json_option, print_json


@click.group()
def workflows() -> None:
    pass


@workflows.command()
@click.argument("histories", nargs=-1, required=True, metavar="FILE_OR_ID...")
@config_option
@json_option
def replay(histories: tuple[str, ...], config: Path | None, as_json: bool) -> None:
    """Replay histories, each a JSON file or a workflow's id such as conflict/7. Nothing is changed."""
    from activities.worker.replay import replay_all

    failures = asyncio.run(replay_all(histories, shore_config(config)))
    if as_json:
        print_json([{"history": name, "error": error} for name, error in failures.items()])
    else:
        for name, error in failures.items():
            echo(f"{name}: does not replay. {error}" if error else f"{name}: replays.")
    sys.exit(any(failures.values()))

"""`hawser loads`: lists, shows, pauses, resumes and retries initial loads and the other snapshots."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

import click

from hawser.cli.client import Api
from hawser.cli.output import DEFAULT_LIMIT, echo, limit_option, print_table, row_limit, value_cell
from hawser.cli.progress import describe_snapshot
from hawser.core.base.errors import InvalidInputError
from hawser.core.base.units import format_duration
from hawser.core.operator.loads import DifferingKey, LoadSelection, Replacement, Snapshot
from hawser.terminal import json_option, print_json

_JSON_KEY_LIMIT = 1000

key_limit_option = click.option(
    "--limit",
    type=click.IntRange(min=1),
    help=f"How many keys to list. Default: {DEFAULT_LIMIT}; {_JSON_KEY_LIMIT:,} with --json.",
)


@click.group()
def loads() -> None:
    pass


@loads.command("list")
@click.option("--rule")
@click.option("--node")
@click.option("--all", "everything", is_flag=True, help="Also verifications, repairs, resends, catch-ups and slides.")
@limit_option
@json_option
def list_loads(everything: bool, limit: int | None, as_json: bool, **filters: str | None) -> None:
    """List loads, oldest first."""
    filters["purpose"] = None if everything else "load"
    snapshots = Api().list_newest("/snapshots", list[Snapshot], row_limit(limit, as_json), filters)
    if as_json:
        print_json(snapshots)
    elif not snapshots:
        echo("No load matches.")
    else:
        _print_list(snapshots)


def _print_list(snapshots: Sequence[Snapshot]) -> None:
    print_table(
        ("ID", "KIND", "RULE", "VERSION", "NODE", "WAY", "STATE", "ROWS", "OF", "ROWS/S", "LEFT", "FROM POSITION"),
        [
            (
                str(snapshot.id),
                snapshot.purpose.replace("_", "-"),
                snapshot.rule,
                snapshot.version,
                snapshot.node,
                snapshot.direction,
                snapshot.state,
                snapshot.rows_done,
                snapshot.rows_total,
                snapshot.rows_per_second and round(snapshot.rows_per_second),
                None if snapshot.seconds_left is None else format_duration(snapshot.seconds_left),
                snapshot.start_position,
            )
            for snapshot in snapshots
        ],
        [
            snapshot.summary if snapshot.unmended or snapshot.state not in ("running", "done") else None
            for snapshot in snapshots
        ],
    )


@loads.command()
@click.argument("identifier", metavar="ID", type=click.IntRange(0, 2**62 - 1))
@click.option("--replaced", is_flag=True, help="Instead, show the values that a repair or a resend has replaced.")
@key_limit_option
@json_option
def show(identifier: int, replaced: bool, limit: int | None, as_json: bool) -> None:
    """Show a load or a verification, with the keys that differed."""
    api = Api()
    if replaced:
        _show_replaced(api, identifier, limit, as_json)
        return
    keys = differing_keys(api, identifier, limit, as_json)
    (snapshot,) = api.call("GET", "/snapshots", list[Snapshot], query={"id": identifier})
    if as_json:
        print_json({**snapshot.model_dump(), "keys": keys})
    else:
        echo(describe_snapshot(snapshot))
        if snapshot.effect and snapshot.purpose == "verify":
            echo(snapshot.effect)
        print_keys(snapshot, keys)


def _show_replaced(api: Api, identifier: int, limit: int | None, as_json: bool) -> None:
    limit = row_limit(limit, as_json)
    everything = api.iter_all(f"/snapshots/{identifier}/replaced", list[Replacement], lambda row: row.id)
    replacements = list(islice(everything, limit))
    if as_json:
        print_json(replacements)
    elif not replacements:
        echo("Nothing was replaced or deleted.")
    else:
        rows = [
            (row.key, "yes" if row.deleted else "", name, value_cell(text))
            for row in replacements
            for name, text in row.values.items()
        ]
        print_table(("KEY", "DELETED", "COLUMN", "VALUE BEFORE"), rows)
        if len(replacements) == limit:
            echo(f"These are the first {limit} rows. --limit shows more, and --json all, in full.", err=True)


def differing_keys(api: Api, identifier: int, limit: int | None, as_json: bool) -> list[DifferingKey]:
    """Returns the first of the keys at which a snapshot found the two ends to differ."""
    keys = api.iter_all(f"/snapshots/{identifier}/keys", list[DifferingKey], lambda key: key.id)
    return list(islice(keys, limit or (_JSON_KEY_LIMIT if as_json else DEFAULT_LIMIT)))


def print_keys(snapshot: Snapshot, keys: Sequence[DifferingKey]) -> None:
    """Prints a table of differing keys, and how many more the snapshot has found."""
    target = "the shore" if snapshot.direction == "up" else snapshot.node
    words = {"missing": f"missing on {target}", "extra": f"only on {target}", "different": "different"}
    if keys:
        rows = [(key.key, words[key.kind], "yes" if key.mended else "") for key in keys]
        print_table(("KEY", "FOUND", "REPAIRED"), rows)
    if (more := snapshot.missing + snapshot.extra + snapshot.different - len(keys)) > 0:
        echo(f"And {more:,} more: hawser loads show {snapshot.id} --limit N")


def _add_control_verb(verb: str, summary: str, required_state: str) -> None:
    """Adds a subcommand that changes the state of loads. `required_state` names the loads that it can act on."""

    @loads.command(verb, help=f"{summary} Without an ID or a RULE, it acts on all that match.")
    @click.argument("which", metavar="[ID|RULE]", required=False)
    @click.option("--rule")
    @click.option("--node")
    @json_option
    def command(which: str | None, rule: str | None, node: str | None, as_json: bool) -> None:
        identifier = int(which) if which and which.isdecimal() else None
        selection = LoadSelection.model_construct(
            id=identifier, rule=rule or (None if identifier else which), node=node
        )
        changed = Api().call("POST", f"/snapshots/{verb}", list[Snapshot], selection)
        if identifier is not None and not changed:
            raise InvalidInputError(f"There is no {required_state} load {identifier}. See `hawser loads list --all`.")
        if as_json:
            print_json(changed)
        elif changed:
            _print_list(changed)
        else:
            echo(f"No {required_state} load matches.")


_add_control_verb("pause", "Stop asking for chunks. Changes keep flowing.", "unfinished and unpaused")
_add_control_verb("resume", "Go on with paused loads from their last chunk.", "paused")
_add_control_verb("retry", "Try failed loads again now, from their last chunk.", "failed")

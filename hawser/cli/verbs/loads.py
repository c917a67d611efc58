"""hawser loads"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

import click

from hawser.cli.client import Api
from hawser.cli.output import SHOWN, limit_option, print_table, say, value_cell
from hawser.cli.progress import standing
from hawser.core.base.errors import InvalidInputError
from hawser.core.base.units import format_duration
from hawser.core.operator.loads import DifferingKey, LoadSelection, Replacement, Snapshot
from hawser.terminal import json_option, print_json

KEYS_IN_JSON = 1000

keys_option = click.option(
    "--limit",
    type=click.IntRange(min=1),
    help=f"How many keys to list. Default: {SHOWN}; {KEYS_IN_JSON:,} with --json.",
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
    found = Api().newest("/snapshots", list[Snapshot], limit or (None if as_json else SHOWN), filters)
    if as_json:
        print_json(found)
    elif not found:
        say("No load matches.")
    else:
        _print_list(found)


def _print_list(found: Sequence[Snapshot]) -> None:
    print_table(
        ("ID", "KIND", "RULE", "VERSION", "NODE", "WAY", "STATE", "ROWS", "OF", "ROWS/S", "LEFT", "FROM POSITION"),
        [
            (
                *(str(each.id), each.purpose.replace("_", "-"), each.rule, each.version, each.node, each.direction),
                *(each.state, each.rows_done, each.rows_total, each.rows_per_second and round(each.rows_per_second)),
                None if each.seconds_left is None else format_duration(each.seconds_left),
                each.start_position,
            )
            for each in found
        ],
        [each.summary if each.unmended or each.state not in ("running", "done") else None for each in found],
    )


@loads.command()
@click.argument("identifier", metavar="ID", type=click.IntRange(0, 2**62 - 1))
@click.option("--replaced", is_flag=True, help="Show the values that a repair or a resend has replaced instead.")
@keys_option
@json_option
def show(identifier: int, replaced: bool, limit: int | None, as_json: bool) -> None:
    """Show a load or a verification, with the keys that differed."""
    api = Api()
    if replaced:
        _show_replaced(api, identifier, limit, as_json)
        return
    keys = differing_keys(api, identifier, limit, as_json)
    (found,) = api.call("GET", "/snapshots", list[Snapshot], query={"id": identifier})
    if as_json:
        print_json({**found.model_dump(), "keys": keys})
    else:
        say(standing(found))
        if found.effect and found.purpose == "verify":
            say(found.effect)
        print_keys(found, keys)


def _show_replaced(api: Api, identifier: int, limit: int | None, as_json: bool) -> None:
    limit = limit or (None if as_json else SHOWN)
    found = list(islice(api.every(f"/snapshots/{identifier}/replaced", list[Replacement], lambda it: it.id), limit))
    if as_json:
        print_json(found)
    elif not found:
        say("It has replaced and deleted nothing.")
    else:
        rows = [
            (it.key, "yes" * it.deleted, name, value_cell(text)) for it in found for name, text in it.values.items()
        ]
        print_table(("KEY", "DELETED", "COLUMN", "VALUE BEFORE"), rows)
        if len(found) == limit:
            say(f"These are the first {limit} rows. --limit shows more, and --json all, in full.", err=True)


def differing_keys(api: Api, identifier: int, limit: int | None, as_json: bool) -> list[DifferingKey]:
    keys = api.every(f"/snapshots/{identifier}/keys", list[DifferingKey], lambda key: key.id)
    return list(islice(keys, limit or (KEYS_IN_JSON if as_json else SHOWN)))


def print_keys(snapshot: Snapshot, keys: Sequence[DifferingKey]) -> None:
    target = "the shore" if snapshot.direction == "up" else snapshot.node
    words = {"missing": f"missing on {target}", "extra": f"only on {target}", "different": "different"}
    if keys:
        print_table(("KEY", "FOUND", "MENDED"), [(each.key, words[each.kind], "yes" * each.mended) for each in keys])
    if (more := snapshot.missing + snapshot.extra + snapshot.different - len(keys)) > 0:
        say(f"And {more:,} more: hawser loads show {snapshot.id} --limit N")


def _steering_verb(verb: str, summary: str, wanted: str) -> None:
    @loads.command(verb, help=f"{summary} Without an ID or a RULE, all that match.")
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
            raise InvalidInputError(f"There is no {wanted} load {identifier}. See `hawser loads list --all`.")
        if as_json:
            print_json(changed)
        elif changed:
            _print_list(changed)
        else:
            say(f"No {wanted} load matches.")


_steering_verb("pause", "Stop asking for chunks. Changes keep flowing.", "unfinished and unpaused")
_steering_verb("resume", "Go on with paused loads from their last chunk.", "paused")
_steering_verb("retry", "Try failed loads again now, from their last chunk.", "failed")

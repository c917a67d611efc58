"""hawser conflicts"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from hawser.cli.client import Api
from hawser.cli.output import SHOWN, limit_option, print_table, reason_option, say, value_cell
from hawser.core.base.units import counted
from hawser.core.conflicts.states import State
from hawser.core.operator.arbitration import BulkDecision, BulkResult, Conflict, ConflictDetail, Side
from hawser.terminal import json_option, print_json

_Command = TypeVar("_Command", bound=Callable[..., None])
_IDENTIFIER = click.IntRange(0, 2**62 - 1)


@click.group()
def conflicts() -> None:
    pass


@conflicts.command("list")
@click.option("--rule")
@click.option("--node")
@click.option(
    "--state",
    type=click.Choice([state.value for state in State], case_sensitive=False),
    metavar="STATE",
    help=", ".join(State),
)
@click.option("--key", help="As the shore has it, such as 42 or ship-1,42.")
@limit_option
@json_option
def list_conflicts(limit: int | None, as_json: bool, **filters: str | None) -> None:
    """List conflicts, open and closed, oldest first."""
    limit = limit or (None if as_json else SHOWN)
    found = Api().newest("/conflicts", list[Conflict], limit, filters)
    if as_json:
        print_json(found)
    elif not found:
        say("No conflict matches.")
    else:
        _print_list(found)
        if len(found) == limit:
            say(f"These are the newest {limit}. --limit shows more.", err=True)


def _print_list(found: Sequence[Conflict]) -> None:
    print_table(
        ("ID", "RULE", "NODE", "KEY", "STATE", "REVISION", "SUPERSEDES", "TAKEN", "OPENED"),
        [
            (str(c.id), c.rule, c.node, c.key, c.state, c.revision, str(c.supersedes or ""), c.taken, c.opened_at)
            for c in found
        ],
        [each.summary if each.diverged or not each.closed_at else None for each in found],
    )


@conflicts.command()
@click.argument("identifier", metavar="ID", type=_IDENTIFIER)
@json_option
def show(identifier: int, as_json: bool) -> None:
    """Show both rows and their ancestor side by side. --json has long values in full."""
    found = Api().call("GET", f"/conflicts/{identifier}", ConflictDetail)
    if as_json:
        print_json(found)
        return
    say(f'Conflict {found.id}: key {found.key} of rule "{found.rule}" (version {found.rule_version}) on {found.node}')
    say(f"{found.state}, revision {found.revision}. {found.summary}")
    for words, other in (("Follows", found.supersedes), ("Followed by", found.superseded_by)):
        if other:
            say(f"{words} conflict {other}.")
    if found.decided_by:
        say(f"{f'Decided ({found.taken})' if found.taken else 'Cancelled'} by {found.decided_by}: {found.reason}")
    say("")
    _print_rows(found)
    if found.earlier:
        say(f"\nEARLIER is what {found.node} had written, and neither end has any more. --set keeps such a value.")
    if found.outside_scope:
        say(f"\nThe shore's row is outside the scope of {found.node}. A verdict that leaves it so deletes it there.")
        say("One that moves or replaces it leaves the rows that refer to it as they are.")
    if found.cascades_to:
        say(f"\nA verdict for no row also deletes the rows that cascade from it, in: {', '.join(found.cascades_to)}.")
    if found.state == State.AWAITING_MANUAL:
        takes = "ship|shore" + "|merged" * bool(found.merged)
        say(
            f"\nTo decide: hawser conflicts resolve {found.id} --take {takes} --revision {found.revision} --reason TEXT"
        )
        if len(found.differing) > 1 and all(side and side.row for side in (found.ship, found.shore)):
            say("To take a column from the other side, add --column NAME=ship|shore.")
        say("To give a column another value, add --set NAME=VALUE.")


def _print_rows(found: ConflictDetail) -> None:
    """The two ends come first, and then whichever of the other rows there are."""
    earlier = {f"EARLIER {number}": side for number, side in enumerate(found.earlier, 1)}
    others = {**earlier, "ANCESTOR": found.ancestor, "MERGED": found.merged, "VERDICT": found.verdict}
    sides = {"SHIP": found.ship, "SHORE": found.shore} | {title: side for title, side in others.items() if side}

    def cell(title: str, name: str) -> str:
        return "(choose)" if title == "MERGED" and name in found.clashing else _cell(sides[title], name)

    rows: list[tuple[object, ...]] = [
        ("*" if name in found.differing else " ", name, *(cell(title, name) for title in sides))
        + (found.changed_by.get(name, ""),) * bool(found.ancestor)
        for name in found.columns
    ]
    written = [None if title in ("ANCESTOR", "MERGED") else side for title, side in sides.items()]
    times = [side and side.written_at and f"{side.written_at:%Y-%m-%d %H:%M:%S} UTC" for side in written]
    blank = ("",) * bool(found.ancestor)
    rows += [
        (" ", "(written by)", *(side and side.writer for side in written), *blank),
        (" ", "(written at)", *times, *blank),
    ]
    print_table((" ", "COLUMN", *sides, *["CHANGED BY"] * bool(found.ancestor)), rows)


def _cell(side: Side | None, column: str) -> str:
    if side is None or side.row is None:
        return "(no row)" if side else "(not read yet)"
    return value_cell(side.row[column])


def _sides(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    chosen = {name: end.strip().lower() for name, _, end in (pair.rpartition("=") for pair in pairs)}
    if len(chosen) < len(pairs) or "" in chosen or not set(chosen.values()) <= {"ship", "shore"}:
        raise click.BadParameter("write NAME=ship or NAME=shore, once for a column")
    return chosen


def _values(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str | None]:
    """Reads a value as `show` prints it: NULL is no value, and double quotes are not part of it."""
    typed: dict[str, str | None] = {}
    for name, equals, text in (pair.partition("=") for pair in pairs):
        if not equals or not name.strip() or name.strip() in typed:
            raise click.BadParameter("write NAME=VALUE, once for a column")
        is_quoted = len(text) > 1 and text[0] == text[-1] == '"'
        typed[name.strip()] = text[1:-1] if is_quoted else None if text.strip().upper() == "NULL" else text
    return typed


def _deciding(command: _Command) -> _Command:
    for decorate in (
        json_option,
        click.option("--dry-run", is_flag=True, help="Only say what would be done."),
        click.option("--node", help="Instead of ID: all the undecided conflicts of this node."),
        click.option("--rule", help="Instead of ID: all the undecided conflicts of this rule."),
        click.option(
            "--revision", type=_IDENTIFIER, help="The one that you looked at. Refused if there is newer evidence."
        ),
        click.argument("identifier", metavar="[ID]", type=_IDENTIFIER, required=False),
    ):
        command = decorate(command)
    return command


@conflicts.command()
@click.option(
    "--take",
    type=click.Choice(["ship", "shore", "merged"], case_sensitive=False),
    help="Whose row stands. With merged, both ends' edits do.",
)
@click.option(
    "--set", "values", multiple=True, metavar="NAME=VALUE", callback=_values, help="A value for one column, or NULL."
)
@click.option(
    "--column", "columns", multiple=True, metavar="NAME=SIDE", callback=_sides, help="Whose value stands in one column."
)
@click.option("--reason", required=True, help="For the audit trail.")
@_deciding
def resolve(identifier: int | None, as_json: bool, **decision: Any) -> None:
    """Decide a conflict. The verdict overwrites nothing that was written since: it expires instead."""
    if not (decision["take"] or decision["columns"] or decision["values"]):
        raise click.UsageError("Give --take, or --column or --set for each column that differs.")
    _decide("resolve", identifier, BulkDecision.model_construct(None, **decision), as_json)


@conflicts.command()
@reason_option
@_deciding
def cancel(identifier: int | None, as_json: bool, **decision: Any) -> None:
    """Close a conflict and change neither row. It stays listed as diverged."""
    _decide("cancel", identifier, BulkDecision.model_construct(None, **decision), as_json)


def _decide(verb: str, identifier: int | None, decision: BulkDecision, as_json: bool) -> None:
    if (identifier is None) != bool(decision.rule or decision.node):
        raise click.UsageError("Give either an ID, or --rule, --node or both.")
    if identifier is None and decision.revision is not None:
        raise click.UsageError("--revision needs an ID.")
    done = f"Would {verb}" if decision.dry_run else "Resolved" if verb == "resolve" else "Cancelled"
    if identifier is not None:
        found = Api().call("POST", f"/conflicts/{identifier}/{verb}", ConflictDetail, decision)
        standing = "" if decision.dry_run else f" {found.summary}"
        print_json(found) if as_json else say(f"{done} conflict {found.id}.{standing}")
        return
    result = Api().call("POST", f"/conflicts/{verb}", BulkResult, decision)
    if as_json:
        print_json(result)
    else:
        if decision.dry_run and result.conflicts:
            _print_list(result.conflicts)
        say(f"{done} {counted(len(result.conflicts), 'conflict')}.{' There are more: run this again.' * result.more}")
        for skipped, why in result.skipped.items():
            say(f"Left {skipped}: {why}", err=True)
    if result.skipped or result.more:
        sys.exit(1)

"""`hawser conflicts`: lists, shows, resolves and cancels conflicts."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import click

from hawser.cli.client import Api
from hawser.cli.output import (
    echo,
    limit_option,
    print_result,
    print_table,
    reason_option,
    row_limit,
    value_cell,
)
from hawser.core.base.units import plural
from hawser.core.conflicts.states import State
from hawser.core.operator.arbitration import BulkDecision, BulkResult, Conflict, ConflictDetail, Side
from hawser.terminal import json_option, print_json

_Command = TypeVar("_Command", bound=Callable[..., None])
_IDENTIFIER = click.IntRange(0, 2**62 - 1)
_PAST_TENSE = {"resolve": "Resolved", "cancel": "Cancelled"}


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
    limit = row_limit(limit, as_json)
    listed = Api().list_newest("/conflicts", list[Conflict], limit, filters)
    if as_json:
        print_json(listed)
    elif not listed:
        echo("No conflict matches.")
    else:
        _print_list(listed)
        if len(listed) == limit:
            echo(f"These are the newest {limit}. --limit shows more.", err=True)


def _print_list(listed: Sequence[Conflict]) -> None:
    print_table(
        ("ID", "RULE", "NODE", "KEY", "STATE", "REVISION", "SUPERSEDES", "TAKEN", "OPENED"),
        [
            (str(c.id), c.rule, c.node, c.key, c.state, c.revision, str(c.supersedes or ""), c.taken, c.opened_at)
            for c in listed
        ],
        [conflict.summary if conflict.diverged or not conflict.closed_at else None for conflict in listed],
    )


@conflicts.command()
@click.argument("identifier", metavar="ID", type=_IDENTIFIER)
@json_option
def show(identifier: int, as_json: bool) -> None:
    """Show both rows and their ancestor side by side. --json has long values in full."""
    conflict = Api().call("GET", f"/conflicts/{identifier}", ConflictDetail)
    if as_json:
        print_json(conflict)
        return
    _print_heading(conflict)
    echo("")
    _print_rows(conflict)
    _print_warnings(conflict)
    if conflict.state == State.AWAITING_MANUAL:
        _print_how_to_decide(conflict)


def _print_heading(conflict: ConflictDetail) -> None:
    rule = f'rule "{conflict.rule}" (version {conflict.rule_version})'
    echo(f"Conflict {conflict.id}: key {conflict.key} of {rule} on {conflict.node}")
    echo(f"{conflict.state}, revision {conflict.revision}. {conflict.summary}")
    for words, other in (("Follows", conflict.supersedes), ("Followed by", conflict.superseded_by)):
        if other:
            echo(f"{words} conflict {other}.")
    if conflict.decided_by:
        outcome = f"Decided ({conflict.taken})" if conflict.taken else "Cancelled"
        echo(f"{outcome} by {conflict.decided_by}: {conflict.reason}")
    if conflict.new_key:
        echo(_new_key_note(conflict).strip())


def _new_key_note(conflict: ConflictDetail) -> str:
    return f" The verdict gives the record of {conflict.node} the key {conflict.new_key}." if conflict.new_key else ""


def _print_warnings(conflict: ConflictDetail) -> None:
    """Prints what a verdict could lose or delete, beyond the two ends' rows."""
    if conflict.earlier:
        echo(f"\nEARLIER is what {conflict.node} had written, and neither end has any more. --set keeps such a value.")
    if conflict.outside_scope and conflict.can_keep_both:
        echo(f"\nThe shore's row is outside the scope of {conflict.node}, and is probably another ship's record.")
        echo(f"--take ship overwrites that record, and --take shore deletes the record of {conflict.node}.")
    elif conflict.outside_scope:
        echo(
            f"\nThe shore's row is outside the scope of {conflict.node}. A verdict that leaves it so deletes it there."
        )
        echo("One that moves or replaces it leaves the rows that refer to it as they are.")
    if conflict.cascades_to:
        rules = ", ".join(conflict.cascades_to)
        echo(f"\nA verdict for no row also deletes the rows that cascade from it, in: {rules}.")


def _print_how_to_decide(conflict: ConflictDetail) -> None:
    choices = "ship|shore|merged" if conflict.merged else "ship|shore"
    options = f"--take {choices} --revision {conflict.revision} --reason TEXT"
    echo(f"\nTo decide: hawser conflicts resolve {conflict.id} {options}")
    if conflict.can_keep_both:
        echo("If these are two records, use --keep-both in place of --take. The ship's then gets a new key.")
    if len(conflict.differing) > 1 and all(side and side.row for side in (conflict.ship, conflict.shore)):
        echo("To take a column from the other side, add --column NAME=ship|shore.")
    echo("To give a column another value, add --set NAME=VALUE.")


def _print_rows(conflict: ConflictDetail) -> None:
    """Prints the rows side by side: the two ends first, and then whichever of the other rows there are."""
    earlier = {f"EARLIER {number}": side for number, side in enumerate(conflict.earlier, 1)}
    others = {**earlier, "ANCESTOR": conflict.ancestor, "MERGED": conflict.merged, "VERDICT": conflict.verdict}
    sides = {"SHIP": conflict.ship, "SHORE": conflict.shore} | {title: side for title, side in others.items() if side}
    headers = [" ", "COLUMN", *sides]
    lines: list[list[object]] = [
        ["*" if name in conflict.differing else " ", name, *_value_cells(conflict, sides, name)]
        for name in conflict.columns
    ]
    footer = _writer_lines(sides)
    if conflict.ancestor:
        headers.append("CHANGED BY")
        for line, name in zip(lines, conflict.columns, strict=True):
            line.append(conflict.changed_by.get(name, ""))
        for line in footer:
            line.append("")
    print_table(headers, [*lines, *footer])


def _writer_lines(sides: Mapping[str, Side | None]) -> list[list[object]]:
    """Returns the table's last two lines, which say who wrote each row and when."""
    written = [None if title in ("ANCESTOR", "MERGED") else side for title, side in sides.items()]
    writers = [side and side.writer for side in written]
    times = [side and side.written_at and f"{side.written_at:%Y-%m-%d %H:%M:%S} UTC" for side in written]
    return [[" ", "(written by)", *writers], [" ", "(written at)", *times]]


def _value_cells(conflict: ConflictDetail, sides: Mapping[str, Side | None], column: str) -> Iterator[str]:
    """Yields one column's value in each of the rows."""
    for title, side in sides.items():
        if title == "MERGED" and column in conflict.clashing:
            yield "(choose)"
        elif side is None:
            yield "(not read yet)"
        elif side.row is None:
            yield "(no row)"
        else:
            yield value_cell(side.row[column])


def _parse_sides(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    chosen = {name: end.strip().lower() for name, _, end in (pair.rpartition("=") for pair in pairs)}
    if len(chosen) < len(pairs) or "" in chosen or not set(chosen.values()) <= {"ship", "shore"}:
        raise click.BadParameter("write NAME=ship or NAME=shore, once for a column")
    return chosen


def _parse_values(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str | None]:
    """Parses `--set`. A value is written as `show` prints it: NULL is null, and enclosing double quotes are dropped."""
    values: dict[str, str | None] = {}
    for name, equals, text in (pair.partition("=") for pair in pairs):
        if not equals or not name.strip() or name.strip() in values:
            raise click.BadParameter("write NAME=VALUE, once for a column")
        if len(text) > 1 and text[0] == text[-1] == '"':
            values[name.strip()] = text[1:-1]
        else:
            values[name.strip()] = None if text.strip().upper() == "NULL" else text
    return values


def _decision_options(command: _Command) -> _Command:
    """Adds the argument and the options that `resolve` and `cancel` share."""
    for decorate in (
        json_option,
        click.option("--dry-run", is_flag=True, help="Only say what would be done."),
        click.option("--node", help="Instead of ID: all the undecided conflicts of this node."),
        click.option("--rule", help="Instead of ID: all the undecided conflicts of this rule."),
        click.option(
            "--revision", type=_IDENTIFIER, help="The revision that you looked at. Refused if there is newer evidence."
        ),
        click.argument("identifier", metavar="[ID]", type=_IDENTIFIER, required=False),
    ):
        command = decorate(command)
    return command


@conflicts.command()
@click.option(
    "--take",
    type=click.Choice(["ship", "shore", "merged"], case_sensitive=False),
    help="Whose row to keep. With merged, both ends' edits are kept.",
)
@click.option(
    "--set",
    "values",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse_values,
    help="A value for one column, or NULL.",
)
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="NAME=SIDE",
    callback=_parse_sides,
    help="Whose value to keep in a column.",
)
@click.option("--keep-both", is_flag=True, help="Keep two records. The ship's gets a new key, and its children follow.")
@click.option("--reason", required=True, help="For the audit trail.")
@_decision_options
def resolve(identifier: int | None, as_json: bool, **decision: Any) -> None:
    """Decide a conflict. The verdict overwrites nothing that was written since: it expires instead."""
    if not (decision["take"] or decision["columns"] or decision["values"] or decision["keep_both"]):
        raise click.UsageError("Give --take or --keep-both, or --column or --set for each column that differs.")
    _decide("resolve", identifier, BulkDecision.model_construct(None, **decision), as_json)


@conflicts.command()
@reason_option
@_decision_options
def cancel(identifier: int | None, as_json: bool, **decision: Any) -> None:
    """Close a conflict and change neither row. It stays listed as diverged."""
    _decide("cancel", identifier, BulkDecision.model_construct(None, **decision), as_json)


def _decide(verb: str, identifier: int | None, decision: BulkDecision, as_json: bool) -> None:
    """Resolves or cancels one conflict, or with no `identifier`, all those that the decision selects."""
    if (identifier is None) != bool(decision.rule or decision.node):
        raise click.UsageError("Give either an ID, or --rule, --node or both.")
    if identifier is None and decision.revision is not None:
        raise click.UsageError("--revision needs an ID.")
    done = f"Would {verb}" if decision.dry_run else _PAST_TENSE[verb]
    if identifier is None:
        _decide_in_bulk(verb, decision, done, as_json)
    else:
        conflict = Api().call("POST", f"/conflicts/{identifier}/{verb}", ConflictDetail, decision)
        summary = "" if decision.dry_run else f"{_new_key_note(conflict)} {conflict.summary}"
        print_result(conflict, as_json, f"{done} conflict {conflict.id}.{summary}")


def _decide_in_bulk(verb: str, decision: BulkDecision, done: str, as_json: bool) -> None:
    """Decides the undecided conflicts of a rule or a node, and exits with 1 if any are left."""
    result = Api().call("POST", f"/conflicts/{verb}", BulkResult, decision)
    if as_json:
        print_json(result)
    else:
        if decision.dry_run and result.conflicts:
            _print_list(result.conflicts)
        more = " There are more: run this again." if result.more else ""
        echo(f"{done} {plural(len(result.conflicts), 'conflict')}.{more}")
        for skipped, why in result.skipped.items():
            echo(f"Left {skipped}: {why}", err=True)
    if result.skipped or result.more:
        sys.exit(1)

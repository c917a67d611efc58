"""`hawser rules`: drafts, stores, approves, publishes, retires and shows rules."""

import sys
from collections.abc import Sequence
from textwrap import indent
from typing import Any, BinaryIO
from urllib.parse import quote

import click

from hawser.cli.client import Api
from hawser.cli.output import echo, print_result, print_table
from hawser.cli.progress import progress_timeout_option
from hawser.cli.publication import follow_publication, print_ship_warnings, report_publication
from hawser.cli.review import print_applied, print_proposal, review_notes
from hawser.core.base.errors import InvalidInputError, RulesRefusedError
from hawser.core.operator.operating import Rollback
from hawser.core.operator.proposals import Proposal
from hawser.core.operator.publishing import (
    Applied,
    DraftRequest,
    Publication,
    Reviewed,
    RolloutEntry,
    RuleDetail,
    RuleDraft,
    RuleSummary,
    RuleUpload,
)
from hawser.core.rules.rules import RuleFile
from hawser.terminal import json_option, print_json

wait_option = click.option("--wait", is_flag=True, help="Return once every connected node has answered and is loaded.")
_IDENTIFIER = click.IntRange(1, 2**62 - 1)
proposal_option = click.option(
    "--proposal", type=_IDENTIFIER, metavar="ID", help="A stored file, as `rules review` shows it, in place of NAME."
)


def _path(name: str) -> str:
    return f"/rules/{quote(name, safe='')}"


@click.group()
def rules() -> None:
    pass


@rules.command()
@click.argument("file", type=click.File("rb"))
@click.option("--dry-run", is_flag=True, help="Check, say what would change and load, and store nothing.")
@click.option("--exit-code", is_flag=True, help="With --dry-run: exit with 1 if anything would change.")
@click.option("--prune", is_flag=True, help="Also retire the published rules that FILE lacks.")
@click.option("--publish", is_flag=True, help="Also approve and publish.")
@wait_option
@progress_timeout_option
@json_option
def apply(file: BinaryIO, exit_code: bool, wait: bool, timeout: float | None, as_json: bool, **flags: bool) -> None:
    """Check the rules in FILE and store new versions, all or none."""
    from hawser.core.rules.rulefile import MAX_FILE_BYTES, RuleSource

    upload = RuleUpload(rules=[], **flags)
    if wait and not (upload.publish or upload.dry_run):
        raise click.UsageError("--wait needs --publish.")
    if exit_code and not upload.dry_run:
        raise click.UsageError("--exit-code needs --dry-run.")
    source = RuleSource.read(file.name, file.read(MAX_FILE_BYTES + 1))
    api = Api()
    upload.rules = [rule.model_dump(mode="json") for rule in source.rules]
    try:
        applied = api.call("POST", "/rules", Applied, upload)
    except RulesRefusedError as error:
        raise InvalidInputError("\n".join(map(source.locate, error.problems))) from None
    for warning in applied.warnings:
        echo(source.locate(warning), err=True)
    if not as_json:
        print_applied(applied, upload.dry_run, upload.publish)
    publication = follow_publication(api, applied.publication, timeout if wait else 0) if applied.publication else None
    if as_json:
        print_json(_json_report(applied, publication))
    if publication:
        report_publication(publication, wait, as_json, source.locate)
    elif not upload.dry_run and not as_json:
        echo(_next_step(applied.proposal))
    if exit_code and applied.differs:
        sys.exit(1)


def _next_step(proposal: int | None) -> str:
    if proposal is None:
        return "Nothing to publish: these rules are the published ones."
    return (
        f"Not published. An approver reads all of this with: hawser rules review {proposal}\n"
        f"Then one command approves and publishes it: hawser rules publish --proposal {proposal} --wait"
    )


def _json_report(applied: Applied, publication: Publication | None) -> dict[str, object]:
    nodes, loads = (publication.nodes, publication.loads) if publication else ([], [])
    return {**dict(applied), "nodes": nodes, "loads": loads}


@rules.command()
@click.argument("tables", metavar="TABLE...", nargs=-1, required=True)
@click.option(
    "--direction",
    type=click.Choice(["up", "down", "both"], case_sensitive=False),
    help="For all the tables. Default: the draft proposes one for each.",
)
@click.option("--ship-table", metavar="TABLE", help="The table with one row for each ship. Default: found by its name.")
@click.option("--ship-column", "ship_columns", metavar="[TABLE.]COLUMN", multiple=True, help="It names a row's ship.")
@click.option("--shared", is_flag=True, help="No row belongs to one ship: every ship gets all rows.")
@click.option("--node", "nodes", multiple=True, help="Default: every ship.")
@click.option("--keys-kept-apart", metavar="HOW", help="A note for the rules with AUTO_INCREMENT keys.")
@json_option
def draft(as_json: bool, **options: Any) -> None:
    """Print a rule file for the shore's tables. A TABLE is db.table, or db for all of its tables."""
    options |= {name: list(options[name]) for name in ("tables", "nodes", "ship_columns")}
    drafted = Api().call("POST", "/rule-drafts", RuleDraft, DraftRequest.model_construct(None, **options))
    if as_json:
        print_json(drafted)
        return
    click.echo(drafted.text.encode(), nl=False)
    lines = [*drafted.notes, *(f"Left out {table}: {why}" for table, why in drafted.left_out.items())]
    if drafted.commands:
        lines += ["Before you apply it, run these, as its heading explains:", *(f"  {own}" for own in drafted.commands)]
    # As comments, these leave the draft valid for someone who redirects both streams into the file.
    for line in lines:
        echo(indent(line, "# "), err=True)


@rules.command()
@click.argument("proposal", type=_IDENTIFIER, required=False)
@json_option
def review(proposal: int | None, as_json: bool) -> None:
    """Show all that PROPOSAL, or each stored file that is not yet published, adds, changes and retires."""
    api = Api()
    if proposal:
        found = [api.call("GET", f"/proposals/{proposal}", Proposal)]
    else:
        found = list(api.iter_all("/proposals", list[Proposal], lambda each: each.id))
    if as_json:
        print_json(found[0] if proposal else found)
        return
    for each in found:
        print_proposal(each)
        if each.state == "open":
            echo(f"To publish all of this: hawser rules publish --proposal {each.id} --wait")
    if not found:
        echo("No stored file is waiting to be published.")


def _require_one_of(name: str | None, proposal: int | None) -> None:
    if (name is None) == (proposal is None):
        raise click.UsageError("Give either a rule's NAME or --proposal. `hawser rules review` lists the proposals.")


@rules.command()
@click.argument("name", required=False)
@proposal_option
@click.option("--wait", is_flag=True, hidden=True, expose_value=False)
@click.option(
    "--version",
    type=click.IntRange(1, 2**31 - 1),
    help="The version that you looked at. Refused if there is a newer one.",
)
@json_option
def approve(name: str | None, proposal: int | None, version: int | None, as_json: bool) -> None:
    """Approve a rule's latest version, or a whole file."""
    _require_one_of(name, proposal)
    api = Api()
    if name is None:
        if version:
            raise click.UsageError("--version needs a rule's NAME.")
        approved = api.call("POST", f"/proposals/{proposal}/approve", Proposal)
        if as_json:
            print_json(approved)
        else:
            print_proposal(approved)
        return
    shown = api.call("GET", _path(name), RuleDetail)
    rule = api.call("POST", f"{_path(name)}/approve", RuleSummary, Reviewed(version=version or shown.version))
    text = "\n  ".join([f"Version {rule.version} of {rule.name} is {rule.state}.", *review_notes(shown)])
    print_result(rule, as_json, text)


def _start_publication(path: str, body: Rollback | None, wait: bool, timeout: float | None, as_json: bool) -> None:
    """Starts a publication, and can wait for its end."""
    api = Api()
    started = api.call("POST", path, Publication, body)
    for warning in started.warnings:
        echo(str(warning), err=True)
    if started.consequences and not as_json:
        ((name, version),) = started.versions.items()
        echo("\n  ".join([f"{name}: version {version}", *started.consequences]))
    publication = follow_publication(api, started.id, timeout if wait else 0)
    if as_json:
        print_json(publication)
    report_publication(publication, wait, as_json)


@rules.command()
@click.argument("name", required=False)
@proposal_option
@wait_option
@progress_timeout_option
@json_option
def publish(name: str | None, proposal: int | None, **options: Any) -> None:
    """Publish a rule's latest version, or a whole file, and approve it if nobody has and you may."""
    _require_one_of(name, proposal)
    path = f"/proposals/{proposal}" if name is None else _path(name)
    if proposal and not options["as_json"]:
        # The warnings come with the publication, as they are now.
        print_proposal(Api().call("GET", path, Proposal).model_copy(update={"warnings": []}))
    _start_publication(f"{path}/publish", None, **options)


@rules.command()
@click.argument("name")
@wait_option
@progress_timeout_option
@json_option
def retire(name: str, **options: Any) -> None:
    """Stop a rule. Changes that it has made still arrive."""
    _start_publication(f"{_path(name)}/retire", None, **options)


@rules.command()
@click.argument("name")
@click.option("--to", type=click.IntRange(1, 2**31 - 1), metavar="VERSION", help="Default: the last before this one.")
@wait_option
@progress_timeout_option
@json_option
def rollback(name: str, to: int | None, **options: Any) -> None:
    """Publish an earlier version of a rule again."""
    _start_publication(f"{_path(name)}/rollback", Rollback(version=to) if to else None, **options)


@rules.command()
@click.argument("name")
@json_option
def rollout(name: str, as_json: bool) -> None:
    """Show the version that each node runs, or why it does not run the published one."""
    entries = _fetch_rollout(Api(), name)
    if as_json:
        print_json(entries)
    elif not entries:
        echo("It runs on no node.")
    else:
        _print_rollout(entries)


def _fetch_rollout(api: Api, name: str) -> list[RolloutEntry]:
    return list(api.iter_all(f"{_path(name)}/rollout", list[RolloutEntry], lambda entry: entry.node))


def _print_rollout(entries: Sequence[RolloutEntry]) -> None:
    print_table(
        ("NODE", "STATE", "RUNS VERSION", "WANTED", "CLIENT", "FROM POSITION"),
        [
            (
                entry.node,
                entry.state,
                entry.active_version,
                entry.wanted_version,
                entry.client_version,
                entry.start_position,
            )
            for entry in entries
        ],
        [entry.reason for entry in entries],
    )
    print_ship_warnings(entries)


@rules.command("list")
@json_option
def list_rules(as_json: bool) -> None:
    """List the rules."""
    listed = list(Api().iter_all("/rules", list[RuleSummary], lambda rule: rule.name))
    if as_json:
        print_json(listed)
    elif not listed:
        echo("No rules yet: hawser rules apply FILE --publish --wait")
    else:
        print_table(
            ("RULE", "LATEST", "STATE", "PUBLISHED", "TABLE", "WAY", "PRIORITY"),
            [(r.name, r.version, r.state, r.published_version, r.table, r.direction, r.priority) for r in listed],
        )


@rules.command()
@click.argument("name")
@json_option
def show(name: str, as_json: bool) -> None:
    """Show a rule, its versions, and what each node runs."""
    api = Api()
    rule = api.call("GET", _path(name), RuleDetail)
    rule.nodes = _fetch_rollout(api, name)
    if as_json:
        print_json(rule)
        return
    echo(f"# Version {rule.version}, {rule.versions[-1].state}")
    for note in review_notes(rule):
        echo(indent(note, "# "))
    echo(rule.versions[-1].text)
    print_table(
        ("VERSION", "STATE", "AUTHOR", "APPROVER", "STORED"),
        [(entry.version, entry.state, entry.author, entry.approver, entry.created_at) for entry in rule.versions],
    )
    if rule.nodes:
        echo("")
        _print_rollout(rule.nodes)


@rules.command()
def schema() -> None:
    """Print the JSON Schema of a rule file."""
    print_json(RuleFile.model_json_schema())

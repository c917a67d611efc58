"""`hawser rules`: drafts, stores, approves, publishes, retires and shows rules."""

from collections.abc import Sequence
from typing import Any, BinaryIO
from urllib.parse import quote

import click

from hawser.cli.client import Api
from hawser.cli.output import echo, print_result, print_table
from hawser.cli.progress import progress_timeout_option
from hawser.cli.publication import follow_publication, report_publication
from hawser.core.base.errors import InvalidInputError, RulesRefusedError
from hawser.core.operator.operating import (
    Applied,
    DraftRequest,
    Publication,
    Reviewed,
    Rollback,
    RolloutEntry,
    RuleDetail,
    RuleDraft,
    RuleSummary,
    RuleUpload,
    StoredRule,
)
from hawser.core.rules.rules import RuleFile
from hawser.terminal import json_option, print_json

wait_option = click.option("--wait", is_flag=True, help="Return once every connected node has answered and is loaded.")


def _path(name: str) -> str:
    return f"/rules/{quote(name, safe='')}"


@click.group()
def rules() -> None:
    pass


@rules.command()
@click.argument("file", type=click.File("rb"))
@click.option("--dry-run", is_flag=True, help="Check, say what would change and load, and store nothing.")
@click.option("--publish", is_flag=True, help="Also approve and publish.")
@wait_option
@progress_timeout_option
@json_option
def apply(file: BinaryIO, dry_run: bool, publish: bool, wait: bool, timeout: float | None, as_json: bool) -> None:
    """Check the rules in FILE and store new versions, all or none."""
    from hawser.core.rules.rulefile import MAX_FILE_BYTES, RuleSource

    if wait and not (publish or dry_run):
        raise click.UsageError("--wait needs --publish.")
    source = RuleSource.read(file.name, file.read(MAX_FILE_BYTES + 1))
    api = Api()
    upload = RuleUpload(rules=[rule.model_dump(mode="json") for rule in source.rules], dry_run=dry_run, publish=publish)
    try:
        applied = api.call("POST", "/rules", Applied, upload)
    except RulesRefusedError as error:
        raise InvalidInputError("\n".join(map(source.locate, error.problems))) from None
    for warning in applied.warnings:
        echo(source.locate(warning), err=True)
    if not as_json:
        for rule in applied.rules:
            _print_stored(rule, dry_run)
    publication = follow_publication(api, applied.publication, timeout if wait else 0) if applied.publication else None
    if as_json:
        print_json(_json_report(applied, publication))
    if publication:
        report_publication(publication, wait, as_json, source.locate)
    elif not dry_run and not as_json:
        echo("Not published. An approver publishes it with: hawser rules publish NAME --wait")


def _print_stored(rule: StoredRule, dry_run: bool) -> None:
    changed = "would become" if dry_run else "stored as"
    echo(f"{rule.name}: {changed if rule.changed else 'unchanged at'} version {rule.version}")
    # A first version has no differences, and only a dry run needs to announce its load.
    if dry_run or rule.differences:
        for line in (*rule.differences, *rule.consequences):
            echo(f"  {line}")


def _json_report(applied: Applied, publication: Publication | None) -> dict[str, object]:
    nodes, loads = (publication.nodes, publication.loads) if publication else ([], [])
    return {**dict(applied), "nodes": nodes, "loads": loads}


@rules.command()
@click.argument("tables", metavar="TABLE...", nargs=-1, required=True)
@click.option(
    "--direction",
    type=click.Choice(["up", "down", "both"], case_sensitive=False),
    help="Default: down if the shore's tables have rows, else up.",
)
@click.option("--node", "nodes", multiple=True, help="Default: every ship.")
@click.option("--keys-kept-apart", metavar="HOW", help="How sites avoid each other's AUTO_INCREMENT keys.")
@json_option
def draft(as_json: bool, **options: Any) -> None:
    """Print a rule file for the shore's tables. A TABLE is db.table, or db for all of its tables."""
    options |= {name: list(options[name]) for name in ("tables", "nodes")}
    drafted = Api().call("POST", "/rule-drafts", RuleDraft, DraftRequest.model_construct(None, **options))
    if as_json:
        print_json(drafted)
        return
    click.echo(drafted.text.encode(), nl=False)
    for table, why in drafted.left_out.items():
        echo(f"Left out {table}: {why}", err=True)


@rules.command()
@click.argument("name")
@click.option("--wait", is_flag=True, hidden=True, expose_value=False)
@click.option(
    "--version",
    type=click.IntRange(1, 2**31 - 1),
    help="The version that you looked at. Refused if there is a newer one.",
)
@json_option
def approve(name: str, version: int | None, as_json: bool) -> None:
    """Approve a rule's latest version."""
    rule = Api().call("POST", f"{_path(name)}/approve", RuleSummary, Reviewed(version=version))
    print_result(rule, as_json, f"Version {rule.version} of {rule.name} is {rule.state}.")


def _add_publication_verb(verb: str, summary: str) -> click.Command:
    """Adds a subcommand that starts a publication, and can wait for its end."""

    @rules.command(verb, help=summary)
    @click.argument("name")
    @wait_option
    @progress_timeout_option
    @json_option
    def command(name: str, wait: bool, timeout: float | None, as_json: bool, to: int | None = None) -> None:
        api = Api()
        started = api.call("POST", f"{_path(name)}/{verb}", Publication, Rollback(version=to) if to else None)
        for warning in started.warnings:
            echo(str(warning), err=True)
        if started.consequences and not as_json:
            echo("\n  ".join([f"{name}: version {started.versions[name]}", *started.consequences]))
        publication = follow_publication(api, started.id, timeout if wait else 0)
        if as_json:
            print_json(publication)
        report_publication(publication, wait, as_json)

    return command


_add_publication_verb("publish", "Publish a rule's latest version, and approve it if nobody has and you may.")
_add_publication_verb("retire", "Stop a rule. Changes that it has made still arrive.")
click.option("--to", type=click.IntRange(1, 2**31 - 1), metavar="VERSION", help="Default: the last before this one.")(
    _add_publication_verb("rollback", "Publish an earlier version of a rule again.")
)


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

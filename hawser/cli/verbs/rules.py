"""hawser rules"""

from collections.abc import Sequence
from typing import Any, BinaryIO
from urllib.parse import quote

import click

from hawser.cli.client import Api
from hawser.cli.output import print_table, say
from hawser.cli.progress import patience_option
from hawser.cli.publication import conclude, follow_publication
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
)
from hawser.core.rules.rules import RuleFile
from hawser.terminal import json_option, print_json

wait_option = click.option("--wait", is_flag=True, help="Return once every connected node has answered and is loaded.")


@click.group()
def rules() -> None:
    pass


@rules.command()
@click.argument("file", type=click.File("rb"))
@click.option("--dry-run", is_flag=True, help="Check, say what would change and load, and store nothing.")
@click.option("--publish", is_flag=True, help="Also approve and publish.")
@wait_option
@patience_option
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
        say(source.locate(warning), err=True)
    for rule in () if as_json else applied.rules:
        what = "unchanged at" if not rule.changed else "would become" if dry_run else "stored as"
        say(f"{rule.name}: {what} version {rule.version}")
        # A first version's load is no news once it has begun.
        for line in (*rule.differences, *rule.consequences) if dry_run or rule.differences else ():
            say(f"  {line}")
    publication = follow_publication(api, applied.publication, timeout if wait else 0) if applied.publication else None
    if as_json:
        nodes, loads = (publication.nodes, publication.loads) if publication else ([], [])
        print_json({**dict(applied), "nodes": nodes, "loads": loads})
    if publication:
        conclude(publication, wait, as_json, source.locate)
    elif not dry_run and not as_json:
        say("Not published. An approver publishes it with: hawser rules publish NAME --wait")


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
def draft(as_json: bool, **wish: Any) -> None:
    """Print a rule file for the shore's tables. A TABLE is db.table, or db for all of its tables."""
    wish |= {name: list(wish[name]) for name in ("tables", "nodes")}
    found = Api().call("POST", "/rule-drafts", RuleDraft, DraftRequest.model_construct(None, **wish))
    print_json(found) if as_json else click.echo(found.text.encode(), nl=False)
    for table, why in {}.items() if as_json else found.left_out.items():
        say(f"Left out {table}: {why}", err=True)


@rules.command()
@click.argument("name")
@click.option("--wait", is_flag=True, hidden=True, expose_value=False)
@click.option(
    "--version", type=click.IntRange(1, 2**31 - 1), help="The one that you looked at. Refused if there is a newer."
)
@json_option
def approve(name: str, version: int | None, as_json: bool) -> None:
    """Approve a rule's latest version."""
    found = Api().call("POST", f"/rules/{quote(name, safe='')}/approve", RuleSummary, Reviewed(version=version))
    print_json(found) if as_json else say(f"Version {found.version} of {found.name} is {found.state}.")


def _publication_verb(verb: str, summary: str) -> click.Command:
    @rules.command(verb, help=summary)
    @click.argument("name")
    @wait_option
    @patience_option
    @json_option
    def command(name: str, wait: bool, timeout: float | None, as_json: bool, to: int | None = None) -> None:
        api = Api()
        started = api.call(
            "POST", f"/rules/{quote(name, safe='')}/{verb}", Publication, Rollback(version=to) if to else None
        )
        for warning in started.warnings:
            say(str(warning), err=True)
        if started.consequences and not as_json:
            say("\n  ".join([f"{name}: version {started.versions[name]}", *started.consequences]))
        publication = follow_publication(api, started.id, timeout if wait else 0)
        if as_json:
            print_json(publication)
        conclude(publication, wait, as_json)

    return command


_publication_verb("publish", "Publish a rule's latest version, and approve it if nobody has and you may.")
_publication_verb("retire", "Stop a rule. Changes that it has made still arrive.")
click.option("--to", type=click.IntRange(1, 2**31 - 1), metavar="VERSION", help="Default: the last before this one.")(
    _publication_verb("rollback", "Publish an earlier version of a rule again.")
)


@rules.command()
@click.argument("name")
@json_option
def rollout(name: str, as_json: bool) -> None:
    """Show the version that each node runs, or why it does not run the published one."""
    found = _rollout(Api(), name)
    print_json(found) if as_json else _print_rollout(found) if found else say("It runs on no node.")


def _rollout(api: Api, name: str) -> list[RolloutEntry]:
    return list(api.every(f"/rules/{quote(name, safe='')}/rollout", list[RolloutEntry], lambda entry: entry.node))


def _print_rollout(entries: Sequence[RolloutEntry]) -> None:
    print_table(
        ("NODE", "STATE", "RUNS VERSION", "WANTED", "CLIENT", "FROM POSITION"),
        [
            (each.node, each.state, each.active_version, each.wanted_version, each.client_version, each.start_position)
            for each in entries
        ],
        [each.reason for each in entries],
    )


@rules.command("list")
@json_option
def list_rules(as_json: bool) -> None:
    """List the rules."""
    found = list(Api().every("/rules", list[RuleSummary], lambda rule: rule.name))
    if as_json:
        print_json(found)
    elif not found:
        say("No rules yet: hawser rules apply FILE --publish --wait")
    else:
        print_table(
            ("RULE", "LATEST", "STATE", "PUBLISHED", "TABLE", "WAY", "PRIORITY"),
            [(r.name, r.version, r.state, r.published_version, r.table, r.direction, r.priority) for r in found],
        )


@rules.command()
@click.argument("name")
@json_option
def show(name: str, as_json: bool) -> None:
    """Show a rule, its versions, and what each node runs."""
    api = Api()
    rule = api.call("GET", f"/rules/{quote(name, safe='')}", RuleDetail)
    rule.nodes = _rollout(api, name)
    if as_json:
        print_json(rule)
        return
    say(f"# Version {rule.version}, {rule.versions[-1].state}")
    say(rule.versions[-1].text)
    print_table(
        ("VERSION", "STATE", "AUTHOR", "APPROVER", "STORED"),
        [(each.version, each.state, each.author, each.approver, each.created_at) for each in rule.versions],
    )
    if rule.nodes:
        say("")
        _print_rollout(rule.nodes)


@rules.command()
def schema() -> None:
    """Print the JSON Schema of a rule file."""
    print_json(RuleFile.model_json_schema())

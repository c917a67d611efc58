"""hawser rules"""

import sys
from collections.abc import Callable, Iterable
from typing import BinaryIO
from urllib.parse import quote

import click
import yaml

from cli.client import Api
from cli.output import print_table, say
from cli.wait import polls, timeout_option
from hawser.core.errors import HawserError, InvalidInputError, Problem, RulesRefusedError
from hawser.core.operating import Applied, Publication, RolloutEntry, RuleDetail, RuleSummary, RuleUpload
from hawser.core.rulefile import MAX_FILE_BYTES, RuleSource
from hawser.core.rules import Rule, RuleFile
from hawser.terminal import json_option, print_json

wait_option = click.option("--wait", is_flag=True, help="Return once every connected node has answered.")


@click.group()
def rules() -> None:
    """Say which tables sync, and how."""


@rules.command()
@click.argument("file", type=click.File("rb"))
@click.option("--dry-run", is_flag=True, help="Check against the shore, and store nothing.")
@click.option("--publish", is_flag=True, help="Also approve and publish.")
@wait_option
@timeout_option
@json_option
def apply(file: BinaryIO, dry_run: bool, publish: bool, wait: bool, timeout: float, as_json: bool) -> None:
    """Check the rules in FILE and store new versions, all or none."""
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
    publication = _follow(api, applied.publication, timeout if wait else None) if applied.publication else None
    if as_json:
        print_json({**dict(applied), "nodes": publication.nodes if publication else []})
    if publication:
        _conclude(publication, wait, as_json, source.locate)
    elif not dry_run and not as_json:
        say("Not published. To publish, run this again with --publish --wait.")


def _follow(api: Api, identifier: int, timeout_seconds: float | None) -> Publication:
    for _ in polls(timeout_seconds or 0):
        publication = api.call("GET", f"/publications/{identifier}", Publication)
        if publication.offered and not any(entry.online and entry.state == "waiting" for entry in publication.nodes):
            break
    return publication


def _names(entries: Iterable[RolloutEntry]) -> str:
    return ", ".join(dict.fromkeys(entry.node for entry in entries))


def _conclude(publication: Publication, waited: bool, quiet: bool, locate: Callable[[Problem], str] = str) -> None:
    if not waited:
        if not quiet:
            say("Published. `hawser rules show NAME` tells how far it has come.")
        return
    if not publication.offered:
        raise HawserError(
            "Timed out: no worker has taken up the publication. It goes on once the worker, Temporal "
            "and the shore's capture run."
        )
    entries = publication.nodes
    late = [entry for entry in entries if entry.state == "waiting"]
    if not quiet:
        if active := _names(entry for entry in entries if entry.state == "active"):
            say(f"Active on {active}.")
        if away := _names(entry for entry in late if not entry.online):
            say(f"Still to come, when they connect: {away}.")
        if not entries:
            say("Runs on no node.")
    if refusals := [locate(problem) for entry in entries for problem in entry.problems]:
        refusing = _names(entry for entry in entries if entry.problems)
        say(
            "\n".join([*refusals, f"Refused by {refusing}. A node keeps what it ran, and checks again by itself."]),
            True,
        )
        sys.exit(2)
    if slow := _names(entry for entry in late if entry.online):
        raise HawserError(f"Timed out waiting for {slow}. `hawser status` says why.")


def _publication_verb(verb: str, summary: str) -> None:
    @rules.command(verb, help=summary)
    @click.argument("name")
    @wait_option
    @timeout_option
    @json_option
    def command(name: str, wait: bool, timeout: float, as_json: bool) -> None:
        api = Api()
        started = api.call("POST", f"/rules/{quote(name, safe='')}/{verb}", Publication)
        for warning in started.warnings:
            say(str(warning), err=True)
        publication = _follow(api, started.id, timeout if wait else None)
        if as_json:
            print_json(publication)
        _conclude(publication, wait, as_json)


_publication_verb("publish", "Approve and publish a rule's latest version.")
_publication_verb("retire", "Stop a rule. Changes that it has made still arrive.")


@rules.command("list")
@json_option
def list_rules(as_json: bool) -> None:
    """List the rules."""
    found = Api().call("GET", "/rules", list[RuleSummary])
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
    rule = Api().call("GET", f"/rules/{quote(name, safe='')}", RuleDetail)
    if as_json:
        print_json(rule)
        return
    written = Rule.model_validate(rule.versions[-1].definition).as_written()
    say(f"# Version {rule.version}, {rule.state}")
    say(yaml.safe_dump({"rules": [written]}, allow_unicode=True, sort_keys=False, default_flow_style=None))
    print_table(
        ("VERSION", "AUTHOR", "STORED"), [(each.version, each.author, each.created_at) for each in rule.versions]
    )
    if rule.nodes:
        say("")
        print_table(
            ("NODE", "STATE", "RUNS VERSION", "FROM POSITION"),
            [(entry.node, entry.state, entry.active_version, entry.start_position) for entry in rule.nodes],
            ["\n".join(map(str, entry.problems)) for entry in rule.nodes],
        )


@rules.command()
def schema() -> None:
    """Print the JSON Schema of a rule file."""
    print_json(RuleFile.model_json_schema())

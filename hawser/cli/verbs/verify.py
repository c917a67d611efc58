"""`hawser verify`: compares the rows on both ends, and can repair the differences."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import click

from hawser.cli.client import Api
from hawser.cli.output import echo
from hawser.cli.progress import describe_snapshot, follow_snapshots, progress_timeout_option
from hawser.cli.verbs.loads import differing_keys, key_limit_option, print_keys
from hawser.core.operator.loads import DifferingKey, Snapshot, Verification
from hawser.terminal import json_option, print_json


@click.command()
@click.argument("rule", required=False)
@click.option("--node", help="Default: every node that runs the rule.")
@click.option("--repair", is_flag=True, help="Make the target's rows equal to the source's.")
@click.option(
    "--from",
    "source",
    type=click.Choice(["ship", "shore"], case_sensitive=False),
    help="Whose rows are right. The repair of a two-way rule needs it.",
)
@click.option("--allow-deletes", is_flag=True, help="Let the repair delete rows that only the target has.")
@click.option("--dry-run", is_flag=True, help="Only say what the repair would replace and delete.")
@click.option("--yes", is_flag=True, help="On a terminal, do not ask before the repair replaces or deletes values.")
@key_limit_option
@progress_timeout_option
@json_option
def verify(yes: bool, limit: int | None, timeout: float | None, as_json: bool, **options: Any) -> None:
    """Exits with 1 unless they end equal."""
    api = Api()
    request = Verification.model_construct(None, **options)
    if request.repair and not (yes or request.dry_run or as_json) and _is_interactive():
        _confirm_repair(api, request, timeout)
    snapshots = _run_verification(api, request, timeout)
    keys = {
        snapshot.id: differing_keys(api, snapshot.id, limit, as_json)
        for snapshot in snapshots
        if snapshot.missing + snapshot.extra + snapshot.different
    }
    if as_json:
        print_json(_json_report(snapshots, keys))
    for snapshot in snapshots:
        if not as_json or snapshot.state != "done":
            _print_outcome(snapshot, keys.get(snapshot.id, ()), as_json)
    sys.exit(1 if any(snapshot.state != "done" or snapshot.unmended for snapshot in snapshots) else 0)


def _run_verification(api: Api, request: Verification, timeout: float | None) -> list[Snapshot]:
    started = api.call("POST", "/verifications", list[Snapshot], request)
    return follow_snapshots(api, "Comparing", started, timeout)


def _print_outcome(snapshot: Snapshot, keys: Sequence[DifferingKey], as_json: bool) -> None:
    echo(describe_snapshot(snapshot), err=as_json)
    if not as_json:
        print_keys(snapshot, keys)
    if snapshot.effect and snapshot.purpose == "verify":
        echo(snapshot.effect)
    if snapshot.state == "done" and (advice := _advice(snapshot)):
        echo(advice)


def _is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def _confirm_repair(api: Api, repair: Verification, timeout: float | None) -> None:
    """Makes a dry run, and asks for consent if the repair would replace or delete anything, or if that is unknown."""
    snapshots = _run_verification(api, repair.model_copy(update={"dry_run": True}), timeout)
    lines = [
        f"{snapshot.rule}: {snapshot.effect}" if snapshot.state == "done" else describe_snapshot(snapshot)
        for snapshot in snapshots
        if snapshot.effect or snapshot.state != "done"
    ]
    if lines:
        echo("\n".join(lines), err=True)
        click.confirm("Repair?", abort=True, err=True)


def _json_report(snapshots: Sequence[Snapshot], keys: dict[int, list[DifferingKey]]) -> dict[str, object]:
    """Returns the output of `--json`. Its counts are null unless every comparison is done: zero would mean equal."""
    done = all(snapshot.state == "done" for snapshot in snapshots)
    kinds = ("missing", "extra", "different", "unmended")
    listed = [
        {"rule": snapshot.rule, "node": snapshot.node, **dict(key)}
        for snapshot in snapshots
        for key in keys.get(snapshot.id, ())
    ]
    counts = {kind: sum(getattr(snapshot, kind) for snapshot in snapshots) if done else None for kind in kinds}
    return {**counts, "done": done, "keys": listed, "snapshots": snapshots}


def _advice(snapshot: Snapshot) -> str | None:
    if not snapshot.extras_sought:
        return "Rows that only the target has were not sought: they cannot be told from other ships' or rules' rows."
    if snapshot.unmended and snapshot.purpose == "verify":
        command = f"hawser verify {snapshot.rule} --node {snapshot.node} --repair"
        if snapshot.two_way:
            return f"To repair, name the end whose rows are right: {command} --from ship|shore"
        return f"To repair: {command}"
    if snapshot.unmended:
        deletes = "--allow-deletes lets it delete extra rows. " if snapshot.extra and not snapshot.deletes else ""
        return f"{deletes}For rejections and conflicts, see: hawser status --node {snapshot.node} --problems"
    return None

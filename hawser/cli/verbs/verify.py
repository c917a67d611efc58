"""hawser verify"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import click

from hawser.cli.client import Api
from hawser.cli.output import say
from hawser.cli.progress import follow, patience_option, standing
from hawser.cli.verbs.loads import differing_keys, keys_option, print_keys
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
@keys_option
@patience_option
@json_option
def verify(yes: bool, limit: int | None, timeout: float | None, as_json: bool, **wish: Any) -> None:
    """Exits with 1 unless they end equal."""
    api = Api()
    if wish["repair"] and not (yes or wish["dry_run"] or as_json) and _is_interactive():
        _confirm(api, Verification.model_construct(None, **wish), timeout)
    started = api.call("POST", "/verifications", list[Snapshot], Verification.model_construct(None, **wish))
    found = follow(api, "Comparing", started, timeout)
    keys = {
        each.id: differing_keys(api, each.id, limit, as_json)
        for each in found
        if each.missing + each.extra + each.different
    }
    unfinished = [each for each in found if each.state != "done"]
    if as_json:
        print_json(_report(found, keys, not unfinished))
    for each in unfinished if as_json else found:
        say(standing(each), err=as_json)
        print_keys(each, keys.get(each.id, ())) if not as_json else None
        if each.effect and each.purpose == "verify":
            say(each.effect)
        if each.state == "done" and (advice := _advice(each)):
            say(advice)
    sys.exit(1 if unfinished or any(each.unmended for each in found) else 0)


def _is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def _confirm(api: Api, repair: Verification, timeout: float | None) -> None:
    """Compares first, and asks if the repair would replace or delete anything, or if that is not known yet."""
    found = follow(
        api,
        "Comparing",
        api.call("POST", "/verifications", list[Snapshot], repair.model_copy(update={"dry_run": True})),
        timeout,
    )
    lines = [
        f"{each.rule}: {each.effect}" if each.state == "done" else standing(each)
        for each in found
        if each.effect or each.state != "done"
    ]
    if lines:
        say("\n".join(lines), err=True)
        click.confirm("Repair?", abort=True, err=True)


def _report(found: Sequence[Snapshot], keys: dict[int, list[DifferingKey]], done: bool) -> dict[str, object]:
    """The counts are null unless every comparison has ended: zero would say that the ends are equal."""
    kinds = ("missing", "extra", "different", "unmended")
    listed = [{"rule": each.rule, "node": each.node, **dict(key)} for each in found for key in keys.get(each.id, ())]
    counts = {kind: sum(getattr(each, kind) for each in found) if done else None for kind in kinds}
    return {**counts, "done": done, "keys": listed, "snapshots": found}


def _advice(snapshot: Snapshot) -> str | None:
    if not snapshot.extras_sought:
        return "Rows that only the target has were not sought: they cannot be told from other ships' or rules' rows."
    if snapshot.unmended and snapshot.purpose == "verify":
        return f"To mend: hawser verify {snapshot.rule} --node {snapshot.node} --repair"
    if snapshot.unmended:
        causes = ["--allow-deletes lets it delete extra rows."] * bool(snapshot.extra and not snapshot.deletes)
        return " ".join(
            [*causes, f"For rejections and conflicts, see: hawser status --node {snapshot.node} --problems"]
        )
    return None

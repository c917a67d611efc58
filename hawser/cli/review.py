"""Prints what a rule file or a proposal changes, for its author and for its approver."""

from collections.abc import Sequence
from textwrap import indent

from hawser.cli.output import echo
from hawser.core.base.units import plural
from hawser.core.operator.proposals import Proposal
from hawser.core.operator.publishing import Applied, RuleDetail, StoredRule

_RETIREMENT = "Its rows stay on both ends, and are no longer synced."


def print_applied(applied: Applied, dry_run: bool, publish: bool) -> None:
    """Prints the version of each of a file's rules, and the rules that the file retires."""
    for rule in applied.rules:
        _print_stored(rule, dry_run, publish)
    when = "would be retired" if dry_run else "retired" if publish else "retired once this is published"
    for name in applied.retired:
        echo(f"{name}: {when}, because the file lacks it. {_RETIREMENT}")
    if dry_run and not applied.differs:
        echo("No changes: these rules are the published ones.")


def _print_stored(rule: StoredRule, dry_run: bool, publish: bool) -> None:
    changed = "would become" if dry_run else "stored as"
    is_waiting = not (rule.changed or rule.published) and (dry_run or not publish)
    note = ", which is not published" if is_waiting else ""
    echo(f"{rule.name}: {changed if rule.changed else 'unchanged at'} version {rule.version}{note}")
    # A first version has no differences, and only a dry run needs to announce its load.
    if dry_run or rule.differences:
        _print_indented([*rule.differences, *rule.consequences])


def _print_indented(lines: Sequence[str]) -> None:
    for line in lines:
        echo(indent(line, "  "))


def print_proposal(proposal: Proposal) -> None:
    """Prints all that an approval of the proposal covers. A new rule is printed whole, and a changed one as a diff."""
    approval = f"approved by {proposal.approver}" if proposal.approver else "not approved"
    state = approval if proposal.state == "open" else proposal.state
    echo(f"Proposal {proposal.id}, stored by {proposal.author} on {proposal.created_at:%Y-%m-%d %H:%M} UTC: {state}.")
    for rule in proposal.rules:
        echo(f"{rule.name}: version {rule.version}")
        # The text of a rule file starts with the line "rules:".
        _print_indented([*(rule.differences or rule.text.splitlines()[1:]), *rule.consequences])
        if rule.sensitive:
            echo(f"  It syncs sensitive columns: {', '.join(rule.sensitive)}")
    for name in proposal.retired:
        echo(f"{name}: retired, because the file lacks it. {_RETIREMENT}")
    if unchanged := len(proposal.versions) - len(proposal.rules) - len(proposal.retired):
        echo(f"Unchanged: {plural(unchanged, 'rule')}.")
    for warning in proposal.warnings:
        echo(str(warning))


def review_notes(rule: RuleDetail) -> list[str]:
    """Returns what an approver must know about a rule's latest version, beside its text."""
    return [*rule.differences, *rule.consequences, *map(str, rule.warnings)]

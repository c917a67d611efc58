"""Decides which triggers harm a rule when they fire for its synced rows, and words that for a person.

What a trigger does on the source arrives as changes. If it fires again on the target, it writes its rows a second time,
or gives a synced column another value. Hawser's sessions set `@hawser_applying`, so that a trigger can tell them apart.
"""

from collections.abc import Iterable, Iterator, Sequence

from hawser.core.base.errors import Problem
from hawser.core.rows.schema import TableName, Trigger
from hawser.core.rules.rules import End, Rule

GUARD = "IF @hawser_applying IS NULL THEN"
HOW_TO_GUARD = f'Create it again with the line "{GUARD}" after FOR EACH ROW, and with "; END IF" at its end.'
_ALTERED = "a trigger has changed what was synced: "


def trigger_warnings(rule: Rule, running: Sequence[Rule], triggers: Iterable[Trigger], end: End) -> Iterator[Problem]:
    """Yields a warning for each of one end's triggers that would do harm when the rule's rows are written there.

    `running` has all the rules that would run, and so tells which other tables are synced.
    """
    if not rule.written_on(end):
        return
    table = rule.table_on(end)
    for trigger in triggers:
        if trigger.table.folded == table.folded and (harm := " ".join(_harms(trigger, rule, running, end))):
            message = f'writes to {table} on the {end}, where the trigger "{trigger.name}" fires for synced rows too.'
            yield Problem(rule.name, ("table",), f"{message} {harm} {HOW_TO_GUARD}", warning=True)


def indirect_warnings(
    rule: Rule, published: Sequence[Rule], triggers: Iterable[Trigger], end: End
) -> Iterator[Problem]:
    """Yields a warning for each trigger that writes into the rule's table when a published rule's rows are written."""
    table, firing = rule.table_on(end), {other.table_on(end).folded for other in published if other.written_on(end)}
    for trigger in triggers:
        if not trigger.is_guarded and trigger.table.folded in firing and trigger.writes_to(table):
            message = (
                f'syncs {table}, which the trigger "{trigger.name}" on the {end} also writes for the synced rows of '
                f"{trigger.table}. If both ends have the trigger, it acts twice. {HOW_TO_GUARD}"
            )
            yield Problem(rule.name, ("table",), message, warning=True)


def _harms(trigger: Trigger, rule: Rule, running: Sequence[Rule], end: End) -> Iterator[str]:
    """Yields a sentence for each thing that a trigger should not do for a synced row."""
    if trigger.is_guarded:
        return
    if not trigger.is_known:
        yield "Hawser can read what it does once the SQL of `hawser grants` has been run again. It may act twice."
    listed = {name.lower(): name for item in rule.columns if (name := item.name_on(end))}
    if columns := [listed[name] for name in trigger.overwrites if name in listed]:
        yield f"It sets {_quoted(columns)}, so the ends can differ, and the row's next change starts a false conflict."
    synced_tables = {other.table_on(end).folded for other in running}
    if synced := [name for name in trigger.writes if name.folded in synced_tables]:
        yield (
            f"It writes to {_listed(synced)}, which is synced too. If both ends have the trigger, it acts twice: "
            "rows are doubled, or start false conflicts."
        )
    if local := [name for name in trigger.writes if name not in synced]:
        yield f"It writes to {_listed(local)}. If both ends have the trigger, it acts twice, once on each."
    if trigger.calls:
        yield "It calls a procedure. If both ends have the trigger, it acts twice, once on each."


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


def _listed(tables: Iterable[TableName]) -> str:
    return ", ".join(map(str, tables))


def altered_reason(triggers: Iterable[Trigger], table: TableName, end: End, columns: Iterable[str]) -> str:
    """Returns the reason that goes with a change which was applied, and whose values a trigger has replaced."""
    names = " or ".join(f'"{trigger.name}"' for trigger in triggers)
    return f"{_ALTERED}{names} on the {end} has set {_quoted(columns)} of {table}"


def alert_for(reason: str) -> str | None:
    """Returns the alert's message if the reason is one of `altered_reason`, and otherwise None."""
    if not reason.startswith(_ALTERED):
        return None
    return f"The trigger {reason.removeprefix(_ALTERED)} in a synced row, so the ends differ. {HOW_TO_GUARD}"


def suspicion(triggers: Iterable[Trigger], end: End) -> str:
    """Returns a sentence for a conflict that these triggers may have started, or "" if there are none."""
    names = " or ".join(f'"{trigger.name}"' for trigger in triggers)
    return names and f"The trigger {names} on the {end} changes synced rows, and may have made this one differ."

"""Puts the drafted rules together as one file, under a heading that says what to do before applying it."""

import shlex
from collections.abc import Iterator, Mapping, Sequence

from hawser.core.apply.triggers import HOW_TO_GUARD
from hawser.core.base.errors import InvalidInputError
from hawser.core.base.units import plural
from hawser.core.operator.drafting.context import DraftContext, Drafter, DraftSchema
from hawser.core.operator.drafting.one_rule import TableDraft
from hawser.core.operator.drafting.scopes import ByColumn
from hawser.core.operator.drafting.yaml_text import comment, on_one_line
from hawser.core.operator.ownership import selects_by_ship
from hawser.core.operator.publishing import RuleDraft
from hawser.core.rows.schema import Table, TableName

_MAX_NAMED_SHIPS = 10


def draft_rule_file(schema: DraftSchema, shore: DraftContext) -> RuleDraft:
    """Returns a valid rule file for the tables that can be synced, and the reasons why the others are left out."""
    drafter = Drafter(schema, shore)
    ordered = _parents_first({name: schema.tables[name] for name in schema.chosen})
    drafts = {table.name: TableDraft(table, drafter) for table in ordered}
    impossible = {name: why for name, draft in drafts.items() if (why := draft.impossibility())}
    possible = {name: draft for name, draft in drafts.items() if name not in impossible}
    synced = {
        rule.shore_table
        for rule in shore.rules
        if rule.shore_table not in drafts and (selects_by_ship(rule) or rule.shore_table not in schema.scopes)
    } | set(possible)
    objections: dict[TableName, str] = {}
    # Leaving out a table leaves out those that follow it.
    while found := {name: why for name in possible if name in synced and (why := drafts[name].objection(synced))}:
        objections |= found
        synced -= found.keys()
    left_out = {str(name): why for name in drafts if (why := impossible.get(name) or objections.get(name))}
    active = [draft for name, draft in possible.items() if name in synced]
    if not active:
        raise InvalidInputError("\n".join(f"{name} cannot be synced: {why}" for name, why in left_out.items()))
    notes = list(_notes(drafter, active))
    lines = [line for note in notes for line in comment(note)]
    commands = []
    for purpose, own in _preparations(drafter, active):
        lines += ["#", *comment(purpose), *(f"#     {on_one_line(command)}" for command in own)]
        commands += own
    for name, why in impossible.items():
        lines += ["#", *comment(f"{name} cannot be synced: {why}")]
    lines.append("rules:")
    for name, draft in possible.items():
        lines += [*_entry(draft, synced, objections.get(name)), ""]
    return RuleDraft(text="\n".join(lines), left_out=left_out, notes=notes, commands=commands)


def _parents_first(tables: Mapping[TableName, Table]) -> Iterator[Table]:
    """Yields the tables with parents before their children. In a cycle, the first table left goes next."""
    left = dict(tables)
    while left:
        ready = [name for name, table in left.items() if left.keys().isdisjoint(set(table.parents) - {name})]
        yield from map(left.pop, ready or [next(iter(left))])


def _entry(draft: TableDraft, synced: set[TableName], objection: str | None) -> Iterator[str]:
    """Yields a rule's lines, as comments if there is an objection to it."""
    if objection:
        yield from comment(f"{draft.table.name} is left out: {objection}", "  ")
        yield from (f"  # {line[2:]}" for line in draft.lines({*synced, draft.table.name}))
        return
    for trigger in draft.writing_triggers(synced):
        text = f"CHECK: the trigger {trigger.name} on {trigger.table} writes to it, and would act twice for one change."
        yield from comment(f"{text} {HOW_TO_GUARD}", "  ")
    yield from draft.lines(synced)


def _notes(drafter: Drafter, active: Sequence[TableDraft]) -> Iterator[str]:
    """Yields what the whole draft assumes: whose the rows are, and which way they go."""
    request, ship = drafter.schema.request, drafter.schema.ship
    if ship and ship.is_guessed:
        yield (
            f"Each ship gets only its own rows. By its name, {ship} is taken to mean the ship. "
            "--ship-table, --ship-column or --shared chooses otherwise."
        )
    elif ship:
        yield f"Each ship gets only its own rows: {ship} means the ship."
    elif not request.direction:
        way, why = ("down", "have rows") if drafter.starts_on_shore else ("up", "are empty")
        yield f"These go {way}, because the shore's tables {why}. --direction chooses otherwise."
    if not (ship or request.shared or len(request.nodes) == 1) and any(draft.way != "up" for draft in active):
        yield (
            "CHECK: every ship gets every row, because no table or column is named as if it means the ship. "
            "Name one with --ship-table or --ship-column, or confirm this with --shared."
        )
    if not all(trigger.is_known for draft in active for trigger in draft.table.trigger_effects):
        yield (
            "CHECK: Hawser cannot read what the triggers do, so a table that one fills may get its rows twice. "
            "Run the SQL of `hawser grants` again, and draft anew."
        )


def _preparations(drafter: Drafter, active: Sequence[TableDraft]) -> Iterator[tuple[str, list[str]]]:
    """Yields each thing that must be done before the file is applied, with its commands."""
    meanings: dict[str, str] = {}
    for draft in active:
        for column, attribute in draft.scope.attributes.items() if isinstance(draft.scope, ByColumn) else ():
            meanings.setdefault(drafter.reference(attribute), f"{column} of {draft.table.name}")
    meanings.pop("id", None)
    ships = drafter.ships or {"SHIP": {}}
    for attribute, meaning in meanings.items():
        if lacking := [ship for ship, attributes in ships.items() if attribute not in attributes]:
            purpose = f"Before you apply this, give each ship the VALUE that it has in {meaning}{_others(lacking)}:"
            named = map(shlex.quote, lacking[:_MAX_NAMED_SHIPS])
            yield purpose, [f"hawser nodes set {ship} --attr {attribute}=VALUE" for ship in named]
    if any(draft.interleaves for draft in active):
        purpose = f"Before you apply this, run on each site's MySQL the SQL that its command prints{_others([*ships])}:"
        yield purpose, [f"hawser nodes keys {shlex.quote(site)}" for site in ("shore", *[*ships][:_MAX_NAMED_SHIPS])]


def _others(ships: Sequence[str]) -> str:
    count = len(ships) - _MAX_NAMED_SHIPS
    return f", and likewise for {plural(count, 'other ship')}" if count > 0 else ""

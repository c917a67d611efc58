"""Drafts the rule for one table, and says why a table should not be synced as drafted."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import yaml

from hawser.core.apply.triggers import HOW_TO_GUARD
from hawser.core.base.errors import RulesRefusedError
from hawser.core.operator.drafting import columns
from hawser.core.operator.drafting.context import Drafter
from hawser.core.operator.drafting.scopes import ByColumn, ByParent, TableScope, UnclearScope
from hawser.core.operator.drafting.yaml_text import comment, explained, scalar, sequence
from hawser.core.rows.schema import ForeignKey, Table, TableName, Trigger, quote
from hawser.core.rules.checks import check_on_shore, check_overlap
from hawser.core.rules.parsing import parse_rules

_BOOKKEEPING = re.compile(
    r"(django_|schema_|doctrine_|knex_|_prisma_)?migrations(_lock)?|doctrine_migration_versions|ar_internal_metadata"
    r"|flyway_schema_history|alembic_version|databasechangelog(lock)?|__efmigrationshistory|sequelizemeta"
    r"|django_session|failed_jobs|job_batches|cache(_locks)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class TableDraft:
    """The drafted rule for one table."""

    table: Table
    drafter: Drafter

    @property
    def scope(self) -> TableScope | None:
        return self.drafter.schema.scopes.get(self.table.name)

    @cached_property
    def way(self) -> str:
        return self.drafter.direction(self.table.name).way

    @cached_property
    def key(self) -> tuple[str, ...]:
        """The primary key, or else the shortest unique index that can take its place. Empty if there is neither."""
        usable = [
            index
            for index in self.table.unique_keys
            if not any(self.table[name].nullable or self.table[name].generated for name in index)
        ]
        return self.table.key or min(usable, key=len, default=())

    @cached_property
    def _scope_columns(self) -> tuple[str, ...]:
        if isinstance(self.scope, ByColumn):
            return tuple(self.scope.attributes)
        return self.scope.key.columns if isinstance(self.scope, ByParent) else ()

    @cached_property
    def _needed(self) -> list[str]:
        """The columns without which the rule cannot work."""
        own = {*self.key, *self._scope_columns}
        return [column.name for column in self.table.columns if column.required or column.name in own]

    @cached_property
    def _only_ship(self) -> str | None:
        """The fleet's only ship, if the rule can go up from it with no care for keys."""
        schema, ships = self.drafter.schema, self.drafter.ships
        is_plain = not (schema.ship or schema.request.keys_kept_apart)
        return next(iter(ships)) if self.way == "up" and len(ships) == 1 and is_plain else None

    @property
    def _generated_key(self) -> str | None:
        return next((name for name in self.key if self.table[name].auto_increment and self.way != "down"), None)

    @property
    def interleaves(self) -> bool:
        return bool(self._generated_key) and not self._only_ship

    def lines(self, synced: Collection[TableName]) -> list[str]:
        """Returns the rule as YAML. `synced` are the tables that have a rule."""
        table, direction = self.table, self.drafter.direction(self.table.name)
        needs_backticks = re.search(r"[.`]", "".join(table.name))
        lines = [
            f"  - name: {scalar(self.drafter.rule_names[table.name])}",
            f"    table: {scalar(table.name.sql if needs_backticks else str(table.name))}",
            *explained(f"direction: {direction.way}", direction.reason),
            "    priority: normal",
            *self._node_lines(),
            *self._scope_lines(),
            *self._reference_lines(synced),
            *self._key_lines(),
        ]
        if direction.way == "both":
            lines += self._two_way_lines()
        return [*lines, *columns.column_lines(table, self._needed, self.drafter.shore)]

    def _node_lines(self) -> Iterator[str]:
        if nodes := self.drafter.schema.request.nodes:
            yield f"    nodes: {sequence(nodes)}"
        elif self._generated_key and self._only_ship:
            reason = "A second ship would make the same AUTO_INCREMENT keys. For more ships, say keys: interleaved."
            yield from explained(f"nodes: {sequence([self._only_ship])}", reason)

    def _scope_lines(self) -> Iterator[str]:
        scope = self.scope
        optional = [name for name in self._scope_columns if self.table[name].nullable]
        if isinstance(scope, ByColumn):
            tests = [
                f"{{{scalar(_filter_name(name))}: $node.{self.drafter.reference(attribute)}}}"
                for name, attribute in scope.attributes.items()
            ]
            line = f"filter: {tests[0]}" if len(tests) == 1 else f"filter: {{any: [{', '.join(tests)}]}}"
            reason = scope.reason
        elif isinstance(scope, ByParent):
            names, parent = scope.key.columns, scalar(self.drafter.rule_names[scope.key.parent])
            own = f"column: {scalar(names[0])}" if len(names) == 1 else f"columns: {sequence(names)}"
            line = f"follows: {{{own}, rule: {parent}}}"
            reason = f"It has no column for the ship, so a row goes wherever its row of {scope.key.parent} goes."
        else:
            return
        if len(optional) == len(self._scope_columns):
            reason += f" A row whose {' and '.join(optional)} is NULL stays where it is, and is not synced."
        yield from explained(line, reason)

    def _reference_lines(self, synced: Collection[TableName]) -> Iterator[str]:
        """Yields the policy for each foreign key whose parent row may be another ship's, and notes unsynced parents."""
        outside = [key for key in self.table.foreign_keys if key.parent in synced and self._may_leave_scope(key)]
        if outside and self.way != "up":
            names = list(dict.fromkeys(self._own_column(key) for key in outside))
            parents = ", ".join(dict.fromkeys(str(key.parent) for key in outside))
            reason = (
                f"A row may refer to another ship's row of {parents}. It then arrives with that id alone, "
                "and the ship does not get the row that it refers to."
            )
            yield from explained(f"references: {{{', '.join(f'{scalar(name)}: id_only' for name in names)}}}", reason)
        if unsynced := ", ".join(str(parent) for parent in self.table.parents if parent not in synced):
            yield from comment(f"CHECK: it refers to {unsynced}, whose rows both ends must get in another way.", "    ")

    def _own_column(self, key: ForeignKey) -> str:
        return next((name for name in key.columns if name not in self._scope_columns), key.columns[0])

    def _may_leave_scope(self, key: ForeignKey) -> bool:
        """Returns whether a foreign key's parent is divided by ship, and may be on another ship than the child."""
        shore = self.drafter.shore
        is_listed = not any(columns.reason_to_omit(self.table, self.table[n], self._needed, shore) for n in key.columns)
        return is_listed and key.parent in self.drafter.schema.scopes and key.columns != self._scope_columns

    def _key_lines(self) -> Iterator[str]:
        if self.key and not self.table.key:
            reason = "It has no primary key, so this unique index identifies a row."
            yield from explained(f"key: {sequence(self.key)}", reason)
        if self.interleaves:
            reason = f"Several sites generate {self._generated_key}, so each must count with its own offset."
            yield from explained("keys: interleaved", reason)
            if note := self.drafter.schema.request.keys_kept_apart:
                yield f"    keys_kept_apart: {scalar(note)}"

    def _two_way_lines(self) -> Iterator[str]:
        if parents := ", ".join(map(str, self.table.deleted_with)):
            reason = f"A delete in {parents} cascades into it. Every site must have the same foreign key."
            yield from explained("allow_cascade: true", reason)
        yield from columns.conflict_lines(replace(self.table, key=self.key), self._needed, self.drafter.shore)
        if not self.drafter.starts_on_shore:
            reason = (
                "The shore has no rows yet. Once it has, say shore, so that a ship that enrols later gets its rows."
            )
            yield from explained("initial_load: ship", reason)
        elif self.table.name in self.drafter.shore.filled:
            yield from explained("initial_load: shore", "The shore has rows, which each ship gets at the start.")
        else:
            reason = (
                "CHECK: the shore has rows, though none in this table. If the ships have some already, say ship, "
                "or they stay on board."
            )
            yield from explained("initial_load: shore", reason)

    def impossibility(self) -> str | None:
        """Returns why no rule can sync the table as it is, or None."""
        table = self.table
        if table.engine == "a view":
            return "it is a view."
        if table.engine != "InnoDB":
            return f"it is a {table.engine} table, with no transactions."
        if not self.key:
            return "it has no primary key, and no unique index of NOT NULL columns. Add one."
        if self.way != "up" and table.name.database in self.drafter.shore.uncaptured:
            return "the shore does not capture its database. Add that to HAWSER_DATABASES."
        return None

    def objection(self, synced: Collection[TableName]) -> str | None:
        """Returns why the rule is only for the author to turn on, or None if it can be used as drafted."""
        table, shore = self.table, self.drafter.shore
        if _BOOKKEEPING.fullmatch(table.name.table):
            return "it is named like a framework's own records, which each site keeps for itself."
        if names := [name for name in self._needed if columns.is_sensitive(table, table[name], shore)]:
            return (
                f"it cannot work without {', '.join(names)}, which is sensitive. If the ships may have that, "
                f"list it under columns, and add sensitive: {sequence(names)}."
            )
        if isinstance(self.scope, UnclearScope):
            return f"{self.scope.reason}. As it is, this rule would give every ship all rows."
        if isinstance(self.scope, ByParent) and self.scope.key.parent not in synced:
            return f"its rows follow those of {self.scope.key.parent}, which has no rule that divides them by ship."
        log = next((trigger for trigger in self.writing_triggers(synced) if trigger.only_inserts), None)
        # Other rows may refer to a row that a trigger has made, and then both ends need that very row.
        return _explain_log(log) if log and not table.referrers else self._refusal(synced)

    def writing_triggers(self, synced: Collection[TableName]) -> list[Trigger]:
        """Returns the other tables' triggers that write to this table, also when they fire for a synced change."""
        others = (trigger for trigger in self.table.trigger_effects if trigger.table != self.table.name)
        return [trigger for trigger in others if trigger.table in synced and not trigger.is_guarded]

    def _refusal(self, synced: Collection[TableName]) -> str | None:
        """Returns why the shore would refuse the rule, or None."""
        try:
            (rule,) = parse_rules(yaml.load("\n".join(["rules:", *self.lines(synced)]), yaml.BaseLoader))
        except RulesRefusedError as error:
            return f"its rule {error.problems[0].message}"
        problems = [*check_on_shore(rule, self.table), *check_overlap(rule, self.drafter.shore.rules, self.table.find)]
        return next((f"its rule {problem.message}" for problem in problems if not problem.warning), None)


def _explain_log(trigger: Trigger) -> str:
    return (
        f"the trigger {trigger.name} on {trigger.table} fills it, on each site and also for synced changes. So each "
        "site records every change once, and the trigger can stay as it is, though `rules apply` warns of it. "
        "If the application writes to the table too, or you want one shared log, sync it, and first change the "
        f"trigger on every site. {HOW_TO_GUARD}"
    )


def _filter_name(column: str) -> str:
    return quote(column) if column.lower() in ("any", "all", "not") or column.startswith("`") else column

"""The parent chain of a rule with `follows`: the tables that lead from its rows up to the filters that decide on them.

A following row is in a ship's scope if its own filter selects it, and its parent is in that scope. The shore resolves
the chain from the parents' rules when it makes an assignment. So a parent's new filter gives each rule below it a new
assignment, and they all switch at the same marker.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b
from itertools import pairwise
from typing import Self

import orjson

from hawser.core.rows.schema import ForeignKey, Kind, Table, TableName
from hawser.core.rules.filters import ConditionGroup, Filter, conditions
from hawser.core.rules.rules import NODE_PREFIX, End, Rule, refers_to_node

RuleAndTable = tuple[Rule, Table]
"""A rule version, with the shore's table."""


@dataclass(frozen=True)
class ParentLink:
    """One step up from a child table to its parent table, in one end's names."""

    rule: str
    """The parent's rule."""
    table: TableName
    columns: tuple[str, ...]
    """The child's columns, which hold the values of the parent's `referenced` columns."""
    referenced: tuple[str, ...]
    conditions: ConditionGroup
    """The parent rule's own filter, as far as this end can check it."""


@dataclass(frozen=True)
class ParentChain:
    """The links from a rule's table upwards, on one end. It ends at the last parent that has a condition."""

    links: tuple[ParentLink, ...] = ()
    tracked: int = 0
    """How many of the links this end's intake must look up, in order to tell whether a write is sent."""

    @cached_property
    def name(self) -> str:
        """A digest that is equal for equal chains, and is quicker to compare."""
        return blake2b(repr(self).encode(), digest_size=8).hexdigest()

    @cached_property
    def attributes(self) -> frozenset[str]:
        """The names that the chain's conditions use after `$node.`."""
        tests = (condition for link in self.links for condition in conditions(link.conditions))
        texts = (text for condition in tests for text in condition.literals)
        return frozenset(text.removeprefix(NODE_PREFIX) for text in texts if text.startswith(NODE_PREFIX))

    def own_bindings(self, bindings: Mapping[str, str]) -> dict[str, str]:
        """Returns those of a ship's attributes that the chain uses."""
        return {name: value for name, value in bindings.items() if name in self.attributes}

    def group_name(self, bindings: Mapping[str, str]) -> str:
        """Returns the name of the filter group in which a ship with these attributes is, under the chain's filters."""
        return orjson.dumps(self.own_bindings(bindings), option=orjson.OPT_SORT_KEYS).decode()


@dataclass(frozen=True)
class ParentChains:
    """A rule's parent chain on each end. Both are empty unless some parent of the rule has a filter."""

    ship: ParentChain = ParentChain()
    shore: ParentChain = ParentChain()
    comes_from_ship: bool = False
    """Whether every parent's rule goes up, so that a row under this ship's parent can only have come from this ship."""

    def on(self, end: End) -> ParentChain:
        return self.ship if end == "ship" else self.shore

    @property
    def attributes(self) -> frozenset[str]:
        return self.ship.attributes | self.shore.attributes

    def folded_on_ship(self) -> Self:
        """Returns the chains with the ship's table names in lower case, for lower_case_table_names."""
        links = tuple(replace(link, table=link.table.folded) for link in self.ship.links)
        return replace(self, ship=replace(self.ship, links=links))


def followed_keys(rule: Rule, table: Table) -> tuple[ForeignKey, ...]:
    """Returns the foreign keys of the shore's table that have just the columns which the rule follows."""
    names = {column.name for item in rule.followed_columns if (column := table.find(item.target))}
    return tuple(key for key in table.foreign_keys if {table[name].name for name in key.columns} == names)


def parents_of(name: str, rules: Mapping[str, RuleAndTable]) -> Iterator[RuleAndTable]:
    """Yields the rule that a rule follows, then the one that this follows, and so on. It stops before a repeat."""
    seen = {name}
    while (follows := rules[name][0].follows) and (name := follows.rule) in rules and name not in seen:
        seen.add(name)
        yield rules[name]


def resolve_chains(name: str, rules: Mapping[str, RuleAndTable]) -> ParentChains | None:
    """Returns a rule's chains, given the rules that run beside it, or None if one of its parents is not among them."""
    family = [rules[name], *parents_of(name, rules)]
    if family[-1][0].follows:
        return None
    parents = [rule for rule, _ in family[1:]]
    comes_from_ship = bool(parents) and all(rule.direction == "up" for rule in parents)
    return ParentChains(_chain_on("ship", family), _chain_on("shore", family), comes_from_ship)


def _chain_on(end: End, family: Sequence[RuleAndTable]) -> ParentChain:
    links = [_link(end, child, parent) for child, parent in pairwise(family)]
    while links and not links[-1].conditions.parts:
        links.pop()
    tracked = _tracked_on_ship([rule for rule, _ in family[1:]]) if end == "ship" else len(links)
    return ParentChain(tuple(links), tracked if family[0][0].sent_by(end) else 0)


def _tracked_on_ship(parents: Sequence[Rule]) -> int:
    """Returns how many parents a ship's intake must look up. In most fleets that is none.

    A ship has a parent that the shore sends only if that parent is in its scope. And the shore itself rejects a row
    under another ship's parent on a two-way rule, as it rejects that parent.
    """
    tracked = 0
    for depth, rule in enumerate(parents, start=1):
        if not rule.sent_by("ship"):
            break
        if any(not (rule.two_way and refers_to_node(part)) for part in rule.row_filter.parts):
            tracked = depth
    return tracked


def _link(end: End, child: RuleAndTable, parent: RuleAndTable) -> ParentLink:
    (child_rule, child_table), (rule, table) = child, parent
    key = next(key for key in followed_keys(child_rule, child_table) if key.parent == table.name)
    pairs = [
        (own, referenced)
        for one, other in zip(key.columns, key.referenced, strict=True)
        if (own := child_rule.name_of_shore_column(one, end)) and (referenced := rule.name_of_shore_column(other, end))
    ]
    columns, referenced_columns = zip(*pairs, strict=True)
    checked = rule.filter_on(end) if rule.sent_by(end) else _checkable_filter(rule, table, end)
    return ParentLink(rule.name, rule.table_on(end), columns, referenced_columns, checked)


def _checkable_filter(rule: Rule, table: Table, end: End) -> ConditionGroup:
    """Returns the parts of a one-way rule's filter that its target can check, in the target's names."""
    names = {
        (item.name_on(rule.source) or "").lower(): name
        for item in rule.columns
        if (name := item.name_on(end)) and not item.transform and table[item.target].kind is not Kind.FLOAT
    }

    def renamed(tree: Filter) -> Filter:
        if isinstance(tree, ConditionGroup):
            return replace(tree, parts=tuple(map(renamed, tree.parts)))
        return replace(tree, column=names[tree.column.lower()])

    parts = (part for part in rule.row_filter.parts if all(it.column.lower() in names for it in conditions(part)))
    return ConditionGroup("all", (*(rule.fixed_conditions() if end == "shore" else ()), *map(renamed, parts)))

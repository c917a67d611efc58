"""Finds the ships that a row of the shore is for, without trying a thousand filters on every row.

Ships that have the same values for the attributes in a rule's filter form a *filter group*, whose filter is tested
once. The filter groups that need one write in the same form make up its *recipient group*.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from hashlib import blake2b
from typing import Any, NamedTuple, Protocol

import orjson

from hawser.core.rows.values import Row
from hawser.core.rules.filters import (
    ColumnTest,
    Condition,
    ConditionGroup,
    PassingValues,
    RowFilter,
    bind_filter,
    sort_key,
)
from hawser.core.rules.mapping import Unavailable
from hawser.core.rules.related.chain import ParentChain
from hawser.core.rules.rules import refers_to_node


class Recipient(NamedTuple):
    """A ship, and the assignment under which it runs a rule."""

    node: str
    assignment: int


class RecipientGroup:
    """The ships that get the same command, which is stored once for them all."""

    def __init__(self, rule: str, members: Iterable[Recipient]) -> None:
        self.rule, self.members = rule, sorted(members)

    @cached_property
    def id(self) -> int:
        """A 63-bit hash of the members, so that the same group always has the same id."""
        assignments = orjson.dumps([member.assignment for member in self.members])
        return int.from_bytes(blake2b(assignments, digest_size=8).digest()) >> 1

    def reaches_beyond(self, origin: str) -> bool:
        """Returns whether the group has a ship other than `origin`, to which its own change never goes back."""
        return len(self.members) > 1 or self.members[0].node != origin


class FilterGroup(NamedTuple):
    """The ships whose attributes give a rule's filter the same meaning."""

    name: str
    """Those attributes and their values, as JSON."""
    filter: RowFilter
    members: list[Recipient]


class FilteredRows(Protocol):
    """A filter, with the layout of the rows that it tests."""

    conditions: ConditionGroup

    def bind(self, condition: Condition, bindings: Mapping[str, str]) -> ColumnTest:
        """Binds a condition to its place in a row, with one node's values for its `$node.` references."""


class FilterGroups:
    """The ships that run one version of a rule, in filter groups. A group's number is its index in `groups`."""

    def __init__(self, rule: str, layout: FilteredRows, ships: Sequence[tuple[Recipient, dict[str, str]]]) -> None:
        """Groups the ships. Each comes with its values for the rule's `$node.` references."""
        self._rule = rule
        self.all_members = [member for member, _ in ships]
        """All the ships, including those that are in no group."""
        shared_tests: dict[tuple[object, ...], ColumnTest] = {}

        def test_for(condition: Condition, bindings: dict[str, str]) -> ColumnTest:
            test = layout.bind(condition, bindings)
            return shared_tests.setdefault((condition.path, test.literals), test)

        by_name: dict[str, FilterGroup] = {}
        for member, bindings in ships:
            name = orjson.dumps(bindings, option=orjson.OPT_SORT_KEYS).decode()
            # A ship that lacks a usable attribute selects nothing. It refuses the rule itself, and says why.
            with suppress(KeyError, ValueError):
                if name not in by_name:
                    row_filter = bind_filter(layout.conditions, partial(test_for, bindings=bindings))
                    by_name[name] = FilterGroup(name, row_filter, [])
                by_name[name].members.append(member)
        self.groups = list(by_name.values())
        self.numbers = {group.name: number for number, group in enumerate(self.groups)}
        self.tests = list(shared_tests.values())
        self._tested_positions = sorted({test.position for test in self.tests})
        self._recipient_groups: dict[frozenset[int], RecipientGroup] = {}
        self._by_parent_group: defaultdict[str, list[int]] | None = None
        indexed = _indexable_condition(layout)
        self._index_tests = [test_for(indexed, orjson.loads(group.name)) for group in self.groups] if indexed else []

    def recipient_group(self, numbers: frozenset[int]) -> RecipientGroup:
        """Returns the ships of those filter groups as one recipient group, from a bounded cache."""
        if numbers not in self._recipient_groups:
            if len(self._recipient_groups) > 4 * len(self.groups):
                self._recipient_groups.clear()
            members = (member for number in numbers for member in self.groups[number].members)
            self._recipient_groups[numbers] = RecipientGroup(self._rule, members)
        return self._recipient_groups[numbers]

    def groups_of(self, nodes: Collection[str]) -> frozenset[int]:
        """Returns the numbers of the groups that have one of those nodes."""
        if not nodes:
            return frozenset()
        return frozenset(
            number for number, group in enumerate(self.groups) if any(member.node in nodes for member in group.members)
        )

    def groups_in(self, chain: ParentChain, scope: Collection[str]) -> frozenset[int]:
        """Returns the numbers of the groups whose ships are in those groups of the rule's parent chain."""
        if self._by_parent_group is None:
            self._by_parent_group = defaultdict(list)
            for number, group in enumerate(self.groups):
                self._by_parent_group[chain.group_name(orjson.loads(group.name))].append(number)
        return frozenset(number for name in scope for number in self._by_parent_group.get(name, ()))

    def members(self, nodes: Collection[str]) -> list[Recipient]:
        """Returns those of the nodes that run this version."""
        return [member for group in self.groups for member in group.members if member.node in nodes] if nodes else []

    def can_read(self, row: Row | None) -> bool:
        """Returns whether every column that the filter tests was captured."""
        return row is None or not any(isinstance(row[at], Unavailable) for at in self._tested_positions)

    def selector(self, passing: PassingValues) -> Callable[[Row | None], frozenset[int]]:
        """Returns a function that finds the numbers of the groups that select a row.

        No group selects a row that the filter cannot read, since that row may be private.
        """
        candidates = self._candidate_finder(passing)
        cache: dict[Row, frozenset[int]] = {}

        def select(row: Row | None) -> frozenset[int]:
            if row is None:
                return frozenset()
            tested = tuple([row[at] for at in self._tested_positions])
            if tested not in cache:
                numbers = () if Unavailable in map(type, tested) else candidates(row)
                cache[tested] = frozenset(
                    number for number in numbers if self.groups[number].filter.selects(row, passing)
                )
            return cache[tested]

        return select

    def _candidate_finder(self, passing: PassingValues) -> Callable[[Row], Sequence[int]]:
        """Returns a function that finds the groups that may select a row: by an index if there is one, or else all."""
        if not self._index_tests:
            return lambda _row: range(len(self.groups))
        column, position = self._index_tests[0].column, self._index_tests[0].position
        by_value: defaultdict[Any, list[int]] = defaultdict(list)
        for number, test in enumerate(self._index_tests):
            for value in passing[test] if test.collated else test.literals:
                by_value[sort_key(column, value)].append(number)
        return lambda row: () if row[position] is None else by_value.get(sort_key(column, row[position]), ())


def _indexable_condition(layout: FilteredRows) -> Condition | None:
    """Returns a condition such as `vessel: $node.id`, by which a row's value leads straight to its groups."""
    conditions = (part for part in layout.conditions.parts if isinstance(part, Condition))
    return next(
        (condition for condition in conditions if condition.operator == "eq" and refers_to_node(condition)), None
    )

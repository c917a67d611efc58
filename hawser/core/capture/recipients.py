"""Which ships a shore row is for, without trying a thousand filters on every row."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from hashlib import blake2b
from typing import Any, NamedTuple

import orjson

from hawser.core.rows.values import Row
from hawser.core.rules.filters import Condition, Passing, RowFilter, Test, bind_filter, ordered
from hawser.core.rules.mapping import Mapper, Unavailable
from hawser.core.rules.rules import names_node


class Member(NamedTuple):
    node: str
    assignment: int


class RecipientGroup:
    """Ships that get one command. It is stored once for them all."""

    def __init__(self, rule: str, members: Iterable[Member]) -> None:
        self.rule, self.members = rule, sorted(members)

    @cached_property
    def id(self) -> int:
        named = orjson.dumps([member.assignment for member in self.members])
        return int.from_bytes(blake2b(named, digest_size=8).digest()) >> 1

    def reaches_beyond(self, origin: str) -> bool:
        return len(self.members) > 1 or self.members[0].node != origin


class FilterGroup(NamedTuple):
    """Ships whose attributes give the filter one meaning."""

    name: str
    filter: RowFilter
    members: list[Member]


class FilterGroups:
    """The ships that run one version of a rule."""

    def __init__(self, mapper: Mapper, ships: Iterable[tuple[Member, dict[str, str]]]) -> None:
        self._rule = mapper.plan.rule.name
        shared: dict[tuple[object, ...], Test] = {}

        def test_for(condition: Condition, bindings: dict[str, str]) -> Test:
            test = mapper.bind(condition, bindings)
            return shared.setdefault((condition.path, test.literals), test)

        by_name: dict[str, FilterGroup] = {}
        for member, bindings in ships:
            name = orjson.dumps(bindings, option=orjson.OPT_SORT_KEYS).decode()
            # A ship that lacks a usable attribute selects nothing. It refuses the rule, and says why.
            with suppress(KeyError, ValueError):
                if name not in by_name:
                    row_filter = bind_filter(mapper.conditions, partial(test_for, bindings=bindings))
                    by_name[name] = FilterGroup(name, row_filter, [])
                by_name[name].members.append(member)
        self.parties = list(by_name.values())
        self.numbers = {party.name: at for at, party in enumerate(self.parties)}
        self.tests = list(shared.values())
        self._positions = sorted({test.position for test in self.tests})
        self._audiences: dict[frozenset[int], RecipientGroup] = {}
        # A condition such as `vessel: $node.id` leads from a row straight to its parties.
        parts = mapper.conditions.parts
        anchor = next(
            (it for it in parts if isinstance(it, Condition) and it.operator == "eq" and names_node(it)), None
        )
        self._anchors = [test_for(anchor, orjson.loads(party.name)) for party in self.parties] if anchor else []

    def recipient_group(self, parties: frozenset[int]) -> RecipientGroup:
        if parties not in self._audiences:
            if len(self._audiences) > 4 * len(self.parties):
                self._audiences.clear()
            members = (member for at in parties for member in self.parties[at].members)
            self._audiences[parties] = RecipientGroup(self._rule, members)
        return self._audiences[parties]

    def among(self, nodes: Collection[str]) -> frozenset[int]:
        """The parties that have one of those nodes."""
        found = (at for at, party in enumerate(self.parties) if any(member.node in nodes for member in party.members))
        return frozenset(found if nodes else ())

    def members(self, nodes: Collection[str]) -> list[Member]:
        return [it for party in self.parties for it in party.members if it.node in nodes] if nodes else []

    def can_read(self, row: Row | None) -> bool:
        return row is None or not any(isinstance(row[at], Unavailable) for at in self._positions)

    def selector(self, passing: Passing) -> Callable[[Row | None], frozenset[int]]:
        """Gives the parties that select a row. None does if the filter cannot read it, since it may be private."""
        candidates, known = self._candidates(passing), dict[Row, frozenset[int]]()

        def select(row: Row | None) -> frozenset[int]:
            if row is None:
                return frozenset()
            tested = tuple([row[at] for at in self._positions])
            if tested not in known:
                possible = () if Unavailable in map(type, tested) else candidates(row)
                known[tested] = frozenset(at for at in possible if self.parties[at].filter.selects(row, passing))
            return known[tested]

        return select

    def _candidates(self, passing: Passing) -> Callable[[Row], Sequence[int]]:
        if not self._anchors:
            return lambda _row: range(len(self.parties))
        column, position = self._anchors[0].column, self._anchors[0].position
        by_value: defaultdict[Any, list[int]] = defaultdict(list)
        for at, test in enumerate(self._anchors):
            for value in passing[test] if test.collated else test.literals:
                by_value[ordered(column, value)].append(at)
        return lambda row: () if row[position] is None else by_value.get(ordered(column, row[position]), ())

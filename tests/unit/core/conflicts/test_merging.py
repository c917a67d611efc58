"""The ancestor that the shore finds, and the three-way merge that it makes against that ancestor."""

from datetime import UTC, datetime
from itertools import pairwise
from random import Random

import pytest

from hawser.core.conflicts.ancestry import AncestorSearch, ColumnWrites, VersionedRow
from hawser.core.conflicts.evidence import Evidence, ObservedRow
from hawser.core.conflicts.merging import add_differences
from hawser.core.conflicts.ruling import Ruling, arbitrate
from hawser.core.rows.schema import Table
from hawser.core.rules.counters import PATTERNS, may_be_counter
from hawser.core.rules.plan import Assignment, Plan
from hawser.core.rules.policies import setting_flaws
from tests.unit.samples import BOTH, column, rule, table

NOW = datetime(2026, 6, 1, tzinfo=UTC)
STOCK = table(id="int", a="int", b="int", n="int")


def version(number=1, target=STOCK, **conflict):
    """Returns the plan of a two-way rule in which `n` is a counter."""
    conflict = {"strategy": "shore_wins", "additive": ["n"]} | conflict
    two_way = rule(**BOTH | {"columns": [listed.name for listed in target.columns], "conflict": conflict})
    return Plan(Assignment(id=number, version=number, rule=two_way, target=target, bindings={}))


class ConflictScenario:
    """Gathers evidence as the shore does. Each end is given as its rows in order, from the one that it started with."""

    def __init__(self, plan, *shore):
        self.plan, self.plans, self.evidence, self.shore = plan, {}, Evidence(), list(shore)

    def ship_writes(self, *rows, plan=None, seen=0):
        """Adds a change of the ship for each step from one of the rows to the next."""
        plan = plan or self.plan
        self.plans[plan.assignment.id] = plan
        for before, after in pairwise(rows):
            edited = self.evidence.with_edit(plan, plan.baseline(before), seen, after)
            self.evidence = edited.with_change(plan, ObservedRow(after, "ship"), 1)
        return self

    def ruling(self, unfilled=(), history=None, from_ship=()):
        """Returns the row that arbitration decides on, or why a person must decide.

        `from_ship` has the numbers of the steps between the shore's rows that were the ship's changes.
        """
        plan, evidence = self.plan, self.evidence._replace(shore=ObservedRow(self.shore[-1], "shore"))
        steps = [(seq, pair) for seq, pair in enumerate(pairwise(self.shore), 1) if seq not in from_ship]
        changed = {}
        for seq, pair in steps:
            changed |= {at: ColumnWrites(changed.get(at, [seq])[0], seq) for at in plan.changed(*pair)}
        replaced = history or [VersionedRow(plan, row, seq) for seq, (row, _) in steps if row]
        search = AncestorSearch(plan, evidence, self.plans, replaced, changed, unfilled)
        self.earlier_rows = search.earlier_rows()
        ruling = arbitrate(plan, evidence._replace(ancestry=search.find(), earlier_rows=self.earlier_rows), NOW)
        return ruling.row if isinstance(ruling, Ruling) else ruling


@pytest.mark.parametrize("seed", range(200))
def test_a_merge_is_what_one_server_would_hold_that_ran_the_ships_statements_and_then_the_shores(seed):
    random, start = Random(seed), (1, 0, 0, 10)
    one_server, rows = list(start), {"ship": [start], "shore": [start]}
    for history in rows.values():
        for _ in range(random.randint(1, 4)):
            at, row = random.randint(1, 3), list(history[-1])
            step = random.choice([-1, 1, 2])
            row[at] += step
            one_server[at] = one_server[at] + step if at == 3 else row[at]
            history.append(tuple(row))
    assert ConflictScenario(version(), *rows["shore"]).ship_writes(*rows["ship"]).ruling() == tuple(one_server)


def test_columns_that_go_together_come_from_one_end():
    scenario = ConflictScenario(version(together=["a", "b"]), (1, 0, 0, 0), (1, 0, 2, 0))
    assert scenario.ship_writes((1, 0, 0, 0), (1, 1, 0, 1)).ruling() == (1, 0, 2, 1)


def test_merge_none_takes_the_winners_row_and_still_adds_the_counters():
    scenario = ConflictScenario(version(merge="none"), (1, 0, 0, 10), (1, 0, 2, 15))
    assert scenario.ship_writes((1, 0, 0, 10), (1, 1, 0, 7)).ruling() == (1, 0, 2, 12)


def test_an_addition_counts_after_a_command_has_overwritten_its_row_on_the_ship():
    """Both ends add 5. The rows are then equal, so the shore's next write applies on the ship."""
    scenario = ConflictScenario(version(), (1, 0, 0, 10), (1, 0, 0, 15), (1, 0, 0, 17)).ship_writes(
        (1, 0, 0, 10), (1, 0, 0, 15)
    )
    assert scenario.ship_writes((1, 0, 0, 17), (1, 0, 0, 18)).ruling() == (1, 0, 0, 23)


def test_a_write_of_the_shore_that_applied_between_two_edits_of_the_ship_does_not_clash_with_the_second():
    scenario = ConflictScenario(version(), (1, 0, 0, 10), (1, 5, 0, 10), (1, 5, 0, 11))
    scenario.ship_writes((1, 0, 0, 10), (1, 0, 0, 11), (1, 0, 0, 10)).ship_writes((1, 5, 0, 10), (1, 6, 0, 10), seen=1)
    assert scenario.ruling() == (1, 6, 0, 11)


@pytest.mark.parametrize("later", [[], [(1, 0, 0, 11)]])
def test_a_record_that_came_and_went_on_the_shore_clashes_with_no_edit_of_the_ships_own(later):
    scenario = ConflictScenario(version(), None, (1, 9, 9, 9), None, (1, 0, 0, 10), *later).ship_writes(
        (1, 0, 0, 10), (1, 5, 0, 10)
    )
    assert scenario.ruling(from_ship={3}) == (1, 5, 0, 10 + len(later))


def test_an_edit_of_the_row_that_a_verdict_has_replaced_on_the_shore_has_an_ancestor():
    """Both ends add 1. The shore's next write applies on the ship, which adds 5 before the verdict arrives."""
    scenario = ConflictScenario(version(), (1, 7, 0, 12)).ship_writes((1, 0, 0, 10), (1, 0, 0, 11))
    edits = tuple(edit._replace(decided=True) for edit in scenario.evidence.edits)
    scenario.evidence = scenario.evidence._replace(edits=edits, shore=ObservedRow((1, 7, 0, 11), "shore"))
    scenario.ship_writes((1, 7, 0, 11), (1, 7, 0, 16))
    scenario.evidence = Evidence.unpack(scenario.evidence.after_verdict(True, None).pack())
    assert scenario.ruling() == (1, 7, 0, 17)


@pytest.mark.parametrize(("applied", "shore", "outcome"), [(True, 12, 11), (False, 15, 11), (None, 12, "not known")])
def test_a_successor_adds_only_the_differences_that_the_expired_verdict_did_not(applied, shore, outcome):
    scenario = ConflictScenario(version(), (1, 0, 0, 10), (1, 0, 0, shore)).ship_writes((1, 0, 0, 10), (1, 0, 0, 7))
    scenario.evidence = scenario.evidence._replace(
        edits=tuple(edit._replace(decided=True) for edit in scenario.evidence.edits)
    )
    scenario.ship_writes((1, 0, 0, 7), (1, 0, 0, 6))
    scenario.evidence = scenario.evidence.after_verdict(applied, None)
    assert outcome in scenario.ruling()


@pytest.mark.parametrize("null_on", ["ancestor", "ship"])
def test_a_counter_that_is_null_goes_to_a_person(null_on):
    start, ship = (1, 0, 0, None if null_on == "ancestor" else 1), (1, 0, 0, None if null_on == "ship" else 2)
    assert "cannot be added: n" in ConflictScenario(version(), start, (1, 0, 0, 2)).ship_writes(start, ship).ruling()


def test_a_row_that_the_shore_never_had_is_no_ancestor():
    scenario = ConflictScenario(version(), (1, 0, 0, 0), (1, 0, 2, 0))
    assert "not known" in scenario.ship_writes((1, 5, 0, 0), (1, 5, 0, 1)).ruling()


def wider(additive=("n",), strategy="shore_wins", **settings):
    """Returns a second version of the rule, which adds the column `new`."""
    target = Table(STOCK.name, (*STOCK.columns, column("int", "new", **settings)), STOCK.key)
    return version(2, target, additive=list(additive), strategy=strategy, merge="columns")


def test_a_column_that_is_being_filled_has_its_default_for_an_ancestor():
    """The ship set the column to 1 before the rule listed it."""
    scenario = ConflictScenario(wider(default="0"), (1, 0, 0, 0, 0), (1, 0, 2, 0, 0)).ship_writes(
        (1, 0, 0, 0, 1), (1, 1, 0, 0, 1)
    )
    assert (scenario.ruling(unfilled=["new"]), "not known" in scenario.ruling()) == ((1, 1, 2, 0, 1), True)


@pytest.mark.parametrize("additive", [["n"], ["n", "new"]], ids=["a value", "a counter"])
def test_what_a_load_fills_into_the_ships_row_between_two_edits_is_the_ancestor(additive):
    plan = wider(additive, default="0")
    scenario = ConflictScenario(plan, (1, 0, 0, 0, 0), (1, 0, 0, 0, 5), (1, 0, 2, 0, 5)).ship_writes(
        (1, 0, 0, 0, 0), (1, 1, 0, 0, 0)
    )
    scenario.ship_writes((1, 1, 0, 0, 5), (1, 1, 0, 0, 7), seen=1)
    assert scenario.ruling(unfilled=["new"]) == (1, 1, 2, 0, 7)


@pytest.mark.parametrize(
    ("additive", "ship", "shore", "filled", "outcome"),
    [
        (["n"], [5, 7], [5], True, 7),
        (["n"], [5], [5, 7], True, 7),
        (["n"], [5], [5, 7], False, "Both ends changed new"),
        (["n"], [5], [6], True, "Both ends changed new"),
        (["n"], [5, 6, 7], [6], True, "not known"),
        (["n", "new"], [5], [5], True, "not known"),
        (["n", "new"], [5], [5], False, 10),
        (["n", "new"], [5], [6], True, 11),
    ],
    ids=[
        *("the ship goes on", "the shore goes on", "the shore has written the same", "the shore had its own entry"),
        *("a value that the ship may have had", "a counter", "two equal additions", "two entries in a counter"),
    ],
)
def test_what_a_load_fills_into_the_shores_row_is_no_change_of_the_shore(additive, ship, shore, filled, outcome):
    """If `filled`, the shore's first value has come with no command."""
    scenario = ConflictScenario(
        wider(additive, "manual", default="0"), (1, 0, 0, 0, 0), *((1, 0, 2, 0, new) for new in (0, *shore))
    )
    ruling = scenario.ship_writes(*((1, 0, 0, 0, new) for new in (0, *ship))).ruling(["new"], from_ship=[2] * filled)
    assert outcome in ruling if isinstance(outcome, str) else ruling == (1, 0, 2, 0, outcome)


@pytest.mark.parametrize(
    ("settings", "shore", "outcome"),
    [({"default": "7"}, 7, (1, 1, 2, 1, 1)), ({}, None, (1, 1, 2, 1, 1)), ({"nullable": False}, 5, "not known")],
    ids=["a default", "NULL", "a default that was dropped"],
)
def test_edits_under_two_versions_are_one_conflict(settings, shore, outcome):
    old, new = version(), wider(**settings)
    scenario = ConflictScenario(new, (1, 0, 2, 0, shore)).ship_writes((1, 0, 0, 0), (1, 1, 0, 0), plan=old)
    ruling = scenario.ship_writes((1, 1, 0, 0, 1), (1, 1, 0, 1, 1)).ruling(history=[VersionedRow(old, (1, 0, 0, 0))])
    assert ruling == outcome or outcome in ruling


def test_an_edit_of_a_column_is_merged_after_the_column_is_renamed():
    renamed = (STOCK.columns[0], column("int", "c", former_names=("a",)), *STOCK.columns[2:])
    old, new = version(), version(2, Table(STOCK.name, renamed, STOCK.key))
    scenario = ConflictScenario(new, (1, 0, 2, 0)).ship_writes((1, 0, 0, 0), (1, 1, 0, 0), plan=old)
    assert scenario.ruling(history=[VersionedRow(old, (1, 0, 0, 0))]) == (1, 1, 2, 0)


@pytest.mark.parametrize(
    ("definition", "values", "total"),
    [
        ("bigint", (2**62, 2**62 + 1, 2**62 + 2), 2**62 + 3),
        ("decimal(65,30)", ("0.1", "0.1" + "0" * 28 + "1", "9" * 35), "9" * 35 + "." + "0" * 29 + "1"),
        ("decimal(5,2)", ("1", "0.5", "0.5"), "0"),
        ("double", (0.1, 0.2, 0.3), 0.4),
    ],
)
def test_differences_are_added_exactly(definition, values, total):
    assert add_differences(column(definition), *values) == total


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        *((name, True) for name in ("qty", "QTY", "running_hours", "TotalDue", "min quantity", "当前库存", "stock2")),
        *((name, False) for name in ("account", "discount", "country", "stock_id", "stockID", "subtotals")),
    ],
)
def test_a_counter_is_known_by_a_whole_word_of_its_name(name, counts):
    assert may_be_counter(STOCK, column("int", name), PATTERNS) == counts
    assert not may_be_counter(STOCK, column("varchar(9)", name), PATTERNS)


@pytest.mark.parametrize(
    ("conflict", "complaint"),
    [
        ({"additive": ["m"]}, "does not list it"),
        ({"additive": ["id"]}, "part of the primary key"),
        ({"additive": ["t"]}, "Name a plain number"),
        ({"additive": ["n"], "absolute": ["N"]}, "already under additive"),
        ({"additive": ["n"], "together": [["n", "t"]]}, "already under additive"),
        ({"together": [["n"]]}, "at least two"),
        ({"absolute": ["n"], "together": [["n", "t"]]}, None),
    ],
)
def test_merge_settings_that_cannot_hold_are_refused(conflict, complaint):
    two_way = rule(**BOTH | {"columns": ["id", "n", "t"], "conflict": {"strategy": "manual"} | conflict})
    flaws = [message for _, message in setting_flaws(two_way, table(id="int", n="int", t="char(1)"))]
    assert [complaint in flaw for flaw in flaws] == [True] * bool(complaint)


def test_a_one_way_rule_merges_nothing():
    one_way = rule(columns=["id", "n"], conflict={"strategy": "shore_wins", "additive": "n"})
    assert ["Remove additive" in message for _, message in setting_flaws(one_way, STOCK)] == [True]


@pytest.mark.parametrize("first_on", [(1, 0, 0, 10), None])
@pytest.mark.parametrize("second_on", [(1, 0, 0, 10), None])
def test_an_edit_that_a_cascade_has_removed_is_shown_to_a_person_beside_the_next_one(first_on, second_on):
    scenario = ConflictScenario(version(), (1, 0, 0, 10), None, (1, 0, 0, 10))
    scenario.ship_writes(first_on, (1, 7, 0, 10)).ship_writes(second_on, (1, 0, 8, 10), seen=2)
    assert "not made on its earlier one" in scenario.ruling()
    assert scenario.earlier_rows == ((1, 7, 0, 10),)

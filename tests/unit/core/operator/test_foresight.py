"""The shore foresees the refusals that do not depend on a ship's own table, and no others."""

import itertools

import pytest

from hawser.core.operator import foresight
from hawser.core.operator.foresight import EnrolledShip
from hawser.core.rules.checks import check_on_ship
from hawser.core.rules.plan import Assignment
from hawser.core.rules.versions import CandidateVersion
from tests.unit.samples import BOTH, JOB, rule, table

TYPES = ["bigint", "decimal(5,2)", "varchar(3)", "date", "datetime", "timestamp", "time", "json", "enum(a,b)"]
VALUES = ["7", "ship-1", "1.5", "a", "2026-03-31", "2026-03-31 08:00:00", "08:00:00", None]


def foreseen(candidate, ship):
    return foresight.refusals_by_every_ship(candidate) or foresight.attribute_flaws(candidate, ship)


@pytest.mark.parametrize("way", [{"direction": "up"}, {"direction": "down"}, BOTH])
def test_the_shore_foresees_exactly_what_a_ship_with_the_same_table_refuses(way):
    refusals = 0
    for kind, value in itertools.product(TYPES, VALUES):
        on_shore = table(id="int", vessel=kind)
        ship = EnrolledShip("ship-1", {"v": value} if value else {}, 5)
        uses = [{"filter": {"vessel": text}} for text in ("$node.v", "$node.id", value or "$$")]
        uses += [{"business_time": "vessel"}, {"columns": ["id", {"shore": "vessel", "value": "$node.v"}]}]
        for settings in uses:
            version = rule(**{"columns": ["id", "vessel"]} | way | settings)
            assignment = Assignment(id=1, version=1, rule=version, target=on_shore, bindings=ship.bindings)
            refused = bool(check_on_ship(assignment, on_shore, ship.id))
            assert bool(foreseen(CandidateVersion(version, on_shore), ship)) == refused, (kind, value, settings)
            refusals += refused
    assert 100 < refusals < 300


def test_nothing_is_foreseen_of_a_column_whose_type_only_the_ship_knows():
    mapped = {"ship": "state", "shore": "hours", "transform": {"map": {"o": "1"}}}
    columns = ["id", "due", mapped]
    version = rule(columns=columns, filter={"state": "o", "pay": "$node.id", "due": "2026-03-31T08:00+08:00"})
    assert foreseen(CandidateVersion(version, JOB), EnrolledShip("ship-1", {}, 5)) == []
    version = rule(columns=["id", mapped | {"transform": {"map": {"o": "open"}}}])
    assert 'its map gives "open"' in foresight.refusals_by_every_ship(CandidateVersion(version, JOB))[0].message


def test_a_flaw_on_a_thousand_ships_takes_four_lines():
    candidate = CandidateVersion(rule(filter={"hours": "$node.v"}), JOB)
    ships = [EnrolledShip(f"s{at}", {}, 5) for at in range(1000)]
    flaws = {ship.id: foresight.attribute_flaws(candidate, ship) for ship in ships}
    first, _, _, rest = foresight.summarise(candidate.rule, flaws, warning=False)
    assert ("hawser nodes set s0 --attr v=VALUE" in first.message, "997 more ships: s3," in rest.message) == (
        True,
        True,
    )


def test_ships_with_an_older_client_are_named_in_a_warning():
    ships = [EnrolledShip("old", {}, 1), EnrolledShip("new", {}, 5), EnrolledShip("unheard", {}, None)]
    (warning,) = foresight.old_client_warnings(rule(keys="interleaved"), ships)
    assert (warning.warning, "newer client on old, for keys" in warning.message) == (True, True)
    assert foresight.old_client_warnings(rule(), ships) == []

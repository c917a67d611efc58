"""`apply` warns of a rule that gives one ship's rows to all, and of no other."""

from dataclasses import replace

import pytest

from hawser.core.operator.ownership import sharing_warnings
from hawser.core.rows.schema import ForeignKey, TableName
from hawser.core.rules.versions import CandidateVersion
from tests.unit.samples import BOTH, column, rule, table

OWN = {"hull": "$node.hull"}


def refers(child, name, parent):
    return ForeignKey(TableName("fleet", child), (name,), TableName("fleet", parent), ("id",))


def warning(shore_table, others=(), keys=(), **settings):
    names = [each.name for each in shore_table.columns]
    version = rule(**{"table": str(shore_table.name), "direction": "down", "columns": names} | settings)
    return " ".join(found.message for found in sharing_warnings([CandidateVersion(version, shore_table)], others, keys))


@pytest.mark.parametrize(
    ("settings", "warns"),
    [
        ({}, True),
        ({"nodes": ["a", "b"]}, True),
        ({"filter": {"n": 1}}, True),
        ({"filter": {"vessel_id": {"ne": "$node.v"}}}, True),
        ({"filter": {"not": {"vessel_id": "$node.v"}}}, True),
        ({"filter": {"any": [{"vessel_id": "$node.v"}, {"n": 1}]}}, True),
        ({"filter": {"any": [{"vessel_id": "$node.v"}, {"vessel_id": {"is_null": True}}]}}, False),
        ({"filter": {"vessel_id": "$node.v", "n": 1}}, False),
        ({"columns": ["id", {"shore": "vessel_id", "value": "$node.v"}]}, False),
        ({"nodes": ["a"]}, False),
        ({"direction": "up"}, False),
    ],
)
def test_a_table_with_a_ships_column_needs_a_filter_that_selects_by_ship(settings, warns):
    assert bool(warning(table(id="int", vessel_id="int", n="int"), **settings)) == warns


def test_a_catalogue_is_for_all_unless_the_ships_write_to_it():
    part = table("part", id="int", shipping_cost="int", relationship_id="int")
    assert warning(part, keys=[refers("stock", "part_id", "part"), refers("stock", "vessel_id", "vessel")]) == ""
    assert "what one ship writes" in warning(part, **BOTH)
    assert 'under rule "jobs"' in warning(part, [rule(table="fleet.part")], name="parts")


def test_other_rules_and_foreign_keys_show_whose_rows_a_table_has():
    others = [rule(name="pumps", table="fleet.pump", columns=["id", "hull"], filter=OWN)]
    keys = [refers("pump", "hull", "unit"), refers("job", "pump_id", "pump"), refers("line", "job_id", "job")]
    assert 'column "hull"' in warning(table("log", id="int", hull="int"), others)
    assert "one ship" in warning(table("unit", id="int"), others, keys)
    line = table("line", id="int", job_id="int")
    assert warning(line, others, keys) == ""
    line = replace(line, columns=(line["id"], column("int", "job_id", nullable=False)))
    assert "row of fleet.job" in warning(line, others, keys)


def test_the_advice_names_what_the_table_itself_has():
    keys = [refers("pump", "ship_no", "vessel"), refers("job", "pump_id", "pump")]
    pumps = rule(name="pumps", table="fleet.pump")
    job = replace(table("job"), columns=(column("int", "id"), column("int", "pump_id", nullable=False)))
    assert warning(table("vessel", id="int"), keys=keys).endswith("a filter such as {id: $node.ship_no}.")
    assert warning(table("pump", id="int", ship_no="int"), keys=keys).endswith("{ship_no: $node.ship_no}.")
    assert warning(table("log", id="int", imo="int")).endswith("{imo: $node.imo}.")
    assert warning(job, [pumps], keys).endswith("add follows: {column: pump_id, rule: pumps}.")

"""The checks refuse mappings that could harm a value, filters that could share a row, and keys that could collide."""

import pytest

from hawser.core.rows.schema import Column, Table, TableName
from hawser.core.rules.checks import check_on_shore
from hawser.core.rules.filters import parse_filter
from hawser.core.rules.overlap import could_overlap
from hawser.core.rules.rules import Rule, Transform
from hawser.core.rules.transforms import converter


def column(type, length=0, scale=0, **more):
    text = {"charset": "utf8mb4", "charset_width": 4} if type.endswith(("char", "text")) else {}
    return Column("c", type, length, scale, **text | more)


@pytest.mark.parametrize(
    ("narrow", "wide"),
    [
        (column("int"), column("bigint")),
        (column("int", unsigned=True), column("bigint")),
        (column("int"), column("decimal", 12, 2)),
        (column("bit", 7), column("bit", 8)),
        (column("decimal", 5, 2), column("decimal", 6, 2)),
        (column("decimal", 5, 2), column("decimal", 6, 3)),
        (column("decimal", 5, 2, unsigned=True), column("decimal", 5, 2)),
        (column("float"), column("double")),
        (column("double", 10, 2), column("double")),
        (column("date"), column("datetime")),
        (column("timestamp"), column("datetime")),
        (column("datetime", scale=3), column("datetime", scale=6)),
        (column("time"), column("time", scale=1)),
        (column("varchar", 8), column("varchar", 9)),
        (column("char", 8), column("varchar", 8)),
        (column("varchar", 63), column("tinytext", 255)),
        (column("text", 65535), column("mediumtext", 2**24 - 1)),
        (column("varchar", 8, charset="utf8mb3"), column("varchar", 8)),
        (column("varchar", 8, charset="gbk"), column("varchar", 8, charset="utf8mb3")),
        (column("binary", 4), column("varbinary", 4)),
        (column("enum", labels=("a",)), column("enum", labels=("b", "a"))),
        (column("enum", labels=("abc",)), column("char", 3)),
        (column("point"), column("geometry")),
    ],
    ids=str,
)
def test_a_column_fits_a_wider_one_and_not_the_reverse(narrow, wide):
    converter(narrow, wide, None)
    with pytest.raises(ValueError, match="Change the shore's column"):
        converter(wide, narrow, None)


@pytest.mark.parametrize(
    ("source", "target", "transform", "message"),
    [
        (column("int"), column("int", unsigned=True), {}, "overflow"),
        (column("varchar", 64), column("tinytext", 255), {}, "truncated"),
        (column("binary", 4), column("binary", 5), {}, "padded"),
        (column("bigint"), column("double"), {}, "another type"),
        (column("int"), column("int"), {"trim": True}, "does not apply"),
        (column("int"), column("char", 2), {"map": {"1": "long"}}, "does not fit"),
        (column("int"), column("char", 2), {"map": {"one": "a"}}, "not a whole number"),
        (column("date"), column("char", 9), {"date_format": {"to": "%Y-%m-%d"}}, "truncated"),
        (column("date"), column("char", 99), {"date_format": {"to": "%B"}}, "may use only"),
        (column("char", 20), column("datetime"), {"date_format": {"from": "%Y-%m-%d %H:%m"}}, "%m twice"),
        (column("char", 20), column("date"), {"date_format": {"from": "%Y%m%d %H"}}, "another type"),
        (column("timestamp"), column("datetime"), {"timezone": {"from": "Asia/Tokyo", "to": "UTC"}}, "always in UTC"),
    ],
)
def test_an_unsafe_mapping_is_refused(source, target, transform, message):
    with pytest.raises(ValueError, match=message):
        converter(source, target, Transform.model_validate(transform))


@pytest.mark.parametrize(
    ("one", "other", "overlap"),
    [
        ({}, {"s": "a"}, True),
        ({"s": "a"}, {"n": "1"}, True),
        ({"s": "a"}, {"s": "b"}, False),
        ({"s": "ete"}, {"S": "ÉTÉ "}, True),
        ({"s": ["a", "b"]}, {"s": ["b", "c"]}, True),
        ({"s": ["a", "b"]}, {"not": {"s": ["a", "b"]}}, False),
        ({"s": "a"}, {"s": {"is_null": "true"}}, False),
        ({"s": {"lt": "10"}}, {"s": {"ge": "9"}}, True),
        ({"n": {"lt": "9"}}, {"n": {"ge": "10"}}, False),
        ({"n": {"lt": "10"}}, {"n": {"ge": "9"}}, True),
        ({"n": {"le": "10"}}, {"n": {"ge": "10"}}, True),
        ({"n": {"lt": "10"}}, {"n": {"ge": "010"}}, False),
        ({"s": "$node.id"}, {"s": "ship-1"}, True),
        ({"s": "$node.id"}, {"s": {"ne": "$node.id"}}, False),
        ({"any": [{"s": "a"}, {"n": "1"}]}, {"s": "b"}, True),
        ({"any": [{"s": "a"}, {"n": "1"}]}, {"s": "b", "n": "2"}, False),
        ({"s": [f"a{n}" for n in range(300)]}, {"s": [f"b{n}" for n in range(300)]}, False),
        ({"s": [f"a{n}" for n in range(300)]}, {"s": [f"a{n}" for n in range(299, 600)]}, True),
        ({"all": [{"any": {f"a{n}": "1", f"b{n}": "1"}} for n in range(40)]}, {}, True),
    ],
)
def test_two_filters_overlap_unless_they_provably_exclude_each_other(one, other, overlap):
    find = {"s": column("varchar", 9), "n": column("int")}.get
    for pair in ((one, other), (other, one)):
        assert could_overlap(*map(parse_filter, pair), find) is overlap


@pytest.mark.parametrize(
    ("settings", "refused"),
    [
        ({}, True),
        ({"nodes": ["a", "b"]}, True),
        ({"nodes": ["a"]}, False),
        ({"nodes": ["a"], "direction": "both"}, True),
        ({"keys": " Interleaved"}, False),
        ({"keys_kept_apart": "offsets"}, False),
        ({"filter": {"v": "$node.id"}}, False),
        ({"filter": {"any": {"v": "$node.id", "id": "1"}}}, True),
        ({"columns": ["id", {"shore": "v", "value": "$node.id"}]}, False),
        ({"columns": ["id", {"shore": "v", "value": "all"}]}, True),
    ],
)
def test_an_auto_increment_key_needs_something_that_keeps_sites_apart(settings, refused):
    table = Table(TableName("d", "t"), (Column("id", "int", auto_increment=True), Column("v", "char", 9)), ("id", "v"))
    base = {"name": "r", "table": "d.t", "direction": "up", "priority": "low", "columns": ["id", "v"]}
    problems = check_on_shore(Rule.model_validate(base | settings), table)
    assert any("AUTO_INCREMENT" in problem.message for problem in problems) is refused

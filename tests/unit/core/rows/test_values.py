"""A value has one canonical form, whether it came from a rule, a binlog or a SELECT."""

from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hawser.core.rows.fit import value_misfit
from hawser.core.rows.values import decimal_value, digest, key_text, label_value, parse_value
from tests.unit.samples import column


@pytest.mark.parametrize(
    ("text", "definition", "value"),
    [
        ("007", "int", 7),
        ("007", "varchar(3)", "007"),
        ("True", "tinyint", 1),
        ("1.50", "decimal(4,2)", "1.5"),
        ("1e3", "decimal(6,2)", "1000"),
        ("0.1", "float", 13421773 / 2**27),
        ("0.1", "double", 0.1),
        ("0xA1B2", "varbinary(4)", b"\xa1\xb2"),
        ("0xA1", "binary(3)", b"\xa1\0\0"),
        ("ab  ", "char(4)", "ab"),
        ("ab  ", "varchar(4)", "ab  "),
        ("2026-03-31T08:00:00.5", "datetime(3)", "2026-03-31 08:00:00.500000"),
        ("2026-03-31 02:00:00+08:00", "timestamp", "2026-03-30 18:00:00"),
        ("-0:30", "time", "-00:30:00"),
        ("b,a", "set(b,a)", "a,b"),
    ],
)
def test_a_rules_value_is_read_as_the_type_of_its_column(text, definition, value):
    assert repr(parse_value(text, column(definition))) == repr(value)


@pytest.mark.parametrize(
    ("text", "definition", "message"),
    [
        ("1.5", "int", "not a whole number"),
        ("NaN", "double", "not a number"),
        ("1e39", "float", "too large"),
        ("2026-02-30", "date", "not a date"),
        ("2026-03-31 08:00", "date", "time of day"),
        ("2026-03-31 08:00+08:00", "datetime", "time zone"),
        ("12:60", "time", "not a time"),
        ("{}", "json", "cannot stand for a JSON"),
    ],
)
def test_a_value_that_mysql_would_coerce_is_refused(text, definition, message):
    with pytest.raises(ValueError, match=message):
        parse_value(text, column(definition))


@pytest.mark.parametrize(
    ("definition", "fits", "does_not"),
    [
        ("tinyint", "-128", "-129"),
        ("mediumint", "8388607", "8388608"),
        ("bigint unsigned", "18446744073709551615", "18446744073709551616"),
        ("int unsigned", "0", "-1"),
        ("bit(3)", "7", "8"),
        ("year", "2155", "2156"),
        ("year", "1901", "1900"),
        ("decimal(5,2)", "-999.99", "1000"),
        ("decimal(5,2)", "1.230", "1.234"),
        ("decimal(5,2) unsigned", "0", "-0.01"),
        ("double unsigned", "0", "-1"),
        ("datetime(3)", "2026-01-01 00:00:00.123", "2026-01-01 00:00:00.1234"),
        ("varchar(2)", "船岸", "船与岸"),
        ("varbinary(3)", "船", "船a"),
        ("enum(open,done)", "done", "lost"),
        ("set(a,b)", "b,a", "a,c"),
    ],
)
def test_a_fixed_value_fits_up_to_the_limit_of_mysqls_type(definition, fits, does_not):
    assert value_misfit(fits, column(definition)) is None
    assert value_misfit(does_not, column(definition)) == f"does not fit {column(definition)}"


@settings(derandomize=True, deadline=None)
@given(st.decimals(-(10**9), 10**9, places=4), st.integers(0, 3), st.integers(0, 3))
def test_a_decimal_has_one_spelling_however_mysql_pads_it(number, leading, trailing):
    sign, digits = "-" * (number < 0), f"{abs(number):f}"
    spelled = decimal_value(f"{sign}{'0' * leading}{digits}{'0' * trailing}")
    assert spelled == f"{(number + 0).normalize():f}"
    assert Decimal(spelled) == number


def test_a_label_that_mysqls_catalog_cannot_print_is_sent_as_its_number():
    assert [label_value(column("enum(a,?,c)"), number) for number in (1, 2, 3, 0)] == ["a", 2, "c", 0]
    assert [label_value(column("set(z,a,?)"), bits) for bits in (0b000, 0b011, 0b101)] == ["", "a,z", 0b101]


def test_rows_that_only_look_alike_have_different_baselines():
    rows = [(None,), ("",), (b"",), (0,), (0.0,), (-0.0,), ("0",), ("a",), ("A",), ("a ",), ("a", "b"), ("ab", "")]
    assert len({digest(row) for row in rows}) == len(rows)


def test_the_spelling_of_a_json_document_does_not_affect_the_baseline():
    one, same, other = (digest((text,), [0]) for text in ('{"a": 1, "b": [2, 3]}', '{"b":[2,3],"a":1}', '{"a":1}'))
    assert one == same != other


def test_a_key_is_written_so_that_its_parts_stay_apart():
    keys = [("ship-1", 42), ("ship-1,42",), (b"\xa1\xb2",), ('6" pipe',)]
    assert list(map(key_text, keys)) == ["ship-1,42", '"ship-1,42"', "0xA1B2", '"6"" pipe"']

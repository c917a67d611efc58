"""Sizes, rates and durations as people type and read them."""

import pytest

from hawser.core.base.units import format_size, format_wait, parse_rate, parse_seconds, parse_size


@pytest.mark.parametrize(
    ("parse", "readings"),
    [
        (parse_size, {"512": 512, "2MB": 2_000_000, "2MiB": 2_097_152, " 1.5 gib ": 1_610_612_736}),
        (parse_rate, {"128KiB/s": 131_072, "64kB/s": 64_000, "OFF": None}),
        (parse_seconds, {"0": 0, "600ms": 0.6, "30min": 1800, "1.5h": 5400, "7d": 604_800}),
    ],
)
def test_a_quantity_is_read_in_its_unit(parse, readings):
    assert {text: parse(text) for text in readings} == readings


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (parse_size, "-1MiB", "not a size"),
        (parse_rate, "512kb/s", "bits or bytes"),
        (parse_rate, "128KiB", "not a rate"),
        (parse_rate, "0KiB/s", "not a rate"),
        (parse_seconds, "30", "not a duration"),
        (parse_seconds, "6m", "not a duration"),
    ],
)
def test_a_quantity_that_could_be_misread_is_refused(parse, text, message):
    with pytest.raises(ValueError, match=message):
        parse(text)


def test_a_size_that_is_shown_can_be_typed_back_to_within_its_rounding():
    for size in (3**power for power in range(30)):
        assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)


def test_a_wait_of_hours_keeps_its_minutes():
    assert list(map(format_wait, (45, 600, 3 * 3600 + 12 * 60, 3 * 86400))) == [
        "45 s",
        "10 min",
        "3 h 12 min",
        "3 days",
    ]


@pytest.mark.parametrize("text", ["128KiB/s", "128 kib/s", " 128 KIB / S", "0.125MiB/s", "131072 B/s"])
def test_a_rate_is_read_in_any_spelling(text):
    assert parse_rate(text) == 128 << 10


@pytest.mark.parametrize("text", ["128", "128kb/s", "128 kbit/s", "128kbps", "0KiB/s", "-1KiB/s", "fast"])
def test_a_rate_that_is_unclear_is_refused(text):
    with pytest.raises(ValueError, match="128KiB/s"):
        parse_rate(text)


def test_a_duration_needs_a_unit_unless_it_is_zero():
    assert [parse_seconds(text) for text in ("600ms", "2 S", "0")] == [0.6, 2, 0]
    with pytest.raises(ValueError, match="600ms"):
        parse_seconds("600")

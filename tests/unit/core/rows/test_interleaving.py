"""The room that the step leaves in a column, and the SQL that gives a site its offset."""

import pytest

from hawser.core.operator.site_keys import SiteKeys
from hawser.core.rows.interleaving import STEP, KeyShare, is_running_out, is_too_small, keys_left, next_multiple
from hawser.core.rows.schema import Column


@pytest.mark.parametrize(
    ("kind", "unsigned", "room", "too_small"),
    [
        ("tinyint", True, 0, True),
        ("mediumint", True, 8_388, True),
        ("int", False, 1_073_741, False),
        ("int", True, 2_147_483, False),
    ],
)
def test_a_column_has_room_for_its_range_divided_by_the_step(kind, unsigned, room, too_small):
    column = Column("id", kind, unsigned=unsigned)
    assert (keys_left(column), is_too_small(column), is_running_out(column, 1)) == (room, too_small, too_small)


def test_a_column_is_running_out_from_half_of_its_range():
    column = Column("id", "int")
    assert [is_running_out(column, counter) for counter in (2**30 - 1, 2**30, 2**31)] == [False, True, True]
    assert keys_left(column, 2**31) == 0


def test_no_site_has_the_multiples_of_the_step():
    assert [next_multiple(key) for key in (-5, 0, STEP - 1, STEP)] == [STEP, STEP, STEP, 2 * STEP]
    assert [KeyShare(offset=offset).is_available for offset in (1001, STEP - 1, STEP)] == [True, True, False]


def test_a_tables_name_cannot_end_a_comment_of_the_sql():
    *comments, statement = SiteKeys.of("ship-1", KeyShare(offset=2), {"a\r\nDROP TABLE b;": 5}).sql.splitlines()
    assert all(line.startswith("-- ") for line in comments)
    assert statement == "SET PERSIST auto_increment_increment = 2000, auto_increment_offset = 2;"

"""Intake gives each following row the scope that a join would have given it at its commit, however far it lags."""

import random
from contextlib import suppress
from itertools import groupby

import pytest

from hawser.core.base.errors import HawserError
from hawser.site.capture.following import carrying, history
from hawser.site.mysql.connection import MySQLError
from tests.unit.core.rules.family import family, stored
from tests.unit.site.following.shore import (
    OPEN,
    PARENTS,
    SHIPS,
    ModelShore,
    RecordingIntake,
    as_sent,
    delete_with_cascade,
    has,
    rows_of,
)

KEY_COUNTS = {"unit": 4, "job": 7, "step": 14}


class FailedCommitError(Exception):
    pass


def write_at_random(shore, chance, cascades):
    """Makes one write that the foreign keys allow. There are few keys, so a deleted row's key is soon used again."""
    name = chance.choice(list(KEY_COUNTS))
    key = chance.randrange(1, KEY_COUNTS[name] + 1)
    values = {"note": len(shore.records)}
    if name == "unit":
        values["vessel"] = chance.choice([*SHIPS, None])
    else:
        values[PARENTS[name]] = chance.choice([*shore.rows[PARENTS[name]], None])
    if name == "job":
        values["state"] = chance.choice([OPEN, OPEN, OPEN, 0])
    if key not in shore.rows[name]:
        shore.write(name, key, values)
    elif chance.random() < 0.8:
        shore.write(name, key, dict(chance.sample(sorted(values.items()), chance.randint(1, 2))))
    elif cascades or not children_of(shore.rows, name, key):
        shore.write(name, key)


def children_of(rows, name, key):
    return [
        row for child, parent in PARENTS.items() if parent == name for row in rows[child].values() if row[name] == key
    ]


async def run_at_random(seed, monkeypatch, cascades):
    """Writes while intake reads, fails and restarts. Its steps and its index are small, so moves span steps."""
    chance, shore = random.Random(seed), ModelShore()
    monkeypatch.setattr(carrying, "WHOLE_TRANSACTION_CHANGES", chance.choice([1, 3, 1000]))
    monkeypatch.setattr(carrying, "_MOVES_AT_ONCE", chance.choice([1, 200]))
    monkeypatch.setattr(history, "_MIN_RECORDS_KEPT", chance.choice([0, 10_000]))
    intake = RecordingIntake(shore)

    def write(count):
        for _ in range(count):
            write_at_random(shore, chance, cascades)

    def fail_sometimes():
        if chance.random() < 0.1:
            raise FailedCommitError

    shore.meanwhile, intake.before_commit = lambda sql: write(chance.random() < 0.05), fail_sometimes
    for _ in range(12):
        write(chance.choice([1, 4, 25]))
        with suppress(FailedCommitError):
            await intake.read(chance.choice([1, 5, 40]))
        if chance.random() < 0.2:
            await intake.aclose()
    shore.meanwhile, intake.before_commit = lambda sql: None, lambda: None
    await intake.catch_up()
    return shore, intake.events


@pytest.mark.parametrize("seed", range(20))
async def test_after_each_write_a_ship_has_what_a_join_gives_and_no_foreign_key_was_broken(seed, monkeypatch):
    shore, events = await run_at_random(seed, monkeypatch, cascades=False)
    assert [event for event in events if event.partial] == []
    assert [event.position.offset for event in events if not event.is_carried] == list(shore.rows_after)
    for ship in SHIPS:
        on_board = {name: {} for name in shore.rows}
        for offset, own in groupby(events, lambda event: event.position.offset):
            for event in own:
                apply_strictly(on_board, event.table.table, *as_sent(event, ship))
            assert on_board == rows_of(shore.rows_after[offset], ship)


def apply_strictly(rows, name, before, after):
    """Applies a change as a ship with restricting foreign keys would, and asserts that it finds no conflict."""
    if row := before or after:
        assert rows[name].pop(row["id"], None) == before
    if after:
        assert name == "unit" or after[PARENTS[name]] in rows[PARENTS[name]]
        rows[name][after["id"]] = after
    elif before:
        assert children_of(rows, name, before["id"]) == []


@pytest.mark.parametrize("seed", range(20))
async def test_with_cascades_no_ship_gets_a_row_outside_its_scope_and_each_ends_with_its_own(seed, monkeypatch):
    """The past lacks what a cascade has deleted since, so a ship may miss such a row, or keep it for a while."""
    shore, events = await run_at_random(seed, monkeypatch, cascades=True)
    assert [event for event in events if event.partial and event.is_carried] == []
    caught_up = {(event.table.table, (event.before or event.after)["id"]) for event in events if event.partial}
    for ship in SHIPS:
        on_board = {name: {} for name in shore.rows}
        for event in (event for event in events if not event.partial):
            name, (before, after) = event.table.table, as_sent(event, ship)
            if after:
                then = shore.rows_after[event.position.offset]
                assert has(then, ship, name, after) and then[name][after["id"]] == after
                on_board[name][after["id"]] = after
            elif before and before["id"] in on_board[name]:
                delete_with_cascade(on_board, name, before["id"])
        for name, own in rows_of(shore.rows, ship).items():
            differing = {key for key in own.keys() | on_board[name].keys() if own.get(key) != on_board[name].get(key)}
            assert {(name, key) for key in differing} <= caught_up


@pytest.fixture
def shore():
    """Returns a shore on which ship 1 has a unit with a job and a step."""
    made = ModelShore()
    made.write("unit", 1, {"vessel": 1})
    made.write("job", 1, {"unit": 1, "state": OPEN})
    made.write("step", 1, {"job": 1})
    return made


@pytest.fixture
async def intake(shore):
    """Returns an intake that has read those rows."""
    made = RecordingIntake(shore)
    await made.catch_up()
    made.events.clear()
    return made


def receivers(events):
    """Returns the table, the key and the ship of each row that is sent. A row that is left to a catch-up is not."""
    sent = ((event, ship) for event in events if not event.partial for ship in SHIPS if as_sent(event, ship)[1])
    return [(event.table.table, event.after["id"], ship) for event, ship in sent]


async def test_a_write_reads_one_row_for_each_level_however_large_the_tables_are(shore, intake):
    shore.rows["step"] |= {key: {"id": key, "job": 1, "note": 0} for key in range(2, 500)}
    shore.rows_read = 0
    shore.write("step", 1, {"note": 1})
    shore.write("unit", 1, {"note": 1})
    await intake.catch_up()
    assert (receivers(intake.events), shore.rows_read) == ([("step", 1, 1), ("unit", 1, 1)], 2)


async def test_a_large_move_takes_steps_of_a_bounded_size(shore, intake, monkeypatch):
    monkeypatch.setattr(carrying, "WHOLE_TRANSACTION_CHANGES", 50)
    shore.rows["step"] |= {key: {"id": key, "job": 1, "note": 0} for key in range(2, 301)}
    shore.write("unit", 1, {"vessel": 2})
    await intake.catch_up()
    assert sorted(receivers(intake.events)) == [
        ("job", 1, 2),
        *(("step", key, 2) for key in range(1, 301)),
        ("unit", 1, 2),
    ]
    assert (max(intake.step_sizes), intake.cursor.unfinished_move) == (50, None)


async def test_a_move_that_was_not_logged_whole_leaves_its_table_and_those_below_to_a_healing(shore, intake):
    shore.write("unit", 1, {"vessel": 2}, partial=True)
    await intake.catch_up()
    assert receivers(intake.events) == []
    assert [event.table.table for event in intake.events if event.is_carried] == ["unit", "job", "step"]


async def test_children_that_are_imported_before_their_parent_go_to_its_ship_with_it(shore, intake):
    shore.write("step", 2, {"job": 2}, unchecked=True)
    await intake.catch_up()
    assert receivers(intake.events) == []
    shore.write("job", 2, {"unit": 1, "state": OPEN}, unchecked=True)
    await intake.catch_up()
    assert receivers(intake.events) == [("job", 2, 1), ("step", 2, 1)]


async def test_a_parent_that_is_replaced_in_one_statement_moves_the_children_that_its_delete_has_left(shore, intake):
    shore.write("unit", 1, unchecked=True, statement=4)
    shore.write("unit", 1, {"vessel": 2}, unchecked=True, statement=4)
    await intake.catch_up()
    assert receivers(intake.events) == [("unit", 1, 2), ("job", 1, 2), ("step", 1, 2)]
    assert [event.table.table for event in intake.events if as_sent(event, 1)[0]] == ["unit", "step", "job"]


@pytest.mark.parametrize("ship", [1, 2])
async def test_an_import_under_a_deleted_parents_key_gives_that_parents_ship_only_the_deletes(shore, intake, ship):
    for name, key, values in (
        ("unit", 1, None),
        ("step", 1, None),
        ("job", 2, {"unit": 1, "state": OPEN}),
        ("job", 2, {"note": 1}),
        ("step", 2, {"job": 1}),
        ("unit", 1, {"vessel": ship}),
    ):
        shore.write(name, key, values, unchecked=True, statement=len(shore.records))
    await intake.catch_up()
    assert receivers(intake.events) == [("unit", 1, ship)]
    whole = [event for event in intake.events if not event.partial]
    assert [event.table.table for event in whole if as_sent(event, 1)[0]] == ["unit", "step"]
    assert [event.table.table for event in intake.events if event.partial] == ["job", "step"]


async def test_orphans_that_a_ship_may_still_have_are_healed_when_their_key_gets_a_parent_again(shore, intake):
    shore.write("unit", 1, unchecked=True)
    await intake.catch_up()
    shore.write("unit", 2, {"vessel": 2})
    shore.write("unit", 1, {"vessel": 2})
    await intake.catch_up()
    assert receivers(intake.events) == [("unit", 2, 2), ("unit", 1, 2)]
    assert [event.table.table for event in intake.events if event.partial and event.is_carried] == ["job", "step"]


@pytest.mark.parametrize("failing", range(3))
async def test_a_snapshot_whose_later_writes_could_not_be_read_is_not_taken_for_the_past(shore, intake, failing):
    """One of the statements around the snapshot waits too long for a lock, which concerns no table of the rules."""
    shore.write("job", 1, {"note": 1})
    shore.write("step", 2, {"job": 1})
    shore.write("step", 2)
    shore.write("unit", 1, {"vessel": 2})
    statements = iter(range(1000))

    def time_out(sql):
        if next(statements) == failing:
            raise MySQLError("shore", 1205, "Lock wait timeout exceeded")

    shore.meanwhile = time_out
    with pytest.raises(HawserError, match="cannot be read yet"):
        await intake.read(2)
    await intake.catch_up()
    assert receivers(intake.events)[:2] == [("job", 1, 1), ("step", 2, 1)]


async def test_the_index_of_later_writes_has_no_value_of_a_column_that_no_rule_needs(shore, monkeypatch):
    indexes, connect, secret = [], history.sqlite3.connect, 987654321
    monkeypatch.setattr(history.sqlite3, "connect", lambda path: indexes.append(connect(path)) or indexes[-1])
    unlisted = family(
        unit={"columns": ["id", "vessel"]}, job={"columns": ["id", "unit"]}, step={"columns": ["id", "job"]}
    )
    intake = RecordingIntake(shore, stored(unlisted))
    for name in (*shore.rows, *shore.rows):
        shore.write(name, 1, {"note": secret})
    await intake.read(1000)
    images = b"".join(images for (images,) in indexes[0].execute("SELECT images FROM writes"))
    assert (b"vessel" in images, b"%d" % secret in images) == (True, False)
    await intake.aclose()

"""No edit is lost, or attached to another record, because of a foreign key or a cascade."""

import pytest

from tests.integration.conflicts.test_merging import apart
from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE, eventually

TABLES = {
    "x_equipment": "id INT PRIMARY KEY, vessel VARCHAR(9), name VARCHAR(20)",
    "x_order": "id INT PRIMARY KEY, vessel VARCHAR(9), equipment INT, title VARCHAR(20),"
    " FOREIGN KEY (equipment) REFERENCES x_equipment (id)",
    "x_line": "id INT PRIMARY KEY, vessel VARCHAR(9), work INT, note VARCHAR(20),"
    " FOREIGN KEY (work) REFERENCES x_order (id) ON DELETE CASCADE",
    "x_photo": "id INT PRIMARY KEY, vessel VARCHAR(9), line INT, content BLOB,"
    " FOREIGN KEY (line) REFERENCES x_line (id) ON DELETE CASCADE",
}
ROWS = f"""
INSERT INTO x_equipment VALUES (1, '{SHIP}', 'pump'), (2, '{OTHER_SHIP}', 'crane');
INSERT INTO x_order VALUES (1, '{SHIP}', 1, 'service');
INSERT INTO x_line VALUES (1, '{SHIP}', 1, 'seal'), (2, '{SHIP}', 1, 'oil');
INSERT INTO x_photo VALUES (1, '{SHIP}', 2, 'old')"""
MOVE = "BEGIN;" + "".join(f"UPDATE {table} SET vessel = '{OTHER_SHIP}' WHERE id < 3;" for table in TABLES) + "COMMIT"
ENDS = {SHIP: "ship", SHORE: "shore"}


def start(world, conflict="manual", **overrides):
    """The office owns the equipment, and the other tables go both ways."""
    for table, columns in TABLES.items():
        for site in (SHORE, SHIP, OTHER_SHIP):
            world.sql(site, f"CREATE TABLE {table} ({columns})")
    common = {"nodes": [SHIP, OTHER_SHIP], "filter": {"vessel": "$node.id"}}
    both = BOTH | {"conflict": conflict, "allow_cascade": True}
    settings = dict.fromkeys(TABLES, both) | {"x_equipment": {"direction": "down"}} | overrides
    world.publish(*(world.rule(table, **common, **settings[table]) for table in TABLES))
    world.sql(SHORE, ROWS)
    world.wait()


def waiting(world, table):
    return {int(each["key"]): each for each in world.conflicts(rule=table) if not each["closed_at"]}


def column(world, site, table, name):
    return dict(world.sql(site, f"SELECT id, {name} FROM {table}"))


def assert_settled(world):
    world.wait()
    for table in TABLES:
        assert waiting(world, table) == {}
        assert [result for _, result in world.results(rule=table) if "REJECTED" in result] == []
        for ship in (SHIP, OTHER_SHIP):
            own = world.sql(SHORE, f"SELECT * FROM {table} WHERE vessel = %s", [ship])
            assert world.sql(ship, f"SELECT * FROM {table}") == own


@pytest.mark.parametrize(("winner", "loser"), [(SHIP, SHORE), (SHORE, SHIP)])
def test_the_lines_of_two_orders_with_one_key_wait_with_their_parent(world, winner, loser):
    start(world, "shore_wins")
    lines = {SHIP: 10, SHORE: 20}
    create = (
        "INSERT INTO x_order VALUES (7, 'ship-1', 1, '{0}'); INSERT INTO x_line VALUES ({1}, 'ship-1', 7, '{0}')"
    ).format
    apart(world, *((site, create(site, line)) for site, line in lines.items()))
    for site, line in lines.items():
        world.sql(site, f"INSERT INTO x_line VALUES ({line + 1}, 'ship-1', 7, '{site}'), ({line + 2}, 'ship-1', 1, '')")
    world.wait()
    for site, line in lines.items():
        assert world.sql(site, "SELECT id FROM x_line WHERE work = 7") == [(line,), (line + 1,)]
        assert world.sql(site, "SELECT id FROM x_line WHERE work = 1") == [(1,), (2,), (12,), (22,)]
    assert {each["state"] for each in waiting(world, "x_line").values()} == {"DETECTED"}

    world.resolve(waiting(world, "x_order")[7], "--take", ENDS[winner])
    world.wait()
    left = waiting(world, "x_line")
    assert {key: each["state"] for key, each in left.items()} == {lines[loser] + at: "AWAITING_MANUAL" for at in (0, 1)}
    assert all("did not keep" in each["summary"] for each in left.values())
    world.hawser("conflicts", "resolve", "--rule", "x_line", "--take", ENDS[winner], "--reason", "Entered again.")
    world.wait()
    world.sql(SHORE, "INSERT INTO x_line VALUES (30, 'ship-1', 7, 'after')")
    assert_settled(world)
    assert world.sql(SHIP, "SELECT note FROM x_line WHERE work = 7") == [(winner,), (winner,), ("after",)]
    assert world.conflicts("--key", 30, rule="x_line") == []


def test_a_row_with_values_of_both_orders_takes_the_lines_of_neither_unasked(world):
    start(world)
    create = (
        "INSERT INTO x_order VALUES (7, 'ship-1', 1, '{0}'); INSERT INTO x_line VALUES ({1}, 'ship-1', 7, '')".format
    )
    apart(world, (SHIP, create(SHIP, 10)), (SHORE, create(SHORE, 20)))
    world.resolve(waiting(world, "x_order")[7], "--take", "shore", "--set", "title=checked")
    world.wait()
    assert {key: each["state"] for key, each in waiting(world, "x_line").items()} == dict.fromkeys(
        (10, 20), "AWAITING_MANUAL"
    )


def test_a_line_that_is_held_up_until_after_the_verdict_does_not_join_the_order_that_won(world):
    start(world)
    world.sql(SHORE, "ALTER TABLE x_line ADD must INT NOT NULL")
    with world.offline():
        world.sql(SHORE, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'shore')")
        world.sql(SHIP, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'ship')")
        world.sql(SHIP, f"INSERT INTO x_line VALUES (9, '{SHIP}', 1, ''), (10, '{SHIP}', 7, '')")
    (conflict,) = eventually(lambda: world.conflicts("--state", "AWAITING_MANUAL", rule="x_order"))
    world.resolve(conflict, "--take", "shore")
    eventually(lambda: not waiting(world, "x_order"))
    world.sql(SHIP, f"INSERT INTO x_line VALUES (11, '{SHIP}', 7, '')")
    world.sql(SHORE, "ALTER TABLE x_line DROP must")
    eventually(lambda: (11,) in world.sql(SHORE, "SELECT id FROM x_line"))
    world.wait()
    assert world.sql(SHORE, "SELECT id FROM x_line WHERE work = 7") == [(11,)]
    assert "did not keep" in waiting(world, "x_line")[10]["summary"]


def test_a_line_does_not_join_another_order_while_its_own_is_kept_back_by_a_blocked_rule(world):
    start(world)
    world.sql(SHIP, "ALTER TABLE x_order DROP title")
    world.sql(SHORE, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'shore')")
    world.sql(SHIP, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1); INSERT INTO x_line VALUES (10, '{SHIP}', 7, '')")
    world.sql(SHIP, f"INSERT INTO x_line VALUES (11, '{SHIP}', 1, '')")
    eventually(lambda: 11 in column(world, SHORE, "x_line", "work"))
    assert column(world, SHORE, "x_line", "work") == {1: 1, 2: 1, 11: 1}
    eventually(lambda: any("may be another record" in each["summary"] for each in waiting(world, "x_line").values()))
    world.sql(SHIP, "ALTER TABLE x_order ADD title VARCHAR(20)")
    eventually(lambda: 7 in waiting(world, "x_order"))
    world.wait()


def test_a_line_is_no_orphan_if_the_shore_has_deleted_its_order_while_the_ship_keeps_orders_back(world):
    start(world)
    world.sql(SHIP, f"ALTER TABLE x_order DROP title; INSERT INTO x_order VALUES (7, '{SHIP}', 1)")
    eventually(lambda: world.alerts("rule_blocked", "x_order"))
    world.sql(SHORE, "DELETE FROM x_order")
    world.sql(SHIP, f"INSERT INTO x_line VALUES (10, '{SHIP}', 1, ''), (11, '{SHIP}', 7, '')")
    eventually(lambda: 11 in column(world, SHORE, "x_line", "work"))
    assert column(world, SHORE, "x_line", "work") == {11: 7}
    assert eventually(lambda: list(waiting(world, "x_line"))) == [10]
    world.sql(SHIP, "ALTER TABLE x_order ADD title VARCHAR(20)")
    eventually(lambda: 7 in column(world, SHORE, "x_order", "title"))
    world.wait()


@pytest.mark.parametrize(("writer", "reader"), [(SHIP, SHORE), (SHORE, SHIP)])
def test_a_line_that_has_passed_its_kept_order_goes_when_that_order_is_deleted(world, writer, reader):
    start(world)
    world.sql(writer, f"ALTER TABLE x_order DROP title; INSERT INTO x_order VALUES (7, '{SHIP}', 1)")
    eventually(lambda: world.alerts("rule_blocked", "x_order"))
    world.sql(writer, f"INSERT INTO x_line VALUES (11, '{SHIP}', 7, '')")
    eventually(lambda: 11 in column(world, reader, "x_line", "work"))
    world.sql(writer, "DELETE FROM x_order WHERE id = 7; ALTER TABLE x_order ADD title VARCHAR(20)")
    eventually(lambda: 11 not in column(world, reader, "x_line", "work"))
    assert_settled(world)


def test_the_shores_line_waits_although_the_ships_report_of_it_overtakes_the_ships_order(world):
    start(world, "shore_wins")
    world.sql(SHORE, "ALTER TABLE x_order ADD must INT NOT NULL")
    with world.offline():
        world.sql(SHIP, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'ship')")
        world.sql(SHORE, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'shore', 0)")
        world.sql(SHORE, f"INSERT INTO x_line VALUES (20, '{SHIP}', 7, '')")
    eventually(lambda: waiting(world, "x_line"))
    with world.offline():
        for site in ENDS:
            world.sql(site, f"UPDATE x_line SET note = '{site}' WHERE id = 1")
    eventually(lambda: world.conflicts("--state", "CONFIRMED", "--key", 1, rule="x_line"))
    world.sql(SHORE, "ALTER TABLE x_order DROP must")
    eventually(lambda: waiting(world, "x_order"))
    world.wait()
    assert (world.sql(SHIP, "SELECT id FROM x_line WHERE work = 7"), list(waiting(world, "x_line"))) == ([], [20])


def test_an_urgent_line_does_not_pass_its_order_to_join_another_with_that_key(world):
    both = BOTH | {"allow_cascade": True}
    start(world, x_order=both | {"priority": "low"}, x_line=both | {"priority": "high"})
    apart(
        world,
        (SHORE, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'shore')"),
        (SHIP, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'ship'); INSERT INTO x_line VALUES (10, '{SHIP}', 7, '')"),
        (SHORE, f"INSERT INTO x_line VALUES (20, '{SHIP}', 7, '')"),
    )
    assert [world.sql(site, "SELECT id FROM x_line WHERE work = 7") for site in ENDS] == [[(10,)], [(20,)]]


def test_a_row_that_leaves_a_ship_and_returns_clashes_in_no_column_that_the_shore_left_alone(world):
    start(world, "shore_wins")
    back = MOVE.replace(OTHER_SHIP, SHIP).replace("id < 3", "id = 1")
    apart(world, (SHORE, f"{MOVE}; {back}"), (SHIP, "UPDATE x_order SET title = 'ship'"))
    assert [column(world, site, "x_order", "title") for site in ENDS] == [{1: "ship"}] * 2


def test_a_ships_lines_do_not_join_another_ships_order_with_the_same_key(world):
    start(world)
    apart(
        world,
        (SHORE, f"INSERT INTO x_order VALUES (7, '{OTHER_SHIP}', 2, 'crane')"),
        (SHIP, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'pump'); INSERT INTO x_line VALUES (10, '{SHIP}', 7, '')"),
    )
    world.sql(SHIP, f"INSERT INTO x_line VALUES (11, '{SHIP}', 7, '')")
    world.wait()
    assert world.sql(SHORE, "SELECT * FROM x_line WHERE work = 7") == []
    assert {key: each["state"] for key, each in waiting(world, "x_line").items()} == dict.fromkeys(
        (10, 11), "AWAITING_MANUAL"
    )


def test_a_parents_blocked_rule_that_only_goes_down_does_not_stop_a_ships_children(world):
    start(world)
    world.sql(SHORE, "ALTER TABLE x_equipment DROP name")
    world.sql(SHIP, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'new')")
    eventually(lambda: column(world, SHORE, "x_order", "title") == {1: "service", 7: "new"})


def test_an_ordinary_conflict_over_a_parent_holds_back_no_child(world):
    start(world)
    apart(world, *((site, f"UPDATE x_order SET title = '{site}'") for site in ENDS))
    for key, site in enumerate(ENDS, 10):
        world.sql(site, f"INSERT INTO x_line VALUES ({key}, '{SHIP}', 1, '')")
    world.wait()
    assert (world.dump(SHIP, "x_line"), world.conflicts(rule="x_line")) == (world.dump(SHORE, "x_line"), [])


@pytest.mark.parametrize("strategy", ["manual", "shore_wins"])
def test_work_on_equipment_that_has_moved_to_another_ship_is_held_in_conflicts(world, strategy):
    start(world, strategy)
    apart(
        world,
        (SHORE, MOVE + "; UPDATE x_line SET note = 'private' WHERE id = 2"),
        (SHIP, f"UPDATE x_line SET note = 'fitted' WHERE id = 1; INSERT INTO x_line VALUES (3, '{SHIP}', 1, 'new')"),
        (SHIP, f"INSERT INTO x_photo VALUES (3, '{SHIP}', 2, 'jpeg')"),
    )
    lines, photos = waiting(world, "x_line"), waiting(world, "x_photo")
    held = [world.json("conflicts", "show", each["id"]) for each in (lines[1], lines[3], photos[3])]
    assert [each["state"] for each in held] == ["AWAITING_MANUAL"] * 3
    assert [list(each["ship"]["row"].values())[3] for each in held] == ["fitted", "new", f"0x{b'jpeg'.hex().upper()}"]
    assert (held[0]["outside_scope"], held[0]["changed_by"]) == (True, {"vessel": "shore", "note": "ship"})
    assert column(world, SHORE, "x_line", "note") == {1: "seal", 2: "private"}

    world.resolve(lines[1], "--take", "merged")
    for conflict in (lines[3], photos[3]):
        world.resolve(conflict, "--take", "ship", "--set", f"vessel={OTHER_SHIP}")
    assert_settled(world)
    assert column(world, OTHER_SHIP, "x_line", "note") == {1: "fitted", 2: "private", 3: "new"}
    assert column(world, OTHER_SHIP, "x_photo", "content") == {1: b"old", 3: b"jpeg"}
    assert world.sql(SHIP, "SELECT * FROM x_equipment") == []


def test_an_edit_stays_in_the_evidence_when_its_row_leaves_the_ship_returns_and_is_edited_again(world):
    start(world, "shore_wins")
    apart(world, (SHORE, MOVE), (SHIP, "UPDATE x_line SET note = 'fitted' WHERE id = 1"))
    assert column(world, SHIP, "x_line", "note") == {}
    world.sql(SHORE, MOVE.replace(OTHER_SHIP, SHIP))
    world.wait()
    world.sql(SHIP, "UPDATE x_line SET note = 'checked' WHERE id = 1")
    world.wait()
    conflict = waiting(world, "x_line")[1]
    shown = world.json("conflicts", "show", conflict["id"])
    assert [side["row"]["note"] for side in (shown["ship"], *shown["earlier"])] == ["checked", "fitted"]
    assert "fitted" in world.hawser("conflicts", "show", conflict["id"])
    world.resolve(conflict, "--take", "ship", "--set", "note=fitted, checked")
    assert_settled(world)
    assert column(world, SHORE, "x_line", "note")[1] == "fitted, checked"


@pytest.mark.parametrize("writer", [SHORE, OTHER_SHIP])
def test_a_conflict_follows_its_row_after_that_has_left_the_ship(world, writer):
    start(world)
    apart(world, (SHORE, MOVE), (SHIP, "UPDATE x_line SET note = 'fitted' WHERE id = 1"))
    conflict = waiting(world, "x_line")[1]
    world.sql(writer, "UPDATE x_line SET note = 'other' WHERE id = 1; UPDATE x_line SET note = 'seal' WHERE id = 1")
    world.wait()
    assert "Look again" in world.resolve(conflict, "--take", "merged", "--revision", conflict["revision"], status=1)
    world.sql(writer, "UPDATE x_line SET note = 'later' WHERE id = 1")
    world.wait()
    shown = world.json("conflicts", "show", conflict["id"])["shore"]
    assert (shown["row"]["note"], shown["writer"]) == ("later", writer)
    world.resolve(conflict, "--take", "shore")
    assert_settled(world)


def test_a_line_does_not_stay_behind_when_a_verdict_gives_its_order_to_another_ship(world):
    start(world)
    order = f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, ''); INSERT INTO x_line VALUES (10, '{SHIP}', 7, 'new')"
    apart(world, (SHORE, MOVE), (SHIP, order))
    for table, key in (("x_order", 7), ("x_line", 10)):
        conflict = waiting(world, table)[key]
        assert conflict["state"] == "AWAITING_MANUAL"
        world.resolve(conflict, "--take", "ship", "--set", f"vessel={OTHER_SHIP}")
        world.wait()
    assert_settled(world)
    assert column(world, OTHER_SHIP, "x_line", "note")[10] == "new"


def test_a_line_does_not_join_an_order_that_took_the_key_while_its_own_was_waiting(world):
    start(world)
    apart(world, (SHORE, MOVE), (SHIP, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'ship')"))
    world.sql(
        SHORE, f"INSERT INTO x_equipment VALUES (3, '{SHIP}', ''); INSERT INTO x_order VALUES (7, '{SHIP}', 3, 'shore')"
    )
    world.sql(SHIP, f"INSERT INTO x_line VALUES (10, '{SHIP}', 7, '')")
    world.wait()
    world.resolve(waiting(world, "x_order")[7], "--take", "shore")
    world.wait()
    assert world.sql(SHORE, "SELECT id FROM x_line WHERE work = 7") == []
    assert "did not keep" in waiting(world, "x_line")[10]["summary"]


def test_a_line_does_not_join_an_order_that_takes_the_key_between_the_check_and_the_lines_insert(world):
    start(world)
    apart(world, (SHORE, MOVE), (SHIP, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'ship')"))
    order = f"INSERT INTO x_equipment VALUES (3, '{SHIP}', ''); INSERT INTO x_order VALUES (7, '{SHIP}', 3, 'shore')"
    with world.overtaking(SHORE, order, "INSERT ON x_line"):
        world.sql(SHIP, f"INSERT INTO x_line VALUES (10, '{SHIP}', 7, '')")
    assert (world.sql(SHORE, "SELECT id FROM x_line WHERE work = 7"), list(waiting(world, "x_line"))) == ([], [10])


@pytest.mark.parametrize(("deleter", "editor"), [(SHORE, SHIP), (SHIP, SHORE)])
def test_a_delete_does_not_cascade_into_an_edit_that_its_origin_had_not_seen(world, deleter, editor):
    start(world)
    apart(world, (deleter, "DELETE FROM x_order"), (editor, "UPDATE x_photo SET content = 'new'"))
    assert column(world, editor, "x_photo", "content") == {1: b"new"}
    order, photo = waiting(world, "x_order")[1], waiting(world, "x_photo")[1]
    assert (order["state"], "would cascade" in order["summary"]) == ("AWAITING_MANUAL", True)
    assert world.named("in: x_line, x_photo.") in world.hawser("conflicts", "show", order["id"])

    # The lines that nobody edited come back with their order.
    world.resolve(order, "--take", ENDS[editor])
    world.wait()
    world.resolve(photo, "--take", ENDS[editor])
    assert_settled(world)
    assert (column(world, deleter, "x_photo", "content"), len(world.dump(deleter, "x_line"))) == ({1: b"new"}, 2)


def test_the_lines_come_back_with_their_order_although_its_first_verdict_expires_on_the_ship(world):
    start(world)
    apart(world, (SHORE, "DELETE FROM x_order"), (SHIP, "UPDATE x_order SET title = 'first'"))
    with world.offline():
        world.resolve(waiting(world, "x_order")[1], "--take", "ship")
        eventually(lambda: world.sql(SHORE, "SELECT id FROM x_order"))
        world.sql(SHIP, "UPDATE x_order SET title = 'second'")
    world.wait()
    world.resolve(waiting(world, "x_order")[1], "--take", "ship")
    assert_settled(world)
    assert column(world, SHORE, "x_line", "note") == {1: "seal", 2: "oil"}


@pytest.mark.parametrize("deleter", ENDS)
def test_the_lines_that_an_import_has_dropped_are_conflicts_if_the_other_end_had_edited_their_order(world, deleter):
    start(world)
    (editor,) = set(ENDS) - {deleter}
    again = (
        f"DELETE FROM x_order; INSERT INTO x_order VALUES (1, '{SHIP}', 1, 'imported');"
        f" INSERT INTO x_line VALUES (2, '{SHIP}', 1, 'oil'); INSERT INTO x_photo VALUES (1, '{SHIP}', 2, 'old')"
    )
    apart(world, (deleter, again), (editor, "UPDATE x_order SET title = 'edited'"))
    world.resolve(waiting(world, "x_order")[1], "--take", ENDS[deleter])
    world.wait()
    world.resolve(eventually(lambda: waiting(world, "x_line").get(1)), "--take", ENDS[deleter])
    assert_settled(world)
    assert column(world, editor, "x_line", "note") == {2: "oil"}


def test_a_line_that_both_ends_edited_and_then_deleted_with_its_order_can_be_decided(world):
    start(world)
    apart(world, *((site, f"UPDATE x_line SET note = '{site}' WHERE id = 1") for site in ENDS))
    apart(world, *((site, "DELETE FROM x_order") for site in ENDS))
    line = waiting(world, "x_line")[1]
    assert world.json("conflicts", "show", line["id"])["shore"]["row"] is None
    world.resolve(line, "--take", "shore")
    assert_settled(world)


def test_a_person_can_let_the_delete_stand(world):
    start(world)
    apart(world, (SHORE, "DELETE FROM x_order"), (SHIP, "UPDATE x_line SET note = 'new' WHERE id = 1"))
    for table in ("x_order", "x_line"):
        world.resolve(waiting(world, table)[1], "--take", "shore")
        world.wait()
    assert_settled(world)
    assert world.dump(SHIP, "x_line") == []


@pytest.mark.parametrize(("deleter", "editor"), [(SHORE, SHIP), (SHIP, SHORE)])
def test_a_delete_cascades_freely_into_the_edits_that_its_origin_had_seen(world, deleter, editor):
    """The link goes down at once, so the editor may not have heard that its edit was seen."""
    start(world)
    world.sql(editor, "UPDATE x_photo SET content = 'new'")
    eventually(lambda: column(world, deleter, "x_photo", "content") == {1: b"new"})
    apart(world, (deleter, "DELETE FROM x_order"))
    assert_settled(world)
    assert [world.conflicts(rule=table) for table in TABLES] == [[]] * len(TABLES)


def test_a_row_that_only_goes_up_is_held_if_the_shore_has_deleted_its_parent(world):
    start(world, x_photo={"direction": "up"})
    apart(
        world, (SHORE, "DELETE FROM x_line WHERE id = 1"), (SHIP, f"INSERT INTO x_photo VALUES (5, '{SHIP}', 1, 'j')")
    )
    assert world.json("conflicts", "show", world.conflicts(rule="x_photo")[0]["id"])["ship"]["row"]["content"] == "0x6A"

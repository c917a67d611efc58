"""`--keep-both` gives the ship's record of a key clash a new key, and every row that refers to it follows."""

import pytest

from tests.integration.conflicts.test_merging import write_offline
from tests.integration.harness.disasters import await_gap_noticed, await_healing, gap
from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE, eventually

SITES = (SHORE, SHIP, OTHER_SHIP)
ID = "id BIGINT AUTO_INCREMENT PRIMARY KEY"
TABLES = {
    "x_order": f"{ID}, title VARCHAR(20) UNIQUE",
    "x_line": f"{ID}, work BIGINT, note VARCHAR(20), FOREIGN KEY (work) REFERENCES x_order (id)",
    "x_photo": f"{ID}, line BIGINT, name VARCHAR(20),"
    " FOREIGN KEY (line) REFERENCES x_line (id) ON DELETE CASCADE ON UPDATE CASCADE",
    "x_tag": "work BIGINT, tag CHAR(9), PRIMARY KEY (work, tag), FOREIGN KEY (work) REFERENCES x_order (id)",
}
TREES = """SELECT title, note, name FROM x_order o LEFT JOIN x_line l ON work = o.id LEFT JOIN x_photo ON line = l.id
ORDER BY 1, 2, 3"""
TAGS = "SELECT title, tag FROM x_order JOIN x_tag ON work = id ORDER BY 1, 2"


def sync_orders(world, by_ship=False, **overrides):
    """Publishes two-way rules for the tables. With `by_ship`, a row belongs to the ship on which it is inserted."""
    for site in SITES:
        for table, columns in TABLES.items():
            owner = f", vessel VARCHAR(9) DEFAULT '{site}' INVISIBLE" if by_ship else ""
            world.sql(site, f"CREATE TABLE {table} ({columns}{owner})")
    world.interleave()
    common = BOTH | {"nodes": [SHIP, OTHER_SHIP], "keys": "interleaved", "allow_cascade": True}
    common |= {"filter": {"vessel": "$node.id"}} if by_ship else {}
    world.publish(*(world.rule(table, **common | overrides.get(table, {})) for table in TABLES))


def order(site, line):
    """Returns the SQL with which a site inserts order 7, as after it has lost its offset, and a tree of rows below."""
    return (
        f"INSERT INTO x_order VALUES (7, '{site}'); INSERT INTO x_tag VALUES (7, 'urgent'), (7, '{site}');"
        f"INSERT INTO x_line VALUES (1, 7, '{site} a'), ({line}, 7, '{site} b');"
        f"INSERT INTO x_photo VALUES ({line}, 1, '{site} a'), ({line + 1}, {line}, '{site} b')"
    )


def tree(site, title=None):
    return [(title or site, f"{site} {letter}", f"{site} {letter}") for letter in "ab"]


def open_conflicts(world):
    listed = (conflict for table in TABLES for conflict in world.conflicts(rule=table))
    return {(it["rule"].removeprefix(world.prefix), it["key"]): it for it in listed if not it["closed_at"]}


def settle(world):
    """Waits for sync, and asserts that no conflict is open and nothing was rejected."""
    world.wait()
    assert {key: conflict["summary"] for key, conflict in open_conflicts(world).items()} == {}
    assert [result for table in TABLES for _, result in world.results(rule=table) if "REJECTED" in result] == []


def test_both_orders_keep_their_own_rows_on_every_site_whatever_is_written_meanwhile(world):
    sync_orders(world)
    world.sql(SHIP, "CREATE TABLE x_local (work BIGINT, FOREIGN KEY (work) REFERENCES x_order (id))")
    write_offline(world, (SHORE, order(SHORE, 10)), (SHIP, order(SHIP, 20) + "; INSERT INTO x_local VALUES (7)"))
    waiting = open_conflicts(world)
    parent, child = waiting["order", "7"], waiting["line", "1"]
    assert "--keep-both" in world.hawser("conflicts", "show", parent["id"])
    assert "One end has no row" in world.resolve(waiting["line", "20"], "--keep-both", status=2)
    assert "Either keep both" in world.resolve(parent, "--keep-both", "--take", "ship", status=2)
    assert "Another row has the new key" in world.resolve(child, "--keep-both", "--set", "id=10", status=2)
    world.resolve(parent, "--keep-both", "--dry-run")
    # The child is decided first, so its verdict must wait for its parent's.
    world.resolve(child, "--keep-both", "--set", "id=555")
    eventually(lambda: f"Waiting for conflict {parent['id']}" in open_conflicts(world)["line", "1"]["summary"])
    with world.offline():
        assert f"gives the record of {SHIP} the key 2000" in world.resolve(parent, "--keep-both")
        eventually(lambda: f"Waiting for {SHIP}" in open_conflicts(world)["order", "7"]["summary"])
        world.sql(SHIP, "UPDATE x_order SET title = 'edited'; INSERT INTO x_line (work, note) VALUES (7, 'late')")
        world.sql(SHORE, "UPDATE x_order SET title = 'office'; INSERT INTO x_line (work, note) VALUES (7, 'z')")
    settle(world)
    for site in SITES:
        assert world.sql(site, "SELECT * FROM x_order ORDER BY id") == [(7, "office"), (2000, "edited")]
        assert world.sql(site, TREES) == [
            ("edited", "late", None),
            *tree(SHIP, "edited"),
            *tree(SHORE, "office"),
            ("office", "z", None),
        ]
        assert world.sql(site, TAGS) == [
            ("edited", SHIP),
            ("edited", "urgent"),
            ("office", SHORE),
            ("office", "urgent"),
        ]
    assert world.sql(SHIP, "SELECT * FROM x_local") == [(2000,)]
    assert [(it["state"], it["taken"]) for it in world.conflicts(rule="x_order")] == [("CONFIRMED", "both")]

    write_offline(
        world, (SHIP, "UPDATE x_line SET note = 'one' WHERE id = 555"), (SHORE, "UPDATE x_line SET note = ''")
    )
    assert "two versions of one record" in world.resolve(open_conflicts(world)["line", "555"], "--keep-both", status=2)


def test_two_ships_with_the_same_keys_each_keep_their_rows_and_learn_nothing_of_the_others(world):
    sync_orders(world, by_ship=True, x_tag={"direction": "up", "conflict": None}, x_line={"priority": "high"})
    world.sql(OTHER_SHIP, order(OTHER_SHIP, 10).replace("(7, 'urgent'), ", ""))
    world.wait()
    write_offline(world, (SHIP, order(SHIP, 20)))
    assert "overwrites that record" in world.hawser("conflicts", "show", open_conflicts(world)["order", "7"]["id"])
    level = "UPDATE nodes SET client_level = $1 WHERE id = 'ship-1'"
    with world.offline():
        ((current,),) = world.inside.postgres("SELECT client_level FROM nodes WHERE id = 'ship-1'")
        world.inside.postgres(level, 1)
        refusal = world.resolve(open_conflicts(world)["order", "7"], "--keep-both", status=2)
        world.inside.postgres(level, current)
        assert f"The client on {SHIP} is too old" in refusal
        for key in (("line", "1"), ("order", "7")):
            world.resolve(open_conflicts(world)[key], "--keep-both")
    settle(world)
    assert [world.sql(site, TREES) for site in SITES] == [tree(SHIP) + tree(OTHER_SHIP), tree(SHIP), tree(OTHER_SHIP)]
    assert world.sql(SHORE, TAGS) == [(SHIP, SHIP), (SHIP, "urgent"), (OTHER_SHIP, OTHER_SHIP)]
    assert world.sql(OTHER_SHIP, "SELECT id FROM x_order") == [(7,)]


def test_lines_that_arrive_after_the_verdict_follow_and_a_verdict_that_fails_changes_nothing(world):
    sync_orders(world)
    world.sql(SHORE, "ALTER TABLE x_line ADD must INT NOT NULL")
    with world.offline():
        world.sql(SHORE, "INSERT INTO x_order VALUES (7, 'same')")
        world.sql(SHIP, "INSERT INTO x_order VALUES (7, 'Same'); INSERT INTO x_line VALUES (1, 7, 'ship')")
    world.resolve(eventually(lambda: open_conflicts(world).get(("order", "7"))), "--keep-both")
    successor = eventually(lambda: world.conflicts("--state", "AWAITING_MANUAL", rule="x_order"))[0]
    assert "duplicate a unique key" in successor["summary"]
    assert world.sql(SHIP, "SELECT o.id, work FROM x_order o, x_line") == [(7, 7)]
    world.sql(SHIP, "UPDATE x_order SET title = 'other'")
    eventually(lambda: world.json("conflicts", "show", successor["id"])["ship"]["row"]["title"] == "other")
    world.resolve(successor, "--keep-both")
    eventually(lambda: world.conflicts("--state", "CONFIRMED", rule="x_order"))
    world.sql(SHORE, "ALTER TABLE x_line DROP must")
    settle(world)
    assert [world.sql(site, TREES) for site in SITES] == [[("other", "ship", None), ("same", None, None)]] * 3


def test_a_photo_does_not_join_a_line_that_took_the_key_while_its_own_line_was_waiting(world):
    sync_orders(world)
    write_offline(
        world,
        (SHIP, "INSERT INTO x_order VALUES (7, 'ship')"),
        (SHORE, "INSERT INTO x_order VALUES (7, 'shore'); INSERT INTO x_line VALUES (1, 7, 'shore')"),
    )
    write_offline(
        world, (SHIP, "INSERT INTO x_line VALUES (1, 7, 'ship')"), (SHORE, "INSERT INTO x_photo VALUES (1, 1, 'shore')")
    )
    assert world.sql(SHIP, "SELECT * FROM x_photo") == []
    for key in (("order", "7"), ("line", "1")):
        world.resolve(open_conflicts(world)[key], "--keep-both")
    settle(world)
    assert [world.sql(site, TREES) for site in SITES] == [[("ship", "ship", None), ("shore", "shore", "shore")]] * 3


def test_a_person_decides_a_line_that_both_orders_had_when_one_got_its_new_key(world):
    sync_orders(world)
    rows = "INSERT INTO x_order VALUES (7, '{0}'); INSERT INTO x_line VALUES (1, 7, 'same'), (2, 7, '{0}')".format
    write_offline(world, (SHIP, rows("ship")), (SHORE, rows("shore")))
    world.resolve(open_conflicts(world)["line", "2"], "--take", "shore")
    world.wait()
    world.resolve(open_conflicts(world)["order", "7"], "--keep-both")
    world.wait()
    assert world.sql(SHORE, "SELECT work FROM x_line") == [(7,), (7,)]
    left = open_conflicts(world)
    assert "the shore has this row under the old one" in left["line", "1"]["summary"]
    # The shore's row changes between the decision and its application, and the decision still holds.
    with world.without("shore/worker"):
        world.resolve(left["line", "1"], "--keep-both")
        world.sql(SHORE, "UPDATE x_line SET note = 'later' WHERE id = 1")
    world.resolve(left["line", "2"], "--take", "shore")
    settle(world)
    expected = [("ship", "same", None), ("shore", "later", None), ("shore", "shore", None)]
    assert [world.sql(site, TREES) for site in SITES] == [expected] * 3


@pytest.mark.thorough
@pytest.mark.light
@pytest.mark.parametrize("other", [SHORE, OTHER_SHIP])
def test_orders_that_two_sites_inserted_each_in_a_gap_are_both_kept_with_their_own_rows(world, other):
    sync_orders(world, by_ship=other != SHORE)
    with world.offline():
        with gap(world, other), gap(world, SHIP):
            world.sql(other, order(other, 10))
            world.sql(SHIP, order(SHIP, 20))
        await_gap_noticed(world, "x_order")
        eventually(lambda: world.sql(SHORE, TREES) == tree(other))
    for table in TABLES:
        await_healing(world, table, SHIP)
    eventually(lambda: all(load["finished_at"] for table in TABLES for load in world.loads("--all", rule=table)))
    assert [world.sql(site, TREES) for site in (SHORE, SHIP)] == [tree(other), tree(SHIP)]
    # After gaps on both ends, a person also decides each row that only the shore has.
    while left := world.wait() or open_conflicts(world):
        conflict = min((it for it in left.values() if it["state"] == "AWAITING_MANUAL"), key=lambda it: it["id"])
        can_keep_both = world.json("conflicts", "show", conflict["id"])["can_keep_both"]
        world.resolve(conflict, *(["--keep-both"] if can_keep_both else ["--take", "shore"]))
    both = sorted(tree(SHIP) + tree(other))
    assert [world.sql(site, TREES) for site in (SHORE, SHIP)] == [both, both if other == SHORE else tree(SHIP)]
    assert [row for row in world.sql(SHORE, TAGS) if "urgent" in row] == sorted([(SHIP, "urgent"), (other, "urgent")])


def test_two_ships_orders_are_both_kept_when_their_rows_only_follow_them(world):
    follows = {"x_line": ("work", "x_order"), "x_photo": ("line", "x_line"), "x_tag": ("work", "x_order")}
    for site in SITES:
        for table, columns in TABLES.items():
            owner = "" if table in follows else f", vessel VARCHAR(9) DEFAULT '{site}' INVISIBLE"
            world.sql(site, f"CREATE TABLE {table} ({columns}{owner})")
    world.interleave()
    common = BOTH | {"nodes": [SHIP, OTHER_SHIP], "keys": "interleaved", "allow_cascade": True}
    rules = {it: world.rule(it, **common, follows={"column": by, "rule": rule}) for it, (by, rule) in follows.items()}
    # A tag's key is not generated, and clashes only because its order's does.
    del rules["x_tag"]["keys"]
    world.publish(world.rule("x_order", **common, filter={"vessel": "$node.id"}), *rules.values())
    world.sql(OTHER_SHIP, order(OTHER_SHIP, 10))
    world.wait()
    write_offline(world, (SHIP, order(SHIP, 20)))
    assert world.sql(SHORE, TREES) == tree(OTHER_SHIP)
    waiting = open_conflicts(world)
    assert f"Waiting for conflict {waiting['order', '7']['id']}" in waiting["line", "20"]["summary"]
    world.sql(SHIP, "UPDATE x_line SET note = 'x' WHERE id = 20; UPDATE x_line SET note = 'ship-1 b' WHERE id = 20")
    for key in (("order", "7"), ("line", "1")):
        world.wait()
        world.resolve(open_conflicts(world)[key], "--keep-both")
    settle(world)
    assert [world.sql(site, TREES) for site in SITES] == [tree(SHIP) + tree(OTHER_SHIP), tree(SHIP), tree(OTHER_SHIP)]
    assert world.sql(SHORE, TAGS) == [(ship, tag) for ship in (SHIP, OTHER_SHIP) for tag in (ship, "urgent")]

    # If the ship's record replaces the other, the line that waited for it needs no decision either.
    for ship in (OTHER_SHIP, SHIP):
        world.sql(ship, f"INSERT INTO x_order VALUES (8, '{ship} 8'); INSERT INTO x_line (work) VALUES (8)")
        world.wait()
    world.resolve(open_conflicts(world)["order", "8"], "--take", "ship")
    settle(world)
    assert [len(world.sql(site, "SELECT id FROM x_line WHERE work = 8")) for site in SITES] == [2, 2, 0]

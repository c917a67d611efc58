"""Rules with `key`: tables with no primary key, and ships that each number their rows from 1."""

from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE, both_ways, eventually

PAIRS = "CREATE TABLE x_t (a INT NOT NULL, b INT NOT NULL, note VARCHAR(9), UNIQUE KEY pair (b, a))"
ON_BOARD = "CREATE TABLE {} (id BIGINT AUTO_INCREMENT PRIMARY KEY, vessel VARCHAR(9) NOT NULL DEFAULT '', fuel INT)"
OFFICE = ON_BOARD[:-1] + ", number BIGINT NOT NULL, UNIQUE (vessel, number))"
NUMBER = {"ship": "id", "shore": "number"}


@both_ways
def test_a_unique_index_identifies_rows_until_it_is_dropped_or_altered(world):
    world.load(PAIRS, "INSERT INTO x_t VALUES (1, 2, 'a'), (2, 1, 'b'), (3, 3, 'c')", key=["a", "b"])
    world.write("INSERT INTO x_t VALUES (4, 5, 'd'); UPDATE x_t SET b = 7 WHERE a = 1; DELETE FROM x_t WHERE a = 3")
    world.assert_equal()
    assert [event["operation"] for event in world.json("where", "x_t", "4,5")["events"]][:1] == ["insert"]
    world.read("DELETE FROM x_t WHERE a = 4; UPDATE x_t SET note = 'z' WHERE a = 2; INSERT INTO x_t VALUES (8, 9, '')")
    assert world.verify(status=1) == {"missing": ["4,5"], "extra": ["8,9"], "different": ["2,1"]}
    world.verify("--repair", "--allow-deletes")
    world.assert_equal()

    # Without the index a key may repeat. Deleting one of the two rows must not delete the target's only row.
    world.write(
        "DROP INDEX pair ON x_t; INSERT INTO x_t VALUES (2, 1, 'twin'), (6, 6, 'new');"
        "DELETE FROM x_t WHERE note = 'twin'"
    )
    assert "unique index" in eventually(lambda: (flow := world.flow())["state"] == "blocked" and flow["reason"])
    world.write("ALTER TABLE x_t ADD UNIQUE pair (a, b); ALTER TABLE x_t RENAME COLUMN a TO c")
    world.write("UPDATE x_t SET note = 'renamed' WHERE c = 4; ALTER TABLE x_t RENAME COLUMN c TO a")
    eventually(lambda: world.count() == 4)
    world.assert_equal()

    world.create("ALTER TABLE x_t DROP KEY pair, ADD n INT NOT NULL DEFAULT 0, ADD UNIQUE (a, b, n)")
    world.write("INSERT INTO x_t VALUES (2, 1, 'second', 1); UPDATE x_t SET note = 'edited' WHERE a = 6")
    world.publish(world.rule(key=["a", "b", "n"]))
    eventually(lambda: world.dump(SHIP) == world.dump(SHORE))
    assert world.count() == 5


def test_conflicts_and_cascades_go_by_the_unique_index(world):
    world.create(
        "CREATE TABLE x_p (id INT PRIMARY KEY);"
        + PAIRS[:-1]
        + ", FOREIGN KEY (a) REFERENCES x_p (id) ON DELETE CASCADE)"
    )
    settings = BOTH | {"conflict": "shore_wins", "allow_cascade": True}
    world.publish(world.rule("x_p", **BOTH), world.rule(key=["a", "b"], **settings))
    world.write("INSERT INTO x_p VALUES (1), (2), (3); INSERT INTO x_t VALUES (1, 5, ''), (2, 5, ''), (3, 5, '')")
    world.wait()
    with world.offline():
        world.sql(SHIP, "UPDATE x_t SET note = 'ship' WHERE a < 3; INSERT INTO x_t VALUES (1, 6, 'same')")
        world.sql(SHORE, "UPDATE x_t SET note = 'shore' WHERE a = 1; INSERT INTO x_t VALUES (1, 6, 'same')")
        world.sql(SHORE, "DELETE FROM x_p WHERE id > 1")
    world.wait()
    assert {item["key"] for item in world.conflicts() if item["state"] == "CONFIRMED"} == {"1,5", "2,5"}
    assert [(conflict["key"], conflict["state"]) for conflict in world.conflicts(rule="x_p")] == [
        ("2", "AWAITING_MANUAL")
    ]
    assert world.sql(SHIP, "SELECT * FROM x_t ORDER BY a, b") == [(1, 5, "shore"), (1, 6, "same")]


def test_every_ship_numbers_from_1_and_the_shore_keeps_its_own_id(world):
    ships = [SHIP, OTHER_SHIP]
    for table in ("x_t", "x_fixed"):
        world.sql(SHORE, OFFICE.format(table))
        for fuel, ship in enumerate(ships):
            world.sql(ship, ON_BOARD.format(table))
            world.sql(ship, f"INSERT INTO {table} (vessel, fuel) VALUES ('{ship}', {fuel}), ('{ship}', 10)")
    common = {"nodes": ships, "key": ["vessel", "number"], "initial_load": "ship"}
    listed = BOTH | common | {"columns": [NUMBER, "vessel", "fuel"], "filter": {"vessel": "$node.id"}}
    fixed = common | {"columns": [NUMBER, {"shore": "vessel", "value": "$node.id"}, "fuel"]}
    world.publish(world.rule(**listed), world.rule("x_fixed", **fixed))
    for table in ("x_t", "x_fixed"):
        for ship in ships:
            world.sql(ship, f"INSERT INTO {table} (vessel, fuel) VALUES ('{ship}', 30)")
        world.sql(SHIP, f"UPDATE {table} SET fuel = 11 WHERE id = 2")
        world.sql(OTHER_SHIP, f"DELETE FROM {table} WHERE id = 2")
    world.sql(SHORE, f"UPDATE x_t SET fuel = 5 WHERE vessel = '{OTHER_SHIP}' AND number = 1")
    world.wait()
    for table in ("x_t", "x_fixed"):
        for ship, fuel in ((SHIP, [0, 11, 30]), (OTHER_SHIP, [5 if table == "x_t" else 1, 30])):
            rows = world.sql(SHORE, f"SELECT number, fuel FROM {table} WHERE vessel = '{ship}' ORDER BY number")
            assert rows == world.sql(ship, f"SELECT id, fuel FROM {table}")
            assert [row[1] for row in rows] == fuel
            assert world.verify(rule=table, node=ship) == {}
    world.sql(SHORE, "DELETE FROM x_fixed WHERE number = 3")
    assert world.verify("--repair", rule="x_fixed") == {"missing": [f"{SHIP},3"]}
    assert world.sql(SHORE, "SELECT vessel FROM x_fixed WHERE number = 3") == [(SHIP,)]

    # A ship's remark on its report 1 would join whichever report the shore has numbered 1.
    world.create("CREATE TABLE x_remark (id INT PRIMARY KEY, report BIGINT, FOREIGN KEY (report) REFERENCES x_t (id))")
    refusal = world.hawser("rules", "apply", world.rule_file(world.rule("x_remark")), "--dry-run", status=2)
    assert "would attach rows to the wrong parent" in refusal

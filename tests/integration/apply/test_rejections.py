"""A bad row is rejected, a curable failure blocks only its own rule, and everything else goes on."""

import pytest

from tests.integration.harness.world import SHIP, SHORE, eventually


def test_rows_that_the_target_refuses_are_rejected_and_their_values_are_not_logged(world):
    world.read("CREATE TABLE x_parent (id INT PRIMARY KEY)")
    world.create(
        "CREATE TABLE x_t (id INT PRIMARY KEY, u VARCHAR(40), c INT, up INT, must INT, t TINYTEXT CHARSET gbk)",
        "CREATE TABLE x_t (id INT PRIMARY KEY, u VARCHAR(40) UNIQUE, c INT, up INT,"
        " must INT NOT NULL DEFAULT 0, t TINYTEXT,"
        " CONSTRAINT x_small CHECK (c < 10), CONSTRAINT x_up FOREIGN KEY (up) REFERENCES x_parent (id));"
        "CREATE TRIGGER x_guard BEFORE INSERT ON x_t FOR EACH ROW IF NEW.id = 7 AND @hawser_applying THEN"
        " SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = \"Column 'hush'\"; END IF",
    )
    world.publish(world.rule())
    world.write(
        "INSERT INTO x_t VALUES (1, 'hush'' for key ''hush', 1, NULL, 0, ''), (2,"
        " 'hush'' for key ''hush', 1, NULL, 0, ''),"
        " (3, 'c', 31337, NULL, 0, ''), (4, 'd', 1, 31337, 0, ''), (5, 'e', 1, NULL, NULL, ''),"
        " (6, 'f', 1, NULL, 0, REPEAT('船', 100)), (7, 'g', 1, NULL, 0, ''), (8, 'h', 1, NULL, 0, '')"
    )
    world.wait()
    assert world.read("SELECT id FROM x_t ORDER BY id") == [(1,), (8,)]
    reasons = {key: reason.removeprefix("the target refused the row: ") for key, reason in world.rejections().items()}
    assert reasons == {
        "2": world.named('it would duplicate a unique key ("x_t.u"), MySQL error 1062'),
        "3": world.named('it fails a check constraint ("x_small"), MySQL error 3819'),
        "4": world.named(
            'it would break a foreign key, MySQL error 1216: constraint "x_up" of fleet.x_t (up) finds no row in '
            "fleet.x_parent. Its row has the key 4, and up = 31337"
        ),
        "5": 'NULL is not allowed ("must")',
        "6": 'a value does not fit ("t"), MySQL error 1406',
        "7": "a trigger raised an error, MySQL error 1644",
    }
    assert (world.flow()["state"], world.flow()["rejected"]) == ("active", 6)
    assert "6 changes rejected" in world.hawser("status", "--problems", status=1)
    eventually(lambda: "a trigger raised an error" in world.ship("status"))
    for name in ("shore/worker", "shore/gateway", "shore/api", f"{SHIP}/client", f"{SHIP}/capture"):
        assert "hush" not in world.fleet.process(name).log.read_text()


def test_the_shore_does_not_let_a_ship_replace_a_row_outside_its_filter(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, vessel VARCHAR(9), n INT)", filter={"vessel": "$node.id"})
    world.read("INSERT INTO x_t VALUES (1, 'ship-2', 0)")
    world.write(f"INSERT INTO x_t VALUES (1, '{SHIP}', 1), (2, '{SHIP}', 1); DELETE FROM x_t WHERE id = 1")
    world.wait()
    assert world.read("SELECT * FROM x_t") == [(1, "ship-2", 0), (2, SHIP, 1)]
    assert [event["reason"] for event in world.events("--key", "1")] == [
        "the row is outside what the rule lets this node write"
    ] * 2


# For each fault: the SQL that causes it, the SQL that cures it, and words of the reason in the rule's status.
FAULTS = {
    "missing table": ("RENAME TABLE x_t TO x_away", "RENAME TABLE x_away TO x_t", "doesn't exist"),
    "missing column": ("ALTER TABLE x_t DROP d", "ALTER TABLE x_t ADD d DECIMAL(9,2)", '"d"'),
    "narrowed column": ("ALTER TABLE x_t MODIFY d DECIMAL(9,1)", "ALTER TABLE x_t MODIFY d DECIMAL(9,2)", "precision"),
    "new required column": ("ALTER TABLE x_t ADD must INT NOT NULL", "ALTER TABLE x_t DROP must", "must"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_blocked_rule_waits_and_the_others_go_on(world, fault):
    cause, cure, words = FAULTS[fault]
    world.create("CREATE TABLE x_t (id INT PRIMARY KEY, d DECIMAL(9,2)); CREATE TABLE x_other (id INT PRIMARY KEY)")
    world.count_effects()
    world.publish(world.rule(), world.rule("x_other"))
    checkpoint = world.flow()["checkpoint"]
    world.read(cause)
    for number in (1, 2):
        world.write(f"INSERT INTO x_t VALUES ({number}, 1.25); INSERT INTO x_other VALUES ({number})")
        world.write(f"UPDATE x_t SET d = 2.75 WHERE id = {number}")
        eventually(lambda number=number: len(world.read("SELECT id FROM x_other")) == number)
    flow = eventually(lambda: (flow := world.flow())["state"] == "blocked" and flow["pending_events"] == 4 and flow)
    assert words in flow["reason"]
    assert (flow["checkpoint"], world.flow("x_other")["state"]) == (checkpoint, "active")
    assert flow["retries"] > 0
    assert flow["pending_bytes"] > 0
    assert words in world.hawser("wait", "--timeout", 1, status=1)
    world.read(cure)
    world.write("DELETE FROM x_t WHERE id = 1")
    world.assert_equal("x_t", "x_other")
    assert world.effects() == [("insert", 1), ("update", 1), ("insert", 2), ("update", 2), ("delete", 1)]
    assert (world.flow()["state"], world.flow()["checkpoint"]) == ("active", checkpoint + 7)


def test_a_missing_grant_blocks_the_rule_until_it_is_given(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY)")
    world.sql(SHORE, "REVOKE INSERT ON fleet.* FROM hawser", user="root")
    try:
        world.write("INSERT INTO x_t VALUES (1)")
        eventually(lambda: "INSERT command denied" in (world.flow()["reason"] or ""))
    finally:
        world.sql(SHORE, "GRANT INSERT ON fleet.* TO hawser", user="root")
    world.assert_equal()


def test_a_row_locked_on_the_target_blocks_only_its_rule_and_the_rules_that_depend_on_it(world):
    world.create(
        "CREATE TABLE x_t (id INT PRIMARY KEY, n INT); CREATE TABLE x_other (id INT PRIMARY KEY);"
        "CREATE TABLE x_child (id INT PRIMARY KEY, up INT, FOREIGN KEY (up) REFERENCES x_t (id) ON DELETE CASCADE)"
    )
    tables = ("x_t", "x_child", "x_other")
    world.publish(*map(world.rule, tables))
    world.write("INSERT INTO x_t VALUES (0, 0), (1, 0)")
    world.wait()
    with world.cursor(SHORE) as holder:
        holder.execute("BEGIN")
        holder.execute(world.named("SELECT * FROM x_t WHERE id = 1 FOR UPDATE"))
        world.write(
            "UPDATE x_t SET n = 1; INSERT INTO x_t VALUES (2, 0), (3, 0); INSERT INTO x_child VALUES (1, 2), (2, 3);"
            "DELETE FROM x_t WHERE id = 3; INSERT INTO x_other VALUES (1)"
        )
        eventually(lambda: world.read("SELECT id FROM x_other"))
        eventually(lambda: "Its row has the key 1." in (world.flow()["reason"] or ""))
        # The change before the blocked one has been applied, and Hawser locks no row while it waits.
        assert world.read("SELECT n FROM x_t WHERE id = 0 FOR UPDATE NOWAIT") == [(1,)]
        eventually(lambda: "foreign key" in (world.flow("x_child")["reason"] or ""))
    world.assert_equal(*tables)
    assert world.read("SELECT * FROM x_child") == [(1, 2)]
    log = world.fleet.process("shore/worker").log.read_text("utf-8")
    assert ("Another session holds a lock" in log, "has the key" in log) == (True, False)


# The table whose rule is blocked, the child's foreign key action, and what the ship does meanwhile.
DEPENDENT_CHANGES = {
    "a new child of a parent that is replaced": (
        "x_t",
        "CASCADE",
        "DELETE FROM x_t WHERE id = 1; INSERT INTO x_t VALUES (1, 5); INSERT INTO x_child VALUES (2, 1, 0)",
    ),
    "a new child that would keep its parent from being replaced": (
        "x_t",
        "RESTRICT",
        "DELETE FROM x_t WHERE id = 1; INSERT INTO x_t VALUES (1, 5); INSERT INTO x_child VALUES (2, 1, 0)",
    ),
    "a moved child that would keep its parent's key from changing": (
        "x_t",
        "RESTRICT",
        "UPDATE x_t SET id = 3 WHERE id = 1; INSERT INTO x_t VALUES (1, 5); UPDATE x_child SET up = 1",
    ),
    "a parent that a held child needed": (
        "x_child",
        "RESTRICT",
        "INSERT INTO x_child VALUES (2, 1, 0); UPDATE x_child SET up = 2; DELETE FROM x_t WHERE id = 1",
    ),
    "a row that moves to another rule of its table": ("x_t", "RESTRICT", "UPDATE x_t SET n = -1 WHERE id = 1"),
}


@pytest.mark.parametrize("name", DEPENDENT_CHANGES)
def test_a_change_does_not_overtake_a_parked_change_that_it_depends_on(world, name):
    blocked_table, action, script = DEPENDENT_CHANGES[name]
    world.create(
        "CREATE TABLE x_t (id INT PRIMARY KEY, n INT); CREATE TABLE x_other (id INT PRIMARY KEY);"
        "CREATE TABLE x_child (id INT PRIMARY KEY, up INT, n INT,"
        f" FOREIGN KEY (up) REFERENCES x_t (id) ON DELETE {action})"
    )
    below = world.rule(name="x_below", filter={"n": {"lt": 0}})
    world.publish(world.rule(filter={"n": {"ge": 0}}), below, world.rule("x_child"), world.rule("x_other"))
    world.write("INSERT INTO x_t VALUES (1, 0), (2, 0), (9, 0); INSERT INTO x_child VALUES (9, 9, 0)")
    world.wait()
    with world.cursor(SHORE) as holder:
        holder.execute("BEGIN")
        holder.execute(world.named(f"SELECT * FROM {blocked_table} WHERE id = 9 FOR UPDATE"))
        world.write(f"UPDATE {blocked_table} SET n = 1 WHERE id = 9; {script}; INSERT INTO x_other VALUES (1)")
        eventually(lambda: world.read("SELECT id FROM x_other"))
    world.assert_equal("x_t", "x_child")
    assert world.rejections("x_below") == {}


def test_a_change_that_leaves_a_childs_parent_the_same_is_applied_while_the_parents_rule_is_blocked(world):
    world.create(
        "CREATE TABLE x_t (id INT PRIMARY KEY, n INT);"
        "CREATE TABLE x_child (id INT PRIMARY KEY, up INT, n INT, FOREIGN KEY (up) REFERENCES x_t (id))"
    )
    world.publish(world.rule(), world.rule("x_child"))
    world.write("INSERT INTO x_t VALUES (1, 0), (9, 0); INSERT INTO x_child VALUES (1, 1, 0), (2, 1, 0)")
    world.wait()
    with world.cursor(SHORE) as holder:
        holder.execute("BEGIN")
        holder.execute(world.named("SELECT * FROM x_t WHERE id = 9 FOR UPDATE"))
        world.write("UPDATE x_t SET n = 1 WHERE id = 9; DELETE FROM x_child WHERE id = 2; UPDATE x_child SET n = 1")
        eventually(lambda: world.read("SELECT * FROM x_child") == [(1, 1, 1)])
    world.assert_equal("x_t", "x_child")


def test_a_triggers_own_error_number_rejects_the_row_and_a_triggers_write_is_not_overwritten(world):
    world.create("CREATE TABLE x_t (id INT PRIMARY KEY); CREATE TABLE x_u (id INT PRIMARY KEY, n INT)")
    world.read(
        "CREATE TRIGGER x_g BEFORE INSERT ON x_t FOR EACH ROW IF NEW.id = 1 THEN UPDATE x_u SET n = 99;"
        " ELSE SIGNAL SQLSTATE '45000' SET MYSQL_ERRNO = 2001, MESSAGE_TEXT = 'hush'; END IF"
    )
    world.publish(world.rule(), world.rule("x_u"))
    for script in ("INSERT INTO x_u VALUES (1, 0)", "BEGIN; INSERT INTO x_t VALUES (1); UPDATE x_u SET n = 1; COMMIT"):
        world.write(script)
        world.wait()
    world.write("INSERT INTO x_t VALUES (2)")
    world.wait()
    assert (world.read("SELECT n FROM x_u"), world.results(rule="x_u")[-1]) == ([(99,)], ("1", "CONFLICT_RECORDED"))
    assert world.rejections() == {"2": "the target refused the row: a trigger raised an error, MySQL error 2001"}


def test_a_row_too_large_for_kafka_is_reported_and_does_not_stop_the_capture(world):
    big = "id INT PRIMARY KEY, n INT, " + ", ".join(f"b{at} LONGBLOB" for at in range(8))
    world.create(f"CREATE TABLE x_t ({big}); CREATE TABLE x_unsynced ({big}); CREATE TABLE x_listed ({big})")
    world.publish(world.rule(columns=["id", "n"]), world.rule("x_listed"))
    world.write("INSERT INTO x_unsynced (id, b0, b1) VALUES (1, REPEAT('a', 60 << 20), REPEAT('b', 10 << 20))")
    many = ", ".join(f"b{at} = REPEAT(RANDOM_BYTES(1024), 7168)" for at in range(8))
    world.write(f"INSERT INTO x_t SET id = 1, n = 1, {many}; UPDATE x_t SET n = 2")
    world.write("INSERT INTO x_listed (id, b0) VALUES (1, REPEAT('a', 9 << 20)), (2, 'small')")
    world.wait()
    assert world.read("SELECT id, n FROM x_t") == [(1, 2)]
    assert world.read("SELECT id FROM x_listed") == [(2,)]
    assert world.rejections("x_listed") == {"1": 'column "b0" holds 9 MiB, which is too large to capture with its row'}
    named = world.named('A row of fleet.x_unsynced is too large for Kafka because of "b0" (60 MiB), "b1" (10 MiB)')
    assert named in world.hawser("status")
    eventually(lambda: named in world.ship("status"))

"""Three-way conflicts: edits of different columns both stand, and both ends' additions to a counter count."""

from functools import partial

import pytest

from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE, eventually

ORDER = """
CREATE TABLE x_t (
  id INT PRIMARY KEY, status VARCHAR(12) NOT NULL, due DATE, price DECIMAL(8, 2), currency CHAR(3),
  updated_at TIMESTAMP(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6) ON UPDATE CURRENT_TIMESTAMP(6)
)"""
STOCK = "CREATE TABLE x_t (id INT PRIMARY KEY, quantity INT UNSIGNED, balance DECIMAL(30, 2) DEFAULT 0, note CHAR(9))"
LAST_WRITE = {"strategy": "last_write_wins", "column": "updated_at"}
COUNTERS = {"additive": ["quantity", "balance"]}


def start_rule(world, ddl, conflict, rows, fleet=False):
    """Publishes a two-way rule with those conflict settings, and syncs the rows that the SQL `rows` inserts."""
    (world.sync_fleet if fleet else world.sync)(ddl, **BOTH | {"conflict": conflict})
    world.sql(SHORE, rows)
    world.wait()


def sync_orders(world, conflict, count=1):
    rows = ",".join(f"({key}, 'open', '2026-01-01', 10, 'USD')" for key in range(1, count + 1))
    start_rule(world, ORDER, conflict, f"INSERT INTO x_t (id, status, due, price, currency) VALUES {rows}")


def sync_stocks(world, conflict, count=1, fleet=False):
    rows = ",".join(f"({key}, 10)" for key in range(1, count + 1))
    start_rule(world, STOCK, conflict, f"INSERT INTO x_t (id, quantity) VALUES {rows}", fleet)


def write_offline(world, *writes):
    """Makes each write, a pair of a site and its SQL, while the link is down. Then waits for sync."""
    with world.offline():
        for site, sql in writes:
            world.sql(site, sql)
    world.wait()


def equal_rows(world, columns, *sites):
    """Asserts that the sites are equal in every column, and returns the named columns of each row as text."""
    sites = sites or (SHIP, SHORE)
    assert [world.dump(site) for site in sites] == [world.dump(SHORE)] * len(sites)
    return [row for (row,) in world.sql(SHORE, f"SELECT CONCAT_WS(' ', {columns}) FROM x_t ORDER BY id")]


def outcomes(world):
    return [(conflict["key"], conflict["state"], conflict["taken"]) for conflict in world.conflicts()]


@pytest.mark.parametrize(
    ("conflict", "clash"), [(LAST_WRITE, "ship"), ({"strategy": "shore_wins"}, "shore")], ids=["last_write", "shore"]
)
def test_edits_of_different_columns_both_stand_and_the_strategy_decides_only_a_real_clash(world, conflict, clash):
    sync_orders(world, conflict | {"together": [["price", "currency"]]}, 3)
    write_offline(
        world,
        (SHIP, "UPDATE x_t SET status = 'done' WHERE id = 1"),
        (SHORE, "UPDATE x_t SET due = '2026-02-02'; UPDATE x_t SET status = 'shore' WHERE id = 2"),
        (SHORE, "UPDATE x_t SET currency = 'EUR' WHERE id = 3"),
        (SHIP, "UPDATE x_t SET status = 'ship', price = 11 WHERE id = 2; UPDATE x_t SET price = 12 WHERE id = 3"),
    )
    assert equal_rows(world, "status, due, price, currency") == [
        "done 2026-02-02 10.00 USD",
        f"{clash} 2026-02-02 11.00 USD",
        "open 2026-02-02 " + {"ship": "12.00 USD", "shore": "10.00 EUR"}[clash],
    ]
    first = world.json("conflicts", "show", world.conflicts("--key", 1)[0]["id"])
    assert (first["state"], first["taken"], first["decided_by"]) == ("CONFIRMED", "merged", "hawser")
    assert (first["ancestor"]["row"]["status"], first["ancestor"]["row"]["due"]) == ("open", "2026-01-01")
    assert first["changed_by"] == {"status": "ship", "due": "shore", "updated_at": "both"}
    assert first["verdict"]["row"]["updated_at"] == first["shore"]["row"]["updated_at"]


def test_merge_none_keeps_one_ends_row_whole(world):
    sync_orders(world, LAST_WRITE | {"merge": "none"})
    write_offline(world, (SHIP, "UPDATE x_t SET status = 'done'"), (SHORE, "UPDATE x_t SET due = '2026-02-02'"))
    assert (equal_rows(world, "status, due"), outcomes(world)) == (["open 2026-02-02"], [("1", "CONFIRMED", "shore")])


def test_a_manual_rule_that_merges_leaves_only_real_clashes_to_a_person(world):
    sync_orders(world, {"strategy": "manual", "merge": "columns"}, 2)
    write_offline(
        world,
        (SHIP, "UPDATE x_t SET status = 'done'"),
        (SHORE, "UPDATE x_t SET due = NULL; UPDATE x_t SET status = 'late' WHERE id = 2"),
    )
    assert sorted(outcomes(world)) == [("1", "CONFIRMED", "merged"), ("2", "AWAITING_MANUAL", None)]
    assert "Both ends changed status." in world.conflicts("--key", 2)[0]["summary"]


def test_a_person_sees_who_changed_what_and_takes_the_merge_or_types_a_value(world):
    sync_orders(world, "manual")
    write_offline(
        world,
        (SHIP, "UPDATE x_t SET status = 'done', price = 11"),
        (SHORE, "UPDATE x_t SET due = '2026-02-02', price = 12"),
    )
    (conflict,) = world.conflicts()
    lines = [line.split() for line in world.hawser("conflicts", "show", conflict["id"]).splitlines()]
    assert ["COLUMN", "SHIP", "SHORE", "ANCESTOR", "MERGED", "CHANGED", "BY"] in lines
    assert ["*", "status", "done", "open", "open", "done", "ship"] in lines
    assert ["*", "price", "11", "12", "10", "(choose)", "both"] in lines

    for options, complaint in (
        ([], "Both ends changed price"),
        (["--set", "price=cheap"], 'value for "price" is not a number'),
        (["--set", "price=1.234"], "does not fit DECIMAL(8,2)"),
        (["--set", "id=2"], "part of the key"),
        (["--set", "status=NULL", "--column", "price=ship"], "cannot be NULL"),
        (["--set", "price=1", "--column", "PRICE=ship"], "named twice"),
        (["--set", "price"], "NAME=VALUE"),
    ):
        assert complaint in world.resolve(conflict, "--take", "merged", *options, status=2)
    world.resolve(conflict, "--take", "Merged", "--set", "Price= 11.50", "--set", "currency=null")
    world.wait()
    assert equal_rows(world, "status, due, price, currency IS NULL") == ["done 2026-02-02 11.50 1"]
    assert outcomes(world) == [("1", "CONFIRMED", "merged")]


def test_a_row_that_only_the_ship_had_is_not_used_as_the_ancestor(world):
    """As the ancestor, that row would hide the edit that was rejected, and the merge would drop the edit."""
    sync_orders(world, LAST_WRITE)
    world.sql(SHORE, "ALTER TABLE x_t ADD CONSTRAINT x_cheap CHECK (price < 100)")
    world.sql(SHIP, "UPDATE x_t SET price = 500")
    world.wait()
    world.sql(SHIP, "UPDATE x_t SET status = 'done'")
    world.wait()
    (conflict,) = world.conflicts()
    assert (conflict["state"], "is not known" in conflict["summary"]) == ("AWAITING_MANUAL", True)
    assert world.json("conflicts", "show", conflict["id"])["ancestor"] is None
    assert "no merge" in world.resolve(conflict, "--take", "merged", status=2)


def test_both_ends_additions_to_a_counter_count_also_when_they_are_equal(world):
    sync_stocks(world, {"strategy": "shore_wins"} | COUNTERS, 4)
    write_offline(
        world,
        (SHIP, "UPDATE x_t SET quantity = quantity - 3, balance = balance + 0.1 WHERE id = 1"),
        (SHORE, "UPDATE x_t SET quantity = quantity + 5, balance = balance + 1234567890123456789012345.2 WHERE id = 1"),
        *((site, "UPDATE x_t SET quantity = quantity + 5 WHERE id = 2") for site in (SHIP, SHORE)),
        *((site, "UPDATE x_t SET quantity = quantity + 1 WHERE id = 3") for site in (SHIP, SHORE) * 3),
        *((site, "UPDATE x_t SET note = 'same' WHERE id = 4") for site in (SHIP, SHORE)),
    )
    assert equal_rows(world, "quantity, balance") == [
        "12 1234567890123456789012345.30",
        "20 0.00",
        "16 0.00",
        "10 0.00",
    ]
    assert {state for _, state, _ in outcomes(world)} <= {"CONFIRMED", "EXPIRED"}


def test_on_a_manual_rule_two_equal_additions_are_a_conflict_whose_merge_counts_both(world):
    sync_stocks(world, {"strategy": "manual"} | COUNTERS)
    write_offline(world, *((site, "UPDATE x_t SET quantity = quantity + 5") for site in (SHIP, SHORE)))
    assert outcomes(world) == [("1", "AWAITING_MANUAL", None)]
    world.resolve(world.conflicts()[0], "--take", "merged")
    world.wait()
    assert equal_rows(world, "quantity") == ["20"]


def test_a_merge_that_the_shore_has_applied_is_not_counted_again_when_it_expires_on_the_ship(world):
    sync_stocks(world, {"strategy": "manual"} | COUNTERS)
    write_offline(
        world, (SHIP, "UPDATE x_t SET quantity = quantity - 3"), (SHORE, "UPDATE x_t SET quantity = quantity + 5")
    )
    with world.offline():
        world.sql(SHIP, "UPDATE x_t SET quantity = quantity - 1")
        world.resolve(world.conflicts()[0], "--take", "merged")
        eventually(lambda: world.sql(SHORE, "SELECT quantity FROM x_t") == [(12,)])
        world.sql(SHORE, "UPDATE x_t SET quantity = quantity + 100")
    world.wait()
    assert outcomes(world) == [("1", "EXPIRED", "merged"), ("1", "AWAITING_MANUAL", None)]
    world.resolve(world.conflicts()[1], "--take", "merged")
    world.wait()
    assert equal_rows(world, "quantity") == ["111"]


def test_a_write_of_the_shore_that_a_verdict_has_overruled_does_not_clash_again(world):
    sync_orders(world, "manual")
    write_offline(world, (SHIP, "UPDATE x_t SET status = 'ship'"), (SHORE, "UPDATE x_t SET status = 'shore'"))
    with world.offline():
        world.sql(SHIP, "UPDATE x_t SET status = 'later'")
        world.resolve(world.conflicts()[0], "--take", "ship")
        eventually(lambda: world.sql(SHORE, "SELECT status FROM x_t") == [("ship",)])
    world.wait()
    assert world.json("conflicts", "show", world.conflicts()[1]["id"])["changed_by"]["status"] == "ship"


def test_a_sum_that_mysql_refuses_goes_to_a_person(world):
    sync_stocks(world, {"strategy": "shore_wins"} | COUNTERS)
    write_offline(world, *((site, "UPDATE x_t SET quantity = quantity - 8") for site in (SHIP, SHORE)))
    waiting = world.conflicts()[-1]
    assert (waiting["state"], "out of range" in waiting["summary"]) == ("AWAITING_MANUAL", True)
    world.resolve(waiting, "--set", "quantity=0")
    world.wait()
    assert equal_rows(world, "quantity") == ["0"]


def test_every_addition_of_three_sites_counts_once_over_flapping_links(world):
    sync_stocks(world, {"strategy": "shore_wins"} | COUNTERS, 2, fleet=True)
    sites = (SHORE, SHIP, OTHER_SHIP)
    for step in range(90):
        if step % 7 == 0:
            world.fleet.link(sites[1 + step % 2], up=step % 3 != 0)
        addition = f"UPDATE x_t SET quantity = quantity + 1 WHERE id <= {1 + step % 2}; DO SLEEP(0.05)"
        eventually(partial(world.try_commit, sites[step % 3], addition))
    for ship in sites[1:]:
        world.fleet.link(ship, up=True)
    eventually(lambda: world.wait() or all(conflict["closed_at"] for conflict in world.conflicts()), 300)
    assert equal_rows(world, "quantity", *sites) == ["100", "55"]


def test_a_new_two_way_version_must_say_whether_a_column_is_a_counter(world):
    world.create("CREATE TABLE x_t (id INT PRIMARY KEY, account_id INT, discount INT, runningHours INT, 库存量 INT)")
    output = world.publish(world.rule(**BOTH), status=2)
    assert [
        name in output for name in ("additive: [runningHours]", "absolute: [库存量]", "account_id", "discount")
    ] == [*(True, True, False, False)]
    declared = {"strategy": "manual", "additive": "库存量", "absolute": ["RUNNINGHOURS"]}
    assert "warning" not in world.publish(world.rule(**BOTH | {"conflict": declared}))
    assert "warning" not in world.publish(world.rule())


def test_a_later_write_on_the_shore_shows_in_the_open_conflict_and_refuses_a_decision_on_the_old_row(world):
    sync_orders(world, "manual")
    write_offline(world, (SHIP, "UPDATE x_t SET status = 'ship'"), (SHORE, "UPDATE x_t SET status = 'shore'"))
    (conflict,) = world.conflicts()
    with world.offline():
        world.sql(SHORE, "UPDATE x_t SET status = 'later'")
        assert "Look again" in world.resolve(conflict, "--take", "ship", "--revision", conflict["revision"], status=1)
        eventually(lambda: world.conflicts()[0]["revision"] == conflict["revision"] + 1)
        shown = world.json("conflicts", "show", conflict["id"])
        assert (shown["shore"]["row"]["status"], shown["revision"]) == ("later", conflict["revision"] + 1)
        world.resolve(conflict, "--take", "shore", "--revision", shown["revision"])
    world.wait()
    assert (equal_rows(world, "status"), outcomes(world)) == (["later"], [("1", "CONFIRMED", "shore")])

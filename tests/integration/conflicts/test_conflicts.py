"""The outcome of each kind of clash between the ship's and the shore's writes on a two-way rule."""

from random import Random

import pytest

from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE, eventually

TABLE = "CREATE TABLE x_t (id INT PRIMARY KEY, v VARCHAR(20), at DATETIME)"
LAST_WRITE = {"strategy": "last_write_wins", "column": "at"}
STRATEGIES = ("shore_wins", LAST_WRITE, "manual")
DELETE = "DELETE FROM x_t WHERE id = @id"


def update(value, year):
    return f"UPDATE x_t SET v = '{value}', at = MAKEDATE({year}, 1) WHERE id = @id"


def insert(value, year):
    return f"INSERT INTO x_t VALUES (@id, '{value}', MAKEDATE({year}, 1))"


THERE_AND_BACK = f"{update('B', 2021)}; {update('A', 2020)}"
# What the ship does, what the shore does, and whose row stands under each of STRATEGIES. None means no conflict.
OUTCOMES = {
    "update, the ship's later": (update("ship", 2022), update("shore", 2021), ("shore", "ship", "person")),
    "update, the shore's later": (update("ship", 2021), update("shore", 2022), ("shore", "shore", "person")),
    "update, a tie": (update("ship", 2021), update("shore", 2021), ("shore", "shore", "person")),
    "update, no time": (update("ship", "NULL"), update("shore", 2021), ("shore", "person", "person")),
    "update, far future": (update("ship", 2999), update("shore", 2021), ("shore", "person", "person")),
    "the same update": (update("B", 2021), update("B", 2021), (None, None, None)),
    "two ways to one row": (f"{update('B', 2021)}; {update('C', 2022)}", update("C", 2022), ("equal",) * 3),
    "update against delete": (update("ship", 2021), DELETE, ("shore", "person", "person")),
    "delete against update": (DELETE, update("shore", 2021), ("shore", "person", "person")),
    "delete against delete": (DELETE, DELETE, (None, None, None)),
    "A>B>A against A>B": (THERE_AND_BACK, update("B", 2021), ("shore", "shore", "person")),
    "A>B against A>B>A": (update("B", 2021), THERE_AND_BACK, ("shore", "ship", "person")),
    "insert against insert": (insert("ship", 2022), insert("shore", 2021), ("person", "person", "person")),
    "insert, the same row": (insert("B", 2021), insert("B", 2021), (None, None, None)),
}


def seed(world, keys, conflict="manual", fleet=False):
    """Publishes a two-way rule with that conflict strategy, and syncs one row for each key."""
    (world.sync_fleet if fleet else world.sync)(TABLE, **BOTH | {"conflict": conflict})
    world.sql(SHORE, "INSERT INTO x_t VALUES " + ",".join(f"({key}, 'A', '2020-01-01')" for key in keys))
    world.wait()


def clash(world, keys=(1,), **settings):
    """Syncs a row for each key, changes each row on both ends while the link is down, and returns the conflicts."""
    seed(world, keys, **settings)
    with world.offline():
        for site, value in ((SHIP, "ship"), (SHORE, "shore")):
            world.sql(site, f"UPDATE x_t SET v = '{value}', at = '{2021 + (site == SHORE)}-01-01'")
    world.wait()
    return world.conflicts()


def values(world, *sites):
    """Returns each site's values of the column `v`, joined by commas. The default sites are the ship and the shore."""
    return [world.sql(site, "SELECT GROUP_CONCAT(v ORDER BY id) FROM x_t")[0][0] for site in sites or (SHIP, SHORE)]


@pytest.mark.parametrize("strategy", range(3), ids=["shore_wins", "last_write_wins", "manual"])
def test_ac_005_each_clash_has_its_outcome(world, strategy):
    seed(world, [key for key, name in enumerate(OUTCOMES) if not name.startswith("insert")], STRATEGIES[strategy])

    def rows():
        return [{row[0]: row for row in world.sql(site, "SELECT * FROM x_t")} for site in (SHIP, SHORE)]

    with world.offline():
        for key, (on_ship, on_shore, _) in enumerate(OUTCOMES.values()):
            world.sql(SHIP, f"SET @id = {key}; {on_ship}")
            world.sql(SHORE, f"SET @id = {key}; {on_shore}")
        # Wait until each end has captured its own writes. Otherwise the outcomes are the same, but a row may be
        # overwritten while its conflict waits.
        written = sum(on_ship.count(";") + 1 for on_ship, _, _ in OUTCOMES.values())
        eventually(lambda: world.ship_status()["pending_events"] == written and world.events("--key", key))
        ships, shores = rows()
    world.wait()

    after, conflicts, actual, expected = rows(), world.conflicts(), {}, {}
    for key, (name, (_, _, outcomes)) in enumerate(OUTCOMES.items()):
        outcome = outcomes[strategy]
        standing = {"person": (ships, shores), "ship": (ships, ships)}.get(outcome, (shores, shores))
        states = {None: [], "person": [("AWAITING_MANUAL", None)]}.get(outcome, [("CONFIRMED", outcome)])
        expected[name] = states, [site_rows.get(key) for site_rows in standing]
        own = [(conflict["state"], conflict["taken"]) for conflict in conflicts if conflict["key"] == str(key)]
        actual[name] = own, [site_rows.get(key) for site_rows in after]
    assert actual == expected

    settled = [conflict for conflict in conflicts if conflict["state"] == "CONFIRMED"]
    assert {tuple(conflict["states"]) for conflict in settled} == {
        ("DETECTED", "AUTO_ARBITRATING", "DECIDED", "NOTIFIED", "CONFIRMED")
    }
    entries = world.json("audit", "list", "--rule", "x_t")
    assert sorted(
        (entry["subject"], entry["actor"]) for entry in entries if entry["action"] == "conflict.decide"
    ) == sorted((f"conflict {conflict['id']}", "hawser") for conflict in settled)

    world.hawser("conflicts", "resolve", "--rule", "x_t", "--take", "ship", "--reason", "The crew knows.")
    world.wait()
    assert world.dump(SHIP) == world.dump(SHORE)
    assert [conflict["state"] for conflict in world.conflicts()] == ["CONFIRMED"] * len(conflicts)


@pytest.mark.parametrize(("strategy", "winner"), [("shore_wins", "first"), (LAST_WRITE, "second")], ids=str)
def test_a_clash_between_two_ships_is_decided_by_the_strategy_and_ends_equal_everywhere(world, strategy, winner):
    seed(world, [1], strategy, fleet=True)
    with world.offline(OTHER_SHIP):
        world.sql(OTHER_SHIP, f"SET @id = 1; {update('second', 2022)}")
        world.sql(SHIP, f"SET @id = 1; {update('first', 2021)}")
        world.hawser("wait", "--node", SHIP)
    world.wait()
    (conflict,) = world.conflicts()
    assert (conflict["node"], conflict["state"]) == (OTHER_SHIP, "CONFIRMED")
    assert values(world, SHORE, SHIP, OTHER_SHIP) == [winner] * 3
    shown = world.json("conflicts", "show", conflict["id"])
    assert (shown["ship"]["writer"], shown["shore"]["writer"]) == (OTHER_SHIP, SHIP)


@pytest.mark.parametrize("first", [SHIP, SHORE])
def test_one_clash_makes_one_conflict_whichever_end_saw_it_first(world, first):
    """An end whose capture is down cannot send its own write, so only that end can see the clash."""
    seed(world, [1])
    other = SHORE if first == SHIP else SHIP

    def applied():
        ledger = "SELECT COALESCE(SUM(seq), 0) FROM hawser.ledger WHERE origin = %s AND stream = 'main'"
        return world.sql(first, ledger, [other], user="root")[0][0]

    before = applied()
    world.fleet.kill(f"{first}/capture")
    world.sql(first, f"UPDATE x_t SET v = '{first}'")
    world.sql(other, f"UPDATE x_t SET v = '{other}'")
    eventually(lambda: applied() > before)
    world.fleet.start(f"{first}/capture")
    world.wait()
    assert [conflict["state"] for conflict in world.conflicts()] == ["AWAITING_MANUAL"]
    assert values(world) == [SHIP, SHORE]
    assert {event["result"] for event in world.events() if event["conflict"]} == {
        "CONFLICT_RECORDED",
        "COMMAND_CONFLICT_REPORTED",
    }


def test_alternating_edits_never_clash_and_an_open_conflict_delays_no_other_key(world):
    clash(world)
    world.sql(SHIP, "INSERT INTO x_t (id, v) VALUES (2, '')")
    for site in (SHORE, SHIP, SHIP, SHORE):
        world.wait()
        world.sql(site, "UPDATE x_t SET v = CONCAT(v, '+') WHERE id = 2")
    world.sql(SHIP, "UPDATE x_t SET v = 'again' WHERE id = 1")
    world.wait()
    assert values(world) == ["again,++++", "shore,++++"]
    assert [(conflict["key"], conflict["state"]) for conflict in world.conflicts()] == [("1", "AWAITING_MANUAL")]
    assert world.results("--key", "1")[-1] == ("1", "CONFLICT_RECORDED")
    assert "1 open conflict" in world.hawser("status", "--problems", status=1)


LATER_WRITES = {
    "a new value": "UPDATE x_t SET v = 'later'",
    "there and back": "SET @v = (SELECT v FROM x_t); UPDATE x_t SET v = ''; UPDATE x_t SET v = @v",
    "a delete": "DELETE FROM x_t",
}


@pytest.mark.parametrize("write", LATER_WRITES)
@pytest.mark.parametrize("site", [SHIP, SHORE])
def test_ac_007_a_verdict_expires_rather_than_overwrite_a_later_write(world, site, write):
    (conflict,) = clash(world)
    end, other = ("ship", "shore") if site == SHIP else ("shore", "ship")
    # No verdict is applied meanwhile: the ship has no link, or the shore has no worker.
    with world.offline() if site == SHIP else world.without("shore/worker"):
        world.resolve(conflict, "--take", other, "--revision", conflict["revision"])
        world.sql(site, LATER_WRITES[write])
        later = world.dump(site)
    world.wait()
    expired, successor = world.conflicts()
    assert (expired["states"][-2:], expired["superseded_by"]) == (["NOTIFIED", "EXPIRED"], successor["id"])
    assert (successor["state"], successor["supersedes"]) == ("AWAITING_MANUAL", conflict["id"])
    assert world.dump(site) == later
    row = world.json("conflicts", "show", successor["id"])[end]["row"]
    assert (row and row["v"]) == values(world, site)[0]

    world.resolve(successor, "--take", end)
    world.wait()
    assert (world.dump(SHIP), world.dump(SHORE)) == (later, later)
    assert [conflict["state"] for conflict in world.conflicts()] == ["EXPIRED", "CONFIRMED"]


def test_a_verdict_waits_for_a_capture_that_is_down_and_leaves_the_row_unlocked(world):
    (conflict,) = clash(world)
    world.fleet.kill(f"{SHIP}/capture")
    world.sql(SHIP, LATER_WRITES["there and back"])
    world.resolve(conflict, "--take", "shore")
    eventually(lambda: "capture is behind" in (world.flow(direction="down")["reason"] or ""))
    assert world.sql(SHIP, "SELECT v FROM x_t FOR UPDATE") == [("ship",)]
    world.fleet.start(f"{SHIP}/capture")
    world.wait()
    assert ([conflict["state"] for conflict in world.conflicts()], values(world)[0]) == (
        ["EXPIRED", "AWAITING_MANUAL"],
        "ship",
    )


def test_an_insert_is_a_conflict_if_the_application_inserts_the_same_key_just_before_it(world):
    world.sync(TABLE, **BOTH)
    with world.racing_write(SHORE, "INSERT INTO x_t (id, v) VALUES (1, 'shore')"):
        world.sql(SHIP, "INSERT INTO x_t (id, v) VALUES (1, 'ship')")
    assert sorted(world.results()) == [("1", "COMMAND_CONFLICT_REPORTED"), ("1", "CONFLICT_RECORDED")]


@pytest.mark.parametrize(("site", "other", "take"), [(SHIP, SHORE, "shore"), (SHORE, SHIP, "ship")])
def test_a_verdict_expires_if_its_missing_row_is_inserted_and_deleted_just_before_the_verdicts_insert(
    world, site, other, take
):
    seed(world, [1])
    with world.offline():
        world.sql(site, "DELETE FROM x_t")
        world.sql(other, "UPDATE x_t SET v = 'B'")
    world.wait()
    with world.racing_write(site, "INSERT INTO x_t (id) VALUES (1); DELETE FROM x_t"):
        world.resolve(world.conflicts()[0], "--take", take)
    assert [conflict["state"] for conflict in world.conflicts()] == ["EXPIRED", "AWAITING_MANUAL"]
    assert values(world, site) == [None]


@pytest.mark.parametrize("insert_arrives_first", [False, True])
def test_a_verdict_for_no_row_does_not_delete_one_that_is_inserted_just_before_it_commits(world, insert_arrives_first):
    seed(world, [1])
    with world.offline():
        world.sql(SHORE, "DELETE FROM x_t")
        world.sql(SHIP, f"SET @id = 1; {update('B', 2021)}")
    world.wait()
    results = len(world.results())
    commit = "UPDATE ON hawser.ledger", "NEW.stream LIKE 'verdict%' AND NEW.letters IS NOT NULL"
    until = (lambda: len(world.results()) > results) if insert_arrives_first else None
    with world.racing_write(SHORE, f"SET @id = 1; {insert('B', 2021)}", *commit, until):
        world.resolve(world.conflicts()[0], "--take", "shore")
    assert (values(world, SHIP), values(world, SHORE)) == (["B"], ["B"])
    assert [conflict["state"] for conflict in world.conflicts()] == ["EXPIRED", "AWAITING_MANUAL"]


def test_two_spellings_of_a_key_are_one_conflict(world):
    world.sync("CREATE TABLE x_t (id VARCHAR(9) COLLATE utf8mb4_0900_ai_ci PRIMARY KEY, v CHAR(9))", **BOTH)
    with world.offline():
        world.sql(SHIP, "INSERT INTO x_t VALUES ('été', 'ship')")
        world.sql(SHORE, "INSERT INTO x_t VALUES ('ETE', 'shore')")
    world.wait()
    (conflict,) = world.conflicts()
    world.resolve(conflict, "--take", "ship")
    world.wait()
    assert [world.sql(site, "SELECT * FROM x_t") for site in (SHIP, SHORE)] == [[("été", "ship")]] * 2


def test_a_child_waits_for_its_parents_conflict(world):
    child = "CREATE TABLE x_child (id INT PRIMARY KEY, up INT, FOREIGN KEY (up) REFERENCES x_t (id))"
    seed(world, [1])
    world.create(child)
    world.publish(world.rule("x_child", **BOTH))
    with world.offline():
        world.sql(SHIP, "UPDATE x_t SET v = 'ship'; INSERT INTO x_child VALUES (1, 1)")
        world.sql(SHORE, "DELETE FROM x_t")
    world.wait()
    (parent,), (waiting,) = world.conflicts(), world.conflicts(rule="x_child")
    assert f"Waiting for conflict {parent['id']}" in waiting["summary"]
    world.resolve(parent, "--take", "ship")
    world.wait()
    assert world.sql(SHORE, "SELECT v, x_child.id FROM x_t JOIN x_child ON up = x_t.id") == [("ship", 1)]
    assert [(conflict["state"], conflict["decided_by"]) for conflict in world.conflicts(rule="x_child")] == [
        ("CONFIRMED", "hawser")
    ]


@pytest.mark.parametrize("number", [0, *(pytest.param(number, marks=pytest.mark.long) for number in range(1, 4))])
@pytest.mark.thorough("[1-3]")
def test_random_writes_on_three_sites_over_flapping_links_end_equal(world, number):
    random, sites = Random(number), (SHORE, SHIP, OTHER_SHIP)
    seed(world, range(6), STRATEGIES[number % 3], fleet=True)

    def decide():
        side = random.choice(["ship", "shore"])
        world.hawser("conflicts", "resolve", "--rule", "x_t", "--take", side, "--reason", "By lot.", status=None)

    for _ in range(400):
        value, year, draw = random.choice("ABC"), random.choice([2020, 2021]), random.random()
        if draw < 0.05:
            world.fleet.link(random.choice(sites[1:]), up=random.random() < 0.7)
        elif draw < 0.08:
            decide()
        else:
            statements = [
                update(value, year),
                insert(value, year).replace("INSERT", "INSERT IGNORE"),
                DELETE,
                f"UPDATE IGNORE x_t SET id = {random.randrange(8)} WHERE id = @id",
            ]
            statement = random.choices(statements, weights=[12, 4, 2, 1])[0]
            world.try_commit(random.choice(sites), f"SET @id = {random.randrange(8)}; {statement}; DO SLEEP(0.02)")
    for ship in sites[1:]:
        world.fleet.link(ship, up=True)

    def settled():
        decide()
        world.wait()
        return all(conflict["closed_at"] for conflict in world.conflicts())

    eventually(settled, 300)
    assert world.dump(SHIP) == world.dump(SHORE) == world.dump(OTHER_SHIP)
    assert world.conflicts()
    assert [result for _, result in world.results() if "REJECTED" in result] == []


@pytest.mark.long
def test_a_load_does_not_bring_back_a_row_whose_delete_is_in_conflict(world):
    world.create(TABLE)
    for site in (SHIP, SHORE):
        world.sql(site, "INSERT INTO x_t (id, v) VALUES (1, 'both')")
    with world.offline():
        world.hawser("rules", "apply", world.rule_file(world.rule(**BOTH | {"initial_load": "shore"})), "--publish")
        (load,) = eventually(world.loads)
        world.hawser("loads", "pause", load["id"])
    eventually(lambda: world.flow()["start_position"] and world.flow(direction="down")["start_position"])
    with world.offline():
        world.sql(SHIP, "DELETE FROM x_t")
        world.sql(SHORE, "UPDATE x_t SET v = 'shore'")
    eventually(lambda: [conflict for conflict in world.conflicts() if conflict["state"] == "AWAITING_MANUAL"])
    world.hawser("loads", "resume", load["id"])
    world.wait()
    assert (world.sql(SHIP, "SELECT * FROM x_t"), len(world.conflicts())) == ([], 1)

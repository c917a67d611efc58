"""The recipes of docs/schemas.md: an application is upgraded site by site, in any order, and no edit is lost."""

import pytest

from tests.integration.conflicts.test_merging import write_offline
from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE, both_ways, eventually

TABLE = """
CREATE TABLE x_t (
  id INT PRIMARY KEY, vessel VARCHAR(9), title VARCHAR(10), due DATE, note VARCHAR(20),
  updated_at TIMESTAMP(6) NOT NULL DEFAULT CURRENT_TIMESTAMP(6) ON UPDATE CURRENT_TIMESTAMP(6)
)"""
LAST_WRITE = {"strategy": "last_write_wins", "column": "updated_at"}
ADD = "ALTER TABLE x_t ADD critical TINYINT NOT NULL DEFAULT 0"
RENAME = "ALTER TABLE x_t RENAME COLUMN due TO due_date"
SITES = (SHORE, SHIP, OTHER_SHIP)


class Application:
    """One table on the shore and on two ships. Rows 1 to 5 are the first ship's, and row 9 is the other's."""

    def __init__(self, world, conflict=LAST_WRITE, direction="both"):
        self.world = world
        world.set_direction("up" if direction == "up" else "down")
        two_way = BOTH | {"conflict": conflict} if direction == "both" else {}
        self.settings = {"nodes": [SHIP, OTHER_SHIP], "filter": {"vessel": "$node.id"}} | two_way
        world.sql(OTHER_SHIP, TABLE)
        world.sync(TABLE, **self.settings)
        for ship, keys in ((SHIP, range(1, 6)), (OTHER_SHIP, [9])):
            rows = ",".join(f"({key}, '{ship}', 'old', '2026-01-01', 'note {key}')" for key in keys)
            world.sql(
                ship if direction == "up" else SHORE, f"INSERT INTO x_t (id, vessel, title, due, note) VALUES {rows}"
            )
        world.wait()

    def publish(self, without=()):
        """Publishes a version with the columns that the shore has now, and waits for no ship."""
        names = [name for name, *_ in self.world.sql(SHORE, "SHOW COLUMNS FROM x_t") if name not in without]
        file = self.world.rule_file(self.world.rule(columns=names, **self.settings))
        return self.world.hawser("rules", "apply", file, "--publish")

    def await_version(self, number, ship=SHIP):
        """Waits until the ship runs that version of the rule, and then for sync."""
        rollout = ("rules", "rollout", "x_t")
        eventually(
            lambda: (ship, number) in [(node["node"], node["active_version"]) for node in self.world.json(*rollout)]
        )
        self.world.wait()

    def rows(self, columns, ship=SHIP, on_shore=None):
        """Asserts that the shore has the same rows as the ship, and returns them as text."""
        sql = "SELECT CONCAT_WS(' ', id, {}) FROM x_t WHERE vessel = %s ORDER BY id"
        own = self.world.sql(ship, sql.format(columns), [ship])
        assert self.world.sql(SHORE, sql.format(on_shore or columns), [ship]) == own
        return [text for (text,) in own]

    def assert_healthy(self, conflicts=0):
        """Asserts that the sites are equal, with no rejection, no drift, and only that many confirmed conflicts."""
        world = self.world
        assert [conflict["state"] for conflict in world.conflicts() if conflict["state"] != "EXPIRED"] == [
            "CONFIRMED"
        ] * conflicts
        assert [result for _, result in world.results() if "REJECTED" in result] == []
        assert (world.verify(), world.verify(node=OTHER_SHIP), world.alerts("drift", "x_t")) == ({}, {}, [])


@pytest.mark.parametrize("conflict", [LAST_WRITE, "shore_wins", "manual"], ids=["last_write", "shore_wins", "manual"])
def test_an_added_column_keeps_what_each_end_entered_before_it_had_the_new_version(world, conflict):
    app = Application(world, conflict)
    with world.offline():
        world.sql(SHORE, f"{ADD}; UPDATE x_t SET critical = 2 WHERE id = 2")
        assert "from the end that has given it a value" in app.publish()
        world.sql(SHIP, f"{ADD}; UPDATE x_t SET critical = 1 WHERE id = 1")
        world.sql(SHIP, f"INSERT INTO x_t (id, vessel, critical) VALUES (6, '{SHIP}', 1)")
        for site in (SHIP, SHORE):
            world.sql(site, "UPDATE x_t SET critical = 3, updated_at = updated_at WHERE id = 3")
    app.await_version(2)
    assert app.rows("critical") == ["1 1", "2 2", "3 3", "4 0", "5 0", "6 1"]
    app.assert_healthy()


def test_an_added_column_merges_with_other_edits_of_the_row_and_only_two_different_values_clash(world):
    app = Application(world, "shore_wins")
    with world.offline():
        world.sql(
            SHORE, f"{ADD}; UPDATE x_t SET title = 'shore' WHERE id < 3; UPDATE x_t SET critical = 2 WHERE id = 2"
        )
        app.publish()
        world.sql(SHIP, f"{ADD}; UPDATE x_t SET critical = 1, note = 'ship' WHERE id < 3")
    app.await_version(2)
    assert app.rows("title, note, critical")[:2] == ["1 shore ship 1", "2 shore ship 2"]
    assert {conflict["state"] for conflict in world.conflicts()} <= {"CONFIRMED", "EXPIRED"}


def test_an_added_column_keeps_its_value_in_a_row_that_has_meanwhile_moved_to_another_ship(world):
    app = Application(world, "shore_wins")
    with world.offline():
        world.sql(SHORE, f"{ADD}; UPDATE x_t SET vessel = '{OTHER_SHIP}' WHERE id < 3")
        app.publish()
        world.sql(SHIP, f"{ADD}; UPDATE x_t SET critical = 1, updated_at = updated_at WHERE id = 1")
    app.await_version(2)
    (conflict,) = world.conflicts()
    world.resolve(conflict, "--take", "merged")
    world.wait()
    assert world.sql(SHORE, "SELECT vessel, critical FROM x_t WHERE id < 3") == [(OTHER_SHIP, 1), (OTHER_SHIP, 0)]
    assert app.rows("critical") == ["3 0", "4 0", "5 0"]


@pytest.mark.parametrize(("conflict", "left"), [("shore_wins", ["1 1"]), ("manual", [])])
def test_the_shores_value_in_an_added_column_survives_a_delete_by_a_ship_that_is_not_upgraded(world, conflict, left):
    app = Application(world, conflict)
    world.sql(SHORE, f"{ADD}; UPDATE x_t SET critical = 1, updated_at = updated_at WHERE id = 1")
    app.publish()
    eventually(lambda: {node["state"] for node in world.json("rules", "rollout", "x_t")} == {"refused"})
    world.sql(SHIP, "DELETE FROM x_t WHERE id < 3")
    world.wait()
    (recorded,) = world.conflicts()
    assert world.sql(SHORE, "SELECT id, critical FROM x_t WHERE id < 3") == [(1, 1)]
    if conflict == "manual":
        assert "a value in a column that its version lacks: critical" in recorded["summary"]
        world.resolve(recorded, "--take", "ship")
        # The verdict would expire if the ship began to sync the column first.
        eventually(lambda: world.conflicts("--state", "CONFIRMED"))
    world.sql(SHIP, ADD)
    app.await_version(2)
    assert app.rows("critical") == [*left, "3 0", "4 0", "5 0"]


def test_a_ships_value_in_an_added_column_survives_a_delete_that_the_shore_has_kept_back(world):
    app = Application(world, "manual")
    world.sql(SHIP, f"{ADD}; UPDATE x_t SET critical = 1, updated_at = updated_at WHERE id = 1")
    world.wait()
    world.sql(SHORE, "ALTER TABLE x_t DROP note; DELETE FROM x_t WHERE id < 3")
    eventually(lambda: world.alerts("rule_blocked", "x_t"))
    for site in (SHORE, OTHER_SHIP):
        world.sql(site, ADD)
    app.publish()
    app.await_version(2)
    assert world.sql(SHIP, "SELECT id, critical FROM x_t WHERE id < 3") == [(1, 1)]
    assert [(conflict["key"], conflict["state"]) for conflict in world.conflicts()] == [("1", "AWAITING_MANUAL")]


def test_no_command_replaces_an_edit_in_conflict_while_an_added_column_is_being_filled(world):
    app = Application(world, "manual")
    write_offline(world, *((site, f"UPDATE x_t SET title = '{site}' WHERE id = 1") for site in (SHIP, SHORE)))

    def own_loads():
        loads = world.json("loads", "list", "--node", SHIP, "--rule", "x_t")
        return [load["id"] for load in loads if not load["finished_at"]]

    with world.offline():
        for site in SITES:
            world.sql(site, ADD)
        app.publish()
        eventually(lambda: len(own_loads()) == 2)
        for load in own_loads():
            world.hawser("loads", "pause", load)
    eventually(
        lambda: (SHIP, 2) in [(node["node"], node["active_version"]) for node in world.json("rules", "rollout", "x_t")]
    )
    for note in range(1, 4):
        world.sql(SHORE, f"UPDATE x_t SET note = '{note}', critical = {note} WHERE id IN (1, 2)")
        eventually(lambda note=note: world.sql(SHIP, "SELECT note FROM x_t WHERE id = 2") == [(str(note),)])
    kept = world.sql(SHIP, "SELECT title FROM x_t WHERE id = 1")
    for load in own_loads():
        world.hawser("loads", "resume", load)
    world.wait()
    assert kept == [(SHIP,)]


def test_an_added_column_is_filled_in_a_row_that_the_verdict_on_an_older_conflict_restores(world):
    app = Application(world, "manual")
    write_offline(world, (SHORE, "DELETE FROM x_t WHERE id = 1"), (SHIP, "UPDATE x_t SET title = 'ship' WHERE id = 1"))
    world.sql(SHORE, ADD)
    world.sql(SHIP, f"{ADD}; UPDATE x_t SET critical = 1, updated_at = updated_at WHERE id = 1")
    app.publish()
    app.await_version(2)
    world.resolve(world.conflicts()[0], "--take", "ship")
    world.wait()
    assert app.rows("title, critical")[0] == "1 ship 1"


@pytest.mark.parametrize("direction", ["both", "up", "down"])
@pytest.mark.thorough("down")
def test_a_column_is_renamed_on_the_sites_in_any_order_while_backlogs_wait(world, direction):
    app = Application(world, direction=direction)

    def edit(key, column, day):
        """On a two-way rule, the ship edits the odd rows and the shore the even ones."""
        ship = OTHER_SHIP if key == 9 else SHIP
        site = {"up": ship, "down": SHORE, "both": ship if key % 2 else SHORE}[direction]
        world.sql(site, f"UPDATE x_t SET {column[site]} = '2026-02-0{day}' WHERE id = {key}")

    names = dict.fromkeys(SITES, "due")
    for day, upgraded in enumerate((OTHER_SHIP, SHORE, SHIP), 1):
        with world.offline():
            edit(1, names, day)
            world.sql(upgraded, RENAME)
            names[upgraded] = "due_date"
            for key in (2, 3, 9):
                edit(key, names, day)
        world.wait()
        assert app.rows(names[SHIP], on_shore=names[SHORE])[:3] == [f"{key} 2026-02-0{day}" for key in (1, 2, 3)]
        assert app.rows("due_date", OTHER_SHIP, names[SHORE]) == [f"9 2026-02-0{day}"]
    assert "Loads nothing" in app.publish()
    app.await_version(2)
    app.assert_healthy()


def test_several_changes_in_one_release_do_not_stop_a_ship_that_is_not_upgraded(world):
    app = Application(world)
    release = "ALTER TABLE x_t ADD critical INT DEFAULT 0, CHANGE `due` `due_date` DATE, MODIFY title VARCHAR(40)"
    with world.offline():
        world.sql(SHORE, f"{release}; UPDATE x_t SET title = 'shore' WHERE id IN (1, 9)")
        app.publish()
        world.sql(SHIP, "UPDATE x_t SET due = '2026-02-02' WHERE id < 3")
        world.sql(SHIP, f"{release}; UPDATE x_t SET critical = 1, title = 'longer than ten' WHERE id = 2")
    app.await_version(2)
    assert app.rows("title, due_date, critical")[:2] == ["1 shore 2026-02-02 0", "2 longer than ten 2026-02-02 1"]
    world.sql(OTHER_SHIP, "UPDATE x_t SET due = '2026-03-03'")
    world.wait()
    assert app.rows("title, due", OTHER_SHIP, "title, due_date") == ["9 shore 2026-03-03"]
    world.sql(OTHER_SHIP, release)
    app.await_version(2, OTHER_SHIP)
    app.assert_healthy(conflicts=1)


def test_a_rename_by_an_online_schema_change_is_followed(world):
    app = Application(world)
    world.sql(
        SHORE,
        "CREATE TABLE x_new LIKE x_t; ALTER TABLE x_new CHANGE due due_date DATE; INSERT INTO x_new SELECT * FROM x_t;"
        "RENAME TABLE x_t TO x_old, x_new TO x_t; DROP TABLE x_old; UPDATE x_t SET due_date = NULL WHERE id = 1",
    )
    world.wait()
    assert app.rows("due", on_shore="due_date")[:2] == ["1", "2 2026-01-01"]


NARROW = (
    "CREATE TABLE x_t (id INT PRIMARY KEY, title CHAR(3) CHARSET latin1, n SMALLINT, price DECIMAL(4, 1), at DATETIME,"
    " state ENUM('open', 'done'), flags SET('a', 'b'))"
)
WIDEN = (
    "ALTER TABLE x_t MODIFY title VARCHAR(9) CHARSET utf8mb4, MODIFY n BIGINT, MODIFY price DECIMAL(9, 3),"
    " MODIFY at DATETIME(3), MODIFY state ENUM('draft', 'open', 'it''s, late', 'done', '1'),"
    " MODIFY flags SET('z', 'a', 'b')"
)
WIDE_VALUES = {
    "title": ["'long'", "'船'", "'a '"],
    "n": ["100000"],
    "price": ["1.25"],
    "at": ["'2026-01-01 00:00:00.5'"],
    "state": ["'it''s, late'", "'1'"],
    "flags": ["'z,b'"],
}


def write_wide_values(world):
    """Inserts one row for each of WIDE_VALUES on the source, and returns how many it inserted."""
    values = [(name, value) for name, own in WIDE_VALUES.items() for value in own]
    for key, (name, value) in enumerate(values, 2):
        world.write(f"INSERT INTO x_t (id, {name}) VALUES ({key}, {value})")
    return len(values)


@both_ways
@pytest.mark.parametrize("settings", [{}, BOTH], ids=["one-way", "two-way"])
@pytest.mark.thorough("down-one-way")
def test_widening_a_column_needs_no_new_version(world, settings):
    world.sync(NARROW, **settings)
    world.write("INSERT INTO x_t VALUES (1, 'é', 1, 1.5, '2026-01-01', 'done', 'b')")
    world.read(WIDEN)
    world.write(WIDEN)
    write_wide_values(world)
    world.write("UPDATE x_t SET state = 'open' WHERE id = 1")
    world.assert_equal()
    assert (world.flow()["state"], world.count()) == ("active", 10)


@both_ways
@pytest.mark.thorough("down")
def test_a_value_that_outgrows_a_site_that_is_not_widened_yet_is_rejected_and_never_rounded(world):
    world.sync(NARROW, **BOTH)
    world.write(f"{WIDEN}; INSERT INTO x_t VALUES (1, 'é', 1, 1.5, '2026-01-01', 'done', 'b')")
    count = write_wide_values(world)
    world.wait()
    assert (world.read("SELECT id FROM x_t"), len(world.rejections())) == ([(1,)], count)
    world.read(WIDEN)
    world.hawser("events", "resend", "--rule", "x_t")
    assert (world.dump(SHIP), world.conflicts()) == (world.dump(SHORE), [])


def test_dropping_a_column_after_a_version_without_it_disturbs_nothing(world):
    app = Application(world)
    app.publish(without=["note"])
    for ship in (SHIP, OTHER_SHIP):
        app.await_version(2, ship)
    for site in SITES:
        world.sql(site, "ALTER TABLE x_t DROP note")
        write_offline(world, (site, "UPDATE x_t SET title = CONCAT(title, '+') WHERE id IN (1, 9)"))
    assert app.rows("title")[0] == "1 old++"
    app.assert_healthy()


@pytest.mark.parametrize("change", ["DROP note", "MODIFY note VARCHAR(8)"], ids=["drop", "narrow"])
def test_backlogs_survive_a_column_that_both_ends_drop_or_narrow_while_the_ship_is_offline(world, change):
    app = Application(world)
    with world.offline():
        world.sql(SHIP, "UPDATE x_t SET title = 'ship' WHERE id IN (1, 5)")
        world.sql(SHORE, "UPDATE x_t SET title = 'shore' WHERE id IN (2, 5)")
        for site in SITES:
            world.sql(site, f"ALTER TABLE x_t {change}, ADD critical INT DEFAULT 0")
        app.publish()
        world.sql(SHIP, "DELETE FROM x_t WHERE id = 3; UPDATE x_t SET critical = 1 WHERE id = 2")
        world.sql(SHORE, "UPDATE x_t SET critical = 2 WHERE id IN (1, 4)")
    app.await_version(2)
    waiting = [conflict for conflict in world.conflicts() if not conflict["closed_at"]]
    titles = [world.sql(site, "SELECT title FROM x_t WHERE id = 5") for site in (SHIP, SHORE)]
    assert ("5" in [conflict["key"] for conflict in waiting], titles) == (True, [[("ship",)], [("shore",)]])
    for conflict in waiting:
        shown = world.json("conflicts", "show", conflict["id"])
        own = {"1": "ship", "2": "shore", "5": "ship"}[conflict["key"]]
        assert shown[own]["row"]["title"] == own
        world.resolve(conflict, "--take", own)
    world.wait()
    assert app.rows("title, critical") == ["1 ship 2", "2 shore 1", "4 old 2", "5 ship 0"]
    assert (world.flow()["pending_events"], world.flow(direction="up")["pending_events"]) == (0, 0)


@pytest.mark.parametrize("site", [SHIP, SHORE])
@pytest.mark.parametrize("pause", [True, False], ids=["blocked", "at once"])
@pytest.mark.thorough("at once-shore")
def test_a_column_that_was_dropped_and_added_again_is_filled_from_the_other_end(world, site, pause):
    app = Application(world, "manual")
    if pause:
        world.sql(site, "ALTER TABLE x_t DROP note; UPDATE x_t SET title = 'meanwhile' WHERE id = 1")
        eventually(lambda: world.flow(direction="up" if site == SHIP else "down")["state"] == "blocked")
    world.sql(site, f"ALTER TABLE x_t {'' if pause else 'DROP note,'} ADD note VARCHAR(20)")
    world.sql(site, "UPDATE x_t SET title = 'after' WHERE id = 2")
    world.wait()
    first = "meanwhile" if pause else "old"
    assert app.rows("title, note")[:3] == [f"1 {first} note 1", "2 after note 2", "3 old note 3"]
    app.assert_healthy()


def test_a_column_that_the_source_of_a_one_way_rule_has_lost_is_not_erased_on_the_target(world):
    Application(world, direction="up")
    notes = world.sql(SHORE, "SELECT note FROM x_t")
    world.sql(SHIP, "ALTER TABLE x_t DROP note; UPDATE x_t SET title = 'meanwhile' WHERE id = 1")
    world.sql(SHIP, "ALTER TABLE x_t ADD note VARCHAR(20); UPDATE x_t SET title = 'after' WHERE id = 2")
    world.wait()
    assert "only the shore has its values" in world.alerts("drift", "x_t")[0]["message"]
    assert "--allow-deletes" in world.hawser("verify", "x_t", "--node", SHIP, "--repair", status=1)
    assert world.sql(SHORE, "SELECT note FROM x_t") == notes
    assert sorted(conflict["key"] for conflict in world.conflicts("--state", "AWAITING_MANUAL")) == ["1", "2"]
    output = world.hawser("verify", "x_t", "--node", SHIP, "--repair", "--allow-deletes", status=1)
    assert "replace values in 3 rows (note in 3)" in output

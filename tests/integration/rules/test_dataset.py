"""Dataset windows, which sync only recent rows, and the expiry of a backlog."""

import pytest

from tests.integration.harness.world import BOTH, SHIP, eventually

TABLE = "CREATE TABLE x_t (id INT PRIMARY KEY, at DATETIME, n INT, KEY (at))"
POLICY = {"column": "at", "after": "10d", "target": "keep", "owner": "The chief engineer"}
pytestmark = pytest.mark.usefixtures("either_way")


def ago(days):
    """Returns the SQL for the time that many days ago."""
    return f"UTC_TIMESTAMP() - INTERVAL {round(days * 86400)} SECOND"


def insert_aged(**days_by_key):
    """Returns the SQL that inserts rows of given ages. For example, `k1=40` is the key 1 with a time 40 days ago."""
    return "INSERT INTO x_t VALUES " + ", ".join(f"({key[1:]}, {ago(days)}, 0)" for key, days in days_by_key.items())


def last_days(days, **settings):
    """Returns the settings of a rule that loads and syncs the last days."""
    return {"dataset_window": {"column": "at", "days": days, **settings}, "initial_load": None}


def keys(world):
    """Waits for sync, and returns the target's keys."""
    world.wait()
    return [key for (key,) in world.read("SELECT id FROM x_t ORDER BY id")]


def assert_reconciled(world, days):
    """Asserts that the ends are equal within the window, both by plain SQL and by Hawser's own verification."""
    world.wait()
    inside = f"SELECT * FROM x_t WHERE at BETWEEN {ago(days)} AND {ago(-1)} ORDER BY id"
    assert world.read(inside) == world.write(inside)
    assert (world.verify(), world.conflicts(), world.rejections()) == ({}, [], {})


def test_ac_014_the_target_converges_to_the_window_and_rows_outside_it_are_counted_separately(world):
    output = world.load(TABLE, insert_aged(k1=1, k2=29, k3=31, k4=400, k5=-2), **last_days(30))
    assert (keys(world), "not synced: 3 rows" in output) == ([1, 2], True)
    world.write(
        f"{insert_aged(k6=2, k7=60)}; INSERT INTO x_t VALUES (8, NULL, 0); UPDATE x_t SET n = 1 WHERE id IN (1, 4);"
        f"UPDATE x_t SET at = {ago(5)} WHERE id = 3; UPDATE x_t SET at = {ago(50)} WHERE id = 2;"
        "DELETE FROM x_t WHERE id = 7"
    )
    assert keys(world) == [1, 2, 3, 6]
    flow = eventually(lambda: (flow := world.flow())["outside_events"] == 4 and flow)
    assert (flow["applied"], flow["version"], sorted(key for key, _ in world.results())) == (4, 1, ["1", "2", "3", "6"])
    assert flow["dataset_window"]["start"][:10] == str(world.write(f"SELECT DATE({ago(30)})")[0][0])
    assert "outside it, not synced" in world.hawser("status", "--node", SHIP)
    assert_reconciled(world, 30)

    # The target's copy of 2 is out of date when it comes back.
    world.write(f"UPDATE x_t SET n = 7 WHERE id = 2; UPDATE x_t SET at = {ago(3)} WHERE id = 2")
    assert_reconciled(world, 30)
    world.read("UPDATE x_t SET n = 9 WHERE id = 6")
    assert world.verify("--repair") == {"different": ["6"]}


def test_a_window_is_reconciled_across_load_changes_sliding_and_expiry(world):
    world.load(TABLE, insert_aged(k1=1, k2=15, k3=25, k4=45, k5=90), **last_days(20))
    assert keys(world) == [1, 2]
    world.publish(world.rule(**last_days(60)))
    assert keys(world) == [1, 2, 3, 4]
    world.publish(world.rule(**last_days(30)))
    assert keys(world) == [1, 2, 3, 4]
    assert "DELETED" in world.publish(world.rule(**last_days(30, on_slide="delete"), expiry=POLICY))
    assert keys(world) == [1, 2, 3]
    world.write(f"UPDATE x_t SET at = {ago(70)} WHERE id = 3")
    assert keys(world) == [1, 2]

    with world.paused():
        world.write(f"{insert_aged(k6=2, k7=20)}; UPDATE x_t SET n = 1 WHERE id = 2")
        eventually(lambda: world.flow()["pending_events"] == 3)
        assert world.json("backlog", "expire", "x_t")[0]["changes"] == 2
    assert keys(world) == [1, 2, 6]
    assert world.verify("--repair") == {"missing": ["7"], "different": ["2"]}
    world.write("UPDATE x_t SET n = n + 1")
    assert_reconciled(world, 30)


@pytest.mark.long
@pytest.mark.thorough("down")
def test_as_time_passes_rows_slide_in_and_out_also_during_an_outage(world):
    window = {"column": "at", "length": "60s", "future_skew": "0s", "on_slide": "delete", "timezone": "Asia/Tokyo"}
    now = "UTC_TIMESTAMP() + INTERVAL 9 HOUR"
    world.create(TABLE)
    world.publish(world.rule(dataset_window=window, initial_load=None))
    world.write(f"INSERT INTO x_t VALUES (1, {now} - INTERVAL 45 SECOND, 0), (2, {now} + INTERVAL 15 SECOND, 0)")
    world.wait()
    assert [key for key, _ in world.results()][:1] == ["1"]
    with world.offline():
        eventually(lambda: world.write(f"SELECT 1 FROM x_t WHERE id = 2 AND at < {now} - INTERVAL 1 SECOND"))
    eventually(lambda: world.read("SELECT id FROM x_t") == [(2,)])
    assert (world.write("SELECT COUNT(*) FROM x_t"), world.alerts("dataset_window", "x_t")) == ([(2,)], [])


@pytest.mark.parametrize(("boundary", "arrive"), [("inclusive", [0, 1]), ("exclusive", [0])])
def test_the_boundary_setting_decides_whether_the_first_day_is_included(world, boundary, arrive):
    # A zone in which it is about noon, so that the day cannot change meanwhile.
    ((hours,),) = world.write("SELECT 12 - HOUR(UTC_TIMESTAMP())")
    today = f"DATE(UTC_TIMESTAMP() + INTERVAL {hours} HOUR)"

    def rows(first):
        return "INSERT INTO x_t VALUES " + ",".join(
            f"({first + at}, {today} - INTERVAL {29 + at} DAY, 0)" for at in range(3)
        )

    world.load(
        TABLE.replace("DATETIME", "DATE"), rows(0), **last_days(30, boundary=boundary, timezone=f"Etc/GMT{-hours:+}")
    )
    world.write(rows(10))
    assert keys(world) == [*arrive, *(10 + key for key in arrive)]


def test_a_window_needs_an_indexed_date_of_one_type_on_a_one_way_rule(world):
    world.create(TABLE)
    assert "goes both ways" in world.publish(world.rule(**last_days(30) | BOTH), status=2)
    assert "Name a DATE" in world.publish(world.rule(dataset_window={"column": "n", "days": 1}), status=2)
    for site in ("shore", SHIP):
        world.sql(site, "DROP INDEX at ON x_t")
        assert "CREATE INDEX" in world.publish(world.rule(**last_days(30)), status=2)
        world.sql(site, "CREATE INDEX at ON x_t (at)")
    world.write("ALTER TABLE x_t MODIFY at DATE")
    assert "Give it one type" in world.publish(world.rule(**last_days(31)), status=2)


def test_ac_015_an_expired_backlog_is_counted_alerted_audited_and_shown_separately(world):
    world.sync(TABLE, business_time="at")
    world.write(insert_aged(k1=20, k2=20, k3=20))
    world.wait()
    assert "no expiry policy" in world.hawser("backlog", "expire", "x_t", status=2)
    world.hawser("rules", "apply", world.rule_file(world.rule(expiry=POLICY)))
    assert "no expiry policy" in world.hawser("backlog", "expire", "x_t", status=2)
    world.hawser("rules", "publish", "x_t", "--wait")
    with world.paused():
        world.write(f"{insert_aged(k4=1)}; UPDATE x_t SET n = 1 WHERE id < 3; DELETE FROM x_t WHERE id = 3")
        world.fill("x_t", f"n + 10, {ago(40)}, 0", 2000)
        eventually(lambda: world.flow()["pending_events"] == 2004)
        (count,) = world.json("backlog", "expire", "x_t", "--dry-run")
        assert (count["changes"], count["state"], world.alerts("backlog_expiry", "x_t")) == (2003, "counted", [])
        assert count["size_bytes"] == pytest.approx(world.flow()["pending_bytes"], rel=0.01)
        # The expiry order reaches a ship that was away before it sends anything.
        world.fleet.link(SHIP, up=False)
        world.inside.backdate_heartbeat(SHIP, days=1)
        world.hawser("backlog", "expire", "x_t", "--node", SHIP)
    world.fleet.link(SHIP, up=True)
    assert (keys(world), world.read("SELECT SUM(n) FROM x_t")) == ([1, 2, 3, 4], [(0,)])
    (alert,) = (alert for alert in world.json("alerts", "list", "--rule", "x_t") if alert["kind"] == "backlog_expiry")
    (entry,) = (entry for entry in world.json("audit", "list", "--rule", "x_t") if entry["action"] == "backlog.expire")
    assert (entry["actor"], entry["detail"]) == ("admin", alert["message"])
    assert ("2,003 changes" in entry["detail"], "The chief engineer" in entry["detail"]) == (True, True)
    flow = world.flow()
    assert (flow["expired"], flow["applied"], flow["pending_events"]) == (2003, 4, 0)
    assert (len(world.events("--result", "EXPIRED_APPROVED")), world.results("--key", 500)) == (
        2003,
        [("500", "EXPIRED_APPROVED")],
    )
    assert [expiry["state"] for expiry in world.json("backlog", "list", "--rule", "x_t")] == ["counted", "done"]

    # Later changes arrive as whole rows, also where earlier changes to those rows have expired.
    world.write(f"UPDATE x_t SET at = {ago(0)} WHERE id IN (1, 500); DELETE FROM x_t WHERE id = 2; {insert_aged(k3=0)}")
    assert keys(world) == [1, 3, 4, 500]
    assert world.dump(world.target) == [row for row in world.dump(world.source) if row[0] in (b"1", b"3", b"4", b"500")]
    assert world.conflicts() == []

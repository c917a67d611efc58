"""Each change takes effect exactly once, whichever process is killed and whenever the link is cut."""

import threading
from collections import Counter
from contextlib import contextmanager

import pytest

from hawser.core.rows.changes import WHOLE_TRANSACTION_CHANGES
from tests.integration.harness.world import SHIP, SHORE, eventually

TABLE = "CREATE TABLE x_t (id INT PRIMARY KEY, n INT, noise VARBINARY(200))"


@contextmanager
def crew_writing(world):
    """Writes on the source during the block, and yields a count of the row operations that the target must get.

    Each transaction has many rows, so that a kill falls inside one.
    """
    expected, stop = Counter(), threading.Event()

    def write():
        with world.cursor(world.source) as cursor:
            first = 0
            while not stop.wait(0.1):
                ids = range(first, first + 20)
                for sql in (
                    "BEGIN",
                    "INSERT INTO x_t VALUES " + ",".join(f"({id}, 0, RANDOM_BYTES(100))" for id in ids),
                    f"UPDATE x_t SET n = n + 1 WHERE id >= {first}",
                    f"UPDATE x_t SET id = -id - 1 WHERE id >= {first + 10}",
                    f"DELETE FROM x_t WHERE id = {first}",
                    "COMMIT",
                ):
                    cursor.execute(world.named(sql))
                expected.update((what, id) for id in ids for what in ("insert", "update"))
                expected.update([("delete", first), *(("update", -id - 1) for id in ids[10:])])
                first += 20

    writer = threading.Thread(target=write)
    writer.start()
    try:
        yield expected
    finally:
        stop.set()
        writer.join()


def await_more_applied(world):
    """Waits until the target has applied at least one more change."""
    count = world.read("SELECT COUNT(*) FROM x_effects")
    eventually(lambda: world.read("SELECT COUNT(*) FROM x_effects") > count)


@pytest.mark.long
@pytest.mark.parametrize(
    ("direction", "name"),
    [
        *(("up", f"{SHIP}/{kind}") for kind in ("capture", "kafka", "client")),
        *(("up", f"shore/{kind}") for kind in ("gateway", "worker")),
        *(pytest.param("up", f"shore/{kind}", marks=pytest.mark.long) for kind in ("mysql", "postgres", "temporal")),
        *(
            pytest.param("down", name, marks=pytest.mark.long)
            for name in ("shore/capture", "shore/worker", f"{SHIP}/client", f"{SHIP}/mysql")
        ),
    ],
)
@pytest.mark.thorough(
    "up-shore/(mysql|postgres|temporal|gateway)", "up-ship-1/(kafka|capture)", "down-shore", "down-ship-1/mysql"
)
def test_ac_008_sigkill_in_mid_transfer_doubles_and_loses_nothing(world, direction, name):
    world.set_direction(direction)
    world.sync(TABLE)
    world.count_effects()
    world.fleet.link(SHIP, rate=128 << 10, rtt=0.2)
    with crew_writing(world) as expected:
        await_more_applied(world)
        world.fleet.kill(name)
        world.fleet.start(name)
        await_more_applied(world)
    world.assert_equal()
    assert Counter(world.effects()) == expected
    assert len(world.results()) == expected.total() == world.flow()["applied"]


@pytest.mark.long
def test_a_capture_killed_inside_one_transaction_resumes_inside_it(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, n INT)")
    world.fill("x_t", "n, 0", 20_000)
    world.wait()
    captured = world.ship_status()["captured"]
    world.write("UPDATE x_t SET id = -id - 1")
    eventually(lambda: world.ship_status()["captured"] > captured)
    world.fleet.kill(f"{SHIP}/capture")
    world.fleet.start(f"{SHIP}/capture")
    world.assert_equal()
    assert world.flow()["applied"] == 40_000


@pytest.mark.long
def test_a_link_that_keeps_dropping_still_makes_progress(world):
    world.sync(TABLE)
    world.count_effects()
    world.fleet.link(SHIP, up=False, rate=32 << 10, rtt=0.1)
    world.fill("x_t", "n, 0, RANDOM_BYTES(100)", 2000)
    cuts = 0
    while not world.read("SELECT 1 FROM x_t LIMIT 1"):
        sent = world.fleet.link(SHIP, up=True).bytes_up
        eventually(lambda sent=sent: world.fleet.link(SHIP).bytes_up > sent + 60_000 or world.effects())
        world.fleet.link(SHIP, up=False)
        cuts += 1
        assert cuts < 30
    # The transaction crossed in fragments, and still appeared whole.
    assert world.read("SELECT COUNT(*) FROM x_t") == [(2000,)]
    assert cuts > 2
    world.fleet.link(SHIP, up=True, rate=None)
    world.assert_equal()
    assert len(world.effects()) == 2000


def test_sync_goes_on_without_the_api(world):
    world.sync(TABLE)
    world.fleet.kill("shore/api")
    assert "does not answer" in world.hawser("status", status=1)
    world.write("INSERT INTO x_t (id) VALUES (1)")
    eventually(lambda: world.read("SELECT id FROM x_t") and not world.ship_status()["pending_events"])


def test_the_gateway_acknowledges_nothing_without_postgresql(world):
    world.sync(TABLE)
    world.wait()
    before = eventually(lambda: not (status := world.ship_status())["pending_events"] and status)
    world.fleet.kill("shore/postgres")
    world.write("INSERT INTO x_t (id) VALUES (1)")
    captured = eventually(lambda: (status := world.ship_status())["pending_events"] and status)
    status = eventually(lambda: (status := world.ship_status())["retries"] > captured["retries"] + 6 and status)
    assert "PostgreSQL does not answer" in status["link_error"]
    assert (status["received"], status["pending_events"]) == (before["received"], 1)
    world.fleet.start("shore/postgres")
    world.assert_equal()
    world.await_healthy_shore()


def test_without_temporal_the_gateway_still_stores_and_acknowledges(world):
    world.sync(TABLE)
    for name in ("shore/temporal", "shore/worker"):
        world.fleet.kill(name)
    world.write("INSERT INTO x_t (id) VALUES (1)")
    status = eventually(lambda: (status := world.ship_status())["received"] > status["checkpoint"] and status)
    # An acknowledgement is not a result: the ship keeps the change.
    assert (status["pending_events"], world.read("SELECT id FROM x_t")) == (1, [])
    world.fleet.up()
    world.assert_equal()


def test_only_changes_that_have_a_result_are_trimmed_from_kafka_and_the_outbox(world):
    world.sync(TABLE)
    world.fleet.link(SHIP, up=False)
    _, start = world.inside.queue_bounds()
    world.fill("x_t", "n, 0, NULL", 500)
    eventually(lambda: world.ship_status()["pending_events"] == 500)
    # The client has trimmed all that it may, and has stopped short of the backlog.
    eventually(lambda: world.inside.queue_bounds()[0] >= start)
    first, end = world.inside.queue_bounds()
    assert end - first >= 500
    world.fleet.link(SHIP, up=True)
    world.assert_equal()
    eventually(lambda: world.inside.queue_bounds()[0] >= end)
    assert world.inside.outbox_parts() == 0
    assert world.inside.postgres("SELECT count(*) FROM inbox WHERE node = $1", SHIP) == [(0,)]


@pytest.mark.long
@pytest.mark.thorough
def test_a_transaction_of_a_million_rows_passes_in_bounded_memory(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, note VARCHAR(200))")
    names = (f"{SHIP}/client", "shore/gateway", "shore/worker")
    for name in names:
        world.fleet.kill(name)
    world.fleet.up()
    world.fill("x_t", "n - 50000, REPEAT(MD5(n), 6)", 50_000)
    world.wait()
    warm = {name: world.fleet.process(name).peak_memory_bytes() for name in names}
    world.fill("x_t", "n, REPEAT(MD5(n), 6)", 1_000_000)
    counts = set()
    eventually(lambda: counts.add(world.read("SELECT COUNT(*) FROM x_t")[0][0]) or 1_050_000 in counts, 800)
    assert all(count % WHOLE_TRANSACTION_CHANGES == 0 for count in counts)
    checksum = "SELECT COUNT(*), BIT_XOR(CRC32(CONCAT(id, note))) FROM x_t"
    assert world.read(checksum) == world.write(checksum)
    # The rows alone are 190 MiB.
    assert {
        name: world.fleet.process(name).peak_memory_bytes() < warm[name] + (48 << 20) for name in names
    } == dict.fromkeys(names, True)
    world.wait()
    world.sql(SHORE, "DROP TABLE x_t")

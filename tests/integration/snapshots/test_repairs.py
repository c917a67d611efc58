"""A repair or a resend says what it will replace, keeps the old values, and overwrites no edit unseen by a person."""

import os
import pty
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from hawser.core.rules.sensitive import MASK
from tests.integration.conflicts.test_merging import write_offline
from tests.integration.harness.world import BOTH, SHIP, SHORE, both_ways, eventually

TABLE = "CREATE TABLE x_t (id INT PRIMARY KEY, n INT, note VARCHAR(20), passport VARCHAR(9))"
CHECKED = TABLE.replace("n INT", "n INT, CONSTRAINT x_small CHECK (n < 5)")
ROWS = "INSERT INTO x_t VALUES (1, 1, 'a', 'A'), (2, 2, 'b', 'B'), (3, 3, NULL, 'C')"
DRIFT = (
    "UPDATE x_t SET note = '备注'; UPDATE x_t SET passport = 'X' WHERE id = 1; INSERT INTO x_t VALUES (4, 4, '', NULL)"
)


def load_and_drift(world):
    """Loads ROWS, and then changes the target by hand."""
    world.load(TABLE, ROWS, sensitive=["passport"])
    world.read(DRIFT)


@both_ways
def test_a_repair_says_first_what_it_replaces_and_keeps_the_old_values(world):
    load_and_drift(world)
    before, place = world.dump(world.target), SHIP if world.target == SHIP else "the shore"
    effect = "replace values in 3 rows (note in 3, passport in 1) and "
    output = world.hawser("verify", "x_t", "--repair", "--allow-deletes", "--dry-run", status=1)
    assert (effect in output, world.dump(world.target)) == (True, before)

    output = world.hawser("verify", "x_t", "--repair", "--allow-deletes")
    assert output.index(f"On {place}, this will {effect}delete 1 row.") < output.index("All are repaired")
    world.assert_equal()
    repair = world.loads("--all")[-1]
    kept = world.json("loads", "show", repair["id"], "--replaced")
    assert sorted((row["key"], row["deleted"], row["values"]) for row in kept) == [
        ("1", False, {"note": "备注", "passport": MASK}),
        ("2", False, {"note": "备注"}),
        ("3", False, {"note": "备注"}),
        ("4", True, {"id": "4", "n": "4", "note": "", "passport": MASK}),
    ]
    assert ["2", "-", "note", "备注"] in [
        line.split() for line in world.hawser("loads", "show", repair["id"], "--replaced").splitlines()
    ]
    assert world.audit()[-1] == ("admin", "evidence.view")
    stored = world.inside.postgres("SELECT held FROM replaced_values WHERE snapshot = $1", repair["id"])
    assert [encrypted for (encrypted,) in stored if "备注".encode() in encrypted] == []


def test_a_repair_keeps_every_large_value_that_it_replaces(world):
    world.load("CREATE TABLE x_t (id INT PRIMARY KEY, scan LONGBLOB)", "INSERT INTO x_t (id) VALUES (1), (2), (3), (4)")
    world.read("UPDATE x_t SET scan = REPEAT(id, 3000000)")
    world.verify("--repair")
    kept = world.json("loads", "show", world.loads("--all")[-1]["id"], "--replaced")
    assert sorted((row["key"], len(row["values"]["scan"])) for row in kept) == [(key, 6_000_002) for key in "1234"]


@pytest.mark.parametrize(("answer", "status"), [("n", 1), ("y", 0)])
def test_on_a_terminal_a_repair_asks_first(world, answer, status):
    load_and_drift(world)
    before, (typed, terminal) = world.dump(SHORE), pty.openpty()
    command = [Path(sys.executable).with_name("hawser"), "verify", world.named("x_t"), "--repair", "--allow-deletes"]
    variables = {name: value for name, value in (os.environ | world.env).items() if value}
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=variables) as process:
        os.close(terminal)
        shown = b""
        while b"Repair?" not in shown:
            shown += os.read(typed, 4096)
        assert (b"note in 3" in shown, world.dump(SHORE)) == (True, before)
        os.write(typed, f"{answer}\n".encode())
        with suppress(OSError):
            while os.read(typed, 4096):
                pass
    os.close(typed)
    assert (process.returncode, world.dump(SHORE)) == (status, world.dump(SHIP) if answer == "y" else before)


@both_ways
@pytest.mark.parametrize("settings", [BOTH, {}], ids=["two-way", "one-way"])
@pytest.mark.thorough("down-one-way")
def test_a_resend_does_not_overwrite_an_edit_that_the_target_has_made_since(world, settings):
    world.sync(TABLE, CHECKED, sensitive=["passport"], **settings)
    world.write(f"{ROWS}; UPDATE x_t SET n = 9")
    world.wait()
    world.read("UPDATE x_t SET note = 'target' WHERE id = 1; DELETE FROM x_t WHERE id = 3")
    world.wait()
    for conflict in world.conflicts():
        world.hawser("conflicts", "cancel", conflict["id"])
    world.read("ALTER TABLE x_t DROP CHECK x_small")
    output = world.hawser("events", "resend", "--rule", "x_t", status=1)
    world.wait()
    assert "this will replace values in 1 row (n in 1)" in output
    # A row that the target has deleted counts as an edit by the target only on a two-way rule.
    rows = [(1, 1, "target"), (2, 9, "b"), *[(3, 9, None)] * (not settings)]
    assert world.read("SELECT id, n, note FROM x_t") == rows
    assert (
        sorted(conflict["key"] for conflict in world.conflicts("--state", "AWAITING_MANUAL"))
        == ["1", "3"][: 1 + bool(settings)]
    )
    kept = world.json("loads", "show", world.loads("--all")[-1]["id"], "--replaced")
    assert [(row["key"], row["values"]) for row in kept] == [("2", {"n": "2"})]


def test_a_row_that_both_ends_changed_while_both_were_blocked_is_a_conflict(world):
    world.sync(TABLE, sensitive=["passport"], **BOTH)
    world.write(ROWS)
    world.wait()
    for site in (SHIP, SHORE):
        world.sql(site, "ALTER TABLE x_t MODIFY note BLOB")
    eventually(lambda: {world.flow(direction=way)["state"] for way in ("up", "down")} == {"blocked"})
    write_offline(
        world,
        (SHIP, "UPDATE x_t SET n = 10 WHERE id < 3; DELETE FROM x_t WHERE id = 3"),
        (SHORE, "UPDATE x_t SET n = 20 WHERE id > 1"),
        *((site, "ALTER TABLE x_t MODIFY note VARCHAR(20)") for site in (SHIP, SHORE)),
    )
    assert [world.sql(site, "SELECT n FROM x_t") for site in (SHIP, SHORE)] == [[(10,), (10,)], [(10,), (20,), (20,)]]
    assert sorted(conflict["key"] for conflict in world.conflicts("--state", "AWAITING_MANUAL")) == ["2", "3"]

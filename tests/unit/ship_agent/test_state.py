"""Opening the ship's state in each format, and the safeguards that rest on what it stores."""

import sqlite3
import subprocess
from datetime import UTC, datetime
from random import Random

import pytest

from hawser.clock import Clock
from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import Cursor
from hawser.core.link.protocol import PollRequest, PollResponse
from hawser.core.rules.capabilities import CLIENT_LEVEL
from hawser.sandbox.servers import HAWSER_SHIP
from hawser.settings import ShipSettings
from ship_agent.link import poll_response
from ship_agent.link.gauges import Gauges
from ship_agent.storage import encoded_batches, queries
from ship_agent.storage.outbox import OutboxWriter
from ship_agent.storage.records import Credentials, GaugeReadings, ResultProgress
from ship_agent.storage.state import Format, ShipState
from tests.unit.core.capture.test_batching import changes_of, make_plan


def run_command(folder, verb):
    """Runs a `hawser-ship` command on the state in this folder, in a process of its own."""
    settings = {"state_dir": folder, "gateway_url": "https://127.0.0.1", "mysql_dsn": "mysql://hawser@127.0.0.1"}
    env = {f"HAWSER_{name.upper()}": str(value) for name, value in settings.items()}
    return subprocess.run([*HAWSER_SHIP, verb], env=env, capture_output=True, text=True, check=False)


def test_a_python_whose_sqlite_is_too_old_is_refused_at_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))
    with pytest.raises(HawserError, match=r"needs 3\.35"):
        ShipState(tmp_path, create=True)


def test_state_from_a_later_release_is_left_alone(tmp_path):
    ShipState(tmp_path, create=True).close()
    assert (tmp_path / "state.sqlite").stat().st_mode & 0o077 == 0
    sqlite3.connect(tmp_path / "state.sqlite").execute("PRAGMA user_version = 99")
    with pytest.raises(HawserError, match="format 99, from a later release"):
        ShipState(tmp_path)


def test_a_state_found_to_be_an_old_copy_stays_blocked_after_its_seqs_catch_up(tmp_path):
    state = ShipState(tmp_path, create=True)
    queries.count_captured(state, "r", 2000, 1, 1)
    for encoded_seq in (500, 2000):
        queries.mark_encoded(state, "r", encoded_seq)
        with pytest.raises(HawserError, match="restored from an old copy"):
            poll_response.store(
                state, PollRequest(), PollResponse(results=1, finished={"r": 1000}), b"", datetime.now(UTC)
            )
    assert state.get(ResultProgress).results == 0


def test_state_that_a_later_release_has_only_added_to_opens(tmp_path):
    ShipState(tmp_path, create=True).put(Format(version=CLIENT_LEVEL + 1, oldest_reader=1))
    later = sqlite3.connect(tmp_path / "state.sqlite")
    later.execute(f"PRAGMA user_version = {CLIENT_LEVEL + 1}")
    assert ShipState(tmp_path).get(ResultProgress) == ResultProgress()
    assert later.execute("PRAGMA user_version").fetchone() == (CLIENT_LEVEL + 1,)
    later.execute("PRAGMA user_version = 99")
    with pytest.raises(HawserError, match="format 99, from a later release"):
        ShipState(tmp_path)


@pytest.mark.parametrize("verb", ["health", "status"])
def test_a_command_that_only_reads_does_not_migrate_an_earlier_format(tmp_path, verb):
    (file := tmp_path / "state.sqlite").touch()
    done = run_command(tmp_path, verb)
    assert (done.returncode, "from an earlier release" in done.stderr) == (1, True), done.stderr
    assert sqlite3.connect(file).execute("PRAGMA user_version").fetchone() == (0,)


def test_status_does_not_wait_for_a_client_that_is_writing(tmp_path):
    state = ShipState(tmp_path, create=True)
    assert state._db.execute("PRAGMA auto_vacuum").fetchone() == (2,)
    state.put(Credentials(node="ship-7", token="t", epoch=1))
    with state.transaction():
        done = run_command(tmp_path, "status")
    assert (done.stderr, "ship-7" in done.stdout) == ("", True)


def test_a_batch_takes_a_large_transaction_whole_but_the_compression_sample_takes_only_its_start(tmp_path):
    state, plan, count = ShipState(tmp_path, create=True), make_plan(), 100
    with state.transaction():
        state.put_assignment(plan.assignment)
        outbox = OutboxWriter(state, 0, 0)
        # Only the first half of the transaction compresses.
        for change in changes_of(plan, [(None, (at, None, None, 0, None)) for at in range(count)]):
            wide = bytes(32 << 10) if change.seq <= count // 2 else Random(change.seq).randbytes(32 << 10)
            outbox.add(change._replace(values=(wide, *change.values[1:])), 0)
        outbox.flush(count)
        state.put(Cursor(seq=count, boundary=count))
    Gauges(state, ShipSettings.model_construct(state_dir=tmp_path), Clock()).take_sample(0, False, False)
    assert state.get(GaugeReadings).ratios["r"] < 0.01
    assert encoded_batches.build(state, ["r"], False, 1, None, "zstd").last_seqs == {"r": count}

"""An initial load from the shore under writes, beside mysqldump piped into mysql; then the same with two kills."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from random import Random

from bench.harness.workload import RULES, TABLE
from bench.stage import CLIENT, SHIP, Figure, Stage
from hawser.core.base.errors import HawserError
from hawser.sandbox.install import connect_mysql
from hawser.sandbox.layout import SHORE

_ROWS = 1_000_000
_WRITES_PER_SECOND = 20
_WORKER = f"{SHORE}/worker"
# The capture leaves this database alone, so the peer has both processors.
_PEER_DATABASE = "dumped"
_SEED_ROWS = 25_000


def _uuid(text: str) -> str:
    return f"INSERT(INSERT(INSERT(INSERT(MD5({text}), 21, 0, '-'), 17, 0, '-'), 13, 0, '-'), 9, 0, '-')"


def _make(stage: Stage, table: str, rows: int) -> None:
    """The workload's rows, over and over under new keys. They are old, so they are in no binlog."""
    for site in (SHIP, SHORE):
        stage.sql(site, TABLE.replace("job", table, 1))
    rest = "equipment_id, kind, status, department, owner, hours, cost, revision, created_at, updated_at, note"
    copies = " UNION ALL ".join(f"SELECT {at} AS copy" for at in range(rows // _SEED_ROWS))
    stage.sql(
        SHORE,
        f"SET sql_log_bin = 0; INSERT INTO {table} SELECT {_uuid('CONCAT(id, copy)')} AS new_id, {rest}"
        f" FROM (SELECT * FROM job LIMIT {_SEED_ROWS}) seeds, ({copies}) copies ORDER BY new_id",
    )


@contextmanager
def _writes(stage: Stage, table: str) -> Iterator[None]:
    stop, random = threading.Event(), Random(1)

    def write() -> None:
        with connect_mysql(stage.layout, SHORE) as connection, connection.cursor() as cursor:
            while not stop.wait(1 / _WRITES_PER_SECOND):
                near = f"WHERE id > '{random.getrandbits(32):08x}' ORDER BY id LIMIT 1"
                insert = f"INSERT INTO {table} SELECT {_uuid('RAND()')}, equipment_id, kind, status, department, owner,"
                insert += f" hours, cost, 1, NOW(3), NOW(3), note FROM {table} {near}"
                update = f"UPDATE {table} SET revision = revision + 1, updated_at = NOW(3) {near}"
                cursor.execute(random.choices([insert, update, f"DELETE FROM {table} {near}"], [5, 4, 1])[0])

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            yield
        finally:
            stop.set()
        writer.result()


def _dump(stage: Stage, table: str) -> float:
    stage.sql(SHIP, f"CREATE DATABASE {_PEER_DATABASE}")
    started = time.monotonic()
    stage.dump(SHORE, ["fleet", table], SHIP, _PEER_DATABASE)
    seconds = time.monotonic() - started
    stage.sql(SHIP, f"DROP DATABASE {_PEER_DATABASE}")
    # The ship's capture has to read past those rows.
    stage.hawser("wait")
    return seconds


def _load(stage: Stage, table: str, rows: int, kills: Sequence[str] = ()) -> tuple[float, list[float]]:
    """Gives the seconds, and the peak MiB of the ship client and of the worker."""
    for name in (CLIENT, _WORKER):
        stage.fleet.kill(name)
        stage.fleet.start(name)
    stage.hawser("wait")
    rules = RULES.replace("jobs", table).replace("fleet.job", f"fleet.{table}").replace(": up", ": down")
    with _writes(stage, table), ThreadPoolExecutor(1) as pool:
        started = time.monotonic()
        loading = pool.submit(stage.publish, rules)
        for at, name in enumerate(kills, 1):
            while sum(load["rows_done"] for load in stage.hawser("loads", "list", "--rule", table)) < rows * at / 3:
                time.sleep(1)
            if loading.done():
                raise HawserError("The load ended before it could be killed.")
            stage.fleet.kill(name)
            stage.fleet.start(name)
        loading.result()
        seconds = time.monotonic() - started
    stage.hawser("wait")
    stage.require_equal(SHORE, table)
    if stage.hawser("conflicts", "list", "--rule", table):
        raise HawserError("The load made a conflict.")
    stage.hawser("rules", "retire", table, "--wait")
    return seconds, [stage.fleet.process(name).peak_memory_bytes() / 2**20 for name in (CLIENT, _WORKER)]


def load(stage: Stage) -> list[Figure]:
    stage.fleet.link(SHIP, rate=None, rtt=0)
    _make(stage, "tenth", _ROWS // 10)
    _make(stage, "whole", _ROWS)
    tenth_seconds, tenth_mib = _load(stage, "tenth", _ROWS // 10)
    with _writes(stage, "whole"):
        peer_seconds = _dump(stage, "whole")
    seconds, mib = _load(stage, "whole", _ROWS)
    stage.sql(SHIP, "TRUNCATE whole")
    killed_seconds, killed_mib = _load(stage, "whole", _ROWS, [CLIENT, _WORKER])
    peak, growth = max(mib[0], killed_mib[0]), max(large / small for large, small in zip(mib, tenth_mib, strict=True))
    return [
        Figure(
            f"Loading {_ROWS:,} rows under writes (killed twice: {killed_seconds:.0f} s, and equal)",
            f"{seconds:.0f} s, {seconds / peer_seconds:.1f} times as long",
            f"mysqldump | mysql: {peer_seconds:.0f} s",
            "at most 2 times",
            seconds <= 2 * peer_seconds,
        ),
        Figure("Ship client's peak memory, loading", f"{peak:.0f} MiB", "", "under 128 MiB", peak < 128),
        Figure(
            "Ten times the rows: time",
            f"{seconds / tenth_seconds:.1f} times",
            f"{_ROWS // 10:,} rows: {tenth_seconds:.1f} s",
            "at most 12 times",
            seconds <= 12 * tenth_seconds,
        ),
        Figure(
            "Ten times the rows: memory of client and worker",
            f"{mib[0]:.0f} and {mib[1]:.0f} MiB",
            f"{_ROWS // 10:,} rows: {tenth_mib[0]:.0f} and {tenth_mib[1]:.0f} MiB",
            "no more, within 10%",
            growth <= 1.1,
        ),
    ]

"""The time of an initial load from the shore under writes, beside mysqldump piped into mysql; then with two kills."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from random import Random
from typing import NamedTuple

from bench.harness.testbed import CLIENT, SHIP, Figure, Testbed
from bench.harness.workload import RULES, TABLE
from hawser.core.base.errors import HawserError
from hawser.sandbox.install import connect_mysql
from hawser.sandbox.layout import SHORE

_ROWS = 1_000_000
_WRITES_PER_SECOND = 20
_WORKER = f"{SHORE}/worker"
# The capture ignores this database, so the peer has both processors.
_PEER_DATABASE = "dumped"
_SEED_ROWS = 25_000


def _uuid_sql(text: str) -> str:
    """Returns an SQL expression that formats the MD5 of the expression `text` like a UUID."""
    return f"INSERT(INSERT(INSERT(INSERT(MD5({text}), 21, 0, '-'), 17, 0, '-'), 13, 0, '-'), 9, 0, '-')"


def _create_table(testbed: Testbed, table: str, rows: int) -> None:
    """Creates a table on both ends, and fills the shore's with copies of the workload's rows under new keys.

    The rows stand for old data, so they are written to no binlog.
    """
    for site in (SHIP, SHORE):
        testbed.sql(site, TABLE.replace("job", table, 1))
    other_columns = "equipment_id, kind, status, department, owner, hours, cost, revision, created_at, updated_at, note"
    copies = " UNION ALL ".join(f"SELECT {at} AS copy" for at in range(rows // _SEED_ROWS))
    testbed.sql(
        SHORE,
        f"SET sql_log_bin = 0; INSERT INTO {table} SELECT {_uuid_sql('CONCAT(id, copy)')} AS new_id, {other_columns}"
        f" FROM (SELECT * FROM job LIMIT {_SEED_ROWS}) seeds, ({copies}) copies ORDER BY new_id",
    )


@contextmanager
def _concurrent_writes(testbed: Testbed, table: str) -> Iterator[None]:
    """Inserts, updates and deletes rows on the shore at a steady rate while the block runs."""
    stop = threading.Event()
    random = Random(1)

    def write() -> None:
        with connect_mysql(testbed.layout, SHORE) as connection, connection.cursor() as cursor:
            while not stop.wait(1 / _WRITES_PER_SECOND):
                near = f"WHERE id > '{random.getrandbits(32):08x}' ORDER BY id LIMIT 1"
                insert = (
                    f"INSERT INTO {table} SELECT {_uuid_sql('RAND()')}, equipment_id, kind, status, department, owner,"
                )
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


def _dump_seconds(testbed: Testbed, table: str) -> float:
    testbed.sql(SHIP, f"CREATE DATABASE {_PEER_DATABASE}")
    started = time.monotonic()
    testbed.dump(SHORE, ["fleet", table], SHIP, _PEER_DATABASE)
    seconds = time.monotonic() - started
    testbed.sql(SHIP, f"DROP DATABASE {_PEER_DATABASE}")
    # The ship's capture has to read past those rows.
    testbed.hawser("wait")
    return seconds


class _LoadResult(NamedTuple):
    """How long a load took, and the peak memory of the ship client and of the worker."""

    seconds: float
    client_mib: float
    worker_mib: float


def _load(testbed: Testbed, table: str, rows: int, kills: Sequence[str] = ()) -> _LoadResult:
    """Publishes a rule for the table, and measures its load.

    The processes in `kills` are killed at each third of it.
    """
    for name in (CLIENT, _WORKER):
        testbed.sandbox.kill(name)
        testbed.sandbox.start(name)
    testbed.hawser("wait")
    rules = RULES.replace("jobs", table).replace("fleet.job", f"fleet.{table}").replace(": up", ": down")
    with _concurrent_writes(testbed, table), ThreadPoolExecutor(1) as pool:
        started = time.monotonic()
        loading = pool.submit(testbed.publish, rules)
        for third, name in enumerate(kills, 1):
            while (
                sum(load["rows_done"] for load in testbed.hawser("loads", "list", "--rule", table)) < rows * third / 3
            ):
                time.sleep(1)
            if loading.done():
                raise HawserError("The load ended before it could be killed.")
            testbed.sandbox.kill(name)
            testbed.sandbox.start(name)
        loading.result()
        seconds = time.monotonic() - started
    testbed.hawser("wait")
    testbed.require_equal(SHORE, table)
    if testbed.hawser("conflicts", "list", "--rule", table):
        raise HawserError("The load made a conflict.")
    testbed.hawser("rules", "retire", table, "--wait")
    client_mib, worker_mib = (testbed.sandbox.process(name).peak_memory_bytes() / 2**20 for name in (CLIENT, _WORKER))
    return _LoadResult(seconds, client_mib, worker_mib)


def load(testbed: Testbed) -> list[Figure]:
    testbed.sandbox.link(SHIP, rate=None, rtt=0)
    _create_table(testbed, "tenth", _ROWS // 10)
    _create_table(testbed, "whole", _ROWS)
    tenth = _load(testbed, "tenth", _ROWS // 10)
    with _concurrent_writes(testbed, "whole"):
        peer_seconds = _dump_seconds(testbed, "whole")
    whole = _load(testbed, "whole", _ROWS)
    testbed.sql(SHIP, "TRUNCATE whole")
    killed = _load(testbed, "whole", _ROWS, [CLIENT, _WORKER])
    peak = max(whole.client_mib, killed.client_mib)
    growth = max(whole.client_mib / tenth.client_mib, whole.worker_mib / tenth.worker_mib)
    return [
        Figure(
            f"Loading {_ROWS:,} rows under writes (killed twice: {killed.seconds:.0f} s, and equal)",
            f"{whole.seconds:.0f} s, {whole.seconds / peer_seconds:.1f} times as long",
            f"mysqldump | mysql: {peer_seconds:.0f} s",
            "at most 2 times",
            whole.seconds <= 2 * peer_seconds,
        ),
        Figure("Ship client's peak memory, loading", f"{peak:.0f} MiB", "", "under 128 MiB", peak < 128),
        Figure(
            "Ten times the rows: time",
            f"{whole.seconds / tenth.seconds:.1f} times",
            f"{_ROWS // 10:,} rows: {tenth.seconds:.1f} s",
            "at most 12 times",
            whole.seconds <= 12 * tenth.seconds,
        ),
        Figure(
            "Ten times the rows: memory of client and worker",
            f"{whole.client_mib:.0f} and {whole.worker_mib:.0f} MiB",
            f"{_ROWS // 10:,} rows: {tenth.client_mib:.0f} and {tenth.worker_mib:.0f} MiB",
            "no more, within 10%",
            growth <= 1.1,
        ),
    ]

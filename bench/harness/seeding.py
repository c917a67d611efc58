"""Fills a standalone api's database with a fleet's records.

The rules go through the API, and the other records straight into PostgreSQL.
"""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import asyncpg
import msgpack

from bench.harness.standalone_api import StandaloneApi, run_in_thread
from hawser.core.base.named_sql import parse_queries
from hawser.core.conflicts.evidence import Evidence, ObservedRow
from hawser.core.rows.changes import SHORE, Operation
from hawser.sandbox.install import connect_mysql
from hawser.store.db.results import SHORE_RESULTS_EPOCH, ChangeReceipt, datetime_from_ms, key_hash, pack_receipts

_STATEMENTS = parse_queries(Path(__file__).with_suffix(".sql").read_text("utf-8"))
_TABLE = "CREATE TABLE IF NOT EXISTS {} (vessel VARCHAR(63), id INT, title VARCHAR(200), PRIMARY KEY (vessel, id))"
_COLUMNS = ["vessel", "id", "title"]
_OWN_ROWS = {"filter": {"vessel": "$node.id"}}
_DIRECTIONS = (
    {"direction": "up", **_OWN_ROWS},
    {"direction": "both", "conflict": "manual", **_OWN_ROWS},
    {"direction": "down"},
)
_RESULT_COLUMNS = "node epoch rule assignment origin audience first_seq last_seq key_hashes receipts finished_at"
RUN_CHANGES = 10
KEYS = 50


class Scale(NamedTuple):
    """How many records of each kind to create."""

    nodes: int
    rules: int
    closed_conflicts: int
    results: int


def rule_name(number: int) -> str:
    """Returns the name of a seeded rule. By number, the rules go up, both ways and down, in rotation."""
    return f"office_{number:02}"


def seed(api: StandaloneApi, scale: Scale) -> None:
    """Creates the rules' tables on the shore, stores the rules, and inserts the other records."""
    rules = []
    with connect_mysql(api.layout, SHORE) as connection, connection.cursor() as cursor:
        for number in range(scale.rules):
            name = rule_name(number)
            cursor.execute(_TABLE.format(name))
            rule = {"name": name, "table": f"fleet.{name}", "priority": "normal", "columns": _COLUMNS}
            rules.append({**rule, "initial_load": "none", **_DIRECTIONS[number % 3]})
    with api.client() as client:
        client.post("/v1/rules", json={"rules": rules}).raise_for_status()
    run_in_thread(_fill(api, scale))


def _result_rows(assignments: Sequence[asyncpg.Record], results: int) -> Iterator[tuple[object, ...]]:
    """Yields the rows of the table `results`, each for a run of changes to the `KEYS` keys of a rule.

    The changes come from the shore under a rule that goes down, and otherwise from the ship.
    """
    now_ms = int(time.time() * 1000)
    for number in range(results // RUN_CHANGES):
        assignment, node, rule, direction, recipient_group = assignments[number % len(assignments)]
        first = number * RUN_CHANGES + 1
        start = number // len(assignments) * RUN_CHANGES
        keys = [(node, (start + index) % KEYS) for index in range(RUN_CHANGES)]
        receipts = [
            ChangeReceipt(seq, Operation.UPDATE, [key], (1, seq * 300, 0), now_ms, None, None)
            for seq, key in enumerate(keys, first)
        ]
        owner = (
            (SHORE, SHORE_RESULTS_EPOCH, rule, assignment, SHORE, recipient_group)
            if direction == "down"
            else (node, 1, rule, assignment, node, None)
        )
        hashes = [key_hash(f"{vessel},{identifier}") for vessel, identifier in keys]
        yield *owner, first, receipts[-1].seq, hashes, pack_receipts(receipts), datetime_from_ms(now_ms)


async def _fill(api: StandaloneApi, scale: Scale) -> None:
    connection = await asyncpg.connect(api.dsn())
    try:
        sizes = "$1::integer AS nodes, $2::integer AS closed_conflicts"
        await connection.execute(f"CREATE TEMPORARY TABLE scale AS SELECT {sizes}", scale.nodes, scale.closed_conflicts)
        evidence = Evidence(
            ObservedRow(("ship", 1, "Replace the filter"), "ship"), ObservedRow(("ship", 1, "更换滤器"), SHORE)
        )
        clash = "CREATE TEMPORARY TABLE clash AS SELECT $1::bytea AS key, $2::bytea AS evidence"
        await connection.execute(clash, msgpack.packb(("ship", 1)), evidence.pack())
        for name, sql in _STATEMENTS.items():
            if name == "rejections":
                runs = _result_rows(await connection.fetch("SELECT * FROM ways ORDER BY node, rule"), scale.results)
                await connection.copy_records_to_table("results", records=runs, columns=_RESULT_COLUMNS.split())
            await connection.execute(sql)
        await connection.execute("VACUUM ANALYZE")
    finally:
        await connection.close()

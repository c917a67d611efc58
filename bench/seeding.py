"""Fills an office's records. The rules go through the API, and the rest straight into PostgreSQL."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import asyncpg
import msgpack

from bench.office import Office, run
from hawser.core.base.named_sql import parse_queries
from hawser.core.conflicts.evidence import Evidence, Version
from hawser.core.rows.changes import SHORE, Operation
from hawser.sandbox.install import connect_mysql
from hawser.store.db.results import SHORE_RUN, ChangeReceipt, key_hash, moment, pack_receipts

_STATEMENTS = parse_queries(Path(__file__).with_suffix(".sql").read_text("utf-8"))
_TABLE = "CREATE TABLE IF NOT EXISTS {} (vessel VARCHAR(63), id INT, title VARCHAR(200), PRIMARY KEY (vessel, id))"
_COLUMNS = ["vessel", "id", "title"]
_OWN_ROWS = {"filter": {"vessel": "$node.id"}}
_WAYS = (
    {"direction": "up", **_OWN_ROWS},
    {"direction": "both", "conflict": "manual", **_OWN_ROWS},
    {"direction": "down"},
)
_RESULT_COLUMNS = "node epoch rule assignment origin audience first_seq last_seq key_hashes receipts finished_at"
RUN_CHANGES = 10
KEYS = 50


class Scale(NamedTuple):
    nodes: int
    rules: int
    closed_conflicts: int
    results: int


def rule_name(number: int) -> str:
    """Rules go up, both ways and down, in turn."""
    return f"office_{number:02}"


def seed(office: Office, scale: Scale) -> None:
    rules = []
    with connect_mysql(office.layout, SHORE) as connection, connection.cursor() as cursor:
        for number in range(scale.rules):
            cursor.execute(_TABLE.format(name := rule_name(number)))
            rule = {"name": name, "table": f"fleet.{name}", "priority": "normal", "columns": _COLUMNS}
            rules.append({**rule, "initial_load": "none", **_WAYS[number % 3]})
    with office.client() as client:
        client.post("/v1/rules", json={"rules": rules}).raise_for_status()
    run(_fill(office, scale))


def _runs(ways: Sequence[asyncpg.Record], results: int) -> Iterator[tuple[object, ...]]:
    """Each ship's changes, and the shore's of the rules that go down, to `KEYS` keys of each rule."""
    now_ms = int(time.time() * 1000)
    for number in range(results // RUN_CHANGES):
        assignment, node, rule, way, audience = ways[number % len(ways)]
        origin, first = SHORE if way == "down" else node, number * RUN_CHANGES + 1
        start = number // len(ways) * RUN_CHANGES
        keys = [(node, (start + at) % KEYS) for at in range(RUN_CHANGES)]
        receipts = [
            ChangeReceipt(seq, Operation.UPDATE, [key], (1, seq * 300, 0), now_ms, None, None)
            for seq, key in enumerate(keys, first)
        ]
        whose = (
            (SHORE, SHORE_RUN, rule, assignment, origin, audience)
            if way == "down"
            else (node, 1, rule, assignment, origin, None)
        )
        hashes = [key_hash(f"{vessel},{identifier}") for vessel, identifier in keys]
        yield *whose, first, receipts[-1].seq, hashes, pack_receipts(receipts), moment(now_ms)


async def _fill(office: Office, scale: Scale) -> None:
    connection = await asyncpg.connect(office.dsn())
    try:
        sizes = "$1::integer AS nodes, $2::integer AS closed_conflicts"
        await connection.execute(f"CREATE TEMPORARY TABLE scale AS SELECT {sizes}", scale.nodes, scale.closed_conflicts)
        evidence = Evidence(Version(("ship", 1, "Replace the filter"), "ship"), Version(("ship", 1, "更换滤器"), SHORE))
        clash = "CREATE TEMPORARY TABLE clash AS SELECT $1::bytea AS key, $2::bytea AS evidence"
        await connection.execute(clash, msgpack.packb(("ship", 1)), evidence.pack())
        for name, sql in _STATEMENTS.items():
            if name == "rejections":
                runs = _runs(await connection.fetch("SELECT * FROM ways ORDER BY node, rule"), scale.results)
                await connection.copy_records_to_table("results", records=runs, columns=_RESULT_COLUMNS.split())
            await connection.execute(sql)
        await connection.execute("VACUUM ANALYZE")
    finally:
        await connection.close()

"""Records the samples: copies what the last release has stored in the upgrade test's sandbox.

The token and the encryption key among the samples belong to that sandbox, which the test deletes.
"""

import json
import sqlite3
from contextlib import closing

from tests.integration.harness.releases import run
from tests.integration.harness.world import SHIP, SHORE
from tests.samples import FOLDER

TABLES = ["rule_versions", "nodes", "shore", "conflicts", "results", "snapshots", "asks", "commands", "flows", "audit"]


def record_samples(world, released):
    """Copies the sandbox's stored data to the samples' folder, and has the `released` code write its messages there."""
    stored = {
        table: [json.loads(row) for (row,) in world.inside.postgres(f"SELECT to_jsonb(t)::text FROM {table} t")]
        for table in TABLES
    }
    # Each of the load's chunks is large, and one shows their format.
    stored["commands"] = [row for row in stored["commands"] if len(row["body"]) < 20_000]
    stored["evidence_key"] = world.layout.secret("evidence") + world.layout.secret("evidence/2")
    (FOLDER / "postgresql.json").write_text(json.dumps(stored, indent=1, ensure_ascii=False) + "\n", "utf-8")

    ledgers = {
        site: world.sql(site, "SELECT stream, seq, HEX(outcome) FROM hawser.ledger ORDER BY stream", user="root")
        for site in (SHIP, SHORE)
    }
    (FOLDER / "ledgers.json").write_text(json.dumps(ledgers, indent=1) + "\n")
    (FOLDER / "kafka.jsonl").write_bytes(b"\n".join([*world.inside.queue_records(), b""]))

    (FOLDER / "state.sqlite").unlink(missing_ok=True)
    with closing(sqlite3.connect(world.layout.folder / SHIP / "client/state.sqlite")) as state:
        state.execute("VACUUM INTO ?", [str(FOLDER / "state.sqlite")])
    run(released.bin / "python", "-P", FOLDER / "write_messages.py", cwd=FOLDER)

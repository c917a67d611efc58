"""Reads and changes what a user does not touch: Hawser's own PostgreSQL, Temporal, Kafka and SQLite."""

import secrets
import sqlite3
from contextlib import closing, contextmanager

from temporalio.api.sdk.v1 import WorkflowMetadata
from temporalio.client import Client

from bench.harness.standalone_api import query_postgres, run_in_thread
from bench.harness.testbed import queue_bounds
from hawser.site.capture import kafka
from ship_agent.storage import outbox
from ship_agent.storage.state import ShipState


class Internals:
    """Direct access to a sandbox's stores. A test reaches it as `world.inside`."""

    def __init__(self, layout, ship):
        self.layout, self._ship = layout, ship

    def postgres(self, sql, *arguments):
        """Runs one statement on the shore's PostgreSQL, and returns its rows."""
        return query_postgres(self.layout.description()["postgres_dsn"], sql, *arguments)

    def backdate_heartbeat(self, node, days):
        """Moves the node's last heartbeat into the past, so that the shore takes the node for offline."""
        then = "now() - make_interval(days => $2)"
        self.postgres(f"UPDATE nodes SET last_seen = {then}, reported_at = {then} WHERE id = $1", node, days)

    @contextmanager
    def postgres_failing(self, event, table, when="true"):
        """Makes each transaction with a matching write fail at its commit, for the block.

        Yields a function that returns whether a transaction has failed in that way.
        """
        name = f"fail_{secrets.token_hex(3)}"
        self.postgres(f"CREATE SEQUENCE {name}")
        self.postgres(
            f"CREATE FUNCTION {name}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS"
            f" $$ BEGIN PERFORM nextval('{name}'); RAISE disk_full; END $$"
        )
        try:
            self.postgres(
                f"CREATE CONSTRAINT TRIGGER {name} AFTER {event} ON {table}"
                f" INITIALLY DEFERRED FOR EACH ROW WHEN ({when}) EXECUTE FUNCTION {name}()"
            )
            yield lambda: self.postgres(f"SELECT is_called FROM {name}")[0][0]
        finally:
            self.postgres(f"DROP FUNCTION {name} CASCADE")
            self.postgres(f"DROP SEQUENCE {name}")

    def temporal(self, call):
        """Calls an async function with a Temporal client, and returns its result."""

        async def connect_and_call():
            return await call(await Client.connect(self.layout.description()["temporal_address"]))

        return run_in_thread(connect_and_call())

    def running(self, query):
        """Returns the ids of the running workflows that match a query, as a search in Temporal's UI would."""

        async def search(client):
            return [workflow.id async for workflow in client.list_workflows(f"ExecutionStatus = 'Running' AND {query}")]

        return self.temporal(search)

    def details(self, workflow):
        """Returns the sentence that Temporal's UI shows as the workflow's current details."""

        def query_metadata(client):
            handle = client.get_workflow_handle(workflow)
            return handle.query("__temporal_workflow_metadata", result_type=WorkflowMetadata)

        return self.temporal(query_metadata).current_details

    def queue_bounds(self, site=None):
        """Returns the first offset and the end offset of the site's Kafka, by default the ship's."""
        return run_in_thread(queue_bounds(self.layout, site or self._ship))

    def queue_text(self, site=None):
        return b"".join(self.queue_records(site)).decode()

    def queue_records(self, site=None):
        """Returns the value of each record that the site's Kafka still holds. Its files are compressed."""

        async def read():
            async with kafka.open_queue(f"127.0.0.1:{self.layout.port(f'{site or self._ship}/kafka')}") as queue:
                (offset, end), values = await queue.bounds(), []
                while offset < end:
                    for record in await queue.read(offset, 1):
                        offset = record.offset + 1
                        values.append(record.value or b"")
                return values

        return run_in_thread(read())

    def outbox_parts(self):
        """Returns the number of parts in the ship's outbox."""
        with closing(sqlite3.connect(self.layout.folder / self._ship / "client/state.sqlite")) as state:
            return state.execute("SELECT count(*) FROM outbox").fetchone()[0]

    def outbox_changes(self):
        with closing(ShipState(self.layout.folder / self._ship / "client")) as state:
            parts = state._db.execute("SELECT last_seq FROM outbox").fetchall()
            return [change for (seq,) in parts for change in outbox.read_part(state, seq)]

"""The simulated MySQL's answers to the statements with which Hawser reads and raises AUTO_INCREMENT counters."""

import re
import time


def run_counter_statement(server, sql):
    """Runs such a statement, and returns its rows. Returns None for any other statement."""
    if sql.startswith("SELECT @@GLOBAL.auto_increment_increment"):
        return [(server.step, server.offset, int((time.time() + server.clock_ahead_seconds) * 1000))]
    if sql.startswith("SELECT table_schema, table_name, column_name, data_type"):
        generating = (name for name, table in server.tables.items() if table.schema.generates_keys)
        return [(*name.split("."), "id", "bigint", "bigint") for name in generating]
    if match := re.fullmatch(r"SELECT MAX\(`id`\) FROM (\S+)", sql):
        rows = server.tables[match[1].replace("`", "")].committed
        return [(max((key for (key,), row in rows.items() if row), default=None),)]
    if match := re.fullmatch(r"UPDATE (\S+) SET `id` = (\d+) LIMIT 1", sql):
        # Hawser rolls this write back, so all that remains of it is the counter.
        table = server.tables[match[1].replace("`", "")]
        table.counter = max(table.counter, int(match[2]) + 1)
        return []
    return None


def generate_key(server, table):
    """Returns the table's next AUTO_INCREMENT value under the server's step and offset."""
    key = table.counter + (server.offset - table.counter) % server.step
    table.counter = key + 1
    return key

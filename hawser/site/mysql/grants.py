"""The SQL that an administrator runs once on each business server."""

from collections.abc import Sequence
from importlib.resources import files
from typing import Literal

from hawser.core.rows.schema import quote
from hawser.site.mysql.sql import literal

SCHEMA_FORMAT = 1


def grants_sql(site: Literal["ship", "shore"], databases: Sequence[str], host: str) -> str:
    """Returns the script that creates the `hawser` schema and the two accounts, with access to `databases`."""
    capture, hawser = (f"{literal(user)}@{literal(host)}" for user in ("hawser_capture", "hawser"))
    # In a grant, _ and % in a database's name are wildcards.
    targets = [quote(name.replace("_", r"\_").replace("%", r"\%")) + ".*" for name in databases]
    return "\n".join(
        [
            f"-- Hawser's schema and accounts for a {site}'s MySQL. MySQL prints each new password once.",
            files(__package__).joinpath("schema.sql").read_text("utf-8"),
            "-- The capture reads the binlog, and the shape of the tables.",
            f"CREATE USER IF NOT EXISTS {capture} IDENTIFIED BY RANDOM PASSWORD;",
            f"GRANT REPLICATION SLAVE, REPLICATION CLIENT ON *.* TO {capture};",
            *(f"GRANT SELECT ON {target} TO {capture};" for target in (*targets, "hawser.*")),
            "",
            "-- Hawser writes markers, and applies rows.",
            f"CREATE USER IF NOT EXISTS {hawser} IDENTIFIED BY RANDOM PASSWORD;",
            f"GRANT SELECT, INSERT, UPDATE, DELETE, EXECUTE ON hawser.* TO {hawser};",
            *(f"GRANT SELECT, INSERT, UPDATE, DELETE ON {target} TO {hawser};" for target in targets),
        ]
    )

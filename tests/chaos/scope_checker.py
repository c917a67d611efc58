"""The scope checker: checks that each ship gets just its own rows, where tables follow a parent that can move.

It imports none of Hawser's code. People and units name their vessel. A job follows its unit and refers to a person, and
lines and tags follow their job. The first column of a row's key is unique in the fleet, as is each tracked value.
"""

from collections import defaultdict

from tests.chaos import column_checker
from tests.chaos.checker import DIVERGED
from tests.chaos.history import SHORE

LEAKED, LEFT_BEHIND, UNMOVED = "another ship's row arrived", "row left behind", "retained without its move"
PARENTS = {"job": "unit", "line": "job", "tag": "job"}
"""The table that each table follows. The foreign key column has the parent's name."""


def check(history, results):
    """Returns each broken promise in a `ColumnHistory`, with a text that says where it was broken."""
    return [
        *_nothing_of_another_ship_arrives(history),
        *_each_ship_ends_with_its_own(history),
        *column_checker.no_value_is_lost(history),
        *((column_checker.REJECTED, f"{it.table} {it.key}: {it.id}") for it in results if "REJECTED" in it.result),
        *column_checker.no_conflict_is_open(history),
    ]


def _owner(tables, table, row):
    """Returns the ship whose scope has the row, or None. `tables` has the shore's rows by table and key."""
    while row and table in PARENTS:
        table = PARENTS[table]
        row = tables[table].get(row[table])
    return row and f"ship-{row['vessel']}"


def _cells(table, key, row):
    """Returns what a row reveals. The column that gives it its scope is left out, since a retained row gets that."""
    return {(table, key, name, value) for name, value in row.items() if name != PARENTS.get(table, "vessel")}


def _nothing_of_another_ship_arrives(history):
    """Checks that each value which Hawser writes on a ship was in that ship's scope by then, or was written there."""
    shore, allowed = defaultdict(dict), defaultdict(set)
    for write in history.writes:
        table, key, cells = write.table, write.key, _cells(write.table, write.key, write.after or {})
        if write.site == SHORE:
            # The ship that had the row until this write may get the write too, in order to retain the row.
            allowed[_owner(shore, table, write.before)] |= cells
            shore[table][key] = write.after
            for name, rows in shore.items():
                for other, row in rows.items():
                    allowed[_owner(shore, name, row)] |= _cells(name, other, row or {})
        elif not write.by_hawser:
            allowed[write.site] |= cells
        elif leaked := cells - allowed[write.site]:
            yield LEAKED, f"{table} {key} on {write.site}: {sorted(name for _, _, name, _ in leaked)}"


def _each_ship_ends_with_its_own(history):
    """Checks that each ship has the shore's rows in its scope, and beyond those only people whom its jobs name."""
    shore = {table: rows for (site, table), rows in history.rows.items() if site == SHORE}
    for ship in history.ships:
        named = {job["person"] for job in history.rows[ship, "job"].values()}
        for table, on_shore in shore.items():
            rows = history.rows[ship, table]
            own = {key: row for key, row in on_shore.items() if _owner(shore, table, row) == ship}
            for key, row in own.items():
                if rows.get(key) != row:
                    yield DIVERGED, f"{table} {key}: {ship} has {rows.get(key)}, and the shore {row}"
            for key in sorted(rows.keys() - own.keys()):
                if table != "person" or key not in named:
                    yield LEFT_BEHIND, f"{table} {key}: {ship} has {rows[key]}, and the shore {on_shore.get(key)}"
                elif ship == f"ship-{rows[key]['vessel']}":
                    yield UNMOVED, f"{table} {key} on {ship}"

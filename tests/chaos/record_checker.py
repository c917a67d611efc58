"""The record checker: checks that each inserted record survives once, under its own parent, whatever key it ends with.

It imports none of Hawser's code. Each record has a `born` that is unique in the fleet, and a child's `meant` is the
`born` of the parent that it was written under. Only the site that inserted a record edits its `note`.
"""

from collections import Counter, defaultdict

from tests.chaos.checker import DIVERGED
from tests.chaos.column_checker import LOST_VALUE, MISATTACHED, REJECTED
from tests.chaos.history import SHORE

DOUBLED = "record doubled"
PARENTS = {"line": "job", "photo": "line"}
"""Each child table's parent table. The foreign key column has the parent's name."""


def check(history, results):
    """Returns each broken promise in a `ColumnHistory`, with a text that says where it was broken."""
    return [
        *_each_record_survives_once(history),
        *_no_child_is_ever_under_another_parent(history),
        *_ends_are_equal(history),
        *((REJECTED, f"{it.table} {it.key}: {it.id}") for it in results if "REJECTED" in it.result),
    ]


def _each_record_survives_once(history):
    written = {write.after["born"]: write for write in history.writes if not write.by_hawser}
    final = [row for (site, _), rows in history.rows.items() if site == SHORE for row in rows.values()]
    notes, copies = {row["born"]: row["note"] for row in final}, Counter(row["born"] for row in final)
    for born, write in written.items():
        if notes.get(born) != write.after["note"]:
            yield LOST_VALUE, f"{write.table} {born} of {write.site}: note {write.after['note']}"
        if copies[born] > 1:
            yield DOUBLED, f"{write.table} {born} of {write.site}"


def _no_child_is_ever_under_another_parent(history):
    """Checks each child when Hawser writes it, if its site has the parent, and all of the shore's at the end."""
    rows = defaultdict(dict)
    for write in history.writes:
        rows[write.site, write.table][write.key] = write.after
        if write.by_hawser and write.after and (table := PARENTS.get(write.table)):
            parent = rows[write.site, table].get(write.after[table])
            if parent and parent["born"] != write.after["meant"]:
                yield MISATTACHED, f"{write.table} {write.key} on {write.site}"
    for child, table in PARENTS.items():
        for key, row in history.rows[SHORE, child].items():
            if history.rows[SHORE, table].get(row[table], {}).get("born") != row["meant"]:
                yield MISATTACHED, f"{child} {key} at the end"


def _ends_are_equal(history):
    for (site, table), rows in history.rows.items():
        on_shore = history.rows[SHORE, table]
        wanted = {key: row for key, row in on_shore.items() if not history.private or site == f"ship-{row['vessel']}"}
        for key in sorted({*rows, *wanted}) if site != SHORE else ():
            if rows.get(key) != wanted.get(key):
                yield DIVERGED, f"{table} {key}: {site} has {rows.get(key)}, and the shore {wanted.get(key)}"

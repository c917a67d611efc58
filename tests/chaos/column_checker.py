"""The column checker: checks that no write was silently lost, column by column and across foreign keys.

That is the third promise in docs/proof.md. The checker imports none of Hawser's code. The application (see
simulation/application.py) writes each value of a tracked column only once in the whole fleet, so a value can be
followed from its write to the end of the run.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tests.chaos.checker import DIVERGED
from tests.chaos.history import SHORE

TRACKED = {"title", "due", "grade", "note", "size"}
LOST_VALUE, NO_CLASH, MISCOUNTED = "value lost with no verdict", "value lost to a verdict with no clash", "wrong count"
MISATTACHED, STRANDED, REJECTED, OPEN = "row under another record", "row apart from its parent", "rejected", "left open"
_PARENTS = {"job": "equipment", "line": "job"}
"""Each child table's parent table. The foreign key column has the parent's name."""


class Write(NamedTuple):
    """One row operation, which may come from a cascade."""

    site: str
    table: str
    key: int
    before: dict | None
    after: dict | None
    by_hawser: bool
    cascaded: bool = False
    unlisted: bool = False
    """On a delete: whether the ship (for the shore, any ship) had not been offered a version that lists `grade`."""
    unsynced: bool = False
    """On a delete: whether the ship (for the shore, any ship) did not yet run such a version."""


class Conflict(NamedTuple):
    """A conflict, with the ship's and the shore's rows that its verdict was based on, and the `row` that it chose."""

    id: int
    table: str
    key: int
    state: str
    by_person: bool = False
    ship: dict | None = None
    shore: dict | None = None
    row: dict | None = None
    earlier: tuple[dict, ...] = ()
    """The ship's rows that a cascade had removed. Only a person may decide against those."""
    after_gap: bool = False
    """Whether a gap left the conflict with no ancestor, so that a person had to take one end's counter."""


@dataclass
class ColumnHistory:
    """The writes, conflicts and final rows of one run, with every column by name."""

    ships: list[str]
    private: bool
    """Whether ship N has only the rows of vessel N."""
    writes: list[Write] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)
    rows: dict[tuple[str, str], dict[int, dict]] = field(default_factory=dict)
    """The final rows, by site and table, and then by key."""


def check(history, results):
    """Returns each broken promise, with a text that says where it was broken."""
    return [
        *no_value_is_lost(history),
        *_counters_add_up(history),
        *_children_keep_their_parents(history),
        *_ends_are_equal(history),
        *_nothing_is_rejected(history, results),
        *no_conflict_is_open(history),
    ]


def _application_writes(history):
    return [write for write in history.writes if not write.by_hawser]


def _conflicts_decided_by_people(history):
    return [conflict for conflict in history.conflicts if conflict.by_person]


def _values(row):
    """Returns the non-empty values of the row's tracked columns."""
    return {value for name, value in (row or {}).items() if name in TRACKED and value}


def no_value_is_lost(history):
    """Checks that each written value is still there, was replaced by a write that had seen it, or lost a real clash."""
    written, predecessors = _trace_values(history)
    explained = _values_kept_or_replaced(history) | _values_deleted_with_their_rows(history)
    by_people = _conflicts_decided_by_people(history)
    # A person's verdict that brings an old value back to one end, or that empties a column, counts as a new write.
    restored = set()
    for conflict in by_people:
        restored |= _values(conflict.row) - (_values(conflict.shore) & _values(conflict.ship))
    for value, (write, name) in written.items():
        if value in explained:
            continue
        where = f"{write.table} {write.key}: {name} {value}, written on {write.site}"
        lost_in = _conflicts_that_dropped(history, value)
        seen = predecessors[value] - restored
        emptied = any(_empties(conflict, write, name) for conflict in by_people)
        if not lost_in:
            yield LOST_VALUE, where
        elif not any(conflict.by_person or _clashes(other, name, seen, emptied) for conflict, other in lost_in):
            last_conflict, _ = lost_in[-1]
            yield NO_CLASH, f"{where}, in conflict {last_conflict.id}"


def _trace_values(history):
    """Returns two dicts by value: its write and column, and all the values that it replaced, directly or not."""
    written, predecessors = {}, {}
    for write in _application_writes(history):
        for name in TRACKED.intersection(write.after or ()):
            value, old = write.after[name], (write.before or {}).get(name)
            if value and value != old:
                written[value] = write, name
                predecessors[value] = {old, *predecessors.get(old, ())}
    return written, predecessors


def _values_kept_or_replaced(history):
    """Returns the values that the shore has at the end, and those that an application replaced or deleted."""
    values = set()
    for write in _application_writes(history):
        values |= _values(write.before) - _values(write.after)
    for (site, _), rows in history.rows.items():
        if site == SHORE:
            values.update(*map(_values, rows.values()))
    return values


def _values_deleted_with_their_rows(history):
    """Returns the values that no conflict could show, and that were lost with a row that was rightly deleted."""
    jobs = [conflict for conflict in history.conflicts if conflict.table == "job"]
    deleted_jobs = {conflict.key for conflict in jobs if conflict.by_person and not conflict.row}
    jobs_after_gap = {conflict.key for conflict in jobs if conflict.after_gap}
    values = set()
    for write in history.writes:
        if write.by_hawser and not write.after:
            values |= _values_that_delete_may_drop(write, deleted_jobs, jobs_after_gap)
    return values


def _values_that_delete_may_drop(delete, deleted_jobs, jobs_after_gap):
    """Returns the values that one of Hawser's deletes may drop. `deleted_jobs` are those that a person deleted."""
    values = set()
    # A column that no rule lists yet goes with its row, as any unlisted column does. So does a column that a ship does
    # not sync yet, if a person deletes the row.
    if delete.unlisted or (delete.unsynced and delete.site == SHORE and delete.key in deleted_jobs):
        values.add(delete.before.get("grade"))
    # A person who deletes a job on the shore is told that its lines go with it. After a gap the shore may have a line
    # before its job, and then a repair deletes the line, and not a cascade.
    is_orphan = delete.table in ("line", "tag") and delete.before["job"] in jobs_after_gap
    if (delete.cascaded or is_orphan) and delete.site == SHORE and delete.before["job"] in deleted_jobs:
        values |= _values(delete.before)
    return values


def _conflicts_that_dropped(history, value):
    """Returns each conflict in which one end had the value and the verdict did not, with the other end's row."""
    dropped_in = []
    for conflict in history.conflicts:
        sides = [(conflict.ship, conflict.shore), (conflict.shore, conflict.ship)]
        if conflict.by_person:
            sides += [(row, conflict.shore) for row in conflict.earlier]
        dropped_in += [(conflict, other) for own, other in sides if value in _values(own) - _values(conflict.row)]
    return dropped_in


def _empties(conflict, write, name):
    """Returns whether the conflict's verdict emptied the column `name` in the row of `write`."""
    if (conflict.table, conflict.key) != (write.table, write.key):
        return False
    had_value = any(row and row.get(name) for row in (conflict.ship, conflict.shore))
    return had_value and conflict.row is not None and not conflict.row.get(name)


def _clashes(other, name, seen, emptied):
    """Returns whether the other end had deleted the row, or had a value that the losing writer had not `seen`.

    An empty column clashes only if a person has `emptied` it.
    """
    return other is None or (other[name] not in seen if other[name] else emptied)


def _counters_add_up(history):
    """Checks that each stock's final quantity is the sum of the differences that all sites wrote."""
    totals = Counter()
    for write in _application_writes(history):
        if write.table == "stock":
            difference = write.after["quantity"] - (write.before or {}).get("quantity", 0)
            totals[write.after["vessel"], write.after["part"]] += difference
    final = {(row["vessel"], row["part"]): row["quantity"] for row in history.rows.get((SHORE, "stock"), {}).values()}
    exempt = _counters_taken_from_one_end(history)
    for stock, total in totals.items():
        if final.get(stock) != total and stock not in exempt:
            yield MISCOUNTED, f"stock {stock} is {final.get(stock)}, not {total}"


def _counters_taken_from_one_end(history):
    """Returns the (vessel, part) of each stock for which a person had to take one end's quantity after a gap."""
    return {
        (row["vessel"], row["part"])
        for conflict in _conflicts_decided_by_people(history)
        for row in (conflict.ship, conflict.shore)
        if conflict.after_gap and row and "part" in row
    }


def _children_keep_their_parents(history):
    """Checks that no child is under another parent, or on another ship than its parent, unless a person decided so.

    A person who moves or overwrites another ship's job is told that the verdict leaves its lines as they are.
    """
    decided = {(conflict.table, conflict.key) for conflict in _conflicts_decided_by_people(history)}
    overwritten = _jobs_overwritten_by_people(history)
    jobs_by_site = defaultdict(dict)
    for write in history.writes:
        jobs = jobs_by_site[write.site]
        if write.table == "job":
            jobs[write.key] = write.after
        elif _is_line_update_by_shore_application(write):
            if jobs[write.after["job"]]["born"] != write.after["meant"]:
                # A user on the shore has edited the line under that job, which counts as a decision.
                decided.add(("line", write.key))
        elif _is_line_insert_by_hawser(write):
            job = jobs.get(write.after["job"])
            is_decided = ("line", write.key) in decided or write.after["meant"] in overwritten
            if job and job["born"] != write.after["meant"] and not is_decided:
                yield MISATTACHED, f"line {write.key} on {write.site}"
    yield from _no_child_is_stranded(history, decided)


def _is_line_update_by_shore_application(write):
    return write.table == "line" and write.site == SHORE and write.before and write.after and not write.by_hawser


def _is_line_insert_by_hawser(write):
    return write.table == "line" and write.by_hawser and write.after and not write.before


def _job_verdicts_by_people(history):
    """Returns the conflicts that a person decided over a job that the shore had, and whose verdict kept a row."""
    conflicts = _conflicts_decided_by_people(history)
    return [conflict for conflict in conflicts if conflict.table == "job" and conflict.row and conflict.shore]


def _jobs_overwritten_by_people(history):
    """Returns the `born` of each job that a person replaced with another ship's job of the same key."""
    return {
        conflict.shore["born"]
        for conflict in _job_verdicts_by_people(history)
        if conflict.ship
        and conflict.ship["vessel"] != conflict.shore["vessel"]
        and conflict.row["born"] != conflict.shore["born"]
    }


def _no_child_is_stranded(history, decided):
    """Checks that each child is on its parent's ship, unless it is among the `decided`, or a person moved its job."""
    verdicts = _job_verdicts_by_people(history)
    moved_jobs = {conflict.key for conflict in verdicts if conflict.row["vessel"] != conflict.shore["vessel"]}
    for table, key in sorted(_stranded(history) - decided):
        if not (table == "line" and history.rows[SHORE, table][key]["job"] in moved_jobs):
            yield STRANDED, f"{table} {key} is for another ship than its {_PARENTS[table]}"


def _stranded(history):
    """Returns the shore's rows that belong to another ship than their parent. No ship can have such a row."""
    return {
        (table, key)
        for table, parent in _PARENTS.items()
        for key, row in history.rows.get((SHORE, table), {}).items()
        if row["vessel"] != history.rows[SHORE, parent][row[parent]]["vessel"]
    }


def _ends_are_equal(history):
    """Checks that each ship ends with the shore's rows in its scope, apart from stranded and retained rows."""
    stranded = _stranded(history)
    stranded |= {
        ("line", key) for key, row in history.rows.get((SHORE, "line"), {}).items() if ("job", row["job"]) in stranded
    }
    for (site, table), rows in history.rows.items():
        if site == SHORE:
            continue
        on_shore = history.rows[SHORE, table]
        wanted = {key: row for key, row in on_shore.items() if not history.private or site == f"ship-{row['vessel']}"}
        for key in sorted({*rows, *wanted}):
            if key not in wanted and _is_retained(history, site, table, key):
                continue
            if rows.get(key) != wanted.get(key) and (table, key) not in stranded:
                yield DIVERGED, f"{table} {key}: {site} has {rows.get(key)}, and the shore {wanted.get(key)}"


def _is_retained(history, ship, table, key):
    """Returns whether a ship rightly has a row of another vessel, because a row there refers to it.

    If the ship's own application has deleted the last such row, the retained row stays until a later command.
    """
    child = next((child for child, parent in _PARENTS.items() if parent == table), None)
    if not child or ship == f"ship-{history.rows[ship, table][key]['vessel']}":
        return False
    writes = [write for write in history.writes if (write.site, write.table) == (ship, child)]
    deletes = [write for write in writes if not write.after and write.before[table] == key]
    is_referred_to = any(row[table] == key for row in history.rows[ship, child].values())
    return is_referred_to or bool(deletes and not deletes[-1].by_hawser)


def _nothing_is_rejected(history, results):
    for result in results:
        if "REJECTED" in result.result and not _is_key_collision_after_gap(history, result):
            yield REJECTED, f"{result.table} {result.key}: {result.id}"


def _is_key_collision_after_gap(history, result):
    """Returns whether a rejected change has the key of another ship's row that came from a gap.

    Such an insert is rejected, but nothing is lost, because a conflict has both rows.
    """
    origin = result.id.split("/")[0]
    return any(
        conflict.after_gap and conflict.shore and f"ship-{conflict.shore['vessel']}" != origin
        for conflict in history.conflicts
        if (conflict.table, str(conflict.key)) == (result.table, str(result.key))
    )


def no_conflict_is_open(history):
    for conflict in history.conflicts:
        if conflict.state not in ("CONFIRMED", "EXPIRED"):
            yield OPEN, f"{conflict.table} {conflict.key}: conflict {conflict.id} is {conflict.state}"

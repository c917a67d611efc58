"""Holds an application's run against the third promise, column by column and across foreign keys.

It imports nothing of Hawser's. The application writes each value of a tracked column only once in the whole fleet, so a
value can be followed from its write to its end.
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
"""Each foreign key has the name of the table that it refers to."""


class Write(NamedTuple):
    """One row operation, also of a cascade."""

    site: str
    table: str
    key: int
    before: dict | None
    after: dict | None
    by_hawser: bool
    cascaded: bool = False
    unlisted: bool = False
    """This ship, or for the shore some ship, has not been offered a version with the column `grade`."""
    unsynced: bool = False
    """It does not run one."""


class Conflict(NamedTuple):
    """With the rows that its verdict was decided on, and the one that it gave."""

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
    """No ancestor could be shown, so a person had to take one end's count."""


@dataclass
class Record:
    ships: list[str]
    private: bool
    """Ship N has only the rows of vessel N."""
    writes: list[Write] = field(default_factory=list)
    conflicts: list[Conflict] = field(default_factory=list)
    rows: dict[tuple[str, str], dict[int, dict]] = field(default_factory=dict)
    """At the end, by site and table."""


def check(record, results):
    """Gives each broken promise, with where it was broken."""
    broken = [*_each_value_has_a_just_end(record), *_counters_add_up(record), *_children_keep_their_parents(record)]
    broken += _ends_are_equal(record)
    rejected = (each for each in results if "REJECTED" in each.result and not _is_held_after_gap(record, each))
    broken += [(REJECTED, f"{each.table} {each.key}: {each.id}") for each in rejected]
    unsettled = (each for each in record.conflicts if each.state not in ("CONFIRMED", "EXPIRED"))
    return broken + [(OPEN, f"{each.table} {each.key}: conflict {each.id} is {each.state}") for each in unsettled]


def _is_held_after_gap(record, result):
    """An insert with the key of another ship's row is rejected. If that row is from a gap, a conflict has them both."""
    own = (each for each in record.conflicts if (each.table, str(each.key)) == (result.table, str(result.key)))
    return any(it.after_gap and it.shore and f"ship-{it.shore['vessel']}" != result.id.split("/")[0] for it in own)


def _values(row):
    return {value for name, value in (row or {}).items() if name in TRACKED and value}


def _each_value_has_a_just_end(record):
    """It stands at the end, or a write that had seen it has replaced it, or a verdict on a real clash over it has."""
    written, earlier, ended = {}, {}, set()
    for write in (each for each in record.writes if not each.by_hawser):
        ended |= _values(write.before) - _values(write.after)
        for name in TRACKED.intersection(write.after or ()):
            if (value := write.after[name]) and value != (old := (write.before or {}).get(name)):
                written[value], earlier[value] = (write, name), {old, *earlier.get(old, ())}
    ended.update(*(_values(row) for (site, _), rows in record.rows.items() if site == SHORE for row in rows.values()))
    ended |= _deleted_with_their_rows(record)
    # A person's verdict that brings an old value back to one of the ends has written it anew.
    by_people = [each for each in record.conflicts if each.by_person]
    restored = set().union(*(_values(it.row) - (_values(it.shore) & _values(it.ship)) for it in by_people))
    for value, (write, name) in written.items():
        if value in ended:
            continue
        verdicts = [
            (each, other)
            for each in record.conflicts
            for own, other in ((each.ship, each.shore), (each.shore, each.ship), *_earlier_sides(each))
            if value in _values(own) - _values(each.row)
        ]
        where = f"{write.table} {write.key}: {name} {value}, written on {write.site}"
        # So has one that empties the column.
        emptied = any((it.table, it.key) == (write.table, write.key) and _empties(it, name) for it in by_people)
        if not verdicts:
            yield LOST_VALUE, where
        elif not any(
            each.by_person or _clashes(other, name, earlier[value] - restored, emptied) for each, other in verdicts
        ):
            yield NO_CLASH, f"{where}, in conflict {verdicts[-1][0].id}"


def _earlier_sides(conflict):
    return [(row, conflict.shore) for row in conflict.earlier if conflict.by_person]


def _deleted_with_their_rows(record):
    """Gives the values that no conflict could show, and that have gone with a row whose delete was right.

    A person who deletes a job on the shore is told that its lines go with it. A column that no rule lists yet goes with
    its row, as any unlisted column does. So does one that a ship does not sync yet, if a person deletes the row.
    After a gap the shore may have a line before its job, and then it is a repair that deletes the line.
    """
    by_people = {each.key for each in record.conflicts if each.table == "job" and each.by_person and not each.row}
    after_gaps = {each.key for each in record.conflicts if each.table == "job" and each.after_gap}
    found = set()
    for write in (each for each in record.writes if each.by_hawser and not each.after):
        if write.unlisted or (write.unsynced and write.site == SHORE and write.key in by_people):
            found.add(write.before.get("grade"))
        is_orphan = write.table == "line" and write.before["job"] in after_gaps
        if (write.cascaded or is_orphan) and write.site == SHORE and write.before["job"] in by_people:
            found |= _values(write.before)
    return found


def _empties(conflict, name):
    had = any(row and row.get(name) for row in (conflict.ship, conflict.shore))
    return had and conflict.row is not None and not conflict.row.get(name)


def _clashes(other, name, earlier, emptied):
    """Whether the other end had deleted the row, or had a value there that this one's writer had not replaced."""
    return other is None or (other[name] not in earlier if other[name] else emptied)


def _counters_add_up(record):
    wanted = Counter()
    for write in (each for each in record.writes if each.table == "stock" and not each.by_hawser):
        wanted[write.after["vessel"], write.after["part"]] += write.after["quantity"] - (write.before or {}).get(
            "quantity", 0
        )
    by_people = (each for each in record.conflicts if each.by_person and each.after_gap)
    taken = {
        (row["vessel"], row["part"]) for each in by_people for row in (each.ship, each.shore) if row and "part" in row
    }
    found = {(row["vessel"], row["part"]): row["quantity"] for row in record.rows.get((SHORE, "stock"), {}).values()}
    return [
        (MISCOUNTED, f"stock {it} is {found.get(it)}, not {total}")
        for it, total in wanted.items()
        if found.get(it) != total and it not in taken
    ]


def _decided_by_people(record):
    return {(each.table, each.key) for each in record.conflicts if each.by_person}


def _children_keep_their_parents(record):
    """Unless a person has decided so, Hawser puts no line under another job than its writer meant.

    A person who moves or overwrites another ship's job is told that the verdict leaves its lines as they are.
    """
    decided, jobs = _decided_by_people(record), defaultdict(dict)
    by_people = [it for it in record.conflicts if it.table == "job" and it.by_person and it.row and it.shore]
    others = (each for each in by_people if each.ship and each.ship["vessel"] != each.shore["vessel"])
    overwritten = {each.shore["born"] for each in others if each.row["born"] != each.shore["born"]}
    moved = {each.key for each in by_people if each.row["vessel"] != each.shore["vessel"]}
    for write in record.writes:
        if write.table == "job":
            jobs[write.site][write.key] = write.after
        elif write.table == "line" and write.site == SHORE and write.before and write.after and not write.by_hawser:
            if jobs[SHORE][write.after["job"]]["born"] != write.after["meant"]:
                # The office has worked on it under that job.
                decided.add(("line", write.key))
        elif write.table == "line" and write.by_hawser and write.after and not write.before:
            job = jobs[write.site].get(write.after["job"])
            is_decided = ("line", write.key) in decided or write.after["meant"] in overwritten
            if job and job["born"] != write.after["meant"] and not is_decided:
                yield MISATTACHED, f"line {write.key} on {write.site}"
    for table, key in sorted(_stranded(record)):
        if (table, key) not in decided and not (table == "line" and record.rows[SHORE, table][key]["job"] in moved):
            yield STRANDED, f"{table} {key} is for another ship than its {_PARENTS[table]}"


def _stranded(record):
    """The shore's rows that no ship can have."""
    return {
        (table, key)
        for table, parent in _PARENTS.items()
        for key, row in record.rows.get((SHORE, table), {}).items()
        if row["vessel"] != record.rows[SHORE, parent][row[parent]]["vessel"]
    }


def _ends_are_equal(record):
    stranded = _stranded(record)
    stranded |= {
        ("line", key) for key, row in record.rows.get((SHORE, "line"), {}).items() if ("job", row["job"]) in stranded
    }
    for (site, table), rows in record.rows.items():
        shores = record.rows[SHORE, table]
        wanted = {key: row for key, row in shores.items() if not record.private or site == f"ship-{row['vessel']}"}
        for key in sorted({*rows, *wanted}) if site != SHORE else ():
            if rows.get(key) != wanted.get(key) and (table, key) not in stranded:
                yield DIVERGED, f"{table} {key}: {site} has {rows.get(key)}, and the shore {wanted.get(key)}"

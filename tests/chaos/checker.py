"""The row checker: checks a run's history against the promises in docs/proof.md, comparing whole rows.

It imports none of Hawser's code, and trusts only the databases' own logs of row operations.
"""

from collections import Counter, defaultdict
from itertools import pairwise

from tests.chaos.history import SHORE, Row

LOST, DOUBLED, ECHO, OVERWRITTEN = "lost write", "second effect", "echo", "silent overwrite"
STALE, NEEDLESS, AHEAD, DIVERGED = "stale verdict", "conflict without a clash", "checkpoint ahead", "ends differ"
UNSTORED = "acknowledged before it was stored"


def check(history):
    """Returns each broken promise, with a text that says where it was broken."""
    by_key = defaultdict(lambda: ([], [], []))
    for index, items in enumerate((history.writes, history.results, history.conflicts)):
        for item in items:
            by_key[item.table, item.key][index].append(item)
    tables = {table.name: table for table in history.tables}
    broken = [
        (promise, f"{table} {key}: {detail}")
        for (table, key), (writes, results, conflicts) in sorted(by_key.items())
        for promise, detail in _KeyChecker(history, tables[table], key, writes, results, conflicts).check()
    ]
    return broken + check_transport(history)


def check_transport(history):
    """Checks that nothing was acknowledged before it was stored, and no checkpoint passed a change with no result."""
    broken = [
        (UNSTORED, f"{ack.ship} was told {ack.seq} of {ack.table} while the shore had {ack.stored}")
        for ack in history.acknowledgements
        if ack.seq > ack.stored
    ]
    return broken + [
        (AHEAD, f"{checkpoint.ship} {checkpoint.direction} stood at {checkpoint.seq} while {result.id} had no result")
        for checkpoint in history.checkpoints
        for result in history.results
        if (result.ship, result.direction) == (checkpoint.ship, checkpoint.direction)
        and result.seq <= checkpoint.seq
        and result.id not in checkpoint.finished
    ]


class _KeyChecker:
    """Checks the writes, results and conflicts of one primary key. Each check yields (promise, detail) pairs."""

    def __init__(self, history, table, key, writes, results, conflicts):
        self.ships, self.table, self.writes = history.ships, table, writes
        self.results, self.conflicts = results, conflicts
        self.application_writes = [write for write in writes if not write.by_hawser]
        self.final_rows = {site: history.rows.get((site, table.name, key)) for site in (SHORE, *history.ships)}

    def check(self):
        writers = {write.site for write in self.application_writes}
        for ship in self.ships:
            yield from self._each_change_has_one_result(ship)
            yield from self._each_conflict_has_its_clash(ship)
            yield from self._ends_are_equal(ship)
        for site in (SHORE, *self.ships):
            yield from self._follows_its_writer(site) if len(writers) == 1 else self._overwrites_only_the_seen(site)

    def _step(self, write, site):
        """Returns the write's step: its rows before and after, each None if it is outside the site's scope."""
        return self.table.as_seen_by(site, write.before), self.table.as_seen_by(site, write.after)

    def _each_change_has_one_result(self, ship):
        counts = Counter((result.direction, result.origin) for result in self.results if result.ship == ship)
        if counts["down", ship]:
            yield ECHO, f"{ship} got its own change back"
        for direction, origin in (("up", ship), ("down", SHORE)):
            made = [write for write in self.application_writes if write.site == origin and any(self._step(write, ship))]
            count = counts[direction, origin]
            if count < sum(write.under_rule for write in made):
                yield LOST, f"of {len(made)} writes on {origin}, {count} have a result {direction} for {ship}"
            if count > len(made):
                yield ECHO, f"{len(made)} writes on {origin} have {count} results {direction} for {ship}"

    def _each_conflict_has_its_clash(self, ship):
        """Checks that each conflict came from concurrent writes, and that the last conflict is confirmed.

        Once a conflict is settled, only a later write on the ship can start another.
        """
        settled_at, previous = float("-inf"), None
        for conflict in sorted(conflict for conflict in self.conflicts if conflict.ship == ship):
            if previous and previous.state == "EXPIRED":
                if conflict.supersedes != previous.id:
                    yield NEEDLESS, f"conflict {conflict.id} opened beside the successor of {previous.id}"
            elif not (
                any(write.site == ship and write.at > settled_at for write in self.application_writes)
                and any(write.site != ship for write in self.application_writes)
            ):
                yield NEEDLESS, f"conflict {conflict.id}"
            if conflict.state == "CONFIRMED":
                settled_at = conflict.verdict.at
            previous = conflict
        if previous and previous.state != "CONFIRMED":
            yield LOST, f"conflict {previous.id} is left {previous.state}"

    def _ends_are_equal(self, ship):
        on_ship, on_shore = self.final_rows[ship], self.final_rows[SHORE]
        on_shore = on_shore if on_shore and self.table.as_seen_by(ship, Row(*on_shore[:2])) else None
        rejected = any(result.ship == ship and "REJECTED" in result.result for result in self.results)
        # A change may be rejected only if its row has belonged to more than one ship.
        if (
            rejected
            and len({row.vessel for write in self.application_writes for row in (write.before, write.after) if row}) < 2
        ):
            yield LOST, f"a change of {ship} was rejected for no reason"
        if on_ship != on_shore and not rejected:
            yield DIVERGED, f"{ship} has {on_ship and on_ship[:3]}, and the shore {on_shore and on_shore[:3]}"

    def _follows_its_writer(self, site):
        """Checks that a copy of a row with one writer got that writer's values in order, each once.

        Only a load or coalescing may leave some values out.
        """
        steps = (self._step(write, site) for write in self.application_writes if write.site != site)
        written = [after for before, after in steps if before != after]
        applied = [write.after for write in self.writes if write.site == site and write.by_hawser]
        remaining = iter(written)
        if not all(row in remaining for row in applied):
            yield DOUBLED if written else ECHO, f"{site} was given {applied} of {written}"
        elif applied != written and not (self.table.loads or self.table.coalesces):
            yield LOST, f"{site} was given {applied} of {written}"

    def _overwrites_only_the_seen(self, site):
        """Checks that each row that Hawser replaced had been seen, by another site's application or in a verdict."""
        steps = self._steps_made_elsewhere(site)
        verdicts = [(conflict.ship, conflict.verdict) for conflict in self.conflicts if conflict.verdict]
        writes = [write for write in self.writes if write.site == site]
        for previous, write in pairwise([None, *writes]):
            if not write.by_hawser:
                continue
            step = write.before, write.after
            matching = self._verdicts_that_chose(write, verdicts)
            fresh = [(ship, verdict) for ship, verdict in matching if self._is_fresh(ship, verdict, write, previous)]
            if fresh:
                verdicts.remove(fresh[0])
            elif steps[step] > 0:
                steps[step] -= 1
            else:
                promise = DOUBLED if step in steps else STALE if matching else OVERWRITTEN
                yield promise, f"on {site}, {write.before} was replaced by {write.after}"

    def _steps_made_elsewhere(self, site):
        """Counts the steps that Hawser may repeat on the site: other sites' writes, and the inserts of a load."""
        steps = Counter(self._step(write, site) for write in self.application_writes if write.site != site)
        if self.table.loads and site != SHORE:
            steps.update({(None, write.after) for write in self.writes if write.site == SHORE})
        return steps

    def _verdicts_that_chose(self, write, verdicts):
        """Returns the (ship, verdict) pairs whose chosen row is the row that `write` left."""
        return [
            (ship, verdict)
            for ship, verdict in verdicts
            if self.table.as_seen_by(write.site, verdict.row) == write.after
        ]

    def _is_fresh(self, ship, verdict, write, previous):
        """Returns whether the write replaced the row in the verdict's evidence, and no application write since."""
        expected = verdict.ship_row if write.site == ship else self.table.as_seen_by(write.site, verdict.shore_row)
        later = write.site in (ship, SHORE) and previous and not previous.by_hawser and previous.at > verdict.at
        return write.before == expected and not later

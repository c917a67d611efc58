"""Reads what Hawser has on record, for a history."""

from hawser.core.operator.operating import EventQuery
from hawser.store.conflicts import conflicts
from hawser.store.db import events
from hawser.store.db.plans import Plans
from tests.chaos import column_checker
from tests.chaos.history import Conflict, Result, Row, Verdict

CONFLICTS = """
SELECT c.id, c.supersedes, (
  SELECT extract(epoch FROM at)::float8 FROM audit a
  WHERE (a.rule, a.subject, a.action) = (c.rule, 'conflict ' || c.id, 'conflict.decide')
) FROM conflicts c WHERE rule = ANY($1) ORDER BY id
"""


async def read_results(session, rule=None, is_write=lambda event: True):
    plans, query, found = Plans(), EventQuery(rule=rule, limit=5000), []
    while True:
        page = await events.find(session, plans, query)
        for event in page.events:
            if event.operation != "verdict" and event.result != "FORWARDED" and is_write(event):
                seq = int(event.id.partition("@")[0].rpartition("/")[2])
                place = event.rule, int(event.key), event.node, event.direction
                found.append(Result(event.id, *place, event.origin, seq, str(event.result)))
        if not page.next_page:
            return found
        query.page = page.next_page


async def read_conflicts(session, rules, clock_slack_seconds=0):
    """Every rule lists the key, the vessel and the value first."""
    plans, found = Plans(), []
    for identifier, supersedes, decided_at in await session._connection.fetch(CONFLICTS, rules):
        case, verdict = await conflicts.read(session, plans, identifier), None
        if case.verdict:
            rows = case.verdict.evidence.ship.row, case.verdict.evidence.shore.row, case.verdict.ruling.row
            verdict = Verdict(decided_at + clock_slack_seconds, *(row and Row(*row[1:3]) for row in rows))
        found.append(
            Conflict(identifier, case.plan.rule.name, case.key[0], case.node, supersedes, str(case.state), verdict)
        )
    return found


async def read_evidence(session, rules):
    """Gives each conflict with the rows that whoever decided it was shown, by column name."""
    plans, found = Plans(), []
    for identifier, _, _ in await session._connection.fetch(CONFLICTS, rules):
        case = await conflicts.read(session, plans, identifier)
        found.append(column_checker.Conflict(identifier, case.plan.rule.name, case.key[0], str(case.state)))
        if verdict := case.verdict:
            plan = await plans.one(session, verdict.assignment)
            names = [column.name for column in plan.columns]
            rows = (*(verdict.evidence.last_written(plan, end).row for end in ("ship", "shore")), verdict.ruling.row)
            named = [row and dict(zip(names, row, strict=True)) for row in rows]
            earlier = tuple(dict(zip(names, row, strict=True)) for row in verdict.evidence.earlier_rows)
            by_person, after_gap = (
                verdict.decided_by != "hawser",
                verdict.evidence.uncaptured_on and not verdict.evidence.ancestry,
            )
            found[-1] = column_checker.Conflict(*found[-1][:4], by_person, *named, earlier, bool(after_gap))
    return found

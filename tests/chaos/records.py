"""Reads results and conflicts from the shore's PostgreSQL, and converts them to the checkers' types."""

from hawser.core.operator.operating import EventQuery
from hawser.store.conflicts import conflicts
from hawser.store.db import events
from hawser.store.db.plans import PlanCache
from tests.chaos import column_checker
from tests.chaos.history import Conflict, Result, Row, Verdict

CONFLICTS = """
SELECT c.id, c.supersedes, (
  SELECT extract(epoch FROM at)::float8 FROM audit a
  WHERE (a.rule, a.subject, a.action) = (c.rule, 'conflict ' || c.id, 'conflict.decide')
) FROM conflicts c WHERE rule = ANY($1) ORDER BY id
"""


async def read_results(session, rule=None, is_write=lambda event: True):
    """Returns the results of the applications' writes. `is_write` tells those from Hawser's own changes."""
    plans, query, results = PlanCache(), EventQuery(rule=rule, limit=5000), []
    while True:
        page = await events.find(session, plans, query)
        for event in page.events:
            if event.operation != "verdict" and event.result != "FORWARDED" and is_write(event):
                seq = int(event.id.partition("@")[0].rpartition("/")[2])
                place = event.rule, int(event.key.split(",")[0]), event.node, event.direction
                results.append(Result(event.id, *place, event.origin, seq, str(event.result)))
        if not page.next_page:
            return results
        query.page = page.next_page


async def read_conflicts(session, rules, clock_slack_seconds=0):
    """Returns the rules' conflicts for the row checker. Each rule must list the key, the vessel and the value first.

    `clock_slack_seconds` is how far PostgreSQL's clock may be behind. It is added to each verdict's time.
    """
    plans, recorded = PlanCache(), []
    for identifier, supersedes, decided_at in await session._connection.fetch(CONFLICTS, rules):
        conflict, verdict = await conflicts.read(session, plans, identifier), None
        if conflict.verdict:
            rows = conflict.verdict.evidence.ship.row, conflict.verdict.evidence.shore.row, conflict.verdict.ruling.row
            verdict = Verdict(decided_at + clock_slack_seconds, *(row and Row(*row[1:3]) for row in rows))
        recorded.append(
            Conflict(
                identifier,
                conflict.plan.rule.name,
                conflict.key[0],
                conflict.node,
                supersedes,
                str(conflict.state),
                verdict,
            )
        )
    return recorded


async def read_evidence(session, rules):
    """Returns the rules' conflicts for the column checker, each with the rows that its verdict was based on."""
    plans, recorded = PlanCache(), []
    for identifier, _, _ in await session._connection.fetch(CONFLICTS, rules):
        conflict = await conflicts.read(session, plans, identifier)
        recorded.append(
            column_checker.Conflict(identifier, conflict.plan.rule.name, conflict.key[0], str(conflict.state))
        )
        if verdict := conflict.verdict:
            plan = await plans.one(session, verdict.assignment)
            names = [column.name for column in plan.columns]
            rows = (*(verdict.evidence.last_written(plan, end).row for end in ("ship", "shore")), verdict.ruling.row)
            named = [row and dict(zip(names, row, strict=True)) for row in rows]
            earlier = tuple(dict(zip(names, row, strict=True)) for row in verdict.evidence.earlier_rows)
            by_person = verdict.decided_by != "hawser"
            after_gap = verdict.evidence.uncaptured_on and not verdict.evidence.ancestry
            recorded[-1] = column_checker.Conflict(*recorded[-1][:4], by_person, *named, earlier, bool(after_gap))
    return recorded

"""What `hawser wait` waits for: the ships' changes, then in rounds whatever follows from them on the shore."""

from collections.abc import Awaitable, Callable

from hawser.core.base.units import plural
from hawser.core.operator.operating import Barriers, Outstanding
from hawser.core.rows.changes import SHORE
from hawser.store.db.database import Channel, Session
from hawser.store.downlink import downlink_queries
from hawser.store.operator import operator_queries
from hawser.store.operator.status import last_report, read_status
from hawser.store.rules.assignments import OFFLINE_AFTER, absence
from hawser.store.snapshots import snapshots

# A busy fleet always has something under way. No chain of one change's consequences is this long.
_MAX_ROUNDS = 8


async def raise_barriers(session: Session, node: str | None) -> Barriers:
    """Asks each node that has ever had a rule to write a marker behind all that it has committed."""
    barriers = {row.id: row["barrier"] for row in await operator_queries.raise_barriers(session, node)}
    await session.notify(Channel.POLLS, *barriers)
    return Barriers(barriers=barriers)


async def outstanding(
    session: Session, wait: Barriers, write_fence: Callable[[], Awaitable[int]], explain: bool
) -> Outstanding:
    found = {} if wait.conflict is not None else await _ships(session, wait)
    while not found and wait.rounds < _MAX_ROUNDS:
        found = await _round(session, wait, write_fence)
    for flow in (await read_status(session, list(found))).flows if found and explain else ():
        if flow.node in found and flow.pending_events:
            why = f" {flow.reason}" if flow.reason else ""
            what = "change" if flow.direction == "up" else "command"
            found[flow.node] += f'\n  Rule "{flow.rule}": {plural(flow.pending_events, what)} pending.{why}'
    return Outstanding(outstanding=found, next=wait)


async def _ships(session: Session, wait: Barriers) -> dict[str, str]:
    found = {}
    for row in await operator_queries.node_statuses(session, None, OFFLINE_AFTER):
        node, report = row.id, last_report(row)
        if report.barrier < wait.barriers.get(node, 0):
            why = absence(row) or report.capture.reason or "Its link or its capture is slow or down."
            found[node] = f"has not yet reported what it committed. {why}"
        elif node in wait.barriers and row.short_of_barrier:
            found[node] = f"has results up to change {report.checkpoint:,} of {report.barrier_seq:,}."
    return found


async def _round(session: Session, wait: Barriers, write_fence: Callable[[], Awaitable[int]]) -> dict[str, str]:
    """Takes `wait` as far as it can go. It ends at the limit of rounds once a round has led to nothing new."""
    nodes = list(wait.barriers)
    if wait.conflict is None:
        wait.conflict = await operator_queries.last_conflict(session)
    if wait.fence is None:
        if busy := await operator_queries.busy_conflicts(session, nodes, wait.conflict):
            return {
                node: f"has {plural(count, 'conflict')} under way. Conflict {first}: {why}"
                for node, count, first, why in busy
            }
        ((wait.follow_ups, emits),) = await operator_queries.follow_ups(session, nodes)
        wait.fence = await write_fence() if emits or wait.follow_ups else 0
    if wait.command is None:
        (shore,) = await downlink_queries.shore(session)
        if shore.fence < wait.fence:
            if not shore.fence:
                # A capture that has started afresh may have missed it.
                await write_fence()
            why = shore.reason or "Its capture or its worker is slow or down."
            return {SHORE: f"has not yet made commands of what it committed. {why}"}
        wait.command = shore.seq
    if late := await operator_queries.unanswered(session, nodes, wait.command):
        return {node: f"has yet to answer its commands from {seq:,} on." for node, seq in late}
    if jobs := list(map(snapshots.from_row, await operator_queries.busy_snapshots(session, nodes))):
        return {
            job.node: f'has a {job.purpose.replace("_", "-")} of rule "{job.rule}" to finish. {job.summary}'
            for job in jobs
        }
    ((follow_ups, _),) = await operator_queries.follow_ups(session, nodes)
    last = await operator_queries.last_conflict(session)
    again = (follow_ups, last) != (wait.follow_ups, wait.conflict) or await operator_queries.busy_conflicts(
        session, nodes, last
    )
    wait.rounds, wait.conflict, wait.fence, wait.command = wait.rounds + 1 if again else _MAX_ROUNDS, last, None, None
    return {}

"""Works out what `hawser wait` is still waiting for.

A wait first lets each ship's changes up to a barrier get their results. Those changes can cause more work, so it then
goes through rounds until one causes nothing new. A round waits for automatic verdicts, for the shore's capture to pass
a fence, for the results of the commands up to there, and for snapshots. A verdict that keeps both records makes the
ship write, so the next round first waits for a later barrier. The caller keeps the progress, in `Barriers`.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta

from hawser.core.base.units import plural
from hawser.core.operator.operating import Barriers, Outstanding
from hawser.core.rows.changes import SHORE
from hawser.core.snapshots import status_text
from hawser.core.snapshots.record import SnapshotRecord
from hawser.store.db.database import Channel, Session
from hawser.store.downlink import downlink_queries
from hawser.store.operator import operator_queries
from hawser.store.operator.status import last_heartbeat, read_status
from hawser.store.rules.assignments import OFFLINE_AFTER, absence_reason
from hawser.store.snapshots import snapshots

_MAX_ROUNDS = 8
"""A busy fleet always has something under way, so the rounds are limited. No change's consequences take this many."""
_AWAITED_RETRIES = timedelta(seconds=10)
"""A load may fail for a moment, as when MySQL restarts. So a wait lets it have the retries that are due this soon."""

_FenceWriter = Callable[[], Awaitable[int]]
"""Writes a fence into the shore's binlog, and returns its number."""


async def raise_barriers(session: Session, node: str | None) -> Barriers:
    """Asks one node, or each that has ever had a rule, to write a marker after all that it has committed."""
    barriers = {row.node: row.barrier for row in await operator_queries.raise_barriers(session, node)}
    await session.notify(Channel.POLLS, *barriers)
    return Barriers(barriers=barriers, retries_until=datetime.now(UTC) + _AWAITED_RETRIES)


async def outstanding(session: Session, wait: Barriers, write_fence: _FenceWriter, explain: bool) -> Outstanding:
    """Advances `wait` as far as it can go, and returns what it then waits for, by node.

    With `explain`, each node's reason also lists its rules that have a backlog.
    """
    reasons: dict[str, str] = {}
    while not reasons and wait.rounds < _MAX_ROUNDS:
        if wait.conflict is None:
            reasons = await _ships_short_of_barrier(session, wait)
        reasons = reasons or await _advance_round(session, wait, write_fence)
    if reasons and explain:
        await _append_backlogs(session, reasons)
    failed = {} if reasons else _describe_failures(await _failed_loads(session, list(wait.barriers)))
    return Outstanding(outstanding=reasons, failed=failed, next=wait)


async def _failed_loads(session: Session, nodes: list[str]) -> list[SnapshotRecord]:
    return list(map(snapshots.from_row, await operator_queries.failed_loads(session, nodes)))


def _describe_failures(loads: list[SnapshotRecord]) -> dict[str, str]:
    """Returns, for each node, a line on each of its failed loads."""
    lines = defaultdict(list)
    for load in loads:
        lines[load.node].append(f'has not loaded rule "{load.rule}". {status_text.summary_with_key(load)}')
    return {node: f"\n{node} ".join(own) for node, own in lines.items()}


async def _append_backlogs(session: Session, reasons: dict[str, str]) -> None:
    """Adds a line to each node's reason for each of its flows that has a backlog."""
    for flow in (await read_status(session, list(reasons))).flows:
        if flow.node in reasons and flow.pending_events:
            why = f" {flow.reason}" if flow.reason else ""
            noun = "change" if flow.direction == "up" else "command"
            reasons[flow.node] += f'\n  Rule "{flow.rule}": {plural(flow.pending_events, noun)} pending.{why}'


async def _ships_short_of_barrier(session: Session, wait: Barriers) -> dict[str, str]:
    """Returns a reason for each ship that has not passed its barrier, or has a change before it with no result."""
    reasons = {}
    for row in await operator_queries.node_statuses(session, None, OFFLINE_AFTER):
        heartbeat = last_heartbeat(row)
        if heartbeat.barrier < wait.barriers.get(row.id, 0):
            why = absence_reason(row) or heartbeat.capture.reason or "Its link or its capture is slow or down."
            reasons[row.id] = f"has not yet reported what it committed. {why}"
        elif row.id in wait.barriers and row.short_of_barrier:
            reasons[row.id] = f"has results up to change {heartbeat.checkpoint:,} of {heartbeat.barrier_seq:,}."
    return reasons


async def _advance_round(session: Session, wait: Barriers, write_fence: _FenceWriter) -> dict[str, str]:
    """Advances the current round, and returns what it waits for, by node. The result is empty if the round is over."""
    nodes = list(wait.barriers)
    if wait.conflict is None:
        wait.conflict = await operator_queries.last_conflict_id(session)
    if wait.fence is None:
        if busy := await operator_queries.busy_conflicts(session, nodes, wait.conflict):
            return {
                row.node: f"has {plural(row.total, 'conflict')} under way. Conflict {row.first_id}: {row.first_summary}"
                for row in busy
            }
        follow_ups = await operator_queries.count_follow_ups(session, nodes)
        wait.follow_ups = follow_ups.total
        wait.fence = await write_fence() if follow_ups.shore_emits or follow_ups.total else 0
    if wait.command is None:
        shore = await downlink_queries.shore_intake_state(session)
        if shore.fence < wait.fence:
            if not shore.fence:
                # A capture that has just started from scratch may have missed the fence.
                await write_fence()
            why = shore.reason or "Its capture or its worker is slow or down."
            return {SHORE: f"has not yet made commands of what it committed. {why}"}
        wait.command = shore.seq
    # The failed loads are read first, so that one whose retry starts meanwhile is among the unfinished snapshots.
    failed, until = await _failed_loads(session, nodes), wait.retries_until
    reasons = _describe_failures([load for load in failed if until and load.retry_at and load.retry_at <= until])
    reasons |= await _unfinished_commands_or_snapshots(session, nodes, wait.command)
    if not reasons:
        await _end_round(session, wait, nodes)
    return reasons


async def _unfinished_commands_or_snapshots(session: Session, nodes: list[str], last_seq: int) -> dict[str, str]:
    """Returns a reason for each node with unanswered commands up to `last_seq`, or else for each with a snapshot."""
    if unanswered := await operator_queries.first_unanswered_commands(session, nodes, last_seq):
        return {row.node: f"has yet to answer its commands from {row.seq:,} on." for row in unanswered}
    reasons = {}
    for row in await operator_queries.busy_snapshots(session, nodes):
        snapshot = snapshots.from_row(row)
        purpose = snapshot.purpose.replace("_", "-")
        reasons[snapshot.node] = f'has a {purpose} of rule "{snapshot.rule}" to finish. {status_text.summary(snapshot)}'
    return reasons


async def _end_round(session: Session, wait: Barriers, nodes: list[str]) -> None:
    """Starts the next round if this one has caused new work. Otherwise it ends the wait, by using up the rounds."""
    follow_ups = await operator_queries.count_follow_ups(session, nodes)
    last_conflict = await operator_queries.last_conflict_id(session)
    renumbered = await operator_queries.renumbering_barriers(session, nodes)
    later_barriers = {node: barrier for node, barrier in renumbered if barrier > wait.barriers[node]}
    has_new_work = later_barriers or follow_ups.total != wait.follow_ups or last_conflict != wait.conflict
    if has_new_work or await operator_queries.busy_conflicts(session, nodes, last_conflict):
        wait.rounds += 1
    else:
        wait.rounds = _MAX_ROUNDS
    wait.barriers |= later_barriers
    wait.conflict = None if later_barriers else last_conflict
    wait.fence = wait.command = None

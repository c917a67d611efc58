"""Makes a poll request from the ship's state, and stores the response: results, commands, rules and the rest."""

from collections import Counter
from collections.abc import Mapping
from datetime import datetime

from hawser.core.apply.tolerance import rules_healing
from hawser.core.base.errors import HawserError
from hawser.core.link.node_config import NodeConfig
from hawser.core.link.protocol import PollRequest, PollResponse
from hawser.core.messages import chunks
from hawser.core.rules.capabilities import CLIENT_LEVEL
from ship_agent.storage import encoded_batches, inbox, outbox, queries, set_aside
from ship_agent.storage.queries import OutboxFlow
from ship_agent.storage.records import (
    GaugeReadings,
    HeartbeatNumbering,
    Inbox,
    LatestOffer,
    ResultProgress,
    ShipSnapshots,
    ShoreBacklogs,
)
from ship_agent.storage.state import ShipState

STATE_IS_COPY_MESSAGE = (
    "The shore has heard more from this ship than it knows. Was it restored from an old copy, or cloned?"
)


def raise_if_state_is_copy(state: ShipState, shore_seqs: Mapping[str, int] = {}, proven: bool = False) -> None:
    """Raises if the state is an old copy or a clone, whose new changes would reuse seqs and be taken for repeats.

    The proof is a seq in `shore_seqs` that this state never encoded, or the caller's `proven`. It is stored, so that
    every later call raises too.
    """
    progress = state.get(ResultProgress)
    flows = outbox.flows(state) if shore_seqs else {}
    shore_has_more = any(seq > flows.get(rule, OutboxFlow(rule)).ever_encoded for rule, seq in shore_seqs.items())
    if not progress.state_is_copy and (shore_has_more or proven):
        progress.state_is_copy = True
        state.put(progress)
    if progress.state_is_copy:
        raise HawserError(STATE_IS_COPY_MESSAGE)


def poll_request(state: ShipState, wait: bool) -> PollRequest:
    """Returns a request that says what the ship has stored. The poller adds how much it wants."""
    offer, snapshots, progress = state.get(LatestOffer), state.get(ShipSnapshots), state.get(ResultProgress)
    return PollRequest(
        level=CLIENT_LEVEL,
        acknowledged_heartbeats=state.get(HeartbeatNumbering).acknowledged,
        results=progress.results,
        rejected=progress.rejected,
        received=sum(flow.received for flow in queries.outbox_flows(state)),
        commands=sum(state.get(Inbox).marks.values()),
        rules_revision=offer.revision,
        config_revision=state.get(NodeConfig).revision,
        last_assignment=queries.last_assignment_id(state),
        barrier=offer.barrier,
        partial_batches=inbox.acknowledgement(state),
        paused_by_quota=list(state.get(GaugeReadings).giving_way),
        wants_seen=queries.has_own_writes(state),
        last_chunk_request=snapshots.last_chunk_request,
        loading=snapshots.loading_tag,
        wait=wait,
    )


def store(state: ShipState, request: PollRequest, response: PollResponse, body: bytes, now: datetime) -> Counter[str]:
    """Stores a response and its fragments' bytes in one transaction. Returns the completed batches' bytes, by rule."""
    raise_if_state_is_copy(state, response.finished)
    try:
        with state.transaction():
            if response.results:
                _store_results(state, response)
            if response.node_config:
                state.put(response.node_config)
            _store_shore_backlogs(state, response, now)
            _store_offer(state, response)
            if response.chunk_requests or response.loading is not None:
                _store_snapshots(state, response)
            bytes_by_rule = inbox.receive(state, request.partial_batches, response.fragments, body)
            if response.seen and inbox.is_empty(state):
                _delete_own_writes(state, response.seen)
    except inbox.MissedCommandsError:
        # The commands that are missing here went to another copy of this state.
        raise_if_state_is_copy(state, proven=True)
        raise
    return bytes_by_rule


def _store_results(state: ShipState, response: PollResponse) -> None:
    """Stores the results and deletes their changes, so that a change is pending exactly until its result is stored."""
    encoded_batches.mark_received(state, response.finished)
    for rule, through_seq in response.finished.items():
        outbox.delete_finished(state, rule, through_seq)
    for rule, (merged, expired) in response.skipped.items():
        queries.set_skipped_counts(state, rule, merged, expired)
    for rejection in response.rejections:
        queries.insert_rejection(state, rejection.seq, rejection.rule, rejection.reason)
    queries.delete_old_rejections(state)
    state.put(ResultProgress(results=response.results, rejected=response.rejected))


def _store_shore_backlogs(state: ShipState, response: PollResponse, now: datetime) -> None:
    """Stores the figures of the shore's backlog if the response has them, unless the backlog was empty and still is."""
    if response.backlogs is not None and (response.backlogs or state.get(ShoreBacklogs).backlogs):
        state.put(ShoreBacklogs(as_of=now, backlogs=response.backlogs))


def _store_offer(state: ShipState, response: PollResponse) -> None:
    offer = state.get(LatestOffer)
    if response.rules:
        for assignment in response.rules.assignments:
            state.put_assignment(assignment)
        offer.revision, offer.wanted = response.rules.revision, response.rules.wanted
        offer.key_share = response.rules.key_share
    if response.rules or response.barrier != offer.barrier:
        offer.barrier = response.barrier
        state.put(offer)


def _store_snapshots(state: ShipState, response: PollResponse) -> None:
    snapshots = state.get(ShipSnapshots)
    for packed in response.chunk_requests:
        snapshots.last_chunk_request = chunks.unpack(chunks.ChunkRequest, packed).number
        queries.insert_chunk_request(state, snapshots.last_chunk_request, packed)
    if response.loading is not None:
        snapshots.loading, snapshots.loading_tag = response.loading, response.loading_tag
    state.put(snapshots)
    if response.loading is not None:
        set_aside.delete_decided_collisions(state)


def _delete_own_writes(state: ShipState, seen: Mapping[str, int]) -> None:
    """Deletes the ship's record of the writes that the shore has seen, except for rules that are loading new rows.

    It deletes none while the shore heals: any row that the ship has written may then collide with one of the shore's.
    """
    loading = state.get(ShipSnapshots).loading
    if not rules_healing(loading, "shore"):
        for rule in sorted(seen.keys() - {load.rule for load in loading if load.new_rows}):
            queries.delete_own_writes(state, rule, seen[rule])

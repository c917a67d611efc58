"""Stores what the shore has to say: results, commands, rules, settings, asks and barriers."""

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
from ship_agent.storage.records import Inbox, Offer, Progress, Readings, Reported, ShoreBacklogs, Snapshots
from ship_agent.storage.state import ShipState

OVERTAKEN = "The shore has heard more from this ship than it knows. Was it restored from an old copy, or cloned?"


def refuse_if_overtaken(state: ShipState, marks: Mapping[str, int] = {}, proven: bool = False) -> None:
    """Otherwise new changes would take used numbers, and pass for repeats."""
    progress, flows = state.get(Progress), outbox.flows(state) if marks else {}
    unknown = any(seq > flows.get(rule, queries.OutboxFlow(rule)).ever_encoded for rule, seq in marks.items())
    if not progress.overtaken and (unknown or proven):
        progress.overtaken = True
        state.put(progress)
    if progress.overtaken:
        raise HawserError(OVERTAKEN)


def poll_request(state: ShipState, wait: bool) -> PollRequest:
    offer, snapshots, progress = state.get(Offer), state.get(Snapshots), state.get(Progress)
    return PollRequest(
        level=CLIENT_LEVEL,
        reports=state.get(Reported).acknowledged,
        results=progress.results,
        rejected=progress.rejected,
        received=sum(flow.received for flow in outbox.flows(state).values()),
        commands=sum(state.get(Inbox).marks.values()),
        rules_revision=offer.revision,
        config_revision=state.get(NodeConfig).revision,
        last_assignment=queries.last_assignment_id(state),
        barrier=offer.barrier,
        partial_batches=inbox.acknowledgement(state),
        giving_way=list(state.get(Readings).giving_way),
        remembers=queries.has_own_writes(state),
        last_chunk_request=snapshots.last_chunk_request,
        loading=snapshots.loading_tag,
        wait=wait,
    )


def store(state: ShipState, asked: PollRequest, news: PollResponse, body: bytes, now: datetime) -> Counter[str]:
    """A change stops being pending in the transaction that stores its result. Gives the parcels' bytes, by rule."""
    refuse_if_overtaken(state, news.finished)
    try:
        return _store(state, asked, news, body, now)
    except inbox.MissedCommandsError:
        refuse_if_overtaken(state, proven=True)
        raise


def _store_results(state: ShipState, news: PollResponse) -> None:
    encoded_batches.mark_received(state, news.finished)
    for rule, through in news.finished.items():
        outbox.finish(state, rule, through)
    for rule, counts in news.skipped.items():
        queries.set_skipped_counts(state, rule, *counts)
    for rejection in news.rejections:
        queries.insert_rejection(state, rejection.seq, rejection.rule, rejection.reason)
    queries.delete_old_rejections(state)
    state.put(Progress(results=news.results, rejected=news.rejected))


def _store(state: ShipState, asked: PollRequest, news: PollResponse, body: bytes, now: datetime) -> Counter[str]:
    with state.transaction():
        offer = state.get(Offer)
        if news.results:
            _store_results(state, news)
        if news.node_config:
            state.put(news.node_config)
        if news.backlogs or (news.backlogs is not None and state.get(ShoreBacklogs).backlogs):
            state.put(ShoreBacklogs(as_of=now, backlogs=news.backlogs))
        if news.rules:
            for assignment in news.rules.assignments:
                state.put_assignment(assignment)
            offer.revision, offer.wanted = news.rules.revision, news.rules.wanted
        if news.rules or news.barrier != offer.barrier:
            offer.barrier = news.barrier
            state.put(offer)
        if news.chunk_requests or news.loading is not None:
            _store_snapshots(state, news)
        sizes = inbox.receive(state, asked.partial_batches, news.fragments, body)
        if news.seen and inbox.is_empty(state):
            _forget_own_writes(state, news.seen)
    return sizes


def _forget_own_writes(state: ShipState, seen: Mapping[str, int]) -> None:
    """While the shore heals, any row that the ship has written may turn out to collide with one of the shore's."""
    loading = state.get(Snapshots).loading
    if not rules_healing(loading, "shore"):
        for rule in sorted(seen.keys() - {each.rule for each in loading if each.new_rows}):
            queries.delete_own_writes(state, rule, seen[rule])


def _store_snapshots(state: ShipState, news: PollResponse) -> None:
    snapshots = state.get(Snapshots)
    for body in news.chunk_requests:
        snapshots.last_chunk_request = chunks.unpack(chunks.ChunkRequest, body).number
        queries.insert_chunk_request(state, snapshots.last_chunk_request, body)
    if news.loading is not None:
        snapshots.loading, snapshots.loading_tag = news.loading, news.loading_tag
    state.put(snapshots)
    if news.loading is not None:
        set_aside.forget_decided(state)

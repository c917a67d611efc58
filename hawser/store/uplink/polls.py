"""Records what a ship's long poll acknowledges, and builds the response to it."""

from datetime import datetime
from typing import NamedTuple
from zlib import crc32

from pydantic_core import to_json

from hawser.core.link.protocol import MAX_REJECTIONS, Identity, LoadingRule, PollRequest, PollResponse
from hawser.store.db.database import Session
from hawser.store.db.plans import PlanCache
from hawser.store.downlink import backlogs, commands, expiring
from hawser.store.nodes import config
from hawser.store.nodes.identity import AuthenticatedShip, NotAuthorisedError
from hawser.store.rules import assignments
from hawser.store.snapshots import snapshots
from hawser.store.uplink import uplink_queries
from hawser.store.uplink.uplink_queries import PollState


class PollAnswer(NamedTuple):
    """A poll response, with what the gateway needs to decide when and how fast to send it."""

    response: PollResponse
    body: bytes
    """The bytes of the response's fragments."""
    is_new: bool
    """Whether the response has anything that ends the long poll."""
    down_limit: int | None
    """The ship's download limit in bytes a second, if it has one."""
    opens_at: datetime | None
    """When a transfer window next changes, if commands wait."""


async def record_poll(session: Session, ship: AuthenticatedShip, poll: PollRequest) -> None:
    """Records what a poll says that the ship has, and what its client can run."""
    node = ship.node
    await uplink_queries.update_last_seen(session, node)
    if poll.acknowledged_heartbeats is not None and poll.level != ship.client_level:
        await assignments.set_client_level(session, node, poll.level)
    if stored_bytes := poll.partial_batches:
        await uplink_queries.acknowledge_batches(session, node, list(stored_bytes), list(stored_bytes.values()))


async def read_poll_response(session: Session, plans: PlanCache, ship: Identity, poll: PollRequest) -> PollAnswer:
    """Returns whatever the shore has now that the poll says that the ship lacks."""
    # Keep this order: `seen` must not be newer than the commands, nor the commands newer than the rules and loads.
    seen = await uplink_queries.latest_seen(session, ship.node, ship.epoch) if poll.wants_seen else []
    offer = await commands.offer(session, plans, ship, poll)
    state = await uplink_queries.poll_state(session, ship.node)
    if state is None or state.revoked:
        raise NotAuthorisedError("This ship's token has been revoked.")
    response = PollResponse(barrier=state.barrier, rotate=state.rotate, fragments=offer.fragments, more=offer.more)
    response.seen = {rule: seq for rule, seq in seen if rule not in offer.waiting}
    if state.results != poll.results:
        await _add_results(session, ship, poll, response, state)
    if state.rules_revision != poll.rules_revision:
        response.rules = await assignments.read_offer(session, ship.node, poll)
    if state.config_revision != poll.config_revision:
        response.node_config = await config.read(session, ship.node)
        response.node_config.expiries = await expiring.orders(session, ship.node, "up")
    if poll.last_chunk_request is not None:
        loading = []
        if state.has_snapshots:
            response.chunk_requests = await uplink_queries.chunk_requests_for_ship(
                session, ship.node, poll.last_chunk_request
            )
            loading = await snapshots.loading_rules(session, ship.node)
        _add_loading_rules(poll, response, loading)
    response.backlogs = None if offer.unsent else {}
    return PollAnswer(response, offer.body, _ends_poll(poll, response), state.down_limit, offer.opens_at)


async def add_backlogs(session: Session, node: str, response: PollResponse) -> None:
    """Adds the figures of the unsent commands. They never end a poll, so they are counted only just before it ends."""
    unsent = await backlogs.on_shore(session, node, unsent=True)
    response.backlogs = {rule: backlog for (_, rule), backlog in unsent.items()}


async def _add_results(
    session: Session, ship: Identity, poll: PollRequest, response: PollResponse, state: PollState
) -> None:
    """Adds how far each rule's changes have results, and the latest rejections if there are new ones."""
    response.results, response.rejected = state.results, state.rejected
    for row in await uplink_queries.results_since(session, ship.node, ship.epoch, poll.results):
        response.finished[row.rule] = row.through
        if row.merged or row.expired:
            response.skipped[row.rule] = row.merged, row.expired
    if response.rejected != poll.rejected:
        response.rejections = await uplink_queries.latest_rejections(session, ship.node, ship.epoch, MAX_REJECTIONS)


def _add_loading_rules(poll: PollRequest, response: PollResponse, loading: list[LoadingRule]) -> None:
    """Adds the rules that are loading, unless the poll's checksum shows that the ship has this list."""
    tag = crc32(to_json(loading)) + 1 if loading else 0
    if tag != poll.loading:
        response.loading, response.loading_tag = loading, tag


def _ends_poll(poll: PollRequest, response: PollResponse) -> bool:
    """Returns whether the response has anything that the ship must get at once."""
    has_work = response.chunk_requests or response.fragments or response.finished
    has_orders = response.rules or response.node_config or response.rotate
    return bool(has_work or has_orders) or response.loading is not None or response.barrier != poll.barrier

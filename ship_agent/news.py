"""Stores what the shore has to say: results, commands, rules, asks and barriers."""

from hawser.core import chunks
from hawser.core.cursor import Cursor
from hawser.core.errors import HawserError
from hawser.core.protocol import Known, News
from ship_agent import mailbox, outbox
from ship_agent.facts import Mailbox, Offer, Progress, Snapshots
from ship_agent.state import State

OVERTAKEN = "The shore has later changes than this ship has made. Was the ship restored from an old copy?"


def refuse_if_overtaken(state: State, shore_seq: int = 0) -> None:
    """Otherwise new changes would take used numbers, and pass for repeats."""
    progress = state.get(Progress)
    if not progress.overtaken and shore_seq > state.get(Cursor).seq:
        progress.overtaken = True
        state.put(progress)
    if progress.overtaken:
        raise HawserError(OVERTAKEN)


def known(state: State, wait: bool, limit_bytes: int = 0) -> Known:
    offer, snapshots = state.get(Offer), state.get(Snapshots)
    return Known(
        checkpoint=state.get(Progress).checkpoint,
        rules_revision=offer.revision,
        last_assignment=state.run("last_assignment").fetchone()[0],
        barrier=offer.barrier,
        commands=state.get(Mailbox).received,
        limit_bytes=limit_bytes,
        remembers=bool(state.run("has_own_writes").fetchone()),
        asks=snapshots.last_ask,
        loading=snapshots.loading_tag,
        wait=wait,
    )


def store(state: State, news: News, commands: bytes = b"") -> None:
    """A change stops being pending in the transaction that stores its result."""
    refuse_if_overtaken(state, news.checkpoint)
    with state.transaction():
        progress, offer = state.get(Progress), state.get(Offer)
        if news.checkpoint > progress.checkpoint:
            outbox.finish(state, news.checkpoint)
            for rejection in news.rejections:
                state.run("put_rejection", rejection.seq, rejection.rule, rejection.reason)
            state.run("forget_old_rejections")
            progress.checkpoint = news.checkpoint
            progress.received = max(progress.received, news.checkpoint)
            progress.rejected += len(news.rejections)
            state.put(progress)
        if news.rules:
            for assignment in news.rules.assignments:
                state.run("put_assignment", assignment.id, assignment.model_dump_json())
            offer.revision, offer.wanted = news.rules.revision, news.rules.wanted
        if news.rules or news.barrier != offer.barrier:
            offer.barrier = news.barrier
            state.put(offer)
        if news.asks or news.loading is not None:
            _store_snapshots(state, news)
        if commands:
            mailbox.receive(state, news.commands, commands)
        if news.seen and mailbox.is_empty(state):
            for rule, seq in news.seen.items():
                state.run("forget_own_writes", rule, seq)


def _store_snapshots(state: State, news: News) -> None:
    snapshots = state.get(Snapshots)
    for body in news.asks:
        snapshots.last_ask = chunks.unpack(chunks.Ask, body).number
        state.run("put_ask", snapshots.last_ask, body)
    if news.loading is not None:
        snapshots.loading, snapshots.loading_tag = news.loading, news.loading_tag
    state.put(snapshots)

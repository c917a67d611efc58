"""Copies of the control messages that the applier has written into the binlog, until intake has read them there."""

from collections.abc import Mapping, Sequence

from hawser.core.apply.streams import ApplyBatch, Stream
from hawser.core.messages.control import fingerprint, pack_messages, read_messages
from hawser.core.rows.changes import SHORE, Change
from hawser.site.capture.scan import Posted
from ship_agent.storage import queries
from ship_agent.storage.records import Credentials
from ship_agent.storage.state import ShipState


def keep(state: ShipState, load: ApplyBatch, turn: int, post: Sequence[Change]) -> None:
    with state.transaction():
        queries.delete_uncommitted_messages(state, load.stream.name, load.after_offset)
        for letter in post:
            queries.insert_unread_message(state, load.stream.name, turn, fingerprint(letter), pack_messages([letter]))


def forget(state: ShipState, letter: Change) -> None:
    """Inside intake's transaction."""
    queries.delete_messages_through(state, fingerprint(letter))


def committed(state: ShipState, turns: Mapping[Stream, int]) -> list[Posted]:
    """Gives those whose transactions had committed when the ledger had these turns."""
    epoch = state.get(Credentials).epoch
    return [
        Posted(letter, SHORE, epoch)
        for stream, turn, body in queries.unread_messages(state)
        if turn <= turns.get(Stream(SHORE, epoch, stream), 0)
        for letter in read_messages(body)[0]
    ]

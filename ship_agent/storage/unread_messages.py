"""Copies of the control messages that the applier has written into the binlog, until intake has read them there."""

from collections.abc import Mapping, Sequence

from hawser.core.apply.streams import ApplyBatch, Stream
from hawser.core.messages.control import fingerprint, pack_messages, read_messages
from hawser.core.rows.changes import SHORE, Change
from hawser.site.capture.scan import Posted
from ship_agent.storage.records import Credentials
from ship_agent.storage.state import ShipState


def keep(state: ShipState, load: ApplyBatch, turn: int, post: Sequence[Change]) -> None:
    with state.transaction():
        state.run("drop_uncommitted_letters", load.stream.name, load.after_offset)
        for letter in post:
            state.run("keep_letter", load.stream.name, turn, fingerprint(letter), pack_messages([letter]))


def forget(state: ShipState, letter: Change) -> None:
    """Inside intake's transaction."""
    state.run("forget_letters", fingerprint(letter))


def committed(state: ShipState, turns: Mapping[Stream, int]) -> list[Posted]:
    """Gives those whose transactions had committed when the ledger had these turns."""
    epoch = state.get(Credentials).epoch
    return [
        Posted(letter, SHORE, epoch)
        for stream, turn, body in state.run("unread_letters")
        if turn <= turns.get(Stream(SHORE, epoch, stream), 0)
        for letter in read_messages(body)[0]
    ]

"""Copies of the control messages that the applier has written into the binlog, kept until intake reads them there.

If a gap in the binlog loses such messages, intake takes them from these copies.
"""

from collections.abc import Mapping, Sequence

from hawser.core.apply.streams import ApplyBatch, Stream
from hawser.core.messages.control import fingerprint, pack_messages, read_messages
from hawser.core.rows.changes import SHORE, Change
from hawser.site.capture.scan import CapturedMessage
from ship_agent.storage import queries
from ship_agent.storage.records import Credentials
from ship_agent.storage.state import ShipState


def store_copies(state: ShipState, batch: ApplyBatch, offset: int, messages: Sequence[Change]) -> None:
    """Stores the messages of a MySQL transaction that is about to advance the batch's stream to `offset`.

    They replace the copies from any earlier try that did not commit.
    """
    stream = batch.stream.name
    with state.transaction():
        queries.delete_uncommitted_messages(state, stream, batch.after_offset)
        for message in messages:
            queries.insert_unread_message(state, stream, offset, fingerprint(message), pack_messages([message]))


def delete_copies_through(state: ShipState, message: Change) -> None:
    """Deletes the copy of a message that intake has read, and all earlier copies. The caller holds a transaction."""
    queries.delete_messages_through(state, fingerprint(message))


def committed(state: ShipState, ledger_offsets: Mapping[Stream, int]) -> list[CapturedMessage]:
    """Returns the messages whose MySQL transactions had committed when the ledger had these offsets."""
    epoch = state.get(Credentials).epoch
    return [
        CapturedMessage(message, SHORE, epoch)
        for copy in queries.unread_messages(state)
        if copy.offset <= ledger_offsets.get(Stream(SHORE, epoch, copy.stream), 0)
        for message in read_messages(copy.body)[0]
    ]

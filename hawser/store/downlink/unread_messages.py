"""Copies of the control messages that the shore's appliers have written into the binlog, until intake has read them.

After a gap in the capture, intake recovers the lost messages from these copies.
"""

from collections.abc import Iterable, Mapping, Sequence

from hawser.core.apply.streams import Stream
from hawser.core.messages.control import fingerprint, pack_messages, read_messages
from hawser.core.rows.changes import Change, Operation
from hawser.store.db.database import Session
from hawser.store.downlink import downlink_queries
from hawser.store.downlink.downlink_queries import MessageCopies, StreamPosition


def worth_keeping(messages: Iterable[Change]) -> list[Change]:
    """Returns all but the progress messages. Nearly every transaction has one, and the results say the same."""
    return [message for message in messages if message.operation != Operation.PROGRESS]


async def keep(session: Session, by_stream: Mapping[Stream, Sequence[Change]], after_offset: int, offset: int) -> None:
    """Keeps the messages of the transaction that ends at `offset`, in place of those of a try that did not commit."""
    await downlink_queries.drop_messages_after(session, [StreamPosition(*stream, after_offset) for stream in by_stream])
    copies = [
        MessageCopies(
            *stream,
            offset,
            fingerprints=list(map(fingerprint, messages)),
            bodies=[pack_messages([message]) for message in messages],
        )
        for stream, messages in by_stream.items()
    ]
    await downlink_queries.keep_messages(session, copies)


async def forget(session: Session, read: Iterable[tuple[str, Change]]) -> None:
    """Deletes the copies of the messages that intake has read. Each message comes with the node that it is for."""
    if kept := [(node, fingerprint(message)) for node, message in read if worth_keeping([message])]:
        nodes, fingerprints = zip(*kept, strict=True)
        await downlink_queries.forget_messages(session, nodes, fingerprints)


async def committed(session: Session, offsets: Mapping[Stream, int]) -> list[tuple[Change, Stream]]:
    """Returns the unread messages whose transactions have committed, each with its stream.

    `offsets` are the ledger's. A restored ledger has gone back, so a transaction that has results counts too.
    """
    messages: list[tuple[Change, Stream]] = []
    for row in await downlink_queries.unread_messages(session):
        stream = Stream(row.node, row.epoch, row.stream)
        if row.offset <= max(row.settled, offsets.get(stream, 0)):
            messages += [(message, stream) for message in read_messages(row.body)[0]]
    return messages

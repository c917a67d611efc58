"""Copies of the control messages that the shore's appliers have written into the binlog, until intake has read them."""

from collections.abc import Iterable, Mapping, Sequence

from hawser.core.apply.streams import Stream
from hawser.core.messages.control import fingerprint, pack_messages, read_messages
from hawser.core.rows.changes import Change, Operation
from hawser.store.db.database import Session
from hawser.store.downlink import downlink_queries


def worth_keeping(post: Iterable[Change]) -> list[Change]:
    """Progress comes with nearly every transaction, and the results tell the same."""
    return [letter for letter in post if letter.operation != Operation.PROGRESS]


async def keep(session: Session, by_stream: Mapping[Stream, Sequence[Change]], after_offset: int, offset: int) -> None:
    """Keeps the messages of the transaction that ends at `offset`, in place of those of a try that did not commit."""
    await downlink_queries.drop_uncommitted_letters(session, [(*stream, after_offset) for stream in by_stream])
    copies = [
        (*stream, offset, list(map(fingerprint, messages)), [pack_messages([message]) for message in messages])
        for stream, messages in by_stream.items()
    ]
    await downlink_queries.keep_letters(session, copies)


async def forget(session: Session, read: Iterable[tuple[str, Change]]) -> None:
    """Each comes with the node that it is for."""
    if kept := [(node, fingerprint(letter)) for node, letter in read if worth_keeping([letter])]:
        await downlink_queries.forget_letters(session, *zip(*kept, strict=True))


async def committed(session: Session, turns: Mapping[Stream, int]) -> list[tuple[Change, Stream]]:
    """Gives those whose transactions had committed when the ledger had these turns, or before it was restored."""
    return [
        (letter, stream)
        for row in await downlink_queries.unread_letters(session)
        if row.turn <= max(row["settled"], turns.get(stream := Stream(*row[:3]), 0))
        for letter in read_messages(row.body)[0]
    ]

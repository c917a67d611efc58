"""Fuzzes the batch decoder. Run it with `./dev fuzz [-max_total_time=SECONDS]`."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris

with atheris.instrument_imports(include=["hawser"]):
    from hawser.core.messages import wire
    from hawser.core.messages.control import AnswerMessage, control_message
    from hawser.core.rows.changes import Batch, Change, OvertakenChanges


def decode(data):
    """Checks that the decoder either refuses the bytes, or returns a batch that encodes and decodes to itself."""
    try:
        batch = wire.decode(data)
    except wire.BadBatchError:
        return
    assert repr(wire.decode(wire.encode(batch, "none"))[:4]) == repr(batch[:4])


changes = [
    Change(1, 1, 0, (1, "a"), (2, 3), (1.5, b"b"), None, (1, 2, 3), 4, "2024-01-02", None),
    Change(2, 2, 1, (2,), (1,), (None,), bytes(8), (1, 5, 0), 6, None, "a fault", 7),
    control_message(1, 6, (3,), AnswerMessage(1, 2, 1, 0, 0, "why", 0), (3, 4))._replace(seq=3),
]
with TemporaryDirectory() as corpus:
    for codec in ("none", "lz4", "zstd"):
        Path(corpus, codec).write_bytes(wire.encode(Batch(1, changes, ((1, 1),), (OvertakenChanges(2, 9, 0),)), codec))
    atheris.Setup([sys.argv[0], corpus, "-max_total_time=600", *sys.argv[1:]], decode)
    atheris.Fuzz()

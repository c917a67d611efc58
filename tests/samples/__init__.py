"""A sample of each stored and wire format, as the last release wrote it."""

from pathlib import Path

from hawser.core.link import protocol

FOLDER = Path(__file__).parent / "0.1.0"

_RENAMED = {
    "Known": "PollRequest",
    "News": "PollResponse",
    "Report": "Heartbeat",
    "Receipt": "HeartbeatResponse",
    "Piece": "UploadFragment",
    "NewToken": "NextShipToken",
}


def protocol_model(released_name):
    """Returns the current class of a protocol message, given the name of its class in release 0.1.0."""
    return getattr(protocol, _RENAMED.get(released_name, released_name))

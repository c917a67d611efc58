"""A ship numbers its reports, and the shore keeps the last. So each notices when the other has gone back in time."""

from enum import Enum, auto

from hawser.core.link.protocol import HeartbeatNumber, MarkerCount

FAULTS = {
    "copied": "The ship's state is an old copy, as after a restore, so it sends and takes nothing.",
    "twins": "Two ships call under this name, as after a start from one disk image. One of them has stopped.",
    "forgotten": "The shore's PostgreSQL lacks what it had acknowledged to this ship, so nothing passes either way.",
    "went_back": "The shore's PostgreSQL has gone back to an earlier time, and lacks what was done since.",
}


class HeartbeatOrder(Enum):
    FOLLOWS = auto()
    LATE = auto()
    """A later try of the same report has arrived first."""
    BEHIND = auto()
    """The state that made it is an old copy, or one of two. Or it was delayed, and nobody awaits its answer."""
    AHEAD = auto()
    """The shore has forgotten a report that it had acknowledged."""


def classify_heartbeat(last: HeartbeatNumber, stamp: HeartbeatNumber) -> HeartbeatOrder:
    if not stamp.number or stamp.number == last.number + 1:
        return HeartbeatOrder.FOLLOWS
    if stamp.number > last.number:
        return HeartbeatOrder.AHEAD
    if (stamp.number, stamp.tag) != (last.number, last.tag):
        return HeartbeatOrder.BEHIND
    return HeartbeatOrder.LATE if stamp.tried_ms < last.tried_ms else HeartbeatOrder.FOLLOWS


def may_have_gone_back(reported: MarkerCount, now: MarkerCount) -> bool:
    """Whether a ship's MySQL may lack something that it had at its last report. Release 0.1.0 gives no counts."""
    return not 0 < reported.total <= now.total or reported.incarnation != now.incarnation


def classify_poll(last: HeartbeatNumber, acknowledged: int | None) -> HeartbeatOrder:
    """The next report may have arrived before the poll."""
    if acknowledged is None or 0 <= last.number - acknowledged <= 1:
        return HeartbeatOrder.FOLLOWS
    return HeartbeatOrder.AHEAD if acknowledged > last.number else HeartbeatOrder.BEHIND

"""Detects that an end was restored from a backup, or that a ship was cloned.

A ship numbers its heartbeats, and the shore stores the last number. A number that is too low shows that the ship's
state has gone back in time, and one that is too high shows that the shore's has.
"""

from enum import Enum, auto

from hawser.core.link.protocol import HeartbeatNumber, MarkerCount

FAULT_REASONS = {
    "copied": "The ship's state is an old copy, as after a restore, so it sends and receives nothing.",
    "twins": "Two ships call under this name, as after a start from one disk image. One of them has stopped.",
    "forgotten": "The shore's PostgreSQL lacks what it had acknowledged to this ship, so nothing passes either way.",
    "went_back": "The shore's PostgreSQL has gone back to an earlier time, and lacks what was done since.",
}
"""The status reason for each fault that the shore records."""


class HeartbeatOrder(Enum):
    """How a ship's heartbeat number compares with the last one that the shore has stored."""

    FOLLOWS = auto()
    """It is the next heartbeat, or a new try of the last."""
    LATE = auto()
    """A later try of the same heartbeat has arrived first."""
    BEHIND = auto()
    """The ship's state is an old copy, or one of two. Or the call was delayed, and nobody waits for its response."""
    AHEAD = auto()
    """The shore has forgotten a heartbeat that it had acknowledged."""


def classify_heartbeat(last: HeartbeatNumber, new: HeartbeatNumber) -> HeartbeatOrder:
    if not new.number or new.number == last.number + 1:
        return HeartbeatOrder.FOLLOWS
    if new.number > last.number:
        return HeartbeatOrder.AHEAD
    if (new.number, new.tag) != (last.number, last.tag):
        return HeartbeatOrder.BEHIND
    return HeartbeatOrder.LATE if new.tried_ms < last.tried_ms else HeartbeatOrder.FOLLOWS


def may_have_gone_back(reported: MarkerCount, now: MarkerCount) -> bool:
    """Returns whether a ship's MySQL may lack something that it had at its last heartbeat.

    Release 0.1.0 reports no counts, so for such a ship the answer is always yes.
    """
    return not 0 < reported.total <= now.total or reported.incarnation != now.incarnation


def classify_poll(last: HeartbeatNumber, acknowledged: int | None) -> HeartbeatOrder:
    """Classifies a poll by the heartbeats that it says were acknowledged. The next one may have overtaken the poll."""
    if acknowledged is None or 0 <= last.number - acknowledged <= 1:
        return HeartbeatOrder.FOLLOWS
    return HeartbeatOrder.AHEAD if acknowledged > last.number else HeartbeatOrder.BEHIND

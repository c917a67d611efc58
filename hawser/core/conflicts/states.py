"""A conflict's states, and which can follow which."""

from enum import StrEnum


class State(StrEnum):
    """The state of a conflict. docs/conflicts.md describes each one."""

    DETECTED = "DETECTED"
    AUTO_ARBITRATING = "AUTO_ARBITRATING"
    AWAITING_MANUAL = "AWAITING_MANUAL"
    DECIDED = "DECIDED"
    NOTIFIED = "NOTIFIED"
    """The verdict may now be applied: first on the shore, and then on the ship. Entering it sends nothing yet."""
    CONFIRMED = "CONFIRMED"
    EXPIRED = "EXPIRED"
    CANCELLED = "CANCELLED"


TRANSITIONS: dict[State, tuple[State, ...]] = {
    State.DETECTED: (State.AUTO_ARBITRATING, State.AWAITING_MANUAL, State.CANCELLED),
    State.AUTO_ARBITRATING: (State.DECIDED, State.AWAITING_MANUAL),
    State.AWAITING_MANUAL: (State.DECIDED, State.CANCELLED),
    State.DECIDED: (State.NOTIFIED, State.EXPIRED),
    State.NOTIFIED: (State.CONFIRMED, State.EXPIRED),
    State.CONFIRMED: (),
    State.EXPIRED: (),
    State.CANCELLED: (),
}


def is_open(state: State) -> bool:
    return bool(TRANSITIONS[state])

"""The record of one change of state, which operators see in Temporal's UI."""

from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True)
class Transition:
    """A state that a lifecycle has entered. It goes into workflow histories, so it holds no row value or key."""

    number: int
    """Counts the lifecycle's transitions from 1."""
    state: str
    by: str
    """The person, the node or the part of Hawser that caused it."""
    at: datetime | None
    """None if a release that kept no such times made it."""
    note: str = ""
    phase: str | None = None
    """The part of the state, for a snapshot."""

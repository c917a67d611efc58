"""What the ship remembers beside its changes. Each is stored whole, as JSON, under its class's name."""

from datetime import datetime

from pydantic import BaseModel

from hawser.core.errors import Problem
from hawser.core.protocol import CaptureStatus, Loading
from hawser.core.schema import Table


class Credentials(BaseModel):
    state_id: str = ""
    node: str = ""
    epoch: int = 0
    token: str = ""
    next_token: str = ""
    """Saved before the shore hears of it."""


class ActiveRule(BaseModel):
    source: Table
    """As of the cursor."""
    position: str = ""


class ActiveRules(BaseModel):
    revision: int = 0
    rules: dict[int, ActiveRule] = {}
    refused: dict[int, list[Problem]] = {}
    unfit: dict[int, str] = {}
    """Those that their table no longer suits."""
    halted: dict[int, str] = {}
    """Those whose table was written in a way that the capture could not follow."""

    @property
    def blocked(self) -> dict[int, str]:
        return self.halted | self.unfit


class Staged(BaseModel):
    """Rules that take effect when intake reaches the activation marker with this note."""

    note: str = ""
    rules: ActiveRules = ActiveRules()


class Offer(BaseModel):
    """What the shore last asked for."""

    revision: int = 0
    wanted: list[int] = []
    barrier: int = 0


class Snapshots(BaseModel):
    last_ask: int = 0
    loading: list[Loading] = []
    loading_tag: int = 0


class Progress(BaseModel):
    received: int = 0
    checkpoint: int = 0
    rejected: int = 0
    overtaken: bool = False
    """The shore has had changes that this state never made, so its numbers are no longer its own."""


class MailStream(BaseModel):
    settled: int = 0
    failures: int = 0
    reason: str = ""
    """Why its last try failed."""


class Mailbox(BaseModel):
    received: int = 0
    streams: dict[str, MailStream] = {}


class Health(BaseModel):
    as_of: datetime | None = None
    last_contact: datetime | None = None
    link_error: str | None = None
    retries: int = 0
    last_error: str | None = None
    capture: CaptureStatus = CaptureStatus()

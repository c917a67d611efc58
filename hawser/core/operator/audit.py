"""The audit trail's models and its hash chain. PostgreSQL computes the chain; this module checks it independently."""

from collections.abc import Iterable
from datetime import UTC, datetime
from hashlib import sha256
from typing import NamedTuple

from pydantic import BaseModel, Field

from hawser.core.base.fields import Count, ShortText
from hawser.core.operator.operating import ListQuery

_FORMAT = "1"
_MAX_FAULTS = 100


class AuditEntry(BaseModel):
    """One entry of the audit trail: who did what, and when."""

    id: int = Field(description="Counts from 1, with no gap.")
    at: datetime
    actor: str
    action: str
    node: str | None
    rule: str | None
    subject: str
    detail: str
    hash: str = Field(description="The hash of this entry together with the hash of the entry before it.")

    def hash_after(self, previous: str) -> str:
        """Returns the hash that this entry must have, given the hash of the entry before it."""
        at = f"{self.at.astimezone(UTC):%Y-%m-%dT%H:%M:%S.%f}Z"
        what = self.actor, self.action, self.node, self.rule, self.subject, self.detail
        fields = (_FORMAT, previous, str(self.id), at, *what)
        framed = ("-" if field is None else f"{len(field.encode())}:{field}" for field in fields)
        return sha256(",".join(framed).encode()).hexdigest()


class AuditQuery(ListQuery):
    """Selects audit entries, newest first. For the next page, give the last id as `before`."""

    actor: ShortText | None = None
    action: ShortText | None = Field(None, description="An action, or the start of one, such as rule.")
    after: Count | None = Field(None, description="Returns the entries after this id instead, oldest first.")


class ChainHead(NamedTuple):
    """An entry's id and hash. Kept outside the shore, they can later prove that no entry up to that one has changed."""

    id: int = 0
    hash: str = ""

    def __str__(self) -> str:
        return f"{self.id}:{self.hash}"


class ChainCheck(BaseModel):
    """The result of checking the audit trail: how many entries it has, its newest entry, and the faults found."""

    entries: int = 0
    head: str
    faults: list[str]


def check_chain(entries: Iterable[AuditEntry], saved_head: ChainHead | None) -> ChainCheck:
    """Checks the entries, oldest first, for gaps and edits. A saved head also reveals a cut or rewritten trail."""
    last = ChainHead()
    count = 0
    faults: list[str] = []
    for entry in entries:
        if entry.id != last.id + 1:
            faults.append(_missing(last.id + 1, entry.id - 1))
        elif entry.hash != entry.hash_after(last.hash):
            faults.append(f"Entry {entry.id} does not match its hash: it, or the one before it, was edited.")
        if saved_head and entry.id == saved_head.id and entry.hash != saved_head.hash:
            faults.append(f"Entry {entry.id} is not the head that you gave: the trail up to it was rewritten.")
        last = ChainHead(entry.id, entry.hash)
        count += 1
        del faults[_MAX_FAULTS:]
    if saved_head and saved_head.id > last.id:
        faults.append(f"{_missing(last.id + 1, saved_head.id)} The trail's tail was cut.")
    return ChainCheck(entries=count, head=str(last), faults=faults)


def _missing(first: int, last: int) -> str:
    return f"Entry {first} is missing." if first == last else f"Entries {first} to {last} are missing."

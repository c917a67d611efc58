"""The audit trail's hash chain. PostgreSQL makes it, and this checks it without trusting PostgreSQL."""

from collections.abc import Iterable
from datetime import UTC, datetime
from hashlib import sha256
from typing import NamedTuple

from pydantic import BaseModel, Field

from hawser.core.base.fields import Count, Sentence
from hawser.core.operator.operating import ListQuery

_FORMAT = "1"
_MAX_FAULTS = 100


class AuditEntry(BaseModel):
    id: int = Field(description="Counts from 1, with no gap.")
    at: datetime
    actor: str
    action: str
    node: str | None
    rule: str | None
    subject: str
    detail: str
    hash: str = Field(description="Of this entry and the hash before it.")

    def hash_after(self, previous: str) -> str:
        at = f"{self.at.astimezone(UTC):%Y-%m-%dT%H:%M:%S.%f}Z"
        what = self.actor, self.action, self.node, self.rule, self.subject, self.detail
        fields = (_FORMAT, previous, str(self.id), at, *what)
        framed = ("-" if each is None else f"{len(each.encode())}:{each}" for each in fields)
        return sha256(",".join(framed).encode()).hexdigest()


class AuditQuery(ListQuery):
    actor: Sentence | None = None
    action: Sentence | None = Field(None, description="Or its start, such as rule.")
    after: Count | None = Field(None, description="Gives the entries after this id instead, oldest first.")


class Head(NamedTuple):
    """An entry's id and hash, which vouch for all before it."""

    id: int = 0
    hash: str = ""

    def __str__(self) -> str:
        return f"{self.id}:{self.hash}"


class ChainCheck(BaseModel):
    entries: int = 0
    head: str
    faults: list[str]


def check_chain(entries: Iterable[AuditEntry], known: Head | None) -> ChainCheck:
    """`entries` come oldest first."""
    last, count, faults = Head(), 0, list[str]()
    for entry in entries:
        if entry.id != last.id + 1:
            faults.append(_missing(last.id + 1, entry.id - 1))
        elif entry.hash != entry.hash_after(last.hash):
            faults.append(f"Entry {entry.id} does not match its hash: it, or the one before it, was edited.")
        if known and entry.id == known.id and entry.hash != known.hash:
            faults.append(f"Entry {entry.id} is not the head that you gave: the trail up to it was rewritten.")
        last, count = Head(entry.id, entry.hash), count + 1
        del faults[_MAX_FAULTS:]
    if known and known.id > last.id:
        faults.append(f"{_missing(last.id + 1, known.id)} The trail's tail was cut.")
    return ChainCheck(entries=count, head=str(last), faults=faults)


def _missing(first: int, last: int) -> str:
    return f"Entry {first} is missing." if first == last else f"Entries {first} to {last} are missing."

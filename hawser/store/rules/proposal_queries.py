"""One typed function for each query in proposal_queries.sql."""

# mypy: disable-error-code="empty-body"
from collections.abc import Mapping, Sequence
from typing import Any

from hawser.core.base.errors import Problem
from hawser.core.operator.proposals import Proposal
from hawser.store.db.database import Session
from hawser.store.db.postgres_query import query

Versions = Mapping[str, int | None]
"""A version for each rule, or None for a rule to retire."""


@query
async def add_proposal(
    session: Session, versions: Versions, rules: list[dict[str, Any]], warnings: Sequence[Problem], author: str
) -> int: ...
@query
async def proposal(session: Session, proposal: int) -> Proposal | None: ...
@query
async def open_proposals(session: Session, after: int, limit: int) -> list[Proposal]: ...
@query
async def open_proposal_of(session: Session, versions: Versions) -> Proposal | None: ...
@query
async def last_warnings(session: Session, rule: str, version: int) -> list[dict[str, Any]] | None: ...
@query
async def set_warnings(session: Session, proposal: int, warnings: Sequence[Problem]) -> None: ...
@query
async def approve_proposal(session: Session, proposal: int, approver: str) -> None: ...
@query
async def close_proposals(session: Session, versions: Versions, are_published: bool) -> None: ...

"""What the operator API takes and gives about conflicts."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from hawser.core.base.fields import MAX_IDS, AnyCase, Count, Name
from hawser.core.conflicts.evidence import Ancestry, Evidence, Version
from hawser.core.conflicts.states import State
from hawser.core.operator.operating import Justification, ListQuery
from hawser.core.rows.schema import MAX_COLUMNS
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End


class ConflictQuery(ListQuery):
    state: Annotated[State, BeforeValidator(str.upper)] | None = None
    key: str | None = None
    open: bool | None = None


class Conflict(BaseModel):
    id: int
    rule: str
    rule_version: int
    node: str
    key: str
    state: State
    states: list[State] = Field(description="All that it has been in, in order.")
    revision: int
    supersedes: int | None
    superseded_by: int | None
    summary: str = Field(description="What it waits for, or how it ended.")
    overdue: bool
    diverged: bool = Field(description="It was closed with the two ends' rows still different.")
    opened_at: datetime
    closed_at: datetime | None
    taken: str | None = Field(description="ship, shore, merged, columns or equal.")
    decided_by: str | None
    reason: str | None


class Side(BaseModel):
    """One end's row. Each value is text, or null for NULL."""

    row: dict[str, str | None] | None = Field(description="Null if that end has no row.")
    writer: str
    written_at: datetime | None


class ConflictDetail(Conflict):
    columns: list[str]
    differing: list[str]
    masked: list[str] = Field(description="The sensitive columns, whose values are not shown.")
    ship: Side | None = Field(description="Null until it has been read.")
    shore: Side | None
    verdict: Side | None
    ancestor: Side | None = Field(None, description="The last row that both ends had. Null if none is known.")
    earlier: list[Side] = Field([], description="What the ship had written, and neither end has any more.")
    changed_by: dict[str, Literal["ship", "shore", "both"]] = Field(
        {}, description="For each column that was changed since the ancestor."
    )
    merged: Side | None = Field(None, description="What `take: merged` gives. Null if there is no merge.")
    clashing: list[str] = Field([], description="The columns of the merge that need a side or a value.")
    outside_scope: bool = Field(False, description="The shore's row is no longer this ship's.")
    cascades_to: list[str] = Field([], description="The rules whose rows a verdict for no row may delete with it.")


class Decision(Justification):
    take: AnyCase[Literal["ship", "shore", "merged"]] | None = Field(
        None, description="It stands for the columns that `columns` and `values` do not name."
    )
    columns: dict[str, AnyCase[End]] = Field({}, max_length=MAX_COLUMNS)
    values: dict[str, str | None] = Field({}, max_length=MAX_COLUMNS, description="Typed values, as text or null.")
    revision: Count | None = Field(None, description="The evidence that was looked at. Refused if there is newer.")
    dry_run: bool = False


class BulkDecision(Decision):
    rule: Name | None = None
    node: Name | None = None
    conflicts: dict[Count, Count] = Field({}, max_length=MAX_IDS, description="Instead: ids, each with its revision.")


class BulkResult(BaseModel):
    conflicts: list[Conflict]
    skipped: dict[int, str] = Field(description="Those that this decision does not suit, and why.")
    more: bool = Field(description="The limit for one call was reached.")


def side(plan: Plan, version: Version | None) -> Side | None:
    if version is None:
        return None
    at = None if version.written_ms is None else datetime.fromtimestamp(version.written_ms / 1000, UTC)
    return Side(row=_texts(plan, version.row) if version.row else None, writer=version.writer, written_at=at)


def differing(plan: Plan, evidence: Evidence) -> list[str]:
    ship, shore = evidence.side(plan, "ship"), evidence.side(plan, "shore")
    if not ship or not shore or (ship.row is None and shore.row is None):
        return []
    positions = plan.differing(ship.row, shore.row) if ship.row and shore.row else range(len(plan.columns))
    return [plan.columns[at].name for at in positions]


def changed_by(plan: Plan, ancestry: Ancestry | None) -> dict[str, Literal["ship", "shore", "both"]]:
    ship, shore = (set(ancestry.ship_changed), set(ancestry.shore_changed)) if ancestry else (set(), set())
    return {
        plan.columns[at].name: "shore" if at not in ship else "both" if at in shore else "ship"
        for at in sorted(ship | shore)
    }


def _texts(plan: Plan, row: Row) -> dict[str, str | None]:
    return plan.shown(dict(zip((column.name for column in plan.columns), row, strict=True)))

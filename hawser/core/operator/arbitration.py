"""The operator API's models for conflicts and for the decisions that people make on them."""

from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from hawser.core.base.fields import MAX_IDS, AnyCase, Count, Name
from hawser.core.conflicts.evidence import Ancestry, Evidence, ObservedRow
from hawser.core.conflicts.states import State
from hawser.core.operator.operating import Justification, ListQuery
from hawser.core.rows.schema import MAX_COLUMNS
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End


class ConflictQuery(ListQuery):
    """Selects conflicts, newest first. For the next page, give the last id as `before`."""

    state: Annotated[State, BeforeValidator(str.upper)] | None = None
    key: str | None = None
    open: bool | None = None


class Conflict(BaseModel):
    """A conflict: a row that a ship and the shore both changed, and the state of its resolution."""

    id: int
    rule: str
    rule_version: int
    node: str
    key: str
    state: State
    states: list[State] = Field(description="Every state that the conflict has been in, in order.")
    revision: int
    supersedes: int | None
    superseded_by: int | None
    summary: str = Field(description="What the conflict waits for, or how it ended.")
    overdue: bool
    diverged: bool = Field(description="Whether it was closed with the two ends' rows still different.")
    opened_at: datetime
    closed_at: datetime | None
    taken: str | None = Field(description="What the verdict took: ship, shore, merged, columns, equal or both.")
    decided_by: str | None
    reason: str | None
    workflow: str | None = Field(
        None, description="The id of the Temporal workflow that decides it: its own, or its set's."
    )


class Side(BaseModel):
    """One version of a conflict's row, and who wrote it. Each value is text, or null for NULL."""

    row: dict[str, str | None] | None = Field(description="Null if that end has no row.")
    writer: str
    written_at: datetime | None


class ConflictDetail(Conflict):
    """A conflict with its evidence: both ends' rows, their ancestor, the proposed merge and any verdict."""

    columns: list[str]
    differing: list[str]
    masked: list[str] = Field(description="The sensitive columns, whose values are not shown.")
    ship: Side | None = Field(description="The ship's row. Null until it has been read.")
    shore: Side | None
    verdict: Side | None
    ancestor: Side | None = Field(None, description="The last row that both ends had. Null if none is known.")
    earlier: list[Side] = Field([], description="Rows that the ship wrote earlier, and that neither end has any more.")
    changed_by: dict[str, Literal["ship", "shore", "both"]] = Field(
        {}, description="Which end changed each column that was changed since the ancestor."
    )
    merged: Side | None = Field(None, description="The row that `take: merged` results in. Null if there is no merge.")
    clashing: list[str] = Field([], description="The columns of the merge that need a side or a value.")
    outside_scope: bool = Field(False, description="Whether the shore's row no longer belongs to this ship.")
    can_keep_both: bool = Field(False, description="Whether these may be two records, of which one can get a new key.")
    new_key: str | None = Field(None, description="The key that a verdict for both records gives the ship's.")
    cascades_to: list[str] = Field(
        [], description="The rules whose rows may be deleted too, if the verdict deletes this row."
    )


class Decision(Justification):
    """A person's decision on a conflict: a side, the merge, a side or a value for each column, or both records."""

    take: AnyCase[Literal["ship", "shore", "merged"]] | None = Field(
        None, description="The row to take for every column that `columns` and `values` do not name."
    )
    columns: dict[str, AnyCase[End]] = Field({}, max_length=MAX_COLUMNS)
    values: dict[str, str | None] = Field(
        {}, max_length=MAX_COLUMNS, description="Values to set, by column, as text or null."
    )
    keep_both: bool = Field(
        False,
        description="Keeps both records. The ship's gets a new key, which `values` may set, and its children follow.",
    )
    revision: Count | None = Field(
        None, description="The revision of the evidence that you saw. The decision is refused if there is a newer one."
    )
    dry_run: bool = False


class BulkDecision(Decision):
    """One decision for many conflicts: those in `conflicts`, or all undecided ones of a rule, a node or both."""

    rule: Name | None = None
    node: Name | None = None
    conflicts: dict[Count, Count] = Field(
        {}, max_length=MAX_IDS, description="Instead of a rule or a node: conflict ids, each with its revision."
    )


class BulkResult(BaseModel):
    """The conflicts that a bulk decision was applied to, and those that it skipped."""

    conflicts: list[Conflict]
    skipped: dict[int, str] = Field(
        description="The ids of the conflicts that this decision does not suit, each with why."
    )
    more: bool = Field(description="Whether the limit for one call was reached, so that more conflicts may be left.")


def shown_side(plan: Plan, version: ObservedRow | None) -> Side | None:
    """Returns a version of a row as the API shows it, with its sensitive values masked."""
    if version is None:
        return None
    written_at = None if version.written_ms is None else datetime.fromtimestamp(version.written_ms / 1000, UTC)
    return Side(
        row=_shown_row(plan, version.row) if version.row else None, writer=version.writer, written_at=written_at
    )


def differing_columns(plan: Plan, evidence: Evidence) -> list[str]:
    """Returns the names of the columns in which the two ends differ. If one end has no row, all of them do."""
    ship, shore = evidence.last_written(plan, "ship"), evidence.last_written(plan, "shore")
    if not ship or not shore or (ship.row is None and shore.row is None):
        return []
    positions = plan.differing(ship.row, shore.row) if ship.row and shore.row else range(len(plan.columns))
    return [plan.columns[position].name for position in positions]


def changed_by(plan: Plan, ancestry: Ancestry | None) -> dict[str, Literal["ship", "shore", "both"]]:
    """Returns which end changed each column since the ancestor. Columns that neither changed are left out."""
    if ancestry is None:
        return {}
    ends: dict[int, Literal["ship", "shore", "both"]] = dict.fromkeys(ancestry.shore_changed, "shore")
    for position in ancestry.ship_changed:
        ends[position] = "both" if position in ancestry.shore_changed else "ship"
    return {plan.columns[position].name: ends[position] for position in sorted(ends)}


def _shown_row(plan: Plan, row: Row) -> dict[str, str | None]:
    return plan.display_values(dict(zip((column.name for column in plan.columns), row, strict=True)))

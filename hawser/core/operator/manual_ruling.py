"""Turns a person's decision on a conflict into a ruling: the row that both ends get, and why."""

from collections.abc import Collection, Mapping
from datetime import datetime

import orjson

from hawser.core.base.errors import InvalidInputError, suggest
from hawser.core.conflicts.evidence import Evidence
from hawser.core.conflicts.merging import Merge, merge_evidence
from hawser.core.conflicts.ruling import Ruling, format_column_names, ruling_by_strategy
from hawser.core.operator.arbitration import Decision
from hawser.core.rows.fit import value_misfit
from hawser.core.rows.schema import Column, Kind
from hawser.core.rows.values import Row, Value, parse_value
from hawser.core.rules.plan import Plan


def ruling_for(plan: Plan, evidence: Evidence, decision: Decision, now_utc: datetime) -> Ruling:
    """Returns the ruling for a decision. An InvalidInputError says why the decision cannot be used."""
    rows = {end: side.row for end in ("ship", "shore") if (side := evidence.last_written(plan, end))}
    if len(rows) < 2:
        raise InvalidInputError(
            "One end's row could not be read, so no verdict is safe. Fix the row, then cancel the conflict."
        )
    take = decision.take
    if take == "merged" or decision.columns or decision.values:
        row = _compose_row(plan, evidence, decision, rows, now_utc)
        return Ruling("merged" if take == "merged" else "columns", row, decision.reason)
    if take is None:
        raise InvalidInputError("Say which side to take, or choose one for each column.")
    return Ruling(take, rows[take], decision.reason)


def _compose_row(
    plan: Plan, evidence: Evidence, decision: Decision, rows: Mapping[str, Row | None], now_utc: datetime
) -> Row:
    """Returns the row that has the decision's `values` and `columns`, and what `take` names in every other column."""
    take, ship, shore = decision.take, rows["ship"], rows["shore"]
    chosen: dict[int, Value] = {}
    for name, text in decision.values.items():
        position = column_position(plan, name)
        column = plan.columns[position]
        if position < plan.key_width or position in plan.constants:
            raise InvalidInputError(f'"{column.name}" is part of the key or has a fixed value, so it cannot be set.')
        chosen[position] = parse_typed(column, text)
    if ship and shore:
        for name, end in decision.columns.items():
            position = column_position(plan, name)
            chosen[position] = (ship if end == "ship" else shore)[position]
        start = _starting_row(plan, evidence, take, ship, shore, now_utc)
    elif take in ("ship", "shore") and (row := rows[take]) and not decision.columns:
        start = Merge(row, ())
    else:
        raise InvalidInputError("One end has no row, so there are no columns to choose from. Take one side.")
    if len(chosen) < len(decision.columns) + len(decision.values):
        raise InvalidInputError("A column is named twice. Give it one side or one value.")
    _refuse_undecided(plan, set(start.clashes).difference(chosen), take)
    return tuple(chosen.get(position, value) for position, value in enumerate(start.row))


def proposed_merge(plan: Plan, evidence: Evidence, now_utc: datetime) -> Merge | None:
    """Returns the merge that a person can take, if any. The rule's strategy decides its clashes, if it can."""
    merged = merge_evidence(plan, evidence)
    # Taking one side of a counter would lose the other side's additions, so no strategy decides that clash.
    if merged is None or not plan.additive.isdisjoint(merged.clashes):
        return merged
    ship, shore = (
        side and side.row for side in (evidence.last_written(plan, "ship"), evidence.last_written(plan, "shore"))
    )
    winner = ruling_by_strategy(plan, ship, shore, now_utc)
    return merged.decided_for(winner.row) if isinstance(winner, Ruling) and winner.row else merged


def _starting_row(plan: Plan, evidence: Evidence, take: str | None, ship: Row, shore: Row, now_utc: datetime) -> Merge:
    """Returns the row that the person's choices are applied to. Its `clashes` are the columns that need a choice."""
    if take != "merged":
        return Merge(ship if take == "ship" else shore, () if take else tuple(plan.differing(ship, shore)))
    if (merged := proposed_merge(plan, evidence, now_utc)) is None:
        why = "The last row that both ends had is not known" if plan.rule.two_way else "The rule goes one way"
        raise InvalidInputError(f"{why}, so there is no merge. Take a side, or choose one for each column.")
    return merged


def _refuse_undecided(plan: Plan, undecided: Collection[int], take: str | None) -> None:
    if undecided and take:
        raise InvalidInputError(
            f"Both ends changed {format_column_names(plan, undecided)}. Choose a side or set a value for each."
        )
    if undecided:
        columns = format_column_names(plan, undecided)
        raise InvalidInputError(f"These columns differ too: {columns}. Choose for each, or take a side for the rest.")


def column_position(plan: Plan, name: str) -> int:
    if (position := plan.position(name.strip())) is None:
        column_names = [column.name for column in plan.columns]
        advice = suggest(name, column_names, f"It has {', '.join(column_names)}.")
        raise InvalidInputError(f'Rule "{plan.rule.name}" has no column "{name}". {advice}')
    return position


def parse_typed(column: Column, text: str | None) -> Value:
    """Parses a value that a person typed. No error message repeats the text, because it is a row's value."""
    if text is None:
        if not column.nullable:
            raise InvalidInputError(f'"{column.name}" cannot be NULL.')
        return None
    if column.kind is Kind.JSON:
        try:
            orjson.loads(text)
        except orjson.JSONDecodeError:
            raise InvalidInputError(f'The value for "{column.name}" is not JSON.') from None
        return text
    if column.kind not in (Kind.TEXT, Kind.BINARY):
        text = text.strip()
    if column.kind is Kind.ENUM and text not in column.labels:
        text = next((label for label in column.labels if label.casefold() == str(text).casefold()), text)
    if why := value_misfit(text, column):
        raise InvalidInputError(f'The value for "{column.name}" {why}.')
    return parse_value(text, column)

"""Makes a ruling of what a person has chosen: a side or the merge, a side for a column, or a typed value."""

from collections.abc import Collection
from datetime import datetime

import orjson

from hawser.core.base.errors import InvalidInputError, suggest
from hawser.core.conflicts.evidence import Evidence
from hawser.core.conflicts.merging import Merge, merge_of
from hawser.core.conflicts.states import Ruling, by_strategy, names
from hawser.core.operator.arbitration import Decision
from hawser.core.rows.fit import value_misfit
from hawser.core.rows.schema import Kind
from hawser.core.rows.values import Row, Value, parse_value
from hawser.core.rules.plan import Plan


def choose(plan: Plan, evidence: Evidence, decision: Decision, now_utc: datetime) -> Ruling:
    """`take` stands for the columns that `columns` and `values` do not name."""
    rows = {end: side.row for end in ("ship", "shore") if (side := evidence.side(plan, end))}
    if len(rows) < 2:
        raise InvalidInputError("One end's row could not be read, so no verdict is safe. Mend the row, and cancel.")
    take, (ship, shore) = decision.take, rows.values()
    if take != "merged" and not decision.columns and not decision.values:
        if take is None:
            raise InvalidInputError("Say which side to take, or choose one for each column.")
        return Ruling(take, rows[take], decision.reason)
    chosen = {(at := _position(plan, name)): _typed(plan, at, text) for name, text in decision.values.items()}
    if ship and shore:
        chosen |= {(at := _position(plan, name)): (rows[end] or ())[at] for name, end in decision.columns.items()}
        start = _start(plan, evidence, take, ship, shore, now_utc)
    elif take in ("ship", "shore") and (row := rows[take]) and not decision.columns:
        start = Merge(row, ())
    else:
        raise InvalidInputError("One end has no row, so there are no columns to choose from. Take one side.")
    if len(chosen) < len(decision.columns) + len(decision.values):
        raise InvalidInputError("A column is named twice. Give it one side or one value.")
    _require_all(plan, set(start.clashes).difference(chosen), take)
    row = tuple(chosen.get(at, value) for at, value in enumerate(start.row))
    return Ruling("merged" if take == "merged" else "columns", row, decision.reason)


def proposed_merge(plan: Plan, evidence: Evidence, now_utc: datetime) -> Merge | None:
    """Gives the merge that a person can take. The rule's strategy decides its clashes, if it can."""
    if (merged := merge_of(plan, evidence)) is None or not plan.additive.isdisjoint(merged.clashes):
        return merged
    ship, shore = (side and side.row for side in (evidence.side(plan, "ship"), evidence.side(plan, "shore")))
    winner = by_strategy(plan, ship, shore, now_utc)
    return merged.taking(winner.row) if isinstance(winner, Ruling) and winner.row else merged


def _start(plan: Plan, evidence: Evidence, take: str | None, ship: Row, shore: Row, now_utc: datetime) -> Merge:
    """Gives the row before the person's choices, and the columns that need one."""
    if take != "merged":
        return Merge(ship if take == "ship" else shore, () if take else tuple(plan.differing(ship, shore)))
    if (merged := proposed_merge(plan, evidence, now_utc)) is None:
        why = "The last row that both ends had is not known" if plan.rule.two_way else "The rule goes one way"
        raise InvalidInputError(f"{why}, so there is no merge. Take a side, or choose one for each column.")
    return merged


def _require_all(plan: Plan, left: Collection[int], take: str | None) -> None:
    if left and take:
        raise InvalidInputError(f"Both ends changed {names(plan, left)}. Choose a side or set a value for each.")
    if left:
        raise InvalidInputError(
            f"These columns differ too: {names(plan, left)}. Choose for each, or take a side for the rest."
        )


def _position(plan: Plan, name: str) -> int:
    if (at := plan.position(name.strip())) is None:
        known = [column.name for column in plan.columns]
        advice = suggest(name, known, f"It has {', '.join(known)}.")
        raise InvalidInputError(f'Rule "{plan.rule.name}" has no column "{name}". {advice}')
    return at


def _typed(plan: Plan, at: int, text: str | None) -> Value:
    """No message repeats the text, which is a row value."""
    column = plan.columns[at]
    if at < plan.key_width or at in plan.constants:
        raise InvalidInputError(f'"{column.name}" is part of the key or has a fixed value, so it cannot be set.')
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

"""Checks a person's decision to keep both records of a key clash, and makes its ruling."""

from hawser.core.base.errors import InvalidInputError
from hawser.core.conflicts.evidence import Evidence
from hawser.core.conflicts.ruling import BOTH, Ruling
from hawser.core.operator.arbitration import Decision
from hawser.core.operator.manual_ruling import column_position, parse_typed
from hawser.core.rows.schema import Kind, Table
from hawser.core.rows.values import Row, Value
from hawser.core.rules.plan import Plan


def why_not_both(plan: Plan, evidence: Evidence) -> str | None:
    """Returns why a conflict does not have two records of which one could get a new key, or None if it has."""
    if not plan.rule.two_way:
        return "The rule goes one way, so Hawser cannot give the source's row a new key. Change it on the source."
    if evidence.rival:
        return "The two rows have different keys already, and share a unique value. Change that, or take one side."
    sides = (evidence.ship, evidence.shore, evidence.last_written(plan, "ship"), evidence.last_written(plan, "shore"))
    if not all(side and side.row for side in sides):
        return "One end has no row, so there are not two records to keep. Take one side."
    is_one_record = evidence.ancestry or evidence.postponed
    if evidence.all_equal(plan) or (is_one_record and not evidence.two_records):
        return "These are two versions of one record, and not two records. Take one side, or the merge."
    return None


def typed_key(plan: Plan, decision: Decision) -> dict[int, Value]:
    """Returns the parts of the new key that the person has set, by position. Raises for any other choice."""
    if decision.take or decision.columns:
        raise InvalidInputError("Either keep both records, or take a side.")
    parts = {}
    for name, text in decision.values.items():
        position = column_position(plan, name)
        if position >= plan.key_width or position in plan.constants:
            raise InvalidInputError(f'Both records stay as they are, so only the new key can be set, and not "{name}".')
        parts[position] = parse_typed(plan.columns[position], text)
    return parts


def numbered_position(plan: Plan, table: Table) -> int:
    """Returns the position of the key column in which Hawser can choose a new value. Raises if a person must."""
    own = [at for at in range(plan.key_width) if at not in plan.constants]
    referring = {name for key in table.foreign_keys for name in key.columns}
    columns = {at: table[plan.columns[at].name] for at in own}
    integers = [at for at, column in columns.items() if column.kind is Kind.INTEGER and column.name not in referring]
    candidates = [at for at in integers if columns[at].auto_increment] or integers
    if len(candidates) != 1:
        raise ask_for_key(plan, own[-1], "The key has no one integer column for Hawser to number")
    return candidates[0]


def ask_for_key(plan: Plan, position: int, why: str) -> InvalidInputError:
    return InvalidInputError(f"{why}. Choose the ship's new key with --set {plan.columns[position].name}=VALUE.")


def ruling_for_both(evidence: Evidence, new_key: Row, reason: str) -> Ruling:
    return Ruling(BOTH, evidence.shore and evidence.shore.row, reason, new_key)

"""Decides which of a table's columns a drafted rule lists, and how their conflicts are merged."""

import re
from collections.abc import Iterator, Sequence

from hawser.core.operator.drafting.context import DraftContext
from hawser.core.operator.drafting.yaml_text import explained, scalar, sequence
from hawser.core.rows.schema import Column, Kind, Table
from hawser.core.rules import counters

_BLOBS = ("blob", "mediumblob", "longblob")
_LARGE = ("mediumblob", "longblob", "mediumtext", "longtext")
_CREDENTIAL = re.compile(
    r"(^|_)(pwd|pass|passcode|passphrase|salt|otp|totp|pin|credentials?|session_(key|data)|auth_key|access_key)"
    r"(_hash|_code)?$"
)
"""Names that a draft also leaves to the author. They are too short or too rare to refuse in every rule."""
_STORE = re.compile(r"stock|inventor|balance|on_?hand|库存|余额")
_THRESHOLD = re.compile(r"(^|_)(min|max|minimum|maximum|reorder|safety|target|limit)(_|$)")
_CHANGE_TIME = re.compile(r"(^|_)(updated?|modified|changed|edited)(_|$)")


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()


def is_sensitive(table: Table, column: Column, shore: DraftContext) -> bool:
    is_credential = column.kind in (Kind.TEXT, Kind.BINARY) and _CREDENTIAL.search(_snake_case(column.name))
    return bool(is_credential) or shore.policy.is_sensitive(table.name, column.name)


def reason_to_omit(table: Table, column: Column, needed: Sequence[str], shore: DraftContext) -> str | None:
    """Returns why a column is commented out, or None to list it. `needed` are those that the rule cannot do without."""
    if is_sensitive(table, column, shore):
        return "sensitive"
    if column.name in needed:
        return None
    if column.type in _BLOBS:
        return f"oversized ({column})"
    return "generated" if column.generated else None


def column_lines(table: Table, needed: Sequence[str], shore: DraftContext) -> Iterator[str]:
    """Yields `columns`, and `max_field_size` if a listed column can hold more than its default."""
    reasons = {column.name: reason_to_omit(table, column, needed, shore) for column in table.columns}
    if large := [column.name for column in table.columns if column.type in _LARGE and not reasons[column.name]]:
        reason = (
            f"{', '.join(large)} can be large. This is the highest limit: a change with a larger field is rejected."
        )
        yield from explained("max_field_size: 8MiB", reason)
    yield "    columns:"
    for column in table.columns:
        if why := reasons[column.name]:
            yield f"      # - {scalar(column.name)}  # {why}"
        elif column.type in _BLOBS:
            yield f"      - {scalar(column.name)}  # APPROVE: oversized ({column}), but the target needs it"
        else:
            yield f"      - {scalar(column.name)}"


def conflict_lines(table: Table, needed: Sequence[str], shore: DraftContext) -> Iterator[str]:
    """Yields the `conflict` key. It is manual, so that no clash is decided by a guess."""
    listed = [column for column in table.columns if not reason_to_omit(table, column, needed, shore)]
    reason = "Edits to different columns of a row merge. A person decides if both ends changed the same column."
    if time := next((column.name for column in listed if _is_change_time(column)), None):
        reason += f" To let the later write win instead, say strategy: last_write_wins and column: {time}."
    yield from explained("conflict:", reason)
    yield "      strategy: manual"
    yield "      merge: columns"
    names = [
        column.name
        for column in listed
        if counters.may_be_counter(table, column, shore.counter_patterns) and column.name not in table.key
    ]
    if additive := [name for name in names if _is_amount_in_store(table, name)]:
        reason = "CHECK: named like an amount in store, to which both ends' additions and withdrawals must count."
        yield from explained(f"additive: {sequence(additive)}", reason, "      ")
    if absolute := [name for name in names if name not in additive]:
        reason = (
            "CHECK: named like a counter, but taken for an amount or a reading that a write replaces. "
            "If both ends add to it, list it as additive."
        )
        yield from explained(f"absolute: {sequence(absolute)}", reason, "      ")


def _is_change_time(column: Column) -> bool:
    is_named_so = _CHANGE_TIME.search(_snake_case(column.name))
    return column.kind is Kind.DATETIME and not column.generated and (column.auto_update or bool(is_named_so))


def _is_amount_in_store(table: Table, name: str) -> bool:
    """Returns whether a column is a stock level or a balance. In `stock_movement`, a quantity is neither."""
    words = _snake_case(name)
    table_name = re.sub(r"_(item|level|entr(y|ie))s?$", "", _snake_case(table.name.table))
    return bool(_STORE.search(words) or _STORE.search(table_name.rpartition("_")[2])) and not _THRESHOLD.search(words)

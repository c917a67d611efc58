"""The model of a rule, which says how one table is synced. docs/rules.md explains each key.

A stored version is this model as JSON. The classes' docstrings and the fields' descriptions are published in
docs/rule-file.schema.json.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from hawser.core.base.errors import RulePath, RuleSyntaxError, suggest
from hawser.core.base.fields import MAX_AGE_DAYS, Age, AnyCase, Name, Period, Size, TransferWindows, Zone
from hawser.core.base.units import format_size, parse_seconds, parse_size
from hawser.core.rows.schema import MAX_COLUMNS, TableName
from hawser.core.rules.filters import Condition, ConditionGroup, Filter, conditions, parse_filter

MAX_RULES = 1000
MAX_FIELD_BYTES = 8 << 20
NODE_PREFIX = "$node."

End = Literal["ship", "shore"]
MERGE_KEYS = ("merge", "additive", "absolute", "together")
"""The keys under `conflict` that control how two rows are merged."""
Priority = Literal["high", "normal", "low"]
ReferencePolicy = Literal["id_only", "refuse"]
QuotaAction = Literal["block", "pause_low", "refuse_rules"]


def _table(text: str) -> str:
    if TableName.parse(text).database == "hawser":
        raise ValueError("is in Hawser's own schema, which cannot be synced")
    return text


def _field_size(value: object) -> int:
    size = parse_size(str(value))
    if not 0 < size <= MAX_FIELD_BYTES:
        raise ValueError(f"must be between 1 B and {format_size(MAX_FIELD_BYTES)}")
    return size


Scalar = Annotated[str, WithJsonSchema({"type": ["string", "number", "boolean"]})]
"""A value in a rule. It stays text until it is read as the type of its column."""


class _Part(BaseModel):
    """The base of a rule and its parts. It takes keys in any letter case, and refuses unknown keys with advice."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, serialize_by_alias=True)

    @classmethod
    def expand(cls, short_form: str) -> object:
        """Returns the keys and values that a part stands for when it is written as one word."""
        return short_form

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, source: object) -> object:
        if isinstance(source, str):
            return cls.expand(source)
        if not isinstance(source, dict):
            return source
        allowed = [field.alias or name for name, field in cls.model_fields.items()]
        folded: dict[str, object] = {}
        for written, item in source.items():
            key = written.lower()
            if key in folded:
                raise RuleSyntaxError((key,), f'has the key "{key}" twice. Keep one')
            if key not in allowed:
                advice = suggest(key, allowed, f"The keys here are {', '.join(allowed)}.")
                raise RuleSyntaxError((key,), f'has the unknown key "{written}". {advice}')
            folded[key] = item
        return folded


class ZoneChange(_Part):
    """Converts a date and time from one time zone to another."""

    source: Zone = Field(alias="from")
    to: Zone


class DateFormat(_Part):
    """Patterns as for strftime: `from` reads text as a date, and `to` writes a date as text."""

    source: str | None = Field(None, alias="from", max_length=100)
    to: str | None = Field(None, max_length=100)


class Transform(_Part):
    """Changes a column's value, in this order: trim, case, map, date_format's `from`, timezone, date_format's `to`."""

    trim: bool = False
    case: AnyCase[Literal["upper", "lower"]] | None = None
    map: dict[str, Scalar] | None = None
    timezone: ZoneChange | None = None
    date_format: DateFormat | None = None


class ColumnRule(_Part):
    """One synced column: a ship column and its shore column, or a shore column and a fixed value for it."""

    ship: str | None = None
    shore: str | None = None
    value: Scalar | None = None
    transform: Transform | None = None

    @classmethod
    def expand(cls, short_form: str) -> object:
        return {"ship": short_form, "shore": short_form}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.shore is None or (self.ship is None) == (self.value is None):
            raise ValueError("must be a name, {ship: a, shore: b} or {shore: b, value: v}")
        if self.transform and self.ship is None:
            raise ValueError("has a transform on a fixed value. Write the value as it should be")
        return self

    @property
    def target(self) -> str:
        """The name of the shore's column, whichever way the rule goes."""
        return self.shore or ""

    @property
    def has_node_value(self) -> bool:
        """Whether the column's fixed value is a `$node.` reference."""
        return self.value is not None and self.value.startswith(NODE_PREFIX)

    def name_on(self, end: End) -> str | None:
        return self.ship if end == "ship" else self.shore


class Tables(_Part):
    """The rule's table on each end, as database.table."""

    ship: Annotated[str, AfterValidator(_table)]
    shore: Annotated[str, AfterValidator(_table)]

    @classmethod
    def expand(cls, short_form: str) -> object:
        return {"ship": _table(short_form), "shore": short_form}


class ConflictPolicy(_Part):
    """How the rule's conflicts are decided."""

    strategy: AnyCase[Literal["shore_wins", "last_write_wins", "manual"]]
    column: str | None = Field(None, description="For last_write_wins: the listed column with the time of the write.")
    escalate_after: Period = Field("24h", description="How long a conflict may stay open before it is overdue.")
    merge: AnyCase[Literal["columns", "none"]] | None = Field(
        None, description="Whether rows merge by column. Default: columns for an automatic strategy, none for manual."
    )
    additive: tuple[str, ...] | None = Field(
        None, description="Counters: a merge adds up the differences that both ends made."
    )
    absolute: tuple[str, ...] | None = Field(
        None, description="Columns that are named like counters, but are not counters."
    )
    together: tuple[tuple[str, ...], ...] | None = Field(None, description="Groups of columns that merge as one.")

    @classmethod
    def expand(cls, short_form: str) -> object:
        return {"strategy": short_form}

    @field_validator("additive", "absolute", mode="before")
    @classmethod
    def _one_or_many(cls, names: object) -> object:
        return [names] if isinstance(names, str) and names else names or None

    @field_validator("together", mode="before")
    @classmethod
    def _one_group_or_many(cls, groups: object) -> object:
        is_one = isinstance(groups, list) and groups and all(isinstance(name, str) for name in groups)
        return [groups] if is_one else groups or None


class Quota(_Part):
    """Limits on the size of a backlog: one that warns, and a hard one."""

    warn: Size | None = None
    hard: Size | None = None
    action: AnyCase[QuotaAction] = Field("block", description="What happens at the hard limit.")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if 0 in (self.warn, self.hard) or not (self.warn or self.hard):
            raise ValueError("needs a size above zero for warn, hard or both")
        if self.warn and self.hard and self.warn > self.hard:
            raise ValueError("has warn above hard")
        return self


class DatasetWindow(_Part):
    """Limits the rule to recent rows, by a date column."""

    column: str = Field(description="A listed date column, indexed and of one type on both ends.")
    days: int | None = Field(None, ge=1, le=MAX_AGE_DAYS)
    length: Age | None = Field(None, description="The window's length, such as 12h, instead of days.")
    timezone: Zone = Field("UTC", description="The time zone of the column's values. A TIMESTAMP is always in UTC.")
    boundary: AnyCase[Literal["inclusive", "exclusive"]] = Field(
        "inclusive", description="Whether a row exactly at the window's start is inside."
    )
    future_skew: Age = Field("1d", description="How far into the future the window reaches.")
    on_slide: AnyCase[Literal["keep", "delete"]] = Field(
        "keep", description="What happens to the target's rows that are outside the window."
    )

    @model_validator(mode="after")
    def _has_length(self) -> Self:
        if (self.days is None) == (self.length is None) or self.seconds < 1:
            raise ValueError("needs either days or length, such as days: 30")
        return self

    @property
    def seconds(self) -> float:
        return parse_seconds(self.length or f"{self.days}d")


class ExpiryPolicy(_Part):
    """Says when changes that have not been sent are old enough to be expired."""

    column: str = Field(description="The listed date column that says how old a change is.")
    after: Age = Field(description="The age at which a change may be expired, such as 30d.")
    target: AnyCase[Literal["keep", "apply_deletes"]] = Field(description="Whether old deletes still arrive.")
    owner: str = Field(min_length=1, max_length=200, description="Who is responsible for the data.")
    timezone: Zone = "UTC"


class Follows(_Part):
    """The parent whose scope the rule's rows share: a foreign key, and the rule of the table that it points to."""

    column: str | None = Field(None, description="The listed column that refers to the parent.")
    columns: tuple[str, ...] | None = Field(None, description="The listed columns of a composite foreign key.")
    rule: Name = Field(description="The parent's rule.")

    @field_validator("columns", mode="before")
    @classmethod
    def _one_or_many(cls, names: object) -> object:
        return [names] if isinstance(names, str) else names

    @model_validator(mode="after")
    def _has_columns(self) -> Self:
        if bool(self.column) == bool(self.columns):
            raise ValueError("needs either column or columns, such as {column: order_id, rule: orders}")
        return self

    @property
    def names(self) -> tuple[str, ...]:
        return self.columns or (self.column or "",)


def _or_text(model: type[BaseModel]) -> Any:
    """Returns an annotation that makes the JSON Schema accept a part's one-word form. It validates nothing."""
    return BeforeValidator(lambda value: value, json_schema_input_type=model | str)


class Rule(_Part):
    """How one table is synced: its direction, its columns, its rows, and the handling of conflicts and backlogs."""

    name: Name
    table: Annotated[Tables, _or_text(Tables)]
    direction: AnyCase[Literal["up", "down", "both"]]
    priority: AnyCase[Priority]
    columns: tuple[Annotated[ColumnRule, _or_text(ColumnRule)], ...] = Field(min_length=1, max_length=MAX_COLUMNS)
    key: tuple[str, ...] | None = Field(
        None, description="The listed columns of a NOT NULL unique index on the shore, in place of the primary key."
    )
    nodes: tuple[Name, ...] | None = Field(
        None, description="The ships that run the rule. Default: every ship, also those enrolled later."
    )
    filter: dict[str, JsonValue] | list[JsonValue] | None = Field(
        None, description="Conditions on the source's columns. Only the rows that meet them are synced."
    )
    follows: Follows | None = Field(None, description="Syncs each row wherever its parent row is synced.")
    references: dict[str, AnyCase[ReferencePolicy]] | None = Field(
        None, description="By column, what a ship does with a row that refers to a row outside its scope."
    )
    on_leave: AnyCase[Literal["delete", "keep"]] = Field(
        "delete", description="What happens to the target's row when its source row leaves the filter."
    )
    conflict: Annotated[ConflictPolicy, _or_text(ConflictPolicy)] | None = None
    on_drift: AnyCase[Literal["conflict", "overwrite"]] = Field(
        "conflict", description="What a one-way change does if someone else has changed the target's row."
    )
    allow_cascade: bool = Field(False, description="Allows deletes that cascade into this two-way table.")
    initial_load: AnyCase[Literal["shore", "ship", "none"]] | None = None
    verify_every: AnyCase[Literal["never"]] | Period | None = Field(
        None, description="How often the two ends' rows are compared. Default: 7d."
    )
    sensitive: tuple[str, ...] = Field((), description="The sensitive columns that the rule lists on purpose.")
    business_time: str | None = Field(
        None, description="The listed column that says when a change happened in the business."
    )
    transfer_window: TransferWindows = Field(
        (), description="The times of day at which changes may be sent, in the node's time zone."
    )
    bypass_window: bool = Field(
        False, description="Sends changes even outside the rule's and the node's transfer windows."
    )
    quota: Quota | None = None
    coalesce: bool = Field(False, description="Merges unsent changes of one key.")
    audit: AnyCase[Literal["each_change", "none"]] = Field("none", description="each_change forbids coalescing.")
    dataset_window: DatasetWindow | None = None
    expiry: ExpiryPolicy | None = Field(None, description="Lets `hawser backlog expire` drop old unsent changes.")
    keys: AnyCase[Literal["interleaved"]] | None = Field(
        None, description="Keeps AUTO_INCREMENT keys apart by a step and an offset, which Hawser checks on each site."
    )
    keys_kept_apart: str | None = Field(
        None, min_length=1, description="A note on how sites avoid each other's keys. It does not replace `keys`."
    )
    max_field_size: Annotated[int, BeforeValidator(_field_size, json_schema_input_type=int | str)] = 1 << 20

    @field_validator("nodes", mode="before")
    @classmethod
    def _one_or_many(cls, nodes: object) -> object:
        if nodes == []:
            raise ValueError("is empty. Name a node, or leave the key out for every ship")
        return [nodes] if isinstance(nodes, str) else nodes

    @field_validator("key", mode="before")
    @classmethod
    def _one_column_or_many(cls, names: object) -> object:
        if names in ([], ""):
            raise ValueError("is empty. Name the columns of a unique index, or leave it out to use the primary key")
        return [names] if isinstance(names, str) else names

    @field_validator("sensitive", mode="before")
    @classmethod
    def _one_or_none(cls, names: object) -> object:
        return [names] if isinstance(names, str) else names or ()

    @model_validator(mode="after")
    def _filter_parses(self) -> Self:
        _ = self.row_filter
        return self

    @cached_property
    def row_filter(self) -> ConditionGroup:
        return parse_filter(self.filter or {})

    @property
    def ship_table(self) -> TableName:
        return TableName.parse(self.table.ship)

    @property
    def shore_table(self) -> TableName:
        return TableName.parse(self.table.shore)

    @cached_property
    def two_way(self) -> bool:
        return self.direction == "both"

    @property
    def source(self) -> End:
        """The end that sends, whose column names the filter uses. A two-way rule is written in the ship's names."""
        return "shore" if self.direction == "down" else "ship"

    @property
    def policy(self) -> ConflictPolicy:
        """The conflict policy. If the rule names none, a person decides."""
        return self.conflict or ConflictPolicy(strategy="manual")

    @property
    def merges(self) -> bool:
        """Whether a conflict is decided column by column without a person."""
        default = "none" if self.policy.strategy == "manual" else "columns"
        return self.two_way and (self.policy.merge or default) == "columns"

    def for_ship(self) -> Self:
        """Returns the rule without the keys that only the shore reads, so that an older client can still run it."""
        policy = self.conflict and self.conflict.model_copy(update=dict.fromkeys(MERGE_KEYS))
        return self.model_copy(update={"conflict": policy, "verify_every": None})

    def without_key_note(self) -> Self:
        """Returns the rule without `keys_kept_apart`. Only in a version of release 0.1.0 does that allow anything."""
        return self.model_copy(update={"keys_kept_apart": None})

    @property
    def time_column(self) -> str | None:
        """The name of the column that holds the business time, if there is one."""
        setting = self.expiry or self.dataset_window
        return self.business_time or (setting.column if setting else None)

    @property
    def window_column(self) -> ColumnRule | None:
        """The listed column of the dataset window, if there is one."""
        return self.listed(self.dataset_window.column) if self.dataset_window else None

    def sent_by(self, end: End) -> bool:
        """Returns whether this end sends changes under the rule."""
        return self.two_way or end == self.source

    def written_on(self, end: End) -> bool:
        """Returns whether this end applies changes under the rule."""
        return self.two_way or end != self.source

    def folded_on(self, end: End) -> Self:
        """Returns the rule with one end's table name in lower case, for a MySQL that has lower_case_table_names set."""
        table = self.table.model_copy(update={end: getattr(self.table, end).lower()})
        return self.model_copy(update={"table": table})

    def table_on(self, end: End) -> TableName:
        return self.ship_table if end == "ship" else self.shore_table

    def listed(self, name: str) -> ColumnRule | None:
        """Returns the entry under `columns` that has this name on the source, or else on the other end."""
        for end in (self.source, "ship", "shore"):
            for item in self.columns:
                if (item.name_on(end) or "").lower() == name.lower():
                    return item
        return None

    def key_column(self, name: str) -> ColumnRule | None:
        """Returns the entry under `columns` for a name under `key`. The key is the shore's, so its names come first."""
        return next((item for item in self.columns if item.target.lower() == name.lower()), None) or self.listed(name)

    def name_of_shore_column(self, name: str, end: End) -> str | None:
        """Returns one end's name for a column of the shore's table, or None if the rule gives it none there."""
        return next((item.name_on(end) for item in self.columns if item.target.lower() == name.lower()), None)

    @cached_property
    def followed_columns(self) -> tuple[ColumnRule, ...]:
        """The entries under `columns` that refer to the followed parent."""
        return tuple(filter(None, map(self.listed, self.follows.names))) if self.follows else ()

    def follows_key(self, columns: Iterable[str], end: End) -> bool:
        """Returns whether the columns of a foreign key, in one end's names, are those that the rule follows."""
        followed = {name.lower() for item in self.followed_columns if (name := item.name_on(end))}
        return followed == {name.lower() for name in columns}

    def reference_policy(self, columns: Iterable[str], end: End) -> ReferencePolicy | None:
        """Returns the policy that `references` states for a foreign key, given by its columns in one end's names."""
        stated = ((self.listed(name), policy) for name, policy in (self.references or {}).items())
        names = {name.lower() for name in columns}
        return next((policy for item, policy in stated if item and (item.name_on(end) or "").lower() in names), None)

    def only_refers_by(self, columns: Collection[str], end: End) -> bool:
        """Returns whether the rule says that a foreign key has no bearing on whose its row is.

        It does so with `id_only`, or by following another key.
        """
        follows_another = self.follows is not None and not self.follows_key(columns, end)
        return (self.reference_policy(columns, end) or ("id_only" if follows_another else None)) == "id_only"

    def filter_on(self, end: End) -> ConditionGroup:
        """Returns the filter for the rows that an end sends, in that end's column names.

        On the shore, each fixed value is a condition too, so that a ship gets only the rows that have its value.
        """
        if end == "ship":
            return self.row_filter

        def in_shore_names(tree: Filter) -> Filter:
            if isinstance(tree, ConditionGroup):
                return replace(tree, parts=tuple(map(in_shore_names, tree.parts)))
            item = self.listed(tree.column) if self.two_way else None
            return replace(tree, column=item.target) if item else tree

        return ConditionGroup("all", (*self.fixed_conditions(), *map(in_shore_names, self.row_filter.parts)))

    def fixed_conditions(self) -> list[Condition]:
        """Returns, for each fixed value, the condition that its shore column has that value."""
        return [
            Condition(item.target, "eq", (item.value,), ("columns", index, "value"))
            for index, item in enumerate(self.columns)
            if item.value is not None
        ]

    def as_written(self) -> dict[str, JsonValue]:
        """Returns the rule as a rule file would have it, in the shortest form that means the same."""

        def short(part: JsonValue) -> JsonValue:
            if isinstance(part, dict) and len(part) == 2 and part.get("ship") == part["shore"]:
                return part["shore"]
            return part

        written = self.model_dump(mode="json", exclude_defaults=True)
        return written | {"table": short(written["table"]), "columns": [short(item) for item in written["columns"]]}

    def covers(self, node: str) -> bool:
        """Returns whether the rule applies to a node."""
        return self.nodes is None or node in self.nodes

    @cached_property
    def node_references(self) -> dict[str, RulePath]:
        """The attribute names that the rule uses after `$node.`, each with one place where it does."""
        return {
            text.removeprefix(NODE_PREFIX): condition.path
            for condition in (*self.fixed_conditions(), *conditions(self.row_filter))
            for text in condition.literals
            if text.startswith(NODE_PREFIX)
        }


class RuleFile(_Part):
    """A file of rules, each of which says how one table is synced between the ships and the shore."""

    model_config = ConfigDict(title="Hawser rule file")

    format: Annotated[int, Field(ge=1, le=1, description="The version of this file's format.")] = 1
    rules: list[Rule] = Field(min_length=1, max_length=MAX_RULES)


def refers_to_node(tree: Filter) -> bool:
    """Returns whether a filter compares a column with a `$node.` reference."""
    return any(text.startswith(NODE_PREFIX) for condition in conditions(tree) for text in condition.literals)


def resolve(text: str, bindings: Mapping[str, str]) -> str:
    """Returns a rule's literal for one node, with a `$node.` reference replaced. A leading `$$` stands for `$`."""
    if text.startswith(NODE_PREFIX):
        return bindings[text.removeprefix(NODE_PREFIX)]
    return text[1:] if text.startswith("$$") else text

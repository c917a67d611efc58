"""A rule: the contract for one table. A stored version is this model as JSON."""

from collections.abc import Mapping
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
from hawser.core.rules.filters import Condition, Filter, Group, conditions, parse_filter

MAX_RULES = 1000
MAX_FIELD_BYTES = 8 << 20
NODE_PREFIX = "$node."

End = Literal["ship", "shore"]
MERGE_KEYS = ("merge", "additive", "absolute", "together")
Priority = Literal["high", "normal", "low"]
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


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, serialize_by_alias=True)

    @classmethod
    def expand(cls, short_form: str) -> object:
        return short_form

    @model_validator(mode="before")
    @classmethod
    def _read_keys(cls, source: object) -> object:
        if isinstance(source, str):
            return cls.expand(source)
        if not isinstance(source, dict):
            return source
        known = [field.alias or name for name, field in cls.model_fields.items()]
        folded: dict[str, object] = {}
        for written, item in source.items():
            key = written.lower()
            if key in folded:
                raise RuleSyntaxError((key,), f'has the key "{key}" twice. Keep one')
            if key not in known:
                advice = suggest(key, known, f"The keys here are {', '.join(known)}.")
                raise RuleSyntaxError((key,), f'has the unknown key "{written}". {advice}')
            folded[key] = item
        return folded


class ZoneChange(_Part):
    source: Zone = Field(alias="from")
    to: Zone


class DateFormat(_Part):
    """strftime patterns. `from` reads text as a date, and `to` writes a date as text."""

    source: str | None = Field(None, alias="from", max_length=100)
    to: str | None = Field(None, max_length=100)


class Transform(_Part):
    """Applied in this order: trim, case, map, date_format's `from`, timezone, date_format's `to`."""

    trim: bool = False
    case: AnyCase[Literal["upper", "lower"]] | None = None
    map: dict[str, Scalar] | None = None
    timezone: ZoneChange | None = None
    date_format: DateFormat | None = None


class ColumnRule(_Part):
    """A ship column and the shore column that stands for it, or a shore column and a fixed value."""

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
        return self.shore or ""

    def name_on(self, end: End) -> str | None:
        return self.ship if end == "ship" else self.shore


class Tables(_Part):
    ship: Annotated[str, AfterValidator(_table)]
    shore: Annotated[str, AfterValidator(_table)]

    @classmethod
    def expand(cls, short_form: str) -> object:
        return {"ship": _table(short_form), "shore": short_form}


class ConflictPolicy(_Part):
    strategy: AnyCase[Literal["shore_wins", "last_write_wins", "manual"]]
    column: str | None = Field(None, description="For last_write_wins: the listed column with the time of the write.")
    escalate_after: Period = Field("24h", description="When an open one is overdue.")
    merge: AnyCase[Literal["columns", "none"]] | None = Field(
        None, description="Default: columns under an automatic strategy, and none under manual."
    )
    additive: tuple[str, ...] | None = Field(None, description="Counters, in which both ends' differences count.")
    absolute: tuple[str, ...] | None = Field(None, description="Columns that are named like counters, and are none.")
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
    warn: Size | None = None
    hard: Size | None = None
    action: AnyCase[QuotaAction] = Field("block", description="At the hard limit.")

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if 0 in (self.warn, self.hard) or not (self.warn or self.hard):
            raise ValueError("needs a size above zero for warn, hard or both")
        if self.warn and self.hard and self.warn > self.hard:
            raise ValueError("has warn above hard")
        return self


class DatasetWindow(_Part):
    column: str = Field(description="A listed date column, indexed and of one type on both ends.")
    days: int | None = Field(None, ge=1, le=MAX_AGE_DAYS)
    length: Age | None = Field(None, description="Instead of days, such as 12h.")
    timezone: Zone = Field("UTC", description="Of the column's values. A TIMESTAMP is always in UTC.")
    boundary: AnyCase[Literal["inclusive", "exclusive"]] = Field("inclusive", description="Of its start.")
    future_skew: Age = Field("1d", description="How far ahead of now it reaches.")
    on_slide: AnyCase[Literal["keep", "delete"]] = Field("keep", description="For the target's rows outside it.")

    @model_validator(mode="after")
    def _has_length(self) -> Self:
        if (self.days is None) == (self.length is None) or self.seconds < 1:
            raise ValueError("needs either days or length, such as days: 30")
        return self

    @property
    def seconds(self) -> float:
        return parse_seconds(self.length or f"{self.days}d")


class ExpiryPolicy(_Part):
    column: str = Field(description="The listed date column that says how old a change is.")
    after: Age = Field(description="Such as 30d.")
    target: AnyCase[Literal["keep", "apply_deletes"]] = Field(description="Whether old deletes still arrive.")
    owner: str = Field(min_length=1, max_length=200, description="Who answers for the data.")
    timezone: Zone = "UTC"


def _or_text(model: type[BaseModel]) -> Any:
    return BeforeValidator(lambda value: value, json_schema_input_type=model | str)


class Rule(_Part):
    name: Name
    table: Annotated[Tables, _or_text(Tables)]
    direction: AnyCase[Literal["up", "down", "both"]]
    priority: AnyCase[Priority]
    columns: tuple[Annotated[ColumnRule, _or_text(ColumnRule)], ...] = Field(min_length=1, max_length=MAX_COLUMNS)
    nodes: tuple[Name, ...] | None = Field(None, description="Default: every ship, also those enrolled later.")
    filter: dict[str, JsonValue] | list[JsonValue] | None = Field(None, description="On the source's columns.")
    on_leave: AnyCase[Literal["delete", "keep"]] = Field("delete", description="For a row that leaves the filter.")
    conflict: Annotated[ConflictPolicy, _or_text(ConflictPolicy)] | None = None
    on_drift: AnyCase[Literal["conflict", "overwrite"]] = Field(
        "conflict", description="For a one-way change that meets a row that someone else changed."
    )
    allow_cascade: bool = Field(False, description="Consents to deletes that cascade into this two-way table.")
    initial_load: AnyCase[Literal["shore", "ship", "none"]] | None = None
    verify_every: AnyCase[Literal["never"]] | Period | None = Field(None, description="Default: 7d.")
    sensitive: tuple[str, ...] = Field((), description="The sensitive columns that it lists on purpose.")
    business_time: str | None = Field(None, description="The listed column that says when it happened.")
    transfer_window: TransferWindows = Field((), description="In the node's time zone.")
    bypass_window: bool = Field(False, description="Lets it travel outside its own and the node's windows.")
    quota: Quota | None = None
    coalesce: bool = Field(False, description="Merges unsent changes of one key.")
    audit: AnyCase[Literal["each_change", "none"]] = Field("none", description="each_change forbids coalescing.")
    dataset_window: DatasetWindow | None = None
    expiry: ExpiryPolicy | None = Field(None, description="Lets `hawser backlog expire` end old changes.")
    keys_kept_apart: str | None = Field(None, min_length=1, description="How sites avoid each other's keys.")
    max_field_size: Annotated[int, BeforeValidator(_field_size, json_schema_input_type=int | str)] = 1 << 20

    @field_validator("nodes", mode="before")
    @classmethod
    def _one_or_many(cls, nodes: object) -> object:
        if nodes == []:
            raise ValueError("is empty. Name a node, or leave the key out for every ship")
        return [nodes] if isinstance(nodes, str) else nodes

    @field_validator("sensitive", mode="before")
    @classmethod
    def _one_or_none(cls, names: object) -> object:
        return [names] if isinstance(names, str) else names or ()

    @model_validator(mode="after")
    def _filter_parses(self) -> Self:
        _ = self.row_filter
        return self

    @cached_property
    def row_filter(self) -> Group:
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
        """The end whose names the filter uses. A two-way rule is written in the ship's."""
        return "shore" if self.direction == "down" else "ship"

    @property
    def policy(self) -> ConflictPolicy:
        return self.conflict or ConflictPolicy(strategy="manual")

    @property
    def merges(self) -> bool:
        """Whether a conflict is decided column by column without a person."""
        default = "none" if self.policy.strategy == "manual" else "columns"
        return self.two_way and (self.policy.merge or default) == "columns"

    def for_ship(self) -> Self:
        """Leaves out the keys that only the shore reads, so that a client that does not know them can run the rule."""
        policy = self.conflict and self.conflict.model_copy(update=dict.fromkeys(MERGE_KEYS))
        return self.model_copy(update={"conflict": policy, "verify_every": None})

    @property
    def time_column(self) -> str | None:
        """That of the business time."""
        dated = self.expiry or self.dataset_window
        return self.business_time or (dated.column if dated else None)

    def sent_by(self, end: End) -> bool:
        return self.two_way or end == self.source

    def written_on(self, end: End) -> bool:
        return self.two_way or end != self.source

    def folded_on(self, end: End) -> Self:
        """For an end whose MySQL has lower_case_table_names set."""
        table = self.table.model_copy(update={end: getattr(self.table, end).lower()})
        return self.model_copy(update={"table": table})

    def table_on(self, end: End) -> TableName:
        return self.ship_table if end == "ship" else self.shore_table

    def listed(self, name: str) -> ColumnRule | None:
        """By the source's name for it, or else by the other end's."""
        ends: tuple[End, ...] = (self.source, "ship", "shore")
        found = (item for end in ends for item in self.columns if (item.name_on(end) or "").lower() == name.lower())
        return next(found, None)

    def filter_on(self, end: End) -> Group:
        """Which rows that end sends. On the shore, a fixed value is a condition too."""
        if end == "ship":
            return self.row_filter

        def renamed(node: Filter) -> Filter:
            if isinstance(node, Group):
                return replace(node, parts=tuple(map(renamed, node.parts)))
            item = self.listed(node.column) if self.two_way else None
            return replace(node, column=item.target) if item else node

        fixed = [
            Condition(item.target, "eq", (item.value,), ("columns", at, "value"))
            for at, item in enumerate(self.columns)
            if item.value is not None
        ]
        return Group("all", (*fixed, *map(renamed, self.row_filter.parts)))

    def as_written(self) -> dict[str, JsonValue]:
        """The shortest form that means the same."""

        def short(part: JsonValue) -> JsonValue:
            same = isinstance(part, dict) and len(part) == 2 and part.get("ship") == part["shore"]
            return part["shore"] if same and isinstance(part, dict) else part

        written = self.model_dump(mode="json", exclude_defaults=True)
        return written | {"table": short(written["table"]), "columns": [short(item) for item in written["columns"]]}

    def covers(self, node: str) -> bool:
        return self.nodes is None or node in self.nodes

    @cached_property
    def node_references(self) -> dict[str, RulePath]:
        """The names after `$node.` that the rule uses, each with a place where it does."""
        uses = [(item.value or "", ("columns", at, "value")) for at, item in enumerate(self.columns)]
        tested = [(text, test.path) for test in conditions(self.row_filter) for text in test.literals]
        return {text.removeprefix(NODE_PREFIX): path for text, path in (*uses, *tested) if text.startswith(NODE_PREFIX)}


class RuleFile(_Part):
    model_config = ConfigDict(title="Hawser rule file")

    format: Annotated[int, Field(ge=1, le=1, description="The version of this file's format.")] = 1
    rules: list[Rule] = Field(min_length=1, max_length=MAX_RULES)


def names_node(node: Filter) -> bool:
    return any(text.startswith(NODE_PREFIX) for condition in conditions(node) for text in condition.literals)


def resolve(text: str, bindings: Mapping[str, str]) -> str:
    """A literal of a rule, for one node. `$$` at the start stands for a plain `$`."""
    if text.startswith(NODE_PREFIX):
        return bindings[text.removeprefix(NODE_PREFIX)]
    return text[1:] if text.startswith("$$") else text

"""Turns a source column's value into its target column's value. NULL always stays NULL."""

import re
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from zoneinfo import ZoneInfo

from hawser.core.base.errors import RowFaultError
from hawser.core.rows.fit import misfit, only_outgrows, value_misfit
from hawser.core.rows.schema import UTF8_CHARSETS, Column, Kind
from hawser.core.rows.values import Value, parse_value
from hawser.core.rules.rules import DateFormat, End, Transform, ZoneChange

Convert = Callable[[Value], Value]
# Only directives that mean the same in every locale.
_DIRECTIVES = "YymdHMSfj%"
_LONGEST_MOMENT = datetime(2000, 12, 28, 23, 59, 59, 999999)


def converter(
    source: Column, target: Column, transform: Transform | None, target_end: End = "shore", may_have_grown: bool = False
) -> Convert | None:
    """None if values pass as they are. A ValueError says why the mapping is unsafe, and what to do.

    `may_have_grown` is for a version that already runs. Its source may have been widened since, and its target too.
    """
    chain = _Chain(source, target)
    if transform:
        chain.add(transform)
    chain.finish(target_end, may_have_grown)
    if not chain.steps:
        return None

    def convert(value: Value) -> Value:
        if value is not None:
            for step in chain.steps:
                value = step(value)
        return value

    return convert


def transformed(source: Column, transform: Transform) -> Column:
    """The type of what a transform gives, where the target's column is not known. A map gives its text."""
    longest = max(map(len, (transform.map or {}).values()), default=0)
    target = Column(source.name, "varchar", longest, charset="utf8mb4", charset_width=4)
    if transform.timezone and transform.timezone.to == "UTC":
        target = Column(source.name, "timestamp")
    chain = _Chain(source, target)
    chain.add(transform)
    return replace(chain.current, name=source.name)


def inverse(transform: Transform) -> Transform:
    """For the way down of a two-way rule. A ValueError says why there is none."""
    if transform.trim or transform.case:
        raise ValueError("trim and case cannot be undone")
    entries, zones, patterns = transform.map, transform.timezone, transform.date_format
    if entries and len(set(entries.values())) < len(entries):
        raise ValueError("its map gives one value for two")
    return Transform.model_construct(
        map=entries and {after: before for before, after in entries.items()},
        timezone=zones and ZoneChange.model_validate({"from": zones.to, "to": zones.source}),
        date_format=patterns and DateFormat.model_validate({"from": patterns.to, "to": patterns.source}),
    )


class _Chain:
    """Steps, and the type of what comes out of the last."""

    def __init__(self, source: Column, target: Column) -> None:
        self.source, self.target, self.current = source, target, source
        self.steps: list[Convert] = []

    def _fault(self, why: str) -> RowFaultError:
        return RowFaultError(f'column "{self.source.name}" holds {why}')

    def _need(self, what: str, *kinds: Kind) -> None:
        if self.current.kind not in kinds:
            raise ValueError(f"{what} does not apply to {self.current}. Remove that transform")

    def _on_text(self, change: Callable[[str], Value]) -> None:
        empty_label = 0 if self.target.kind is Kind.ENUM else ""

        def step(value: Value) -> Value:
            if value == 0:
                return empty_label
            if not isinstance(value, str):
                raise self._fault("something that has no exact form as Unicode text")
            return change(value)

        self.steps.append(step)

    def add(self, transform: Transform) -> None:
        if transform.trim or transform.case:
            self._need("trim or case", Kind.TEXT, Kind.ENUM)
        if transform.trim:
            self._change_text(str.strip)
            if self.current.type == "varchar":
                self.current = replace(self.current, type="char")
        if transform.case:
            self._change_text(str.upper if transform.case == "upper" else str.lower)
        if transform.map is not None:
            if transform.timezone or transform.date_format:
                raise ValueError("a map cannot be combined with timezone or date_format. Keep one")
            self._map(transform.map)
        if transform.timezone or transform.date_format:
            self._moments(transform.date_format or DateFormat(), transform.timezone)

    def _change_text(self, change: Callable[[str], str]) -> None:
        self._on_text(change)
        self.current = replace(self.current, labels=tuple(map(change, self.current.labels)))

    def _map(self, entries: dict[str, str]) -> None:
        self._need("a map", Kind.TEXT, Kind.ENUM, Kind.INTEGER, Kind.BIT)
        table: dict[Value, Value] = {}
        for before, after in entries.items():
            if why := value_misfit(after, self.target):
                raise ValueError(f'its map gives "{after}", which {why}. Change the map')
            try:
                table[parse_value(before, self.current)] = parse_value(after, self.target)
            except ValueError as error:
                raise ValueError(f'its map has "{before}", which {error}. Change the map') from None

        def step(value: Value) -> Value:
            if value not in table:
                raise self._fault("a value that its map does not list")
            return table[value]

        self.steps.append(step)
        self.current = self.target

    def _moments(self, patterns: DateFormat, zones: ZoneChange | None) -> None:
        for pattern in filter(None, (patterns.source, patterns.to)):
            if any(not letter or letter not in _DIRECTIVES for letter in re.findall("%(.?)", pattern)):
                raise ValueError(f'the date format "{pattern}" may use only %{" %".join(_DIRECTIVES)}')
        if patterns.source:
            if repeated := re.search(r"%(\w).*%\1", patterns.source.replace("%%", "")):
                raise ValueError(f'the date format "{patterns.source}" has %{repeated[1]} twice. Minutes are %M')
            self._need("date_format's `from`", Kind.TEXT)
            has_time = re.search("%[HMSf]", patterns.source)
            self.current = Column("", "datetime" if has_time else "date", scale=6 * ("%f" in patterns.source))
        self._need("date_format", Kind.DATE, Kind.DATETIME)
        if zones:
            self._need("timezone", Kind.DATETIME)
            for column, zone in ((self.current, zones.source), (self.target, zones.to)):
                if column.type == "timestamp" and zone != "UTC":
                    raise ValueError(f"a TIMESTAMP is always in UTC, not {zone}. Write UTC on that side")
            self.current = replace(self.current, type="timestamp" if self.target.type == "timestamp" else "datetime")
        date_only = self.current.kind is Kind.DATE
        if patterns.to:
            longest = len(_LONGEST_MOMENT.strftime(patterns.to))
            self.current = Column("", "char", longest, charset="ascii" if patterns.to.isascii() else "utf8mb3")

        def step(text: str) -> Value:
            try:
                moment = datetime.strptime(text, patterns.source) if patterns.source else datetime.fromisoformat(text)
                if zones:
                    moment = self._shift(moment, zones)
            except (ValueError, OverflowError):
                raise self._fault("something that its transform cannot read as a date") from None
            if patterns.to:
                # strftime pads %Y on some platforms only.
                pattern = re.sub("%.", lambda m: f"{moment.year:04}" if m[0] == "%Y" else m[0], patterns.to)
                return moment.strftime(pattern)
            return moment.date().isoformat() if date_only else moment.isoformat(" ")

        self._on_text(step)

    def _shift(self, moment: datetime, zones: ZoneChange) -> datetime:
        local = moment.replace(tzinfo=ZoneInfo(zones.source))
        if local.utcoffset() != local.replace(fold=1).utcoffset():
            raise self._fault(f"a time that daylight saving skips or repeats in {zones.source}")
        return local.astimezone(ZoneInfo(zones.to)).replace(tzinfo=None)

    def finish(self, target_end: End, may_have_grown: bool) -> None:
        why = misfit(self.current, self.target)
        if why and not (may_have_grown and only_outgrows(self.current, self.target)):
            raise ValueError(f"{self.current} {why}. Change the {target_end}'s column to match, or add a transform")
        kinds = self.current.kind, self.target.kind
        if kinds == (Kind.INTEGER, Kind.DECIMAL):
            self.steps.append(str)
        elif kinds == (Kind.DATE, Kind.DATETIME):
            self.steps.append(lambda day: f"{day!s} 00:00:00")
        elif self.target.kind is Kind.TEXT:
            charsets = {self.current.charset, self.target.charset}
            if self.current.kind is Kind.ENUM or (len(charsets) > 1 and not charsets <= UTF8_CHARSETS):
                self._on_text(str)

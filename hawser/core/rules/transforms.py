"""Builds the function that turns a source column's value into its target column's value. NULL always stays NULL."""

import re
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import partial
from zoneinfo import ZoneInfo

from hawser.core.base.errors import RowFaultError
from hawser.core.rows.fit import is_only_wider, misfit, value_misfit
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
    """Returns the conversion from `source` to `target`, or None if values pass as they are.

    A ValueError says why the mapping is unsafe, and what to do. The conversion raises RowFaultError for a value that it
    cannot take. Set `may_have_grown` for a version that already runs: its source may have been widened since it
    started, and its target too.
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


def transformed_column(source: Column, transform: Transform) -> Column:
    """Returns the type of a transform's results, for use where the target's column is not known. A map yields text."""
    longest = max(map(len, (transform.map or {}).values()), default=0)
    target = Column(source.name, "varchar", longest, charset="utf8mb4", charset_width=4)
    if transform.timezone and transform.timezone.to == "UTC":
        target = Column(source.name, "timestamp")
    chain = _Chain(source, target)
    chain.add(transform)
    return replace(chain.current, name=source.name)


def inverse(transform: Transform) -> Transform:
    """Returns the transform that undoes this one, for a two-way rule. A ValueError says why there is none."""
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
    """Builds a conversion step by step. `current` is the type of the values that come out of the last step so far."""

    def __init__(self, source: Column, target: Column) -> None:
        self.source, self.target, self.current = source, target, source
        self.steps: list[Convert] = []

    def _fault(self, why: str) -> RowFaultError:
        return RowFaultError(f'column "{self.source.name}" holds {why}')

    def _require_kind(self, what: str, *kinds: Kind) -> None:
        """Raises ValueError unless the values so far are of a kind that the named transform can take."""
        if self.current.kind not in kinds:
            raise ValueError(f"{what} does not apply to {self.current}. Remove that transform")

    def _add_text_step(self, change: Callable[[str], Value]) -> None:
        """Adds a step that works on text. It rejects a value that travels as bytes or as a label's number."""
        empty_label = 0 if self.target.kind is Kind.ENUM else ""

        def step(value: Value) -> Value:
            if value == 0:  # An ENUM's empty value, which MySQL stores for an invalid label.
                return empty_label
            if not isinstance(value, str):
                raise self._fault("something that has no exact form as Unicode text")
            return change(value)

        self.steps.append(step)

    def add(self, transform: Transform) -> None:
        """Adds the steps of a transform, in their fixed order."""
        if transform.trim or transform.case:
            self._require_kind("trim or case", Kind.TEXT, Kind.ENUM)
        if transform.trim:
            self._add_text_change(str.strip)
            if self.current.type == "varchar":
                # Trimmed text has no trailing spaces to lose, so it fits a CHAR.
                self.current = replace(self.current, type="char")
        if transform.case:
            self._add_text_change(str.upper if transform.case == "upper" else str.lower)
        if transform.map is not None:
            if transform.timezone or transform.date_format:
                raise ValueError("a map cannot be combined with timezone or date_format. Keep one")
            self._add_map(transform.map)
        if transform.timezone or transform.date_format:
            self._add_dates(transform.date_format or DateFormat(), transform.timezone)

    def _add_text_change(self, change: Callable[[str], str]) -> None:
        self._add_text_step(change)
        self.current = replace(self.current, labels=tuple(map(change, self.current.labels)))

    def _add_map(self, entries: dict[str, str]) -> None:
        self._require_kind("a map", Kind.TEXT, Kind.ENUM, Kind.INTEGER, Kind.BIT)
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

    def _add_dates(self, patterns: DateFormat, zones: ZoneChange | None) -> None:
        """Adds one step that reads a date, moves it to another time zone, and writes it."""
        _check_patterns(patterns)
        if patterns.source:
            self._require_kind("date_format's `from`", Kind.TEXT)
            has_time = re.search("%[HMSf]", patterns.source)
            self.current = Column("", "datetime" if has_time else "date", scale=6 if "%f" in patterns.source else 0)
        self._require_kind("date_format", Kind.DATE, Kind.DATETIME)
        if zones:
            self._check_zones(zones)
            self.current = replace(self.current, type="timestamp" if self.target.type == "timestamp" else "datetime")
        self._add_text_step(partial(self._convert_date, patterns, zones, self.current.kind is Kind.DATE))
        if patterns.to:
            longest = len(_LONGEST_MOMENT.strftime(patterns.to))
            self.current = Column("", "char", longest, charset="ascii" if patterns.to.isascii() else "utf8mb3")

    def _check_zones(self, zones: ZoneChange) -> None:
        self._require_kind("timezone", Kind.DATETIME)
        for column, zone in ((self.current, zones.source), (self.target, zones.to)):
            if column.type == "timestamp" and zone != "UTC":
                raise ValueError(f"a TIMESTAMP is always in UTC, not {zone}. Write UTC on that side")

    def _convert_date(self, patterns: DateFormat, zones: ZoneChange | None, date_only: bool, text: str) -> Value:
        try:
            moment = datetime.strptime(text, patterns.source) if patterns.source else datetime.fromisoformat(text)
            if zones:
                moment = self._shift(moment, zones)
        except (ValueError, OverflowError):
            raise self._fault("something that its transform cannot read as a date") from None
        if patterns.to:
            # strftime pads %Y on some platforms only.
            pattern = re.sub("%.", lambda match: f"{moment.year:04}" if match[0] == "%Y" else match[0], patterns.to)
            return moment.strftime(pattern)
        return moment.date().isoformat() if date_only else moment.isoformat(" ")

    def _shift(self, moment: datetime, zones: ZoneChange) -> datetime:
        """Converts a time between two zones. It rejects a time that daylight saving makes ambiguous or impossible."""
        local = moment.replace(tzinfo=ZoneInfo(zones.source))
        if local.utcoffset() != local.replace(fold=1).utcoffset():
            raise self._fault(f"a time that daylight saving skips or repeats in {zones.source}")
        return local.astimezone(ZoneInfo(zones.to)).replace(tzinfo=None)

    def finish(self, target_end: End, may_have_grown: bool) -> None:
        """Checks that the results fit the target's column, and adds a last step if their form must change for it."""
        why = misfit(self.current, self.target)
        if why and not (may_have_grown and is_only_wider(self.current, self.target)):
            raise ValueError(f"{self.current} {why}. Change the {target_end}'s column to match, or add a transform")
        kinds = self.current.kind, self.target.kind
        if kinds == (Kind.INTEGER, Kind.DECIMAL):
            self.steps.append(str)
        elif kinds == (Kind.DATE, Kind.DATETIME):
            self.steps.append(lambda day: f"{day!s} 00:00:00")
        elif self.target.kind is Kind.TEXT:
            charsets = {self.current.charset, self.target.charset}
            if self.current.kind is Kind.ENUM or (len(charsets) > 1 and not charsets <= UTF8_CHARSETS):
                # This changes no text. It only rejects the values that are not text, which the target would misread.
                self._add_text_step(str)


def _check_patterns(patterns: DateFormat) -> None:
    for pattern in filter(None, (patterns.source, patterns.to)):
        if any(not directive or directive not in _DIRECTIVES for directive in re.findall("%(.?)", pattern)):
            raise ValueError(f'the date format "{pattern}" may use only %{" %".join(_DIRECTIVES)}')
    if patterns.source and (repeated := re.search(r"%(\w).*%\1", patterns.source.replace("%%", ""))):
        raise ValueError(f'the date format "{patterns.source}" has %{repeated[1]} twice. Minutes are %M')

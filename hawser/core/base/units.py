"""Parses and formats sizes, rates and durations as people type and read them."""

import re
from collections.abc import Mapping

_SIZES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_SIZES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_DURATIONS = {"ms": 0.001, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}


def _amount(text: str, units: Mapping[str, float]) -> float | None:
    """Returns the number in `text` times its unit, or None unless the text is a number with one of these units."""
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
    return float(match[1]) * units[match[2]] if match and match[2] in units else None


def parse_size(text: str) -> int:
    """Returns the number of bytes in a size such as `512KiB`."""
    size_bytes = _amount(text, _SIZES)
    if size_bytes is None:
        raise ValueError(f'"{text}" is not a size such as 512KiB or 2MiB')
    return round(size_bytes)


def parse_rate(text: str) -> int | None:
    """Returns the bytes per second of a rate such as `128KiB/s`, or None for `off`."""
    if text.strip().lower() == "off":
        return None
    size, slash, per = text.rpartition("/")
    size_bytes = _amount(size, _SIZES)
    if re.search(r"[kKmMgG]b\s*$", size):
        raise ValueError(f'"{text}" could mean bits or bytes. Give bytes, such as 128KiB/s')
    if not slash or per.strip().lower() != "s" or size_bytes is None or size_bytes < 1:
        raise ValueError(f'"{text}" is not a rate in bytes such as 128KiB/s, nor "off"')
    return round(size_bytes)


def parse_seconds(text: str) -> float:
    """Returns the number of seconds in a duration such as `30min`. Only 0 may be written without a unit."""
    if _amount(text, {"": 1}) == 0:
        return 0.0
    seconds = _amount(text, _DURATIONS)
    if seconds is None:
        raise ValueError(f'"{text}" is not a duration such as 600ms, 2s, 30min, 4h or 2d')
    return seconds


def format_size(size_bytes: float) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if size_bytes >= _SIZES[unit.lower()]:
            return f"{size_bytes / _SIZES[unit.lower()]:.1f}".removesuffix(".0") + f" {unit}"
    return f"{size_bytes:.0f} B"


def format_duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def format_wait(seconds: float) -> str:
    """Formats a duration, and keeps the minutes if it is between 2 and 48 hours: `3 h 12 min`."""
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if 2 <= hours < 48 else format_duration(seconds)


def plural(number: int, noun: str) -> str:
    """Returns a number with its noun, such as `1 change` or `1,200 changes`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

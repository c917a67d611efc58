"""Sizes, rates and durations as people type and read them."""

import re

_SIZES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_SIZES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40}
_DURATIONS = {"ms": 0.001, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}


def _split(text: str) -> tuple[float, str]:
    match = re.fullmatch(r"\s*(\d{1,15}(?:\.\d+)?)\s*([a-z]*)\s*", text.lower())
    return (float(match[1]), match[2]) if match else (0, "?")


def parse_size(text: str) -> int:
    number, unit = _split(text)
    if unit not in _SIZES:
        raise ValueError(f'"{text}" is not a size such as 512KiB or 2MiB')
    return round(number * _SIZES[unit])


def parse_rate(text: str) -> int | None:
    """Bytes a second, or None for `off`."""
    if text.strip().lower() == "off":
        return None
    size, slash, per = text.rpartition("/")
    number, unit = _split(size)
    if re.search(r"[kKmMgG]b\s*$", size):
        raise ValueError(f'"{text}" could mean bits or bytes. Give bytes, such as 128KiB/s')
    if not slash or per.strip().lower() != "s" or unit not in _SIZES or number * _SIZES[unit] < 1:
        raise ValueError(f'"{text}" is not a rate in bytes such as 128KiB/s, nor "off"')
    return round(number * _SIZES[unit])


def parse_seconds(text: str) -> float:
    number, unit = _split(text)
    if unit not in _DURATIONS and (number, unit) != (0, ""):
        raise ValueError(f'"{text}" is not a duration such as 600ms, 2s, 30min, 4h or 2d')
    return number * _DURATIONS.get(unit, 0)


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
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if 2 <= hours < 48 else format_duration(seconds)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"

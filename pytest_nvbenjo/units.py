"""Parses and formats quantities with units."""

import math
import re

_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0}
_BYTES = {"b": 1.0} | {
    f"{prefix}{infix}b": float(base**power)
    for power, prefix in enumerate("kmgt", 1)
    for infix, base in (("", 1000), ("i", 1024))
}
_QUANTITY = re.compile(r"\+?((?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?)\s*(.*)", re.IGNORECASE | re.DOTALL)


def _parse_quantity(value: object, units: dict[str, float], example: str) -> float:
    match = _QUANTITY.fullmatch(str(value).strip())
    if match is None or not math.isfinite(number := float(match[1])):
        raise ValueError(f'expected a quantity such as "{example}"')
    unit = match[2].lower()
    if unit in units:
        return number * units[unit]
    if unit:
        raise ValueError(f'unknown unit {match[2]!r}; expected a quantity such as "{example}"')
    if number == 0:
        return 0.0
    raise ValueError(f'the number needs a unit, as in "{example}"')


def parse_latency(value: object) -> float:
    return _parse_quantity(value, _SECONDS, "20ms")


def parse_duration(value: object) -> float:
    """Like a latency, but a bare number is seconds, as everywhere in Python."""
    return _parse_quantity(value, _SECONDS | {"": 1.0}, "2s")


def parse_bytes(value: object) -> float:
    return _parse_quantity(value, _BYTES, "200MiB")


def parse_fraction(value: object) -> float:
    return _parse_quantity(value, {"%": 0.01}, "5%")


def parse_rate(value: object) -> float:
    return _parse_quantity(value, {"": 1.0, "/s": 1.0, "/min": 1 / 60}, "100/s")


def format_number(value: float) -> str:
    """Three significant digits, never an exponent."""
    digits = 2 if abs(value) < 9.995 else 1 if abs(value) < 99.95 else 0
    return f"{value:.{digits}f}"


def format_seconds(seconds: float) -> str:
    for unit in ("s", "ms"):
        if abs(seconds) >= _SECONDS[unit]:
            return f"{format_number(seconds / _SECONDS[unit])} {unit}"
    return f"{format_number(seconds * 1e6)} us"


def format_bytes(count: float) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if abs(count) >= _BYTES[unit.lower()]:
            return f"{count / _BYTES[unit.lower()]:.1f} {unit}"
    return f"{count:.0f} B"


def format_change(fraction: float) -> str:
    if fraction >= 9.995:
        return f"{fraction + 1:.0f}x" if fraction < 999 else "over 1000x"
    return f"{fraction:+.1%}" if abs(fraction) < 0.0995 else f"{fraction:+.0%}"


def format_fraction(fraction: float) -> str:
    return f"{fraction * 100:.4g}%"

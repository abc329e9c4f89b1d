"""One line of `what changed`, and the formatting of a list of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

_MAX_LINE_COUNT = 6
_MIN_FRACTION = 0.02
"""A smaller part of the change is not listed."""


class Cause(NamedTuple):
    amount: float
    """Seconds, or bytes."""
    text: str
    source: str = ""
    allocated_bytes: float = 0.0
    """For a cause in seconds, how much more its operators allocate."""


def format_causes(causes: Sequence[Cause], total: float | None, format_amount: Callable[[float], str]) -> list[str]:
    """Return lines whose amounts add up to `total`, if that is known. The largest in its direction is first."""
    sign = -1 if (total or 0) < 0 else 1
    explained = sum(cause.amount for cause in causes)
    if total and explained / total > 1:  # Each cause is an estimate, and the total is the better one.
        causes = [cause._replace(amount=cause.amount * total / explained) for cause in causes]
    threshold = _MIN_FRACTION * max((abs(cause.amount) for cause in causes), default=0.0)
    largest = sorted(causes, key=lambda cause: -abs(cause.amount))[:_MAX_LINE_COUNT]
    listed = sorted((each for each in largest if abs(each.amount) >= threshold), key=lambda each: -sign * each.amount)
    remainder = (total or explained) - sum(cause.amount for cause in listed)
    if listed and abs(remainder) > threshold / 4:
        listed.append(Cause(remainder, "everything else"))
    amounts = [f"{'-' if cause.amount < 0 else '+'}{format_amount(abs(cause.amount))}" for cause in listed]
    width = max(map(len, amounts), default=0)
    return [
        f"{amount:<{width}}  {cause.text}" + f"  ({cause.source})" * bool(cause.source)
        for amount, cause in zip(amounts, listed, strict=True)
    ]

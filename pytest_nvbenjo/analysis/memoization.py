"""Recognises a model that caches its result, so that calls on one repeated input measure only the cache."""

from ..results import Finding
from ..units import format_seconds
from .verdict import Judgement

_LOOKUP_SECONDS = 20e-6
_MIN_FIRST_CALL_SECONDS = 1e-3
_MAX_PLAUSIBLE_SPEED_UP = 100
_SUSPICIOUS_SPEED_UP = 5


def check_memoization(judgement: Judgement, first_call: float, call: float, repeats_output: bool) -> Judgement:
    """`repeats_output`: two calls return the same object. A slow first call alone may be lazy loading."""
    is_lookup = repeats_output and call < _LOOKUP_SECONDS and first_call > max(_MIN_FIRST_CALL_SECONDS, 100 * call)
    findings = judgement.findings
    improvement = next((each for each in findings if (each.verdict, each.kind) == ("improved", "latency")), None)
    speed_up = 1 / max(1e-9, 1 + judgement.comparison.latency_change) if improvement and judgement.comparison else 1
    has_slow_first_call = speed_up > _SUSPICIOUS_SPEED_UP and repeats_output and first_call > speed_up * call / 2
    if not (is_lookup or has_slow_first_call or speed_up > _MAX_PLAUSIBLE_SPEED_UP):
        return judgement
    text = (
        f"latency is inconclusive: the first call took {format_seconds(first_call)} and later ones take "
        f"{format_seconds(call)}, so they may only read a cached result. Pass shape= for inputs that vary, or clear "
        "the cache in the call. To time cache hits, call the model once beforehand and save again"
    )
    others = [finding for finding in findings if finding is not improvement]
    return judgement._replace(findings=[Finding("inconclusive", text, "unbounded"), *others])

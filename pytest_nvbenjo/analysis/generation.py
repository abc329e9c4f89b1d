"""The budgets of `generate`, and the verdict on its time per token."""

import math

from ..options import Options
from ..results import Comparison, Finding, Generation, Result
from ..units import format_change, format_fraction, format_seconds
from .noise_model import CRITICAL_VALUES, Z_INTERVAL


def check_token_budgets(generation: Generation | None, options: Options, is_contended: bool) -> list[Finding]:
    findings = []
    for name in ("time_to_first_token", "time_per_token"):
        limit, seconds = getattr(options, f"max_{name}"), generation and getattr(generation, name)
        if limit is None:
            continue
        if not seconds:
            findings.append(Finding("inconclusive", f"max_{name} was not checked: it needs at least 2 tokens"))
        elif seconds > limit:
            text = (
                f"over budget: {name.replace('_', ' ')} {format_seconds(seconds)}, max_{name} {format_seconds(limit)}"
            )
            advice = ", but the model had to wait for cores. Run it on a quieter machine"
            findings.append(
                Finding("inconclusive", text + advice) if is_contended else Finding("regressed", text, "budget")
            )
    return findings


def _estimate_added_seconds(comparison: Comparison, seconds: float) -> tuple[float, float]:
    """Return the added time and its standard error. Equal traces add none, whatever their stored ratio reads."""
    if comparison.is_work_changed is False:
        return 0.0, 0.0
    low, change, high = (
        seconds - seconds / max(1 + each, 1e-9)
        for each in sorted((*comparison.latency_interval, comparison.latency_change))
    )
    return change, (high - low) / (2 * Z_INTERVAL)


def judge_time_per_token(whole: Result, first_token: Result) -> list[Finding]:
    """Decoding is the whole call less its first token, so a long prefill cannot hide a slower step."""
    generation = whole.generation
    if not (whole.comparison and first_token.comparison and whole.latency and generation and generation.time_per_token):
        return []
    added, error = _estimate_added_seconds(whole.comparison, whole.latency.median)
    added_first, first_error = _estimate_added_seconds(first_token.comparison, generation.time_to_first_token)
    step_count, tolerance = generation.tokens - 1, whole.comparison.latency_tolerance
    change, now = (added - added_first) / step_count, generation.time_per_token
    limit = CRITICAL_VALUES["differential"] * math.hypot(error, first_error) / step_count
    if not (limit < change < now and change > tolerance * (now - change)):
        return []
    figures = f"{format_change(change / (now - change))} (tolerance {format_fraction(tolerance)})"
    times = f"{format_seconds(now - change)} -> {format_seconds(now)} on this machine"
    return [Finding("regressed", f"time per token regressed: {figures}, {times}", "latency")]

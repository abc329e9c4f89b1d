"""Findings about peak memory, weights, retained memory and leaks."""

from msgspec import structs

from ..measure.memory import NOISE_BYTES
from ..options import Options
from ..results import Finding, Memory, Verdict
from ..units import format_bytes, format_change, format_fraction

_MIN_PEAK_CHANGE_BYTES = 64 << 10
"""A smaller difference is the interpreter's own."""
_UNTRANSLATED_TOLERANCE, _UNTRANSLATED_MIN_BYTES = 0.25, 1 << 20
"""Kernels for another instruction set, or for more threads, need other scratch buffers."""


def translate_peak(stored: Memory, stored_twin_peak: int, twin_peak: int) -> Memory:
    """Return what the baseline's model would need here: its kernels' scratch buffers change as its twin's do."""
    if stored.peak is None:
        return stored
    return structs.replace(stored, peak=max(0, stored.peak + twin_peak - stored_twin_peak))


def choose_nearest(expected: Memory, first: Memory, second: Memory) -> Memory:
    """A change counts only if both passes show it."""

    def choose_figure(name: str) -> int | None:
        old, values = getattr(expected, name), [getattr(memory, name) for memory in (first, second)]
        chosen: int | None = values[0] if old is None or None in values else min(values, key=lambda new: abs(new - old))
        return chosen

    names = "peak", "growth_per_call", "repeated_growth", "cyclic_garbage"
    return structs.replace(first, **{name: choose_figure(name) for name in names})


def is_retention_changed(old: Memory, new: Memory, tolerance: float) -> bool:
    """A change of the weights alone has a finding of its own."""
    if old.retained is None or new.retained is None:
        return False
    change, weights_change = new.retained - old.retained, (new.weights or 0) - (old.weights or 0)
    return min(abs(change), abs(change - weights_change)) > max(_MIN_PEAK_CHANGE_BYTES, tolerance * old.retained)


def compare_growth(old: Memory, new: Memory) -> list[Finding]:
    """A cache that grows on new inputs in the baseline must not hide a leak, so repeated inputs are compared too."""
    pairs = [(getattr(old, name), getattr(new, name)) for name in ("growth_per_call", "repeated_growth")]
    pairs = [pair for pair in pairs if None not in pair]
    for before, now in (pair for pair in pairs if pair[1] > 1.5 * pair[0] + NOISE_BYTES):
        text = f"memory leaks: each call keeps {format_bytes(now)} (baseline {format_bytes(before)})"
        return [Finding("regressed", text, "memory", "growth_per_call")]
    for before, now in (pair for pair in pairs if pair[0] > 1.5 * pair[1] + 2 * NOISE_BYTES):
        return [
            Finding("improved", f"growth per call improved: {format_bytes(before)} -> {format_bytes(now)}", "memory")
        ]
    return []


def _compare_garbage(old: Memory, new: Memory) -> list[Finding]:
    before, now = old.cyclic_garbage, new.cyclic_garbage
    if before is None or now is None or now <= 1.5 * before + _MIN_PEAK_CHANGE_BYTES:
        return []
    text = (
        f"memory regressed: each call leaves {format_bytes(now)} in reference cycles until the garbage collector "
        f"runs (baseline {format_bytes(before)})"
    )
    return [Finding("regressed", text, "memory", "cyclic_garbage")]


def compare_memory(old: Memory, new: Memory, options: Options, is_peak_comparable: bool = True) -> list[Finding]:
    findings = []
    peak_tolerance, min_peak_change = options.memory_tolerance, _MIN_PEAK_CHANGE_BYTES
    if not is_peak_comparable:
        peak_tolerance, min_peak_change = max(peak_tolerance, _UNTRANSLATED_TOLERANCE), _UNTRANSLATED_MIN_BYTES
    for metric, name, tolerance, min_change in (
        ("peak", "peak memory", peak_tolerance, min_peak_change),
        ("weights", "weights", options.memory_tolerance, 0),
        *[("retained", "retained memory", options.memory_tolerance, 0)]
        * is_retention_changed(old, new, options.memory_tolerance),
    ):
        before, now = getattr(old, metric), getattr(new, metric)
        if before is None or now is None or abs(now - before) <= max(min_change, tolerance * before):
            continue
        verdict: Verdict = "regressed" if now > before else "improved"
        change = f"{format_change(now / before - 1)}, " if before else ""
        figures = f"{format_bytes(before)} -> {format_bytes(now)} ({change}tolerance {format_fraction(tolerance)})"
        findings.append(Finding(verdict, f"{name} {verdict}: {figures}", "memory", metric))
    findings += compare_growth(old, new) + _compare_garbage(old, new)
    if old == Memory() and new != Memory():
        text = "memory was not compared: the baseline was saved with measure_memory=False"
        findings.append(Finding("new", text, "memory"))
    elif options.measure_memory and (old.peak is None) != (new.peak is None):
        reason = "the baseline has none" if old.peak is None else "it cannot be measured in this run"
        text = f"peak memory was not compared: {reason}"
        findings.append(Finding("inconclusive", text, "memory", remedy="save" if old.peak is None else ""))
    return findings

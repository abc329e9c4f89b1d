"""Connects an entry to the one that it replaces: after a change of the work, or after a rename of its test."""

from collections.abc import Callable, Hashable, Sequence

from msgspec import structs

from ..baselines.entry import AcceptedChange, Entry, Trace
from ..results import Comparison
from .summary import round_figure
from .verdict import Judgement

_MIN_SIMILARITY = 0.6
"""Repeated or padded work keeps two of each operator's three features. Another model with such operators keeps one."""


def _get_measured_change(comparison: Comparison) -> float | None:
    """A stored ratio's noise must not accumulate in the history, so it counts only where it is clear."""
    low, high = comparison.latency_interval
    is_direct = comparison.method in ("differential", "revision")
    is_clear = (low > 0 or high < 0) and abs(comparison.latency_change) > comparison.latency_tolerance
    if is_direct or is_clear:
        return round_figure(comparison.latency_change, 3)
    return None if comparison.is_work_changed else 0.0


def link_entry(old: Entry, new: Entry, judgement: Judgement, cause: str) -> Entry:
    """Return `new` with its measured change against `old`."""
    if (comparison := judgement.comparison) is None:
        return new
    is_unknown = any(each.verdict == "inconclusive" and each.kind != "memory" for each in judgement.findings)
    change = None if is_unknown else _get_measured_change(comparison)
    low, high = (round_figure(bound, 3) for bound in comparison.latency_interval)
    return structs.replace(
        new,
        change=AcceptedChange(latency_change=change, latency_interval=(low, high), cause=" ".join(cause.split())),
        first_entry=old.lineage,
        latency_factor=round_figure(min(max(old.latency_factor * (1 + (change or 0)), 1e-9), 1e9)),
    )


def _list_features(trace: Trace) -> set[Hashable]:
    lines = trace.python.lines[1:] if trace.python else []
    features: set[Hashable] = {line.digest for line in lines}
    features |= {line.function for line in lines if line.function.isidentifier()}
    for operator in (each for each in trace.profile if each.count):
        mean_bytes = round(operator.bytes_read / operator.count)
        features |= {operator.name, (operator.name, "count", operator.count), (operator.name, "bytes", mean_bytes)}
    return features


def _compute_similarity(old: Trace, new: Trace) -> float:
    """Return the part of the old work's features that today's still has."""
    if not (features := _list_features(old)):
        return float(old.fingerprint == new.fingerprint and not _list_features(new))
    return len(features & _list_features(new)) / len(features)


def get_short_name(id: str) -> str:
    """Return an id without its file and classes."""
    path, bracket, parameters = id.partition("[")
    parts = path.split("::")[1:]
    first = next((index for index, part in enumerate(parts) if not part[:1].isupper()), 0)
    return "::".join(parts[first:]) + bracket + parameters


def _get_suffix(trace: Trace) -> tuple[str, str]:
    """Return the test's parameters and the call's name."""
    return trace.test.partition("[")[2], trace.id.removeprefix(trace.test)


def find_former_id(orphans: Sequence[Entry], trace: Trace) -> str | None:
    """Return the id of the one orphan that is this test under another name; `None` if there are none or several."""
    similarities = [
        (entry, _compute_similarity(entry, trace))
        for entry in orphans
        if (entry.hardware.device, entry.declared) == (trace.hardware.device, trace.declared)
    ]
    criteria: list[Callable[[Entry, float], bool]] = [
        lambda entry, similarity: get_short_name(entry.id) == get_short_name(trace.id) and similarity > 0,
        lambda entry, similarity: _get_suffix(entry) == _get_suffix(trace) and similarity >= _MIN_SIMILARITY,
        lambda entry, similarity: entry.fingerprint == trace.fingerprint and similarity == 1,
    ]
    # Each criterion narrows the candidates of the earlier ones, unless it would leave none.
    matches: set[str] = set()
    for is_match in criteria:
        ids = {entry.id for entry, similarity in similarities if is_match(entry, similarity)}
        matches = (matches & ids or matches) if matches else ids
    return matches.pop() if len(matches) == 1 else None

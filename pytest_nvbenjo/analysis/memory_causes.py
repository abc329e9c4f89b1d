"""The source lines that allocate or keep the bytes of a memory regression."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..baselines.entry import Entry
from ..results import Finding
from ..units import format_bytes
from .causes import Cause, format_causes
from .diff_python import get_comparable_code, match_lines
from .python_causes import describe_line

_MIN_FRACTION = 0.05


@dataclass(frozen=True)
class MemoryDetails:
    """What only the running model can tell. All amounts are bytes for one call."""

    holder_sources: Mapping[str, str] = field(default_factory=dict)
    growing_holders: Mapping[str, int] = field(default_factory=dict)
    leaked_by_source: Mapping[str, int] = field(default_factory=dict)
    garbage_by_source: Mapping[str, int] = field(default_factory=dict)


def _subtract_sizes(new: Mapping[str, int], old: Mapping[str, int], total: int) -> dict[str, int]:
    changes = Counter(new)
    changes.subtract(old)
    return {name: size for name, size in changes.items() if size / total > _MIN_FRACTION}


def _find_peak_causes(old: Entry, new: Entry, operator_causes: Sequence[Cause], total: int) -> list[Cause]:
    by_bytes = [
        each._replace(amount=each.allocated_bytes) for each in operator_causes if each.allocated_bytes / total > 0
    ]
    if (codes := get_comparable_code(old, new)) is None:
        return by_bytes
    before, after = (code.lines for code in codes)
    sources = {before[old_index].source: after[index].source for index, old_index in match_lines(before, after).items()}
    expected = {sources.get(source, ""): size for source, size in old.memory_sites.peak.items()}
    texts = {line.source: f"allocated in {describe_line(line)}" for line in after}
    texts |= {cause.source: cause.text for cause in sorted(by_bytes, key=lambda cause: abs(cause.amount))}
    changes = _subtract_sizes(new.memory_sites.peak, expected, total)
    return [
        Cause(size, texts[source], source) for source, size in changes.items() if source and source in texts
    ] or by_bytes


def explain_memory(
    old: Entry, new: Entry, findings: Sequence[Finding], operator_causes: Sequence[Cause], details: MemoryDetails
) -> list[str]:
    metrics, lines = {finding.metric for finding in findings}, []
    functions = {line.source: describe_line(line) for line in (new.python.lines if new.python else ())}

    def compute_change(name: str) -> int:
        return (getattr(new.memory, name) or 0) - (getattr(old.memory, name) or 0)

    def describe_survivors(sizes: Mapping[str, int], text: str, total: int) -> list[str]:
        causes = [Cause(size, f"{text} {functions.get(source, 'the model')}", source) for source, size in sizes.items()]
        return format_causes([cause for cause in causes if cause.amount > _MIN_FRACTION * total], None, format_bytes)

    if "peak" in metrics and (total := compute_change("peak")):
        lines += format_causes(_find_peak_causes(old, new, operator_causes, total), total, format_bytes)
    if "growth_per_call" in metrics:
        for holder in sorted(details.growing_holders, key=lambda name: -details.growing_holders[name])[:2]:
            source = details.holder_sources.get(holder)
            lines.append(f"{holder} grows in every call" + f"  ({source})" * bool(source))
        lines += describe_survivors(
            details.leaked_by_source, "kept by each call, allocated in", compute_change("growth_per_call")
        )
    if "cyclic_garbage" in metrics:
        lines += describe_survivors(
            details.garbage_by_source, "in a reference cycle, allocated in", compute_change("cyclic_garbage")
        )
    if metrics & {"retained", "weights"} and (total := compute_change("retained")):
        changes = _subtract_sizes(new.memory_sites.retained, old.memory_sites.retained, total)
        causes = [
            Cause(size, f"held by {name}", details.holder_sources.get(name, "")) for name, size in changes.items()
        ]
        lines += format_causes(causes, total, format_bytes)
    return lines

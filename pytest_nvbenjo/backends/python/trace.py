"""Builds the stored description of a model's Python code from counts and samples."""

import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from msgspec import structs

from ...baselines.entry import MEASURED_EXECUTION_COUNT, CodeLine, PythonCode
from .bytecode import describe_code, hash_value, sum_operations
from .counter import ROOT, CallCounts, LineCounts, LineKey
from .locations import format_source
from .sampler import Sample

_BATCH_COUNT = 8
_MAX_DATA_SPREAD = 0.02
_MAX_INTERPRETED_SECONDS = 2e-6
"""A line that takes less for each execution spends it in the interpreter."""
_HOOK_TIME_MARGIN = 2.0
_DOMINANT_FRACTION = 0.9
_MIN_STAGE_FRACTION = 0.01
_MAX_STAGE_COUNT = 6


@dataclass(frozen=True)
class PythonTrace:
    counts: Sequence[CallCounts] = ()
    """One for each pass through the examples; none if the code cannot be monitored."""
    runtime_sources: Collection[str] = ()
    """The lines that dispatch operators."""
    samples: Sequence[Sample] = ()
    lines: dict[LineKey, CodeLine] = field(default_factory=dict)
    batch_fractions: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    """Each line's part of the call: a row for each period of sampling, and a column for each of `lines`."""

    @property
    def code(self) -> PythonCode | None:
        if not self.counts:
            return None
        first = self.counts[0]
        modules = (sys.modules.get(name) for name in sorted(first.library_modules - sys.stdlib_module_names))
        return PythonCode(
            call_count=round(first.call_count / first.lines[ROOT].count, 3),
            lines=list(self.lines.values()),
            libraries={each.__name__: str(vars(each).get("__version__", "")) for each in modules if each},
            is_random=any(_get_counts(each) != _get_counts(first) for each in self.counts),
        )


def _get_counts(counts: CallCounts) -> dict[LineKey, int]:
    return {key: line.count for key, line in counts.lines.items()}


def _extrapolate_measure(line: LineCounts, measure: float) -> float:
    return measure * max(1.0, line.count / MEASURED_EXECUTION_COUNT)


def _compute_spread(values: Sequence[float]) -> float:
    return (max(values) - min(values)) / (statistics.fmean(values) or 1)


def _build_lines(passes: Sequence[CallCounts], runtime_sources: Collection[str]) -> dict[LineKey, CodeLine]:
    """A line that some pass did not execute is left out, and so is a measure of data that varies."""
    first, lines = passes[0], {}
    call_count = first.lines[ROOT].count
    codes = {key[0]: line.code for key, line in first.lines.items() if line.code}
    descriptions = {key: describe_code(code) for key, code in codes.items()}

    def summarize_data(values: Sequence[float]) -> int:
        return round(min(values) / call_count) * (_compute_spread(values) <= _MAX_DATA_SPREAD)

    for key, line in first.lines.items():
        repeats = [each.lines[key] for each in passes if key in each.lines]
        if len(repeats) < len(passes):
            continue
        function_digest, operations = descriptions.get(key[0], ("", {0: []}))
        callees = sorted(line.callees - {""})
        source = format_source(line.code.co_filename, key[1]) if line.code else ""
        allocated = [_extrapolate_measure(each, each.allocated_bytes) for each in repeats]
        lines[key] = CodeLine(
            source=source,
            function=line.code.co_qualname.rpartition("<locals>.")[2] if line.code else "",
            function_digest=function_digest,
            digest=hash_value((operations[key[1]], callees)) if line.code else "",
            callees=" ".join(callees),
            operation_count=len(operations[key[1]]),
            operation_sum=sum_operations(operations[key[1]]),
            count=round(statistics.fmean(each.count for each in repeats) / call_count, 3),
            count_spread=round(_compute_spread([each.count for each in repeats]), 3),
            library_call_count=summarize_data([each.library_call_count for each in repeats]),
            # tracemalloc has one counter for all threads.
            allocated_bytes=0 if first.has_threads else summarize_data(allocated),
            operand_size=summarize_data([_extrapolate_measure(each, each.operand_size) for each in repeats]),
            dtypes=" ".join(sorted(first.dtypes.get(key[0], ()))),
            is_runtime=source in runtime_sources,
        )
    return lines


def add_counts(trace: PythonTrace, counts: Sequence[CallCounts]) -> PythonTrace:
    passes = [*trace.counts, *counts]
    return replace(trace, counts=passes, lines=_build_lines(passes, trace.runtime_sources) if passes else {})


def add_samples(trace: PythonTrace, samples: Sequence[Sample], call_seconds: float) -> PythonTrace:
    """Give each line its part of the call."""
    samples, columns = [*trace.samples, *samples], {key: index for index, key in enumerate(trace.lines)}
    if sum(weight for _, weight in samples) <= 0:
        return trace
    seconds, totals = np.zeros((_BATCH_COUNT, len(columns))), np.zeros((_BATCH_COUNT, 1))
    runtime_seconds, functions = np.zeros(len(columns)), defaultdict[LineKey, Counter[str]](Counter)
    for index, (stack, weight) in enumerate(samples):
        key, batch = next(key for key in stack.lines if key in columns), index * _BATCH_COUNT // len(samples)
        totals[batch] += weight
        seconds[batch, columns[key]] += weight
        runtime_seconds[columns[key]] += weight * stack.is_runtime
        functions[key][stack.library_function] += 1
    is_runtime = runtime_seconds > seconds.sum(axis=0) / 2
    is_runtime |= [line.is_runtime for line in trace.lines.values()]
    fractions = _correct_attribution(trace, seconds / totals.mean(), call_seconds)
    means = np.clip(fractions.mean(axis=0), 0, 1)
    lines = {
        key: structs.replace(
            line,
            fraction=float(f"{means[columns[key]]:.3g}"),
            is_runtime=bool(is_runtime[columns[key]]),
            library_function=max(functions[key], key=functions[key].__getitem__, default=""),
        )
        for key, line in trace.lines.items()
    }
    # Each period's deviation from the mean, at its own length: a ratio estimator's residuals.
    return replace(
        trace, samples=samples, lines=lines, batch_fractions=means + fractions - means * totals / totals.mean()
    )


def _correct_attribution(trace: PythonTrace, fractions: np.ndarray, call_seconds: float) -> np.ndarray:
    """A thread yields the GIL only at calls and loop ends, so a line may be sampled for the ones before it.

    No line gets much more than it took under the hooks. A function's interpreted lines share their time by operations.
    """
    call_count, groups = trace.counts[0].lines[ROOT].count, defaultdict(list)
    for index, (key, line) in enumerate(trace.lines.items()):
        seconds = fractions[:, index].mean() * call_seconds
        counted = trace.counts[0].lines[key]
        limit = _HOOK_TIME_MARGIN * _extrapolate_measure(counted, counted.seconds) / call_count
        if line.count > 1 and seconds < _MAX_INTERPRETED_SECONDS * line.count:
            groups[key[0]].append((index, line.count * (line.operation_count + 1)))
        elif seconds > limit and not trace.counts[0].has_threads:
            fractions[:, index] *= limit / seconds
    for group in groups.values():
        indices, weights = map(np.array, zip(*group, strict=True))
        fractions[:, indices] = fractions[:, indices].sum(axis=1, keepdims=True) * weights / weights.sum()
    return fractions


def divide_time(trace: PythonTrace) -> dict[str, float]:
    """Return the parts of a call that the user's functions take, at the first depth where no single one dominates."""
    paths = defaultdict[tuple[str, ...], float](float)
    for stack, weight in trace.samples:
        names = (trace.lines[key].function for key in reversed(stack.lines[:-1]) if key in trace.lines)
        paths[tuple(name for name in names if not name.startswith("<"))] += weight
    total, prefix = sum(paths.values()), tuple[str, ...]()
    while total > 0:
        parts = defaultdict[str, float](float)
        for path, weight in paths.items():
            if path[: len(prefix)] == prefix and len(path) > len(prefix):
                parts[path[len(prefix)]] += weight / total
        stages = {name: fraction for name, fraction in parts.items() if fraction >= _MIN_STAGE_FRACTION}
        if len(stages) == 1 and max(stages.values()) > _DOMINANT_FRACTION:
            prefix += tuple(stages)
            continue
        if len(stages) < 2:
            break
        largest = sorted(stages, key=stages.__getitem__)[-_MAX_STAGE_COUNT:]
        # In the order in which they run.
        return {line.function: stages[line.function] for line in trace.lines.values() if line.function in largest}
    return {}

"""The difference between the baseline's Python code and today's, line by line, with its cost."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ..baselines.entry import MEASURED_EXECUTION_COUNT, CodeLine, PythonCode, Trace

_SPREAD_MULTIPLIER = 4
"""A count that varies from call to call has changed only beyond this multiple of its spread."""
_MIN_DATA_CHANGE = 0.03
_MIN_DATA_AMOUNTS = {"allocated_bytes": 16 << 10, "operand_size": 256, "library_call_count": 20}
_NATIVE_CALL_SECONDS = 5e-6
"""The most that it costs to split the same data over one more call."""
_CALL_SECONDS = 1e-7
"""The most that a call of a Python function costs."""
_MIN_FRACTION = 0.005


@dataclass(frozen=True)
class LineChange:
    kind: Literal["count", "data", "added", "removed"]
    old: CodeLine | None
    new: CodeLine | None
    fraction: float
    """The estimated cost, as a part of today's call; for a removed line, of the baseline's."""
    measure: str = "count"
    """The field that changed most."""


@dataclass(frozen=True)
class PythonDiff:
    """Fractions of today's call, for lines outside the runtimes unless stated otherwise."""

    changed_runtime_fraction: float = 0.0
    """In new lines that also dispatch operators, whose cost the twins measure."""
    removed_runtime_fraction: float = 0.0
    """The same for lines that are gone, as a part of the baseline's call."""
    is_changed: bool = False
    repeated_fraction: float = 0.0
    """The net time of more or fewer executions of the same line on the same data."""
    added_fraction: float = 0.0
    removed_fraction: float = 0.0
    """In lines that are gone or have less data, as a part of the baseline's call."""
    resized_fraction: float = 0.0
    """What more data would cost if time were proportional to it."""
    repeated_runtime_fraction: float = 0.0
    """The part of `changed_runtime_fraction` that is more executions of the same line."""
    sampling_error: float = 0.0
    total_fraction: float = 0.0
    """The time of all lines outside the runtimes."""
    is_code_changed: bool = False
    changes: Sequence[LineChange] = field(default=(), compare=False)

    @property
    def changed_fraction(self) -> float:
        return max(0.0, self.repeated_fraction) + self.added_fraction + self.resized_fraction

    @property
    def has_cost(self) -> bool:
        fractions = self.repeated_fraction, self.added_fraction, self.removed_fraction, self.resized_fraction
        return max(map(abs, fractions)) > _MIN_FRACTION


def match_lines(old: Sequence[CodeLine], new: Sequence[CodeLine]) -> dict[int, int]:
    """Map indices of today's lines to the baseline's: in an unchanged function, then in its namesake, then anywhere."""
    keys: list[Callable[[CodeLine], Hashable]] = [
        lambda line: (line.function, line.function_digest, line.digest),
        lambda line: (line.function_digest, line.digest),
        lambda line: (line.function, line.digest, line.count),
        lambda line: (line.digest, line.count),
        lambda line: (line.function, line.digest),
        lambda line: line.digest,
    ]
    matches: dict[int, int] = {}
    for get_key in keys:
        candidates, used = defaultdict(list), set(matches.values())
        for index in (index for index in range(len(old)) if index not in used):
            candidates[get_key(old[index])].append(index)
        for index in (index for index in range(len(new)) if index not in matches):
            if remaining := candidates[get_key(line := new[index])]:
                # Many lines share a digest, such as every `a = f(b)`.
                matches[index] = min(remaining[:64], key=lambda each: _compute_distance(old[each], line))
                remaining.remove(matches[index])
    return matches


def _compute_distance(old: CodeLine, new: CodeLine) -> bool:
    return old.function_digest != new.function_digest and _compare_data(old, new, True)[0] != 1


def _compare_data(old: CodeLine, new: CodeLine, has_same_libraries: bool) -> tuple[float, str]:
    """Return today's data for each execution over the baseline's, by the measure that changed most."""
    ratios = [(1.0, "count")]
    for name, minimum in _MIN_DATA_AMOUNTS.items():
        before, now = getattr(old, name), getattr(new, name)
        # 0 also stands for a measure that is unknown.
        if min(before, now) and max(before, now) >= minimum and (has_same_libraries or name == "operand_size"):
            ratio = now / new.count / (before / old.count)
            ratios += [(ratio, name)] * (abs(ratio - 1) > _MIN_DATA_CHANGE and abs(now - now / ratio) >= minimum)
    # Less data by any measure discounts more executions.
    return (
        min(ratios)
        if new.count > old.count and min(ratios)[0] < 1
        else max(ratios, key=lambda each: abs(np.log(each[0])))
    )


def _is_duplicate(line: CodeLine, others: Sequence[CodeLine]) -> bool:
    return bool(line.allocated_bytes or line.operand_size or line.library_call_count) and any(
        other.digest == line.digest and _compare_data(other, line, True)[0] == 1 for other in others
    )


def _is_redistributed(removed: Sequence[CodeLine], added: Sequence[CodeLine]) -> bool:
    """Return whether the added lines hold exactly the removed ones' work, as after extracting a function."""

    def summarize_work(lines: Sequence[CodeLine]) -> tuple[object, ...]:
        callees = sorted(name for line in lines for name in line.callees.split())
        return sum(line.operation_sum for line in lines), max(line.count for line in lines), callees

    def is_same_amount(name: str) -> bool:
        before, now = (sum(getattr(line, name) for line in lines) for lines in (removed, added))
        return bool(abs(now - before) <= max(_MIN_DATA_AMOUNTS[name], _MIN_DATA_CHANGE * before))

    is_same_work = bool(removed and added) and summarize_work(removed) == summarize_work(added)
    # A hot line's bytes are extrapolated from its first executions, which include evaluating a loop's iterable.
    is_hot = any(line.count > MEASURED_EXECUTION_COUNT for line in removed)
    return is_same_work and is_same_amount("library_call_count") and (is_hot or is_same_amount("allocated_bytes"))


def get_comparable_code(old: Trace, new: Trace) -> tuple[PythonCode, PythonCode] | None:
    """Another minor release of Python compiles the same source to other bytecode."""
    releases = {trace.versions.get("python", "").rpartition(".")[0] for trace in (old, new)}
    if old.python and new.python and old.python.lines and new.python.lines and len(releases) == 1:
        return old.python, new.python
    return None


def diff_python(old: Trace, new: Trace, call_seconds: float, batch_fractions: np.ndarray | None = None) -> PythonDiff:
    """`batch_fractions` holds each of today's lines' part of the call, in several periods of sampling."""
    if (codes := get_comparable_code(old, new)) is None:
        return PythonDiff()
    before, after = codes
    has_same_libraries = all(
        after.libraries.get(name, version) == version for name, version in before.libraries.items()
    )
    has_same_libraries &= all(old.versions.get(name) == new.versions.get(name) for name in ("python", "numpy"))
    matches = match_lines(before.lines, after.lines)
    matched_lines = [before.lines[index] for index in matches.values()]
    old_functions, new_functions = ({line.function_digest for line in code.lines} for code in codes)
    is_random = before.is_random or after.is_random
    changes, totals = [], defaultdict[str, float](float)
    weights = np.zeros(len(after.lines))

    def add_cost(name: str, line: CodeLine, part: float) -> None:
        if line.is_runtime:
            totals["repeated_runtime_fraction"] += line.fraction * part * (name == "repeated")
            name = "removed_runtime" if name == "removed" else "changed_runtime"
        totals[f"{name}_fraction"] += line.fraction * (max(0.0, part) if line.is_runtime else part)

    removed_lines = [before.lines[index] for index in sorted(set(range(len(before.lines))) - set(matches.values()))]
    added_lines = [line for index, line in enumerate(after.lines) if index not in matches]
    if is_redistributed := _is_redistributed(removed_lines, added_lines):
        old_names = {line.function for line in before.lines}
        call_count = sum(line.count for line in added_lines if line.function not in old_names)
        totals["added_fraction"] += min(
            sum(line.fraction for line in added_lines), call_count * _CALL_SECONDS / call_seconds
        )

    for index, line in enumerate(after.lines):
        if index not in matches:
            if not (is_redistributed or (is_random and line.function_digest in old_functions)):
                # Unlike other new code, a sleep cannot make later lines faster.
                is_certain = _is_duplicate(line, matched_lines) or "time.sleep" in line.callees.split()
                add_cost("repeated" if is_certain else "added", line, 1)
                changes.append(LineChange("added", None, line, line.fraction))
                weights[index] = not line.is_runtime
            continue
        previous = before.lines[matches[index]]
        count_ratio, (data_ratio, measure) = (
            line.count / previous.count,
            _compare_data(previous, line, has_same_libraries),
        )
        if abs(np.log(count_ratio)) <= _SPREAD_MULTIPLIER * max(line.count_spread, previous.count_spread):
            count_ratio = 1.0
        if count_ratio == data_ratio == 1:
            continue
        work_ratio = count_ratio * data_ratio
        if data_ratio < 1:
            certain_ratio, overhead = max(1.0, work_ratio), (line.count - previous.count) * _NATIVE_CALL_SECONDS
            add_cost("removed", previous, max(0.0, 1 - work_ratio))
            add_cost("resized", line, min(1.0, max(0.0, overhead) / call_seconds / (line.fraction or 1)))
        else:
            certain_ratio = min(1.0, work_ratio) if count_ratio < 1 else count_ratio
            add_cost("resized", line, 1 / certain_ratio - 1 / work_ratio)
        if certain_ratio < 0.5:  # Too little of the line is left to price what is gone.
            add_cost("removed", previous, 1 - certain_ratio)
        else:
            add_cost("repeated", line, 1 - 1 / certain_ratio)
            weights[index] = (1 - 1 / certain_ratio) * (not line.is_runtime)
        fraction = line.fraction * (1 - 1 / work_ratio) if work_ratio > 1 else previous.fraction * (work_ratio - 1)
        is_count = data_ratio == 1 or abs(np.log(count_ratio)) > abs(np.log(data_ratio))
        changes.append(LineChange("count" if is_count else "data", previous, line, fraction, measure))
    for line in () if is_redistributed else removed_lines:
        if not (is_random and line.function_digest in new_functions):
            add_cost("removed", line, 1)
            changes.append(LineChange("removed", line, None, -line.fraction))

    has_batches = batch_fractions is not None and len(batch_fractions) > 1
    estimates = batch_fractions @ weights if batch_fractions is not None and has_batches else np.zeros(2)
    is_code_changed = old_functions != new_functions and not (is_random and not changes)
    return PythonDiff(
        **totals,
        is_changed=is_code_changed or bool(changes),
        sampling_error=float(estimates.std(ddof=1) / np.sqrt(len(estimates))),
        total_fraction=sum(line.fraction for line in after.lines if not line.is_runtime),
        is_code_changed=is_code_changed,
        changes=changes,
    )

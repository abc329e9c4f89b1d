"""Groups the lines of Python that differ by their cause."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..baselines.entry import CodeLine, PythonCode
from ..units import format_bytes, format_number, format_seconds
from .causes import Cause
from .diff_python import LineChange, match_lines

_SAME_RATIO_TOLERANCE = 0.01
_MIN_SLOWDOWN_FRACTION = 0.1


def describe_line(line: CodeLine) -> str:
    callees = line.library_function or ", ".join(line.callees.split()[:3])
    callees = "a torch module" if callees.endswith("_call_impl") else callees
    return (line.function or "the model") + f", which calls {callees}" * bool(callees)


def _get_line(change: LineChange) -> CodeLine:
    line = change.new or change.old
    assert line is not None
    return line


def _compute_count_ratio(change: LineChange) -> float:
    return change.new.count / change.old.count if change.new and change.old else math.inf


def _describe_counts(changes: list[LineChange], code: PythonCode) -> tuple[str, CodeLine]:
    """Name the first line that is repeated as often as the costliest: the loop's body, or the function's start."""
    ratio = _compute_count_ratio(max(changes, key=lambda change: abs(change.fraction)))
    first = next(each for each in changes if math.isclose(_compute_count_ratio(each), ratio, rel_tol=1e-4))
    line = _get_line(first)
    is_start = line == next(each for each in code.lines if each.function_digest == line.function_digest)
    subject = line.function if is_start else f"a line of {describe_line(line)}" + "," * ("," in describe_line(line))
    return f"{subject} runs {line.count:g} times instead of {line.count / _compute_count_ratio(first):g}", line


def _describe_data(changes: list[LineChange]) -> tuple[str, CodeLine]:
    largest = max(abs(change.fraction) for change in changes)
    first = next(change for change in changes if abs(change.fraction) >= _MIN_SLOWDOWN_FRACTION * largest)
    assert first.old and first.new
    before, now = (getattr(line, first.measure) for line in (first.old, first.new))
    text = {
        "allocated_bytes": f"allocates {format_bytes(now)} instead of {format_bytes(before)}",
        "operand_size": f"works on {format_number(now / before)} times the data",
        "library_call_count": f"makes {now:g} calls in libraries instead of {before:g}",
    }[first.measure]
    subject = describe_line(first.new) + "," * ("," in describe_line(first.new))
    return f"{subject} {text}" + f"; {len(changes)} lines are affected" * (len(changes) > 1), first.new


def find_python_causes(
    changes: Sequence[LineChange], old: PythonCode, new: PythonCode, seconds: tuple[float, float]
) -> Iterator[Cause]:
    """`seconds` holds each side's time for a call, on this machine."""
    old_dtypes = defaultdict[str, set[str]](set)
    for line in old.lines:
        old_dtypes[line.function].update(line.dtypes.split())

    def is_widened(line: CodeLine) -> bool:
        before = old_dtypes.get(line.function)
        return "float64" in line.dtypes and bool(before) and "float64" not in (before or ())

    widened = {line.function for line in new.lines if is_widened(line)}
    groups = defaultdict[tuple[str, object], list[LineChange]](list)
    for change in changes:
        function = _get_line(change).function
        if function in widened and change.kind != "count":
            groups["dtype", None].append(change)
        elif change.kind == "count":
            ratio = _compute_count_ratio(change)
            related = (
                key
                for key, group in groups.items()
                if key[0] == "count"
                if any(_get_line(each).function == function for each in group[-8:])
                or math.isclose(_compute_count_ratio(group[-1]), ratio, rel_tol=_SAME_RATIO_TOLERANCE)
            )
            groups[next(related, ("count", function))].append(change)
        else:
            groups[("data", change.fraction > 0) if change.kind == "data" else ("code", function)].append(change)
    for (kind, _), group in groups.items():
        amount = sum(each.fraction * seconds[each.fraction > 0] for each in group)
        line = _get_line(max(group, key=lambda change: (change.new is not None, abs(change.fraction))))
        if kind == "count":
            text, line = _describe_counts(group, new)
        elif kind == "data":
            text, line = _describe_data(group)
        elif kind == "dtype":
            line = _get_line(group[0])
            text = f"NumPy arrays are float64 instead of {min(old_dtypes[line.function])}, first in {line.function}"
        elif all(change.new is None for change in group):
            text, line = f"code was removed from {describe_line(line)}", new.lines[0]
        else:
            text = f"{'new' if all(change.new for change in group) else 'changed'} code in {describe_line(line)}"
        yield Cause(amount, text, line.source)


def find_slower_lines(
    old: PythonCode, new: PythonCode, seconds: tuple[float, float], listed: Sequence[LineChange]
) -> Iterator[Cause]:
    """Return the lines that do the same as before and take longer."""
    changed = {id(change.new) for change in listed}
    for index, old_index in match_lines(old.lines, new.lines).items():
        line = new.lines[index]
        before, now = old.lines[old_index].fraction * seconds[0], line.fraction * seconds[1]
        is_slower = now > 1.3 * before and now - before > _MIN_SLOWDOWN_FRACTION * (seconds[1] - seconds[0]) > 0
        if is_slower and not line.is_runtime and id(line) not in changed:
            subject = describe_line(line) + "," * ("," in describe_line(line))
            text = f"a line of {subject}" if line.function else subject
            yield Cause(
                now - before, f"{text} takes longer: {format_seconds(before)} -> {format_seconds(now)}", line.source
            )

"""The lines of `what changed`: changed settings, then the causes that add up to the measured change, then context."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..baselines.entry import Baseline, Entry, Operator
from ..units import format_seconds
from .causes import Cause, format_causes
from .diff_python import PythonDiff
from .diff_traces import list_upgrades
from .memory_causes import MemoryDetails, explain_memory
from .operator_causes import StepKeys, compare_profiles, find_operator_causes, find_slower_operators, list_operators
from .python_causes import find_python_causes, find_slower_lines
from .verdict import Judgement

_MACHINE_SETTINGS = ("instruction set", "onnx nodes per provider")
"""They follow from the machine or from another change, so they are context and not a cause."""


@dataclass(frozen=True)
class WorkDetails:
    """Today's work, in more detail than an entry holds."""

    operators: Sequence[Operator]
    python: PythonDiff = field(default_factory=PythonDiff)
    contributions: Mapping[str, float] = field(default_factory=dict)
    """The measured part of today's call that each kind of operator adds."""
    steps: StepKeys = field(default_factory=StepKeys)
    memory: MemoryDetails = field(default_factory=MemoryDetails)


def explain_change(old: Baseline, new: Entry, judgement: Judgement, details: WorkDetails) -> tuple[str, ...]:
    settings = _diff_mappings(old.entry.declared | old.entry.settings, new.declared | new.settings)
    is_context = (*_MACHINE_SETTINGS, *["torch threads"] * (old.entry.hardware.cores != new.hardware.cores))
    facts = [fact for fact in settings if not fact.startswith(is_context)] + _compare_phases(old.entry, new)
    context = [fact for fact in settings if fact.startswith(is_context)] + _diff_mappings(
        old.entry.versions, new.versions
    )
    if old.entry.python and new.python:
        before, after = old.entry.python.libraries, new.python.libraries
        context += _diff_mappings(before, before | {name: after[name] for name in before.keys() & after.keys()})

    old_operators, call = list_operators(old), new.latency.median_s
    contributions = {name: fraction * call for name, fraction in details.contributions.items()}
    has_operators = bool(old_operators or details.operators)
    is_listed = bool(old_operators and details.operators) or old.entry.fingerprint == new.fingerprint
    is_listed |= bool(old.entry.python and old.entry.python.lines and old.recipe and new.profile)
    causes = find_operator_causes(old_operators, details.operators, contributions, details.steps) if is_listed else []
    lines = []
    if finding := next((finding for finding in judgement.findings if finding.kind in ("latency", "unbounded")), None):
        change = judgement.comparison.latency_change if judgement.comparison else 0.0
        seconds = call / max(1 + change, 1e-9), call
        time_causes = causes + _find_other_causes(old.entry, new, details, seconds)
        if list_upgrades(old.entry, new) and judgement.comparison and judgement.comparison.method == "revision":
            time_causes = causes = compare_profiles(old.entry.profile, new.profile, seconds)
        elif not causes:
            time_causes += find_slower_operators(old_operators, details.operators, call)
        total = None if finding.verdict == "inconclusive" else call - seconds[0]
        lines = format_causes(time_causes, total, format_seconds)
    lines += explain_memory(old.entry, new, judgement.findings, causes, details.memory)

    if not is_listed:
        context.append("the operators differ, but one side has no list of them")
    elif finding and not causes and (has_operators or not details.python.is_changed):
        subject = "operators unchanged" if has_operators else "the Python code and its counts are unchanged"
        advice = "; look at the values of weights and inputs, and at native code outside the runtime"
        context.append(subject if facts or lines else subject + advice)
    return tuple(dict.fromkeys((*facts, *lines, *context)))


def _find_other_causes(old: Entry, new: Entry, details: WorkDetails, seconds: tuple[float, float]) -> list[Cause]:
    """Lines that dispatch operators are left to those, so that no time is listed twice."""
    if not (old.python and old.python.lines and new.python):
        return []
    changes = [
        each for each in details.python.changes if not any(line and line.is_runtime for line in (each.old, each.new))
    ]
    causes = [*find_python_causes(changes, old.python, new.python, seconds)]
    if sum(cause.amount for cause in causes) < (seconds[1] - seconds[0]) / 4:
        causes += find_slower_lines(old.python, new.python, seconds, changes)
    return [cause for cause in causes if cause.amount]


def _compare_phases(old: Entry, new: Entry) -> list[str]:
    """Say whether launching or running the kernels grew. Times from another machine say nothing about that."""
    if not (old.phases and new.phases and new.phases.bound):
        return []
    if old.hardware != new.hardware:
        return [f"the call is {new.phases.bound}-bound"]
    pairs = {name: (getattr(old.phases, name), getattr(new.phases, name)) for name in ("host", "device")}
    pairs = {name: pair for name, pair in pairs.items() if all(pair)}
    times = ", ".join(f"{name} {format_seconds(then)} -> {format_seconds(now)}" for name, (then, now) in pairs.items())
    name = max(pairs, key=lambda name: abs(pairs[name][1] - pairs[name][0]), default=None)
    if name is None:
        return []
    return [
        f"{name} time {'grew' if pairs[name][1] > pairs[name][0] else 'fell'} most: {times} ({new.phases.bound}-bound)"
    ]


def _diff_mappings(old: Mapping[str, str], new: Mapping[str, str]) -> list[str]:
    names = sorted(name for name in {*old, *new} if old.get(name) != new.get(name))
    return [f"{name}: {old.get(name, 'none')} -> {new.get(name, 'none')}" for name in names]

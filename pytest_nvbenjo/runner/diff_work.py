"""Diffs today's trace against a baseline's."""

from collections import Counter, defaultdict
from dataclasses import replace
from statistics import fmean

from ..analysis.assessment import WorkDiff
from ..analysis.diff_python import PythonDiff, diff_python
from ..analysis.diff_traces import (
    Structure,
    StructureDiff,
    diff_structures,
    is_compilation_changed,
    list_upgrades,
)
from ..baselines.entry import PYTHON, Baseline, Entry
from .record_trace import TracedModel, repeat_trace
from .twins import TwinSet


def _find_incomplete_names(
    old: Baseline, old_structure: Structure, new_structure: Structure, example_count: int
) -> set[str]:
    """Format 1 left out the steps that it could not replay, so those operators cannot be diffed."""
    counts = Counter[str]()
    for operator in old.recipe.operators if old.recipe else ():
        counts[operator.name] += round(operator.count * example_count) * (operator.variant != PYTHON)
    counts.subtract(key.name for key in old_structure.keys or ())
    unreplayable = {key.name for key in new_structure.keys or () if not key.is_replayable}
    return {name for name, count in counts.items() if count} | unreplayable


def _diff_twins(old: Baseline, old_twins: TwinSet, traced: TracedModel, new_twins: TwinSet) -> dict[str, StructureDiff]:
    entry, diffs = old.entry, {}
    for name in sorted(old_twins.factories | new_twins.factories):
        before, after = (
            each.factories[name].structure if name in each.factories else Structure() for each in (old_twins, new_twins)
        )
        excluded_names = set[str]()
        if name == "torch" and "torch" in list_upgrades(entry, traced.trace):
            continue  # Another release may decompose the same model differently.
        if name == "torch" and entry.schema == 1:
            excluded_names = _find_incomplete_names(old, before, after, len(traced.model.target.steps))
            if entry.fingerprint == traced.trace.fingerprint:
                before = replace(after, settings=before.settings)
        if diff := diff_structures(before, after, {*entry.varying_keys, *traced.trace.varying_keys}, excluded_names):
            diffs[name] = diff
    return diffs


def diff_lines(old: Entry, traced: TracedModel) -> PythonDiff:
    return diff_python(old, traced.trace, traced.warm_up.call_seconds, traced.python.batch_fractions)


def diff_work(old: Baseline, old_twins: TwinSet, traced: TracedModel) -> tuple[WorkDiff, TwinSet]:
    """Return the difference, and today's twins. A difference is traced again, since it may be periodic or random."""
    entry, structures = old.entry, {}
    new_twins = TwinSet.from_trace({}, traced.trace, traced)
    recipes = traced.recipe.twins if traced.recipe else {}
    # Each runtime that either side used needs a recipe on both, unless it is new or gone.
    is_diffable = bool(old_twins.factories and recipes) and len(recipes) == len(traced.records)
    is_diffable &= len(old_twins.factories) == len({"torch", "onnxruntime"} & entry.versions.keys())
    for should_repeat in (False, True) if is_diffable else ():
        traced = repeat_trace(traced) if should_repeat else traced
        new_twins = TwinSet.from_trace(traced.recipe.twins if traced.recipe else {}, traced.trace, traced)
        if not (structures := _diff_twins(old, old_twins, traced, new_twins)):
            break
    seconds, unreplayable_seconds = defaultdict(list), 0.0
    for record in traced.records if structures else ():
        keys = new_twins.factories[record.runtime.name].structure.keys or ()
        for key, step_seconds in zip(keys, record.trace.step_seconds, strict=False):
            seconds[key.digest].append(step_seconds)
            unreplayable_seconds += step_seconds * (not key.is_replayable)
    has_other_operators = entry.fingerprint != traced.trace.fingerprint and not list_upgrades(entry, traced.trace)
    work = WorkDiff(
        structures=structures,
        python=diff_lines(entry, traced),
        has_unmeasurable_change=is_compilation_changed(entry, traced.trace)
        or (has_other_operators and not is_diffable),
        key_seconds={digest: fmean(times) for digest, times in seconds.items()},
        unreplayable_seconds=unreplayable_seconds,
    )
    return work, new_twins

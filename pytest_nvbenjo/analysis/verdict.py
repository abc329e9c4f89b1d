"""From a baseline's entry, today's and their assessment to findings, each a sentence with its verdict."""

from collections.abc import Sequence
from typing import NamedTuple

from ..baselines.entry import Baseline, Entry, Trace
from ..options import Options
from ..results import Comparison, Finding, Remedy
from ..units import format_change, format_fraction, format_seconds
from .decision import Decision, compute_interval, decide_latency, to_fraction
from .diff_traces import is_same_machine, list_upgrades
from .evidence import Assessment
from .memory import compare_memory
from .outputs import compare_summaries

_MIN_BACKGROUND_CORES = 0.3
_MAX_MEANINGFUL_CHANGE = 10


class Judgement(NamedTuple):
    findings: list[Finding]
    comparison: Comparison | None = None


def find_redeclaration(old: Trace, new: Trace) -> Finding | None:
    names = sorted(name for name in old.declared | new.declared if old.declared.get(name) != new.declared.get(name))
    if not names:
        return None
    changes = (f"{name}: {old.declared.get(name, 'not set')} -> {new.declared.get(name, 'not set')}" for name in names)
    return Finding("new", f"the test declares something else than its baseline: {'; '.join(changes)}")


def find_missing_baseline(stored: Sequence[Baseline], revision_name: str | None) -> Finding:
    if revision_name:
        return Finding("new", f"{revision_name} has no such test", "absent")
    machines = ", ".join(sorted(baseline.entry.machine for baseline in stored))
    return Finding("new", "this test has no baseline" + f" for this type of device (it has {machines})" * bool(stored))


def is_peak_portable(old: Trace, new: Trace) -> bool:
    """Only a runtime's kernels choose their scratch buffers by the machine."""
    return is_same_machine(old, new) or not {"torch", "onnxruntime"} & old.versions.keys()


def judge_entry(old: Entry, new: Entry, assessment: Assessment, options: Options) -> Judgement:
    decision = decide_latency(assessment, options.latency_tolerance)
    expected_memory = assessment.expected_memory or old.memory
    is_peak_comparable = assessment.expected_memory is not None or is_peak_portable(old, new)
    findings = [
        *_describe_latency(decision, assessment, old, new, options.latency_tolerance),
        *compare_memory(expected_memory, new.memory, options, is_peak_comparable),
        *compare_summaries(old.output, new.output, assessment.typical.method == "revision"),
    ]
    if (cores := new.latency.background_cores - old.latency.background_cores) > _MIN_BACKGROUND_CORES:
        text = f"latency regressed: a background thread keeps {cores:.1f} cores busy while the model is idle"
        findings = [Finding("regressed", text, "latency"), *(each for each in findings if each.verdict == "regressed")]
    old_peak, new_peak = expected_memory.peak, new.memory.peak
    is_revision = assessment.typical.method == "revision"
    comparison = Comparison(
        method=decision.evidence.method,
        is_work_changed=assessment.is_work_changed,
        moved_from=old.id if old.id != new.id else None,
        baseline_machine=old.machine,
        baseline_commit=old.commit,
        baseline_latency=new.latency.median_s / (1 + to_fraction(assessment.typical.change))
        if is_revision
        else old.latency.median_s,
        baseline_quantiles=() if is_revision else old.latency.quantiles_s,
        latency_change=to_fraction(decision.evidence.change),
        latency_interval=compute_interval(decision.evidence),
        mean_change=to_fraction(assessment.mean.change),
        resolution=decision.resolution,
        latency_tolerance=options.latency_tolerance,
        twin_coverage=assessment.twin_coverage,
        memory_change=new_peak / old_peak - 1 if old_peak and new_peak is not None else None,
    )
    return Judgement(findings, comparison)


def _describe_latency(
    decision: Decision, assessment: Assessment, old: Entry, new: Entry, tolerance: float
) -> list[Finding]:
    if decision.verdict == "unchanged":
        return []
    change, (low, high) = to_fraction(decision.evidence.change), compute_interval(decision.evidence)
    figures = (
        f"{format_change(change)} ({format_change(low)} to {format_change(high)}, "
        f"tolerance {format_fraction(tolerance)})"
    )
    if decision.verdict == "inconclusive":
        unknown, remedy = _describe_unknown(decision, old, new)
        text = f"latency is inconclusive: {figures}; {unknown}"
        return [Finding("inconclusive", text, "unbounded" if decision.is_unbounded else "latency", remedy=remedy)]
    is_mean = decision.evidence.statistic == "mean"
    seconds = new.latency.clock.mean if is_mean else new.latency.median_s
    text = (
        f"{'mean ' * is_mean}latency {decision.verdict}: {figures}, "
        f"{format_seconds(seconds / max(1 + change, 1e-9))} -> {format_seconds(seconds)} on this machine"
    )
    if is_mean and assessment.typical.change < decision.evidence.change / 2:
        typical_change = format_change(to_fraction(assessment.typical.change))
        text += f"; a typical call changed by {typical_change}, so some calls stall"
    return [Finding(decision.verdict, text, "latency")]


def _describe_unknown(decision: Decision, old: Entry, new: Entry) -> tuple[str, Remedy]:
    limit = f"only {format_change(decision.resolution)} or more would have failed"
    limit = limit if decision.resolution < _MAX_MEANINGFUL_CHANGE else "the timings show next to nothing"
    if decision.unknown == "upgrade":
        return f"the upgrade ({', '.join(list_upgrades(old, new).values())}) was not measured, and {limit}", "upgrade"
    if decision.unknown == "contention":
        if old.latency.is_contended and not new.latency.is_contended:
            return f"{limit}, as the baseline was saved while its threads waited for cores", "save"
        return f"{limit}, as the model's threads had to wait for cores. Run it on a quieter machine", ""
    if decision.unknown == "machine":
        return "the trace does not explain it, and a machine alone can slow such code this much", "paired run"
    if decision.unknown == "changed code":
        return f"work that no twin replays has changed, and {limit}", "paired run"
    return limit, "longer run" if decision.evidence.method == "revision" else "paired run"

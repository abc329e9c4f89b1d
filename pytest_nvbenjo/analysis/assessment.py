"""Combines the stored ratio and the differential estimate into one assessment."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from msgspec import structs

from ..baselines.entry import PYTHON, Entry, Ratio, Timing, Trace
from ..measure.loop import TWIN
from . import differential
from .diff_python import PythonDiff
from .diff_traces import OperatorKey, StructureDiff
from .differential import CallTimes, CostChange, OperatorCosts
from .evidence import Assessment
from .noise_model import MAX_REMOVED_FRACTION
from .stored_ratio import compare_timings, create_context

_COVERAGE_ERROR = 0.03
"""How much of a call a twin's coverage may be off by."""


@dataclass(frozen=True)
class WorkDiff:
    """How today's work differs from the baseline's."""

    structures: Mapping[str, StructureDiff] = field(default_factory=dict)
    """For each runtime whose operators differ."""
    python: PythonDiff = field(default_factory=PythonDiff)
    has_unmeasurable_change: bool = False
    """Operators or their compilation differ in a way that no replay shows."""
    key_seconds: Mapping[str, float] = field(default_factory=dict)
    """Each of today's keys' time in the traced calls."""
    unreplayable_seconds: float = 0.0
    """The time in them of all steps that no twin replays."""

    @property
    def is_changed(self) -> bool:
        return bool(self.structures) or self.python.is_changed or self.has_unmeasurable_change

    @property
    def changed_fraction(self) -> float:
        """The part of today's call whose slowdown the change could explain."""
        if self.has_unmeasurable_change:
            return 1.0
        return min(1.0, self.python.changed_runtime_fraction + self.python.changed_fraction)


@dataclass(frozen=True)
class CostSamples:
    """What the trials measured about the two twins."""

    operator_costs: Sequence[Sequence[OperatorCosts]]
    replayed_digests: Collection[str] | None
    """The keys that a profile timed; `None` if there was no profile."""
    replay_ratio: Ratio | None
    old_replay_seconds: float
    host_seconds_change: float = 0.0
    """The host time of the added launches, if each has as much module code around it as the average one."""
    serial_costs: Sequence[Sequence[OperatorCosts]] = ()
    """Measured on one thread, because other processes delayed the model's threads."""


def choose_timings(old: Entry, new: Entry) -> tuple[Timing, Timing]:
    """Return the timings on one thread if either side's threads had to wait for cores, or were not timed."""
    is_disturbed = old.latency.is_contended or new.latency.is_contended or not new.latency.ratios
    if is_disturbed and old.serial_latency and new.serial_latency:
        return old.serial_latency, new.serial_latency
    return old.latency, new.latency


def _estimate_unreplayed_costs(
    changes: Mapping[OperatorKey, int], work: WorkDiff, old: Entry, example_count: int, call_seconds: float
) -> tuple[dict[str, float], dict[str, float]]:
    """Return added work as fractions of today's call, and removed work as fractions of the baseline's, by name."""
    totals = defaultdict[str, list[float]](lambda: [0.0, 0.0])
    for operator in (each for each in old.profile if each.variant != PYTHON):
        totals[operator.name][0] += operator.seconds
        totals[operator.name][1] += operator.count
    added, removed = defaultdict[str, float](float), defaultdict[str, float](float)
    for key, count in changes.items():
        if count > 0:
            added[key.name] += count * work.key_seconds.get(key.digest, 0.0) / example_count / call_seconds
        elif totals[key.name][1]:
            removed[key.name] -= (
                count * totals[key.name][0] / totals[key.name][1] / example_count / old.latency.median_s
            )
    return added, removed


def assess_latency(
    old: Entry,
    new: Trace,
    timings: tuple[Timing, Timing],
    work: WorkDiff,
    samples: CostSamples | None = None,
    *,
    is_same_twin: bool = True,
    example_count: int = 1,
    is_compiled: bool = False,
) -> Assessment:
    old_timing, timing = timings
    python = work.python
    changed_fraction = work.changed_fraction
    stored_coverage = min(1.0, 1 / old_timing.ratios[TWIN].typical) if TWIN in old_timing.ratios else 0.0
    coverage = min(1.0, 1 / timing.ratios[TWIN].typical) if TWIN in timing.ratios else 0.0
    evidence, contributions = None, dict[str, float]()
    # On a GPU, `host_change` accounts for the code around added launches.
    has_python_cost = python.has_cost and (new.hardware.device == "cpu" or not work.structures)
    if has_python_cost:
        evidence = differential.to_evidence(
            differential.add_python_costs(CostChange(), python, new.hardware.device), 0, 0
        )
    if work.structures and samples:
        call = timing.clock.typical
        times = CallTimes(
            model=call * example_count,
            twin=call * example_count / timing.ratios[TWIN].typical if TWIN in timing.ratios else None,
            is_serial=old_timing is not old.latency,
            core_count=new.hardware.cores,
            is_compiled=is_compiled,
            assumed_coverage=stored_coverage if timing.is_contended else 0.0,
        )
        costs = _estimate_costs(samples, times, new.hardware.device)
        coverage, changed_fraction = costs.coverage, min(1.0, changed_fraction + max(0.0, costs.change))
        unreplayed = {
            key: count
            for diff in work.structures.values()
            for key, count in (diff.count_changes or {}).items()
            if not (key.is_replayable if samples.replayed_digests is None else key.digest in samples.replayed_digests)
        }
        added_by_name, removed_by_name = _estimate_unreplayed_costs(unreplayed, work, old, example_count, call)
        if added_seconds := sum(added_by_name.values()) * call * example_count:
            # Such an operator may have much Python around it, which is repeated if the line that calls it is.
            bound = (1 - coverage) * min(1.0, added_seconds / (work.unreplayable_seconds or added_seconds))
            scale = max(1.0, min(python.repeated_runtime_fraction, bound) / sum(added_by_name.values()))
            added_by_name = {name: fraction * scale for name, fraction in added_by_name.items()}
        added = min(sum(added_by_name.values()), 1 - coverage + _COVERAGE_ERROR)
        old_fraction = min(sum(removed_by_name.values()), MAX_REMOVED_FRACTION)
        removed = old_fraction * max(0.0, 1 - costs.change - added) / (1 - old_fraction)
        if stored_coverage:  # Work that moved from Python or NumPy into the runtime is not added work.
            lost_uncovered = (1 / stored_coverage - 1) * (coverage - costs.change) - (1 - coverage)
            removed += max(0.0, min(python.removed_runtime_fraction - python.changed_runtime_fraction, lost_uncovered))
        total = differential.add_python_costs(costs, python, new.hardware.device) if has_python_cost else costs
        evidence = differential.to_evidence(total, added, removed)
        evidence = structs.replace(evidence, host_change=samples.host_seconds_change / call)
        for by_name, sign in ((costs.by_name, 1), (added_by_name, 1), (removed_by_name, -1)):
            for name, fraction in by_name.items():
                contributions[name] = contributions.get(name, 0.0) + sign * fraction
    is_unmeasured = work.has_unmeasurable_change or (bool(work.structures) and samples is None)
    unmeasured_fraction = min(python.changed_runtime_fraction, 1 - coverage) + python.resized_fraction
    context = create_context(old, new, is_same_twin=is_same_twin, changed_fraction=changed_fraction)
    return structs.replace(
        compare_timings(old_timing, timing, context),
        is_work_changed=work.is_changed,
        differential=evidence,
        unmeasured_fraction=1.0 if is_unmeasured else min(1.0, unmeasured_fraction),
        resized_fraction=python.resized_fraction,
        has_python_cost=has_python_cost,
        contributions=contributions,
    )


def _estimate_costs(samples: CostSamples, times: CallTimes, device: str) -> CostChange:
    operators = replays = None
    if samples.operator_costs:
        operators = differential.estimate_from_operators(samples.operator_costs, times)
    if operators and samples.serial_costs:
        serial = differential.estimate_from_operators(samples.serial_costs, replace(times, is_serial=False))
        operators = differential.add_serial_estimate(operators, serial)
    if samples.replay_ratio:
        replays = differential.estimate_from_replays(samples.replay_ratio, samples.old_replay_seconds, times, device)
    return differential.reconcile_estimates(operators, replays)

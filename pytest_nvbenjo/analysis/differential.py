"""The differential estimate: the cost of the operators that differ, timed on this machine, as a part of the call."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from ..baselines.entry import Ratio
from . import noise_model
from .diff_python import PythonDiff
from .diff_traces import OperatorKey, StructureDiff, count_key_changes
from .evidence import Evidence
from .statistics import Estimate, combine_estimates

_RESAMPLE_COUNT = 24
_COST_QUANTILE = 0.35
"""Disturbances only add time, so an operator's cost is a quantile below the median."""
_VIEW_WEIGHT = 0.5
_CONTRADICTION_Z = 3.0
_MIN_DENOMINATOR = 0.02
_MAX_SERIAL_RATIO = 2.5


@dataclass(frozen=True)
class OperatorSamples:
    """Each operator's time inside replays of one whole twin: a row for each round, and a column for each key."""

    keys: Sequence[OperatorKey] = ()
    seconds: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))


@dataclass(frozen=True)
class OperatorCosts:
    """What one runtime's twins cost in one trial, in seconds for the whole input cycle."""

    old_total: float
    change: float
    sampling_error: float
    build_error: float
    replaced: float
    """The smaller of the added and the removed cost."""
    by_name: Mapping[str, float]
    fusible_change: float
    fusible_total: float
    view_change: float
    count_change: int
    is_contended: bool


def _compute_weights(
    samples: OperatorSamples, changes: Mapping[str, int], sign: int, diff: StructureDiff
) -> np.ndarray:
    """Return how often each position's cost enters the change."""
    if diff.is_total:
        return np.array([sign * float(key.digest not in diff.excluded_digests) for key in samples.keys])
    counts = Counter(key.digest for key in samples.keys)
    return np.array([sign * max(0, sign * changes.get(key.digest, 0)) / counts[key.digest] for key in samples.keys])


def _cap_outliers(keys: Sequence[OperatorKey], costs: np.ndarray) -> np.ndarray:
    """A position that was delayed in every round gets the cost of the other positions with its key."""
    minima: dict[str, float] = {}
    for key, cost in zip(keys, costs.tolist(), strict=True):
        minima[key.digest] = min(cost, minima.get(key.digest, cost))
    lowest = np.array([minima[key.digest] for key in keys])
    return np.where(costs > 2 * lowest, lowest, costs)


def compute_operator_costs(
    diff: StructureDiff | None, old: OperatorSamples, new: OperatorSamples, is_contended: bool
) -> OperatorCosts:
    """An added operator costs what it takes in today's twin, and a removed one what it takes in the baseline's.

    If other processes delay the threads, each operator's minimum over the rounds is still its undisturbed cost.
    """
    diff = diff or StructureDiff({})
    key_changes = count_key_changes(old.keys, new.keys) if diff.count_changes is None else diff.count_changes
    changes = {key.digest: count for key, count in key_changes.items()}
    sides = [side for side in (old, new) if side.keys]
    round_count = min((len(side.seconds) for side in sides), default=1)
    seconds = np.hstack([np.zeros((round_count, 0)), *(side.seconds[:round_count] for side in sides)])
    weights = np.concatenate([_compute_weights(old, changes, -1, diff), _compute_weights(new, changes, 1, diff)])
    quantile = 0.0 if is_contended else _COST_QUANTILE
    keys = [*old.keys, *new.keys]
    # A view's time is the dispatcher's, and much of that is cache misses which the next operator is then spared.
    is_view = np.array([key.is_view for key in keys], bool)
    weights = np.where(is_view, weights * _VIEW_WEIGHT, weights)
    costs = np.quantile(seconds, quantile, axis=0)
    if is_contended:
        costs = np.concatenate(
            [_cap_outliers(old.keys, costs[: len(old.keys)]), _cap_outliers(new.keys, costs[len(old.keys) :])]
        )
        seconds = np.where(seconds.min(axis=0) > costs, costs, seconds)

    changed = weights != 0
    resamples = np.random.default_rng(0).integers(round_count, size=(_RESAMPLE_COUNT, round_count))
    bootstrap = [np.quantile(seconds[rows][:, changed], quantile, axis=0) @ weights[changed] for rows in resamples]
    by_name, by_digest = defaultdict[str, float](float), defaultdict[tuple[str, bool], float](float)
    terms = (costs * weights).tolist()
    for key, term in zip(keys, terms, strict=True):
        if term:
            by_name[key.name] += term
            by_digest[key.digest, term > 0] += term
    is_fusible = np.array([key.is_fusible for key in keys], bool)
    return OperatorCosts(
        old_total=float(costs[: len(old.keys)].sum()),
        change=sum(terms),
        # A resample may lack an operator's only undisturbed runs, so the spread is that of the central 68%.
        sampling_error=float(np.ptp(np.percentile(bootstrap, [16, 84]))) / 2,
        build_error=noise_model.BUILD_ERROR * math.hypot(*by_digest.values()),
        replaced=min(sum(term for term in terms if term > 0), -sum(term for term in terms if term < 0)),
        by_name=by_name,
        fusible_change=float((costs * weights)[is_fusible].sum()),
        fusible_total=float(costs[len(old.keys) :][is_fusible[len(old.keys) :]].sum()),
        view_change=float((costs * weights)[is_view].sum()),
        count_change=sum(count for key, count in key_changes.items() if key.is_replayable),
        is_contended=is_contended,
    )


@dataclass(frozen=True)
class CallTimes:
    """Seconds for the whole input cycle, from trials in which the model alternated with the baseline's twin."""

    model: float
    twin: float | None
    is_serial: bool = False
    """Both ran on one thread, and the operators' costs were measured on all."""
    core_count: int = 1
    is_compiled: bool = False
    assumed_coverage: float = 0.0
    """The baseline's coverage, where contention has made both times meaningless."""


@dataclass(frozen=True)
class CostChange:
    """Fractions of today's call."""

    change: float = 0.0
    sampling_error: float = 0.0
    systematic_error: float = 0.0
    by_name: Mapping[str, float] = field(default_factory=dict)
    coverage: float = 0.0
    """The part of today's call that today's twin accounts for."""

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.change, math.hypot(self.sampling_error, self.systematic_error))


def estimate_from_operators(trials: Sequence[Sequence[OperatorCosts]], times: CallTimes) -> CostChange:
    """`trials` holds the costs of each runtime in each trial."""

    def compute_mean(name: str) -> float:
        return fmean(sum(getattr(costs, name) for costs in trial) for trial in trials)

    old_total, change = compute_mean("old_total"), compute_mean("change")
    new_total = old_total + change
    if times.assumed_coverage:
        call = new_total + old_total * (1 / times.assumed_coverage - 1)
    elif not (times.twin and old_total):
        call = times.model
    elif times.is_serial:  # The time outside the operators does not depend on the thread count.
        call = new_total + max(0.0, times.model - times.twin * new_total / old_total)
        call = max(call, times.model / times.core_count)  # A node profile omits the time of the run around it.
    else:
        call = times.model * old_total / times.twin
    # A replay that is slower than the model is scaled down to it, which keeps the old call's estimate positive.
    scale = 1 / max(call, new_total)
    fusible_error = 0.0
    if times.is_compiled:
        fusible_total = compute_mean("fusible_total")
        scale = 1 / max(call, new_total - fusible_total)
        fusible_error = abs(compute_mean("fusible_change")) * scale / 2
    fusible_discount = compute_mean("fusible_change") * times.is_compiled

    changes = [
        Estimate(
            sum(costs.change for costs in trial) * old_total / (sum(costs.old_total for costs in trial) or 1)
            if old_total
            else sum(costs.change for costs in trial),
            math.hypot(*(error for costs in trial for error in (costs.sampling_error, costs.build_error))),
        )
        for trial in trials
    ]
    combined = combine_estimates([Estimate(value * scale, error * scale) for value, error in changes])
    by_name = defaultdict[str, float](float)
    for costs in (costs for trial in trials for costs in trial):
        for name, seconds in costs.by_name.items():
            by_name[name] += seconds * scale / len(trials)
    is_contended = any(costs.is_contended for trial in trials for costs in trial)
    replacement_error = noise_model.CONTENDED_REPLACEMENT_ERROR if is_contended else noise_model.REPLACEMENT_ERROR
    added = sum(fraction for fraction in by_name.values() if fraction > 0)
    removed = sum(fraction for fraction in by_name.values() if fraction < 0)
    return CostChange(
        change=combined.value - fusible_discount * scale,
        sampling_error=combined.error,
        systematic_error=math.hypot(
            noise_model.OPERATOR_ERROR * (added + removed),
            noise_model.EXCHANGE_ERROR * min(added, -removed),
            replacement_error * compute_mean("replaced") * scale,
            noise_model.HOST_SECONDS_ERROR * compute_mean("count_change") * scale,
            compute_mean("view_change") * scale,
            fusible_error,
        ),
        by_name=by_name,
        coverage=min(1.0, new_total / call),
    )


def estimate_from_replays(ratio: Ratio, old_replay: float, times: CallTimes, device: str) -> CostChange:
    """`ratio` is today's whole twin over the baseline's, which takes `old_replay` seconds for the input cycle."""
    new_replay = old_replay * ratio.typical
    scale = 1 / max(times.model, new_replay)
    change = (new_replay - old_replay) * scale
    error = noise_model.WHOLE_REPLAY_ERROR.get(device, noise_model.WHOLE_REPLAY_ERROR["cpu"])
    return CostChange(
        change=change,
        sampling_error=ratio.typical_error * new_replay * scale,
        systematic_error=math.hypot(
            error * old_replay * scale, (0.5 if times.is_compiled else noise_model.OPERATOR_ERROR / 3) * change
        ),
        coverage=min(1.0, new_replay / times.model),
    )


def _average_estimates(first: CostChange, second: CostChange) -> CostChange:
    """Return the inverse-variance mean, with the first's `by_name` and `coverage`."""
    weight = first.estimate.error**2 / (first.estimate.error**2 + second.estimate.error**2 or 1)
    return replace(
        first,
        change=first.change + weight * (second.change - first.change),
        sampling_error=math.hypot((1 - weight) * first.sampling_error, weight * second.sampling_error),
        systematic_error=math.hypot((1 - weight) * first.systematic_error, weight * second.systematic_error),
    )


def reconcile_estimates(operators: CostChange | None, replays: CostChange | None) -> CostChange:
    """Whole replays also see what no key shows, such as a node's attributes, so they win a contradiction."""
    if operators is None or replays is None:
        return operators or replays or CostChange()
    (first, first_error), (second, second_error) = operators.estimate, replays.estimate
    if abs(first - second) > _CONTRADICTION_Z * math.hypot(first_error, second_error):
        return replace(replays, by_name=operators.by_name)
    return replace(_average_estimates(operators, replays), coverage=replays.coverage)


def add_serial_estimate(threaded: CostChange, serial: CostChange) -> CostChange:
    """An edit may cost far more or less on one thread, so `serial` counts only where both are of a similar size."""
    if not (threaded.change and 1 / _MAX_SERIAL_RATIO < serial.change / threaded.change < _MAX_SERIAL_RATIO):
        return threaded
    error = math.hypot(serial.systematic_error, noise_model.SERIAL_ERROR * serial.change)
    return _average_estimates(threaded, replace(serial, systematic_error=error))


def add_python_costs(costs: CostChange, python: PythonDiff, device: str) -> CostChange:
    """Beside a GPU, added Python may run while the host would wait anyway, so it is as uncertain as new code."""
    change = python.repeated_fraction + python.added_fraction
    old_fraction = min(python.removed_fraction, noise_model.MAX_REMOVED_FRACTION)
    # The lines that remain take the same time on both sides, which gives the removed ones' time today.
    removed = old_fraction * max(0.0, 1 - costs.change - change) / (1 - old_fraction)
    if python.removed_fraction > noise_model.MAX_REMOVED_FRACTION:  # Too little remains to scale by.
        removed = max(removed, python.added_fraction)
    uncertain = python.added_fraction + abs(python.repeated_fraction) * (device != "cpu")
    return replace(
        costs,
        change=costs.change + change - removed,
        sampling_error=math.hypot(costs.sampling_error, python.sampling_error),
        systematic_error=math.hypot(
            costs.systematic_error,
            noise_model.PYTHON_LINE_ERROR * change * max(0.3, 1 - change),
            min(uncertain, noise_model.NEW_CODE_ERROR),
            noise_model.STORED_COST_ERROR * max(removed, min(python.added_fraction, python.removed_fraction)),
        ),
    )


def to_evidence(costs: CostChange, added: float, removed: float) -> Evidence:
    """`added` and `removed` are fractions of today's call, for work that no twin replays."""
    old_call = max(_MIN_DENOMINATOR, 1 - (costs.change + added - removed))
    systematic_error = math.hypot(
        costs.systematic_error,
        noise_model.SIDE_EFFECT_ERROR,
        noise_model.UNREPLAYABLE_ERROR * added,
        noise_model.STORED_COST_ERROR * removed,
    )
    # The errors are those of a change by `1 - old_call`. Dividing by `old_call` would hide the largest changes.
    slope = abs(math.log(old_call) / (1 - old_call)) if old_call != 1 else 1.0
    return Evidence(
        method="differential",
        statistic="differential",
        change=-math.log(old_call),
        standard_error=math.hypot(costs.sampling_error, systematic_error) * slope,
        systematic_error=systematic_error * slope,
    )

"""Evidence from the stored ratio: the model's time over a reference's, today against in the baseline."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from msgspec import structs

from ..baselines.entry import Entry, Ratio, Timing, Trace
from ..measure.generic import INTERPRETER, NUMERIC
from ..measure.loop import TWIN
from . import noise_model
from .diff_traces import is_compiled, is_same_machine, list_upgrades
from .evidence import Assessment, Evidence
from .noise_model import CRITICAL_VALUES, DEFAULT_NOISE, MIN_COVERAGE, NoiseModel
from .statistics import Estimate

_STATISTICS: tuple[Literal["typical", "mean"], ...] = ("typical", "mean")
_MEAN_ERROR_FACTOR = 1.5
"""Means vary more between processes than typical calls do. Tuned."""
_MIN_SUPPORT = 0.01


@dataclass(frozen=True)
class ComparisonContext:
    """What two timings have in common, beyond the test."""

    is_same_twin: bool = True
    is_same_machine: bool = True
    is_same_platform: bool = True
    is_same_gpu: bool = True
    is_same_runtime: bool = True
    uses_runtime: bool = False
    is_compiled: bool = False
    """The twin is eager, so another CPU may favour its kernels and not the model's."""
    changed_fraction: float = 0.0
    """The part of today's call that is changed or added work."""
    device_fraction: float = 0.0
    noise: NoiseModel = DEFAULT_NOISE


def create_context(old: Entry, new: Trace, *, is_same_twin: bool, changed_fraction: float) -> ComparisonContext:
    return ComparisonContext(
        is_same_twin=is_same_twin,
        is_same_machine=is_same_machine(old, new),
        is_same_platform=old.hardware.family == new.hardware.family,
        is_same_gpu=old.hardware.gpu == new.hardware.gpu,
        is_same_runtime=not list_upgrades(old, new),
        uses_runtime="torch" in old.versions or "onnxruntime" in old.versions,
        is_compiled=is_compiled(old),
        changed_fraction=changed_fraction,
        device_fraction=old.latency.device_fraction,
        noise=noise_model.get_noise_model(old.declared),
    )


def compare_timings(old: Timing, new: Timing, context: ComparisonContext) -> Assessment:
    """A twin shares an upgrade of its runtime with the model, so then the calibration workloads are used as well."""
    assessment = _compare_ratios(old, new, context)
    if context.is_same_runtime:
        return assessment
    coarse = _compare_ratios(old, new, replace(context, is_same_twin=False, changed_fraction=1.0))
    limit = CRITICAL_VALUES["typical"] * coarse.typical.standard_error
    resolution = math.expm1(limit + noise_model.Z_POWER * coarse.typical.standard_error)
    chosen = coarse if coarse.typical.change > limit else assessment
    return structs.replace(chosen, upgrade_resolution=resolution)


def _compare_ratios(old: Timing, new: Timing, context: ComparisonContext) -> Assessment:
    """The reference is a blend of the other targets, each for the part of the model's time that it represents."""
    noise = context.noise
    coverage = 1 / old.ratios[TWIN].typical if TWIN in old.ratios else 0.0
    is_same_replay = old.replay == new.replay
    has_same_steps = old.twin_step_count is None or old.twin_step_count == new.twin_step_count
    uses_twin = context.is_same_twin and is_same_replay and has_same_steps
    uses_twin &= TWIN in new.ratios and coverage >= MIN_COVERAGE
    # Neither sleep nor a GPU's work follows a host workload's speed.
    device_fraction = max(0.0, context.device_fraction - coverage * uses_twin)
    clock_fraction = device_fraction if context.device_fraction else old.idle_fraction
    host_fraction = 1 - clock_fraction
    covered = min(coverage, host_fraction)
    numeric = covered if coverage >= MIN_COVERAGE else host_fraction * (1 - old.interpreter_fraction)
    terms = [(clock_fraction, old.clock, new.clock)]
    for name, fraction in {TWIN if uses_twin else NUMERIC: numeric, INTERPRETER: host_fraction - numeric}.items():
        is_known = name in old.ratios and name in new.ratios and is_same_replay
        terms.append((fraction, old.ratios[name], new.ratios[name]) if is_known else (fraction, old.clock, new.clock))
    typical, mean = _blend_ratios(terms, "typical"), _blend_ratios(terms, "mean")

    uncovered = 1 - covered * uses_twin - device_fraction
    spreads = [noise.process, noise.uncovered * uncovered, noise.mismatch * min(1, max(0, coverage - 1)) * uses_twin]
    spreads.append(noise.threads * host_fraction * (old.is_threaded and uses_twin and not context.device_fraction))
    if context.is_same_machine:
        drift = abs(math.log(new.clock.typical / old.clock.typical) - typical.value)
        spreads.append(drift * (noise.drift + noise.uncovered_drift * uncovered))
    else:
        spreads.append(noise.foreign + noise.uncovered_foreign * (1 if context.is_compiled else uncovered))
        spreads += [noise.other_platform * (not context.is_same_platform)]
        spreads += [noise.other_gpu * device_fraction * (not context.is_same_gpu)]
    is_native = coverage >= MIN_COVERAGE if TWIN in old.ratios else context.uses_runtime
    if not uses_twin and (is_native or old.is_threaded or not is_same_replay):
        spreads.append(uncovered * (noise.native_threads if old.is_threaded or not is_same_replay else noise.native))
    systematic_error = math.hypot(*spreads)

    # Idle time is the call's own, and so is a mean that exceeds the typical call. A slow machine causes neither.
    added_idle = new.idle_fraction * new.clock.typical / old.clock.typical - old.idle_fraction
    is_idle = added_idle > math.expm1(typical.value) / 2
    # Only work that changed may have become slower for another reason, and then by no more than it takes.
    is_supported = is_idle or context.changed_fraction > max(_MIN_SUPPORT, -math.expm1(-typical.value) / 2)
    machine_bound = (
        0.0 if is_supported else math.log1p(noise_model.MACHINE_SLOWDOWN * max(0, uncovered - old.idle_fraction))
    )
    mean_bound = min(machine_bound, max(0.0, typical.value) + CRITICAL_VALUES["mean"] * mean.error)
    disturbance = _estimate_disturbance(old, new, noise)
    evidence = Evidence(
        method="twin" if uses_twin else "generic",
        statistic="typical",
        change=typical.value,
        standard_error=math.hypot(typical.error, systematic_error, disturbance),
        systematic_error=math.hypot(systematic_error, disturbance),
        machine_bound=machine_bound,
    )
    mean_systematic_error = math.hypot(_MEAN_ERROR_FACTOR * systematic_error, disturbance)
    # The mean and the typical call share their references, so those errors cancel in the difference between them.
    stall_systematic_error = math.hypot(_MEAN_ERROR_FACTOR * noise.process, disturbance)
    stall_limit = CRITICAL_VALUES["mean"] * math.hypot(mean.error, stall_systematic_error)
    if mean.value - typical.value > stall_limit:
        mean_systematic_error = stall_systematic_error
    return Assessment(
        typical=evidence,
        mean=structs.replace(
            evidence,
            statistic="mean",
            change=mean.value,
            standard_error=math.hypot(mean.error, mean_systematic_error),
            systematic_error=mean_systematic_error,
            machine_bound=mean_bound,
        ),
        twin_coverage=coverage if uses_twin else None,
        is_contended=old.is_contended or new.is_contended,
    )


def _estimate_disturbance(old: Timing, new: Timing, noise: NoiseModel) -> float:
    # A call of microseconds takes milliseconds when its threads meet at a barrier and one of them has no core.
    stall = -math.log1p(-max(old.stall_fraction, new.stall_fraction)) / noise_model.Z_SUSPICIOUS
    return max(
        stall,
        noise.contended * (old.is_contended or new.is_contended),
        noise.gpu_disturbed * (old.is_gpu_disturbed or new.is_gpu_disturbed),
    )


def _blend_ratios(terms: list[tuple[float, Ratio, Ratio]], statistic: str) -> Estimate:
    """The terms' errors are summed linearly, because they all contain the model's own."""
    value = sum(weight * math.log(getattr(new, statistic) / getattr(old, statistic)) for weight, old, new in terms)
    error = f"{statistic}_error"
    return Estimate(
        value, sum(weight * math.hypot(getattr(old, error), getattr(new, error)) for weight, old, new in terms)
    )


def compare_pair(timing: Timing) -> Assessment:
    """For trials in which another revision took the twin's place, so that the expected ratio is exactly 1."""
    ratio, disturbance = timing.ratios[TWIN], _estimate_disturbance(timing, timing, noise_model.REVISION_NOISE)
    typical, mean = (
        Evidence(
            method="revision",
            statistic=statistic,
            change=math.log(getattr(ratio, statistic)),
            standard_error=math.hypot(getattr(ratio, f"{statistic}_error"), disturbance),
            systematic_error=disturbance,
        )
        for statistic in _STATISTICS
    )
    return Assessment(typical=typical, mean=mean, is_contended=timing.is_contended)

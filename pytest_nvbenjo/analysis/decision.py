"""From evidence to a latency verdict, and to whether more trials could change it."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from .evidence import Assessment, Evidence
from .noise_model import (
    COST_VARIATION,
    CRITICAL_VALUES,
    FAILING_TRIAL_COUNTS,
    LARGE_CHANGE,
    PLACEMENT_VARIATION,
    Z_INTERVAL,
    Z_POWER,
    Z_SUSPICIOUS,
)

_CONTRADICTION_Z = 3.0
_SETTLED_Z = 1.5
"""More trials are unlikely to move an estimate by more of its sampling error than this."""
_MIN_MARGIN = 0.025
"""An interval that ends within this, or within one more tolerance, beyond the tolerance is narrow enough to pass."""
_ALWAYS_SUSPICIOUS = math.log(2)
_SUSPICIOUS_STALL = math.log(1.2)
_HIGH_COVERAGE = 0.7
_DRIFT_FRACTION = 0.5

LatencyVerdict = Literal["unchanged", "improved", "regressed", "inconclusive"]
Unknown = Literal["upgrade", "contention", "machine", "changed code", "noise"]


@dataclass(frozen=True)
class Decision:
    verdict: LatencyVerdict
    evidence: Evidence
    """What the verdict rests on."""
    resolution: float
    """The slowdown that this evidence would have failed 95% of the time."""
    is_settled: bool
    unknown: Unknown | None = None
    is_unbounded: bool = False
    """The work changed, and a large slowdown is not ruled out."""
    needs_confirmation: bool = False
    """Only a stored ratio fails. It includes the between-process variance, which only another process can sample."""


def compute_interval(evidence: Evidence) -> tuple[float, float]:
    """An edit's cost also varies from process to process. That cannot make it a slowdown, so no test includes it."""
    variation = 0.0
    if evidence.method == "differential":
        variation = math.hypot(COST_VARIATION * min(abs(evidence.change), LARGE_CHANGE), PLACEMENT_VARIATION)
    half_width = Z_INTERVAL * math.hypot(evidence.standard_error, variation)
    low, high = evidence.change + min(0, evidence.host_change), evidence.change + max(0, evidence.host_change)
    return to_fraction(low - half_width), to_fraction(high + half_width)


def to_fraction(log_ratio: float) -> float:
    return math.expm1(min(log_ratio, 50.0))


def is_stall_suspected(assessment: Assessment, tolerance: float) -> bool:
    """Return whether the mean grew, and by more than the typical call did."""
    mean, threshold = assessment.mean, math.log1p(tolerance)
    noise_limit = Z_SUSPICIOUS * mean.systematic_error
    if not assessment.is_contended:  # A drift of the reference cancels between the mean and the typical call.
        noise_limit = min(noise_limit, _SUSPICIOUS_STALL)
    return mean.change > threshold and mean.change - assessment.typical.change > max(threshold, noise_limit)


def decide_latency(assessment: Assessment, tolerance: float) -> Decision:
    threshold = math.log1p(tolerance)
    typical, mean, differential = assessment.typical, assessment.mean, assessment.differential

    def get_limit(evidence: Evidence) -> float:
        clear_change = CRITICAL_VALUES[evidence.statistic] * evidence.standard_error
        return max(threshold, clear_change, evidence.machine_bound) - min(0, evidence.host_change)

    def get_upper_bound(evidence: Evidence) -> float:
        return evidence.change + Z_INTERVAL * evidence.standard_error

    def is_suspicious(evidence: Evidence) -> bool:
        cutoff = LARGE_CHANGE if assessment.unmeasured_fraction > threshold else _ALWAYS_SUSPICIOUS
        # Memory-bound code drifts against the calibration workloads by far more than their usual error.
        noise_limit = max(Z_SUSPICIOUS * evidence.standard_error, _DRIFT_FRACTION * evidence.machine_bound)
        return evidence.change > max(threshold, min(cutoff, noise_limit))

    def create_decision(
        verdict: LatencyVerdict, evidence: Evidence, is_settled: bool, unknown: Unknown | None = None
    ) -> Decision:
        basis = typical if evidence is mean else evidence
        resolution = to_fraction(get_limit(basis) + Z_POWER * basis.standard_error)
        # Where a twin measures what changed, a stored ratio that is merely uncertain says nothing about the change.
        is_measured = evidence is not differential and evidence.change < _ALWAYS_SUSPICIOUS
        is_measured &= (assessment.twin_coverage or 0) > _HIGH_COVERAGE and assessment.unmeasured_fraction <= threshold
        is_unbounded = verdict == "inconclusive" and assessment.is_work_changed and not is_measured
        is_unbounded &= get_upper_bound(evidence) > LARGE_CHANGE
        if assessment.has_python_cost and differential:  # Either estimate can rule a large slowdown out.
            bound = get_upper_bound(differential) - math.log1p(-min(0.99, assessment.unmeasured_fraction))
            is_unbounded = verdict == "inconclusive" and min(bound, get_upper_bound(typical)) > LARGE_CHANGE
        elif evidence.method != "revision" and not differential and assessment.unmeasured_fraction <= threshold:
            is_unbounded = False  # What changed was measured, and costs next to nothing.
        resolution = max(resolution, assessment.upgrade_resolution or 0)
        return Decision(verdict, evidence, resolution, is_settled, unknown, is_unbounded)

    # The stored ratio sees the whole call, so it overrules a differential estimate that it clearly contradicts.
    gap = 0.0
    if differential:
        gap = (typical.change - differential.change) / math.hypot(typical.standard_error, differential.standard_error)
    failing = [evidence for evidence in (typical, mean) if evidence.change > get_limit(evidence)]
    if differential and differential.change > get_limit(differential) and (gap > -_CONTRADICTION_Z or failing):
        is_clear = differential.change - get_limit(differential) > _SETTLED_Z * differential.sampling_error
        # If the whole call grew far more than its operators did, the whole call's figure is the one to report.
        return create_decision(
            "regressed", failing[0] if failing and gap > _CONTRADICTION_Z else differential, is_clear
        )
    if failing:
        is_clear = failing[0].change - get_limit(failing[0]) > _SETTLED_Z * failing[0].sampling_error
        return replace(create_decision("regressed", failing[0], is_clear), needs_confirmation=True)

    main = differential if differential and gap < Z_INTERVAL else typical
    noise: Unknown = "contention" if assessment.is_contended else "noise"
    if suspicious := next(filter(is_suspicious, (typical, mean)), None):
        is_machine = CRITICAL_VALUES[suspicious.statistic] * suspicious.standard_error < suspicious.change
        return create_decision("inconclusive", suspicious, is_machine, "machine" if is_machine else noise)
    if -main.change > get_limit(main) and typical.change < 0 and mean.change < Z_INTERVAL * mean.standard_error:
        return create_decision("improved", main, -main.change - get_limit(main) > _SETTLED_Z * main.sampling_error)
    reach = max(2 * threshold, threshold + _MIN_MARGIN)
    # These two measure the change itself, so their intervals have to be narrow.
    direct = typical if typical.method == "revision" else differential
    if direct and assessment.has_python_cost:
        bound = get_upper_bound(direct) + assessment.resized_fraction
        is_final = bound - Z_INTERVAL * direct.sampling_error > reach
        if bound > reach and get_upper_bound(typical) > reach:
            return create_decision("inconclusive", direct, is_final, "changed code" if is_final else noise)
    if direct and (is_suspicious(direct) or (get_upper_bound(direct) > reach and not assessment.has_python_cost)):
        return create_decision("inconclusive", direct, False, noise)
    if assessment.unmeasured_fraction > LARGE_CHANGE and get_upper_bound(typical) > max(LARGE_CHANGE, threshold):
        is_final = typical.change + Z_INTERVAL * (typical.systematic_error - typical.sampling_error) > LARGE_CHANGE
        return create_decision("inconclusive", typical, is_final, noise if assessment.is_contended else "changed code")

    def is_clear_pass(evidence: Evidence) -> bool:
        limit = max(threshold, CRITICAL_VALUES[evidence.statistic] * evidence.systematic_error, evidence.machine_bound)
        return evidence.change + _SETTLED_Z * evidence.sampling_error < limit

    is_settled = all(is_clear_pass(evidence) for evidence in (typical, differential) if evidence)
    is_settled &= not is_stall_suspected(assessment, tolerance)
    if assessment.upgrade_resolution is not None:
        return create_decision("inconclusive", typical, is_settled, "upgrade")
    return create_decision("unchanged", main, is_settled)


def should_stop(decision: Decision, trial_count: int, needs_more_calls: bool = False) -> bool:
    """The schedule is fixed, so that a test's false-alarm probability does not depend on which other tests run."""
    if trial_count >= FAILING_TRIAL_COUNTS[-1]:
        return True
    can_stop = decision.verdict == "unchanged" or decision.unknown == "upgrade" or trial_count in FAILING_TRIAL_COUNTS
    return can_stop and decision.is_settled and not needs_more_calls

"""Times a model against a stored baseline, until the evidence settles the verdict."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from statistics import median

from ..analysis.assessment import CostSamples, WorkDiff, assess_latency
from ..analysis.decision import decide_latency, is_stall_suspected, should_stop, to_fraction
from ..analysis.diff_traces import is_compiled, is_same_machine
from ..analysis.differential import OperatorCosts, compute_operator_costs
from ..analysis.evidence import Assessment
from ..analysis.noise_model import EXTREME_CHANGE, FAILING_TRIAL_COUNTS, GPU_REPLAY_NOISE
from ..analysis.operator_causes import StepKeys
from ..analysis.summary import estimate_replay_ratio, summarize_trials
from ..backends.base import Twin
from ..baselines.entry import Baseline, Timing
from ..errors import TwinUnavailable
from ..measure.loop import MODEL, NEW_REPLAY, OLD_REPLAY, TWIN, Trial
from ..measure.targets import CompositeTarget, LocalTarget, TimingTarget
from ..units import format_change
from .case import RunConfig
from .diff_work import diff_lines, diff_work
from .driver import Driver
from .record_trace import TracedModel, profile_python
from .run_trial import TRIAL_SECONDS, Timer
from .trace_python import SAMPLING_SECONDS
from .twins import TwinSet, count_steps

_MAX_BLOCK_RATIO = 10
_MIN_CHANGED_CALL_COUNT = 12
"""New code may stall only some calls, so it passes only after this many consecutive ones."""
_HOST_BOUND_FRACTION = 0.8
_GPU_REPLAY_SECONDS = 1.0
"""Whole replays are all that a GPU has for its differential estimate, so its trials are longer."""
_STALL_TRIAL_SECONDS = 1.5
"""A stall in one call of ten is clear only once each batch of the mean's error holds about one."""
_CONFIRMATION_COUNTS = {True: 1, False: 3}
"""Fresh processes that have to repeat a slowdown, by whether the work has changed."""


@dataclass(frozen=True)
class LatencyComparison:
    assessment: Assessment
    timing: Timing
    is_serial: bool = False
    uses_twin: bool = False
    steps: StepKeys = field(default_factory=StepKeys)


@dataclass
class _Samples:
    trials: list[Trial] = field(default_factory=list)
    operator_costs: list[list[OperatorCosts]] = field(default_factory=list)
    serial_costs: list[list[OperatorCosts]] = field(default_factory=list)
    replayed_digests: set[str] = field(default_factory=set)
    twin_step_count: int | None = None
    host_seconds_change: float = 0.0


@dataclass(frozen=True)
class _TrialPlan:
    driver: Driver
    timer: Timer
    old_twins: TwinSet
    new_twins: TwinSet
    work: WorkDiff
    serial_target: LocalTarget | None
    is_contended: bool
    is_stall_suspected: bool
    min_call_count: int


def _add_host_time(
    traced: TracedModel, old: Mapping[str, Twin], new: Mapping[str, Twin], samples: _Samples
) -> dict[str, TimingTarget]:
    """A replay has no module code around its launches. Both get today's, so that the bottleneck is the model's."""
    seconds = 0.0
    if any(twin.add_host_time for twin in new.values()):
        launch, call = traced.model.target.measure_launch()
        replay_launch, replay_call = map(
            sum, zip(*(each.target.measure_launch() for each in new.values()), strict=True)
        )
        seconds = max(0.0, launch - replay_launch, call - replay_call)
        change = seconds * (1 - (count_steps(old) or 0) / (count_steps(new) or 1))
        samples.host_seconds_change = change if launch > _HOST_BOUND_FRACTION * call else 0.0
    return {
        name: CompositeTarget(
            [each.add_host_time(seconds) if each.add_host_time else each.target for each in twins.values()]
        )
        for name, twins in ((OLD_REPLAY, old), (NEW_REPLAY, new))
    }


def _profile_twins(
    plan: _TrialPlan, old_twins: Mapping[str, Twin], new_twins: Mapping[str, Twin], samples: _Samples, is_serial: bool
) -> None:
    costs, is_contended = [], plan.is_contended and not is_serial
    for name in sorted({*old_twins, *new_twins}):
        profilers = [twins[name].profiler if name in twins else None for twins in (old_twins, new_twins)]
        old, new = plan.timer.profile_operators(profilers, is_contended)
        samples.replayed_digests |= {key.digest for key in (*old.keys, *new.keys)}
        costs.append(compute_operator_costs(plan.work.structures.get(name), old, new, is_contended))
    (samples.serial_costs if is_serial else samples.operator_costs).append(costs)


def _run_trial(plan: _TrialPlan, samples: _Samples) -> None:
    diffs, is_serial = plan.work.structures, plan.serial_target is not None
    is_cpu = plan.driver.traced.device == "cpu"
    is_extended = len(samples.trials) >= FAILING_TRIAL_COUNTS[0]
    # More minima under contention narrow little, so later trials time the operators on one thread.
    is_serial_profile = is_serial and is_extended and plan.is_contended
    old_twins: dict[str, Twin] = {}
    replays: dict[str, TimingTarget] = {}
    if diffs:
        old_twins, new_twins = (
            each.build_twins(is_serial=is_serial_profile, should_profile=True)
            for each in (plan.old_twins, plan.new_twins)
        )
        if is_cpu:
            _profile_twins(plan, old_twins, new_twins, samples, is_serial_profile)
        # Whole replays cannot leave out the operators that vary, and have to run on the model's own threads.
        is_comparable = not (is_serial or any(diff.excluded_digests for diff in diffs.values()))
        if is_comparable and not is_cpu:
            replays = _add_host_time(plan.driver.traced, old_twins, new_twins, samples)
        elif is_comparable and plan.driver.is_plain and any(diff.count_changes is None for diff in diffs.values()):
            replays = {NEW_REPLAY: CompositeTarget([twin.target for twin in new_twins.values()])}
        del new_twins
    if is_serial != is_serial_profile or not diffs:
        old_twins.clear()
        old_twins = plan.old_twins.build_twins(is_serial=is_serial)
    targets = plan.driver.get_targets(plan.old_twins, old_twins)
    targets[MODEL] = plan.serial_target or targets[MODEL]
    samples.twin_step_count = count_steps(old_twins)
    seconds = _GPU_REPLAY_SECONDS if OLD_REPLAY in replays else TRIAL_SECONDS
    seconds = _STALL_TRIAL_SECONDS if plan.is_stall_suspected and is_extended else seconds
    samples.trials.append(
        plan.timer.run_trial(
            targets | (replays if TWIN in targets else {}), seconds, min_call_count=plan.min_call_count
        )
    )


def _assess_samples(plan: _TrialPlan, samples: _Samples, old: Baseline, traced: TracedModel) -> LatencyComparison:
    noise, example_count = plan.driver.noise, plan.timer.example_count
    timing = summarize_trials(samples.trials, plan.timer.block_size, noise, samples.twin_step_count)
    replay_ratio, old_replay_seconds = (
        estimate_replay_ratio(samples.trials, noise if traced.device == "cpu" else GPU_REPLAY_NOISE),
        0.0,
    )
    if replay_ratio:
        rounds = [each for trial in samples.trials for each in trial.rounds]
        fraction = median(each.get(OLD_REPLAY, each[TWIN]).typical / each[MODEL].typical for each in rounds)
        old_replay_seconds = fraction * timing.clock.typical * example_count
    cost_samples = None
    if samples.operator_costs or replay_ratio:
        digests = samples.replayed_digests if samples.operator_costs else None
        cost_samples = CostSamples(
            samples.operator_costs,
            digests,
            replay_ratio,
            old_replay_seconds,
            samples.host_seconds_change,
            samples.serial_costs,
        )
    old_timing = (plan.serial_target and old.entry.serial_latency) or old.entry.latency
    assessment = assess_latency(
        old.entry,
        traced.trace,
        (old_timing, timing),
        plan.work,
        cost_samples,
        example_count=example_count,
        is_compiled=is_compiled(traced.trace) or is_compiled(old.entry),
    )
    return LatencyComparison(assessment, timing, plan.serial_target is not None, TWIN in timing.ratios)


def compare_with_baseline(
    driver: Driver, timer: Timer, traced: TracedModel, old: Baseline, old_twins: TwinSet, is_contended: bool
) -> LatencyComparison:
    """`is_contended`: other processes have already delayed the model's threads."""
    entry, notes = old.entry, traced.model.notes
    work, new_twins = diff_work(old, old_twins, traced)
    can_be_serial = entry.serial_latency is not None and driver.supports_serial
    samples, tolerance = _Samples(), driver.options.latency_tolerance
    may_stall = is_short = False
    with ExitStack() as exit_stack:
        serial_target = None
        while True:
            try:
                if can_be_serial and serial_target is None and (is_contended or entry.latency.is_contended):
                    can_be_serial = False
                    serial_target, samples = exit_stack.enter_context(driver.open_serial_target()), _Samples()
                # The baseline's block size keeps the ratio comparable, unless the model has become far slower.
                block_size = ((serial_target and entry.serial_latency) or entry.latency).calls_per_block
                timer.block_size = (
                    block_size if block_size <= _MAX_BLOCK_RATIO * driver.block_size else driver.block_size
                )
                call_count = _MIN_CHANGED_CALL_COUNT * is_short
                plan = _TrialPlan(
                    driver, timer, old_twins, new_twins, work, serial_target, is_contended, may_stall, call_count
                )
                _run_trial(plan, samples)
            except TwinUnavailable as error:
                notes.append(f"a twin cannot run here, so the comparison is coarser: {error}")
                if work.structures:  # It may be today's twin that cannot run.
                    work = WorkDiff(python=work.python, has_unmeasurable_change=True)
                else:
                    old_twins = TwinSet({}, old_twins.config)
                samples = _Samples()
                continue
            if work.python.has_cost and len(samples.trials) > 1:
                traced = profile_python(traced, timer.limit_seconds(SAMPLING_SECONDS))
                work = replace(work, python=diff_lines(entry, traced))
                plan = replace(plan, work=work)
            comparison = _assess_samples(plan, samples, old, traced)
            if comparison.timing.is_contended and not is_contended and (can_be_serial or work.structures):
                is_contended, samples = True, _Samples()
                continue
            decision = decide_latency(comparison.assessment, tolerance)
            may_stall = is_stall_suspected(comparison.assessment, tolerance)
            has_minimum = len(samples.trials) > 1 or driver.options.max_time is not None
            is_short = work.python.is_code_changed and decision.verdict == "unchanged"
            is_short &= max(len(trial.wall) for trial in samples.trials) < _MIN_CHANGED_CALL_COUNT
            if should_stop(decision, len(samples.trials), is_short) or (timer.is_expired and has_minimum):
                return replace(comparison, steps=_list_step_keys(old_twins, new_twins, traced, work))


def _list_step_keys(old: TwinSet, new: TwinSet, traced: TracedModel, work: WorkDiff) -> StepKeys:
    record = next((record for record in traced.records if record.runtime.name == "torch"), None)
    if not (record and all("torch" in each for each in (work.structures, old.factories, new.factories))):
        return StepKeys()
    old_keys, new_keys = (each.factories["torch"].structure.keys or () for each in (old, new))
    return StepKeys(old_keys, new_keys, record.trace.step_sites, len(traced.model.target.steps))


def confirm_in_fresh_processes(
    assessment: Assessment, traced: TracedModel, old: Baseline, config: RunConfig
) -> Assessment:
    """Return the first assessment that does not repeat a slowdown which only the stored ratio shows.

    Changed settings are cause enough, and may come from an import that a fresh process would not make.
    """
    options, notes = traced.model.case.options, traced.model.notes
    decision = decide_latency(assessment, options.latency_tolerance)
    has_cause = is_same_machine(old.entry, traced.trace) and old.entry.settings != traced.trace.settings
    is_extreme = decision.evidence.change > max(EXTREME_CHANGE, math.log1p(options.latency_tolerance))
    if not (decision.needs_confirmation and options.fresh_process and config.repeat) or has_cause or is_extreme:
        return assessment
    for index in range(_CONFIRMATION_COUNTS[assessment.is_work_changed]):
        config.progress("repeating in a fresh process")
        repeated = config.repeat(old, index == 0)
        if isinstance(repeated, str):
            notes.append(f"not confirmed in a fresh process: {repeated}")
            break
        if decide_latency(repeated, options.latency_tolerance).verdict != "regressed":
            change = format_change(to_fraction(decision.evidence.change))
            notes.append(f"a reading of {change} did not repeat in a fresh process")
            return repeated
    return assessment

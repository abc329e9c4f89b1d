"""One case, from its options and baselines to a result."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from msgspec import structs

from ..analysis import budgets
from ..analysis.baseline_choice import compute_generation
from ..analysis.decision import decide_latency
from ..analysis.diff_python import PythonDiff, get_comparable_code
from ..analysis.diff_traces import list_upgrades
from ..analysis.evidence import Assessment
from ..analysis.explanation import WorkDetails, explain_change
from ..analysis.generation import check_token_budgets
from ..analysis.lineage import link_entry
from ..analysis.memoization import check_memoization
from ..analysis.memory import choose_nearest, compare_memory, translate_peak
from ..analysis.operator_causes import StepKeys
from ..analysis.summary import summarize_trials
from ..analysis.verdict import Judgement, find_missing_baseline, find_redeclaration, is_peak_portable, judge_entry
from ..baselines import codec
from ..baselines.entry import REPLAY, SCHEMA, Baseline, Entry, MemorySites
from ..errors import TwinUnavailable
from ..results import Event, Finding, Memory, Result, Verdict, combine_findings
from .build_result import build_result, measure_figures
from .case import Case, Outcome, RunConfig, load_reference
from .compare_baseline import compare_with_baseline, confirm_in_fresh_processes
from .compare_revision import compare_with_revision, compare_with_saved_commit
from .diff_work import diff_lines
from .driver import Driver
from .load_model import load_model, warm_up_model
from .measure_memory import confirm_retained, locate_memory, measure_memory
from .record_baseline import Figures, build_entry, record_baseline, remove_names
from .record_trace import TracedModel, add_counters, profile_model, profile_python, record_trace
from .refine_profile import refine_profile
from .run_trial import Timer
from .trace_python import SAMPLING_SECONDS, STAGE_SECONDS, is_pipeline
from .twins import TwinSet

_REPORTED_SECONDS = {True: 0.1, False: 1.0}
"""By whether the case has a baseline. Without one, the reported calls are all that is measured."""
_BUDGET_CONFIRMATION_SECONDS = 3.0


@dataclass(frozen=True)
class _Reference:
    """What a model is compared with."""

    baseline: Baseline
    traced: TracedModel
    """Today's trace, in the baseline's format."""
    twins: TwinSet
    translated_memory: Memory | None


@dataclass(frozen=True)
class _Comparison:
    entry: Entry
    assessment: Assessment
    judgement: Judgement
    traced: TracedModel
    python: PythonDiff
    changes: tuple[str, ...] = ()

    @property
    def verdict(self) -> Verdict:
        return combine_findings(self.judgement.findings)


def run_case(
    case: Case, stored: Sequence[Baseline], config: RunConfig, create_driver: Callable[[TracedModel], Driver] = Driver
) -> Outcome:
    """`stored` holds every machine's baseline for the case."""
    with load_model(case, config.cache) as model:
        if config.once:
            device = model.workload.device or case.options.device or "cpu"
            return Outcome(Result(id=case.id, device=device, batch_size=model.workload.batch_size, output=model.output))
        config.progress("warming up")
        traced = record_trace(model, warm_up_model(model), config.machine)
        outcome = _measure_model(create_driver(traced), stored, config)
        return structs.replace(outcome, events=profile_model(traced, config.profile) if config.profile else [])


def profile_case(case: Case, config: RunConfig) -> list[Event]:
    """Return the profile alone, without timing."""
    with load_model(case, config.cache) as model:
        traced = record_trace(model, warm_up_model(model))
        return profile_model(traced, config.profile) if config.profile else []


def _measure_model(driver: Driver, stored: Sequence[Baseline], config: RunConfig) -> Outcome:
    traced, options = driver.traced, driver.options
    old = load_reference(stored, traced.trace, config) if options.baseline else None
    reference, missing = _prepare_reference(old, stored, traced, config) if options.baseline else (None, None)
    memory, sites = _measure_memory(traced, reference, config)

    timer = driver.create_timer(config.progress)
    figures, over_budget = _measure_against_budgets(driver, timer, memory, sites)
    traced = add_counters(traced)
    if is_pipeline(traced.model, traced.python):
        traced = profile_python(traced, timer.limit_seconds(STAGE_SECONDS))

    comparison = _compare_with_reference(driver, timer, reference, figures, config) if reference else None
    should_save = options.baseline and _should_record(old, comparison, traced, config)
    measured = Baseline(comparison.entry) if comparison else None
    if should_save:
        config.progress("recording")
        measured = _link_baseline(old, record_baseline(driver, timer, traced, figures), comparison, options.twin)
    elif options.baseline and measured is None:
        # With the calibration workloads beside it, a later run can still be compared with this one.
        trial = timer.run_trial(driver.get_targets(TwinSet.from_trace({}, traced.trace, traced), {}))
        measured = Baseline(build_entry(traced, figures, summarize_trials([trial], timer.block_size, driver.noise)))
    if measured and not options.twin:
        measured = structs.replace(measured, entry=remove_names(measured.entry))

    judgement = comparison.judgement if comparison else Judgement([missing] if missing else [])
    if options.baseline:
        judgement = judgement._replace(findings=[Finding("saved", "saved")]) if config.save else judgement
        judgement = check_memoization(
            judgement, traced.model.first_call_seconds, figures.reported.speed.median, traced.warm_up.repeats_output
        )
    changes = comparison.changes if comparison else ()
    result = build_result(traced, figures, [*judgement.findings, *over_budget], judgement.comparison, changes)
    if not (old and comparison) or config.revision or config.save:
        return Outcome(result, measured, should_save, is_first_token_optional=bool(config.revision))
    digest = codec.compute_digest(old.entry)
    return Outcome(result, measured, should_save, [], comparison.assessment, digest, not old.entry.token_times)


def _should_record(
    old: Baseline | None, comparison: _Comparison | None, traced: TracedModel, config: RunConfig
) -> bool:
    """Return whether to measure all that a baseline stores, for a save or for a later `accept`."""
    if not (config.save or config.should_export_baseline):
        return False
    if old is None or comparison is None:
        return True
    if comparison.verdict == "inconclusive":
        return config.save
    # Otherwise every later run would have to time the same change of code again.
    is_edited = comparison.python.is_changed
    return comparison.verdict != "unchanged" or is_edited or config.should_rewrite or _must_rewrite(old, traced)


def _link_baseline(old: Baseline | None, new: Baseline, comparison: _Comparison | None, has_names: bool) -> Baseline:
    """Give the new entry its generation, and its measured change against the old one."""
    entry, has_changed = new.entry, False
    if old and comparison:
        has_changed = comparison.verdict in ("regressed", "improved")
        has_changed |= comparison.python.is_code_changed
        cause = comparison.changes[0] if comparison.changes and has_names else ""
        entry = link_entry(old.entry, entry, comparison.judgement, cause)
    generation = compute_generation(old.entry if old else None, entry, has_changed)
    return Baseline(structs.replace(entry, generation=generation), new.recipe)


def _must_rewrite(old: Baseline, traced: TracedModel) -> bool:
    entry, options = old.entry, traced.model.case.options
    is_outdated = entry.schema != SCHEMA or entry.latency.replay != REPLAY or bool(list_upgrades(entry, traced.trace))
    is_incomplete = (old.recipe is not None) != options.twin or entry.latency.is_contended
    is_incomplete |= options.generate is not None and entry.token_times is None
    is_incomplete |= get_comparable_code(entry, traced.trace) is None
    return entry.machine != traced.trace.machine or is_outdated or is_incomplete


def _prepare_reference(
    old: Baseline | None, stored: Sequence[Baseline], traced: TracedModel, config: RunConfig
) -> tuple[_Reference | None, Finding | None]:
    """Return the reference, or the finding that says why there is none."""
    options = traced.model.case.options
    if old is None:
        return None, find_missing_baseline(stored, config.revision.name if config.revision else None)
    entry = old.entry
    if entry.schema != SCHEMA:
        traced = record_trace(traced.model, traced.warm_up, config.machine, entry.schema)
    if not config.revision and (redeclaration := find_redeclaration(entry, traced.trace)):
        return None, redeclaration
    twins, translated_memory = TwinSet.from_trace({}, entry, traced), None
    if old.recipe and options.twin and not config.revision:
        try:
            twins = TwinSet.from_trace(old.recipe.twins, entry, traced)
        except TwinUnavailable as error:
            traced.model.notes.append(f"the baseline's twin cannot run here, so the comparison is coarser: {error}")
    if options.measure_memory and entry.twin_peak_bytes is not None and not is_peak_portable(entry, traced.trace):
        with suppress(TwinUnavailable):
            if (twin_peak := twins.measure_peak()) is not None:
                translated_memory = translate_peak(entry.memory, entry.twin_peak_bytes, twin_peak)
    return _Reference(old, traced, twins, translated_memory), None


def _measure_memory(traced: TracedModel, reference: _Reference | None, config: RunConfig) -> tuple[Memory, MemorySites]:
    options, memory, sites = traced.model.case.options, Memory(), MemorySites()
    if options.measure_memory:
        config.progress("measuring memory")
        memory, sites = measure_memory(traced)
        expected = reference and (reference.translated_memory or reference.baseline.entry.memory)
        if expected and compare_memory(expected, memory, options):
            memory = choose_nearest(expected, memory, measure_memory(traced)[0])
            memory = memory if config.save else confirm_retained(expected, memory, traced, config)
        if expected and expected.peak is not None and expected.retained is None and memory.retained:
            traced.model.notes.append("retained memory was not compared, as the baseline has none. Save it again")
    for record in (*traced.records, *(reference.traced.records if reference else ())):
        record.probe.release_copies()
    return memory, sites


def _measure_against_budgets(
    driver: Driver, timer: Timer, memory: Memory, sites: MemorySites
) -> tuple[Figures, list[Finding]]:
    """A missed budget is measured again, for longer, before it fails."""
    options = driver.options
    for seconds in (_REPORTED_SECONDS[options.baseline], _BUDGET_CONFIRMATION_SECONDS):
        reported = driver.report_times(timer, seconds)
        figures = measure_figures(driver.traced, reported, memory, sites)
        findings = budgets.check_time_budgets(reported.speed, reported.speed_without_cpu_wait, options)
        findings += check_token_budgets(figures.generation, options, reported.timing.is_contended)
        if options.iterations or combine_findings(findings) != "regressed" or timer.is_expired:
            break
    return figures, findings + budgets.check_memory_budgets(memory, options)


def _compare_with_reference(
    driver: Driver, timer: Timer, reference: _Reference, figures: Figures, config: RunConfig
) -> _Comparison:
    old, traced, alone = reference.baseline, add_counters(reference.traced), figures.reported.timing
    if diff_lines(old.entry, traced).is_changed:
        traced = profile_python(traced, timer.limit_seconds(SAMPLING_SECONDS), should_repeat=True)
    if config.revision:
        latency = compare_with_revision(timer, traced, old.entry, config.revision)
        assessment = latency.assessment
    else:
        latency = compare_with_baseline(driver, timer, traced, old, reference.twins, alone.is_contended)
        assessment = compare_with_saved_commit(latency.assessment, timer, traced, old.entry, config)
        if assessment is latency.assessment and not config.save:
            assessment = confirm_in_fresh_processes(assessment, traced, old, config)
    assessment = structs.replace(assessment, expected_memory=reference.translated_memory)
    if (
        not traced.python.samples
        and decide_latency(assessment, driver.options.latency_tolerance).verdict == "regressed"
    ):
        traced = profile_python(traced, timer.limit_seconds(SAMPLING_SECONDS))
    timings = (alone, latency.timing) if latency.is_serial else (latency.timing, None)
    entry = build_entry(traced, figures, timings[0], timings[1], old.entry.recipe if latency.uses_twin else None)
    judgement = judge_entry(old.entry, entry, assessment, driver.options)
    comparison = _Comparison(entry, assessment, judgement, traced, diff_lines(old.entry, traced))
    has_changed = assessment.is_work_changed or old.entry.settings != entry.settings
    if comparison.verdict in ("regressed", "improved") or (comparison.verdict == "inconclusive" and has_changed):
        return replace(comparison, changes=_explain_comparison(old, comparison, latency.steps, timer))
    return comparison


def _explain_comparison(old: Baseline, comparison: _Comparison, steps: StepKeys, timer: Timer) -> tuple[str, ...]:
    traced, judgement, entry = comparison.traced, comparison.judgement, comparison.entry
    if comparison.assessment.typical.method == "revision" and list_upgrades(old.entry, entry):
        entry = structs.replace(entry, profile=refine_profile(traced, timer))
    details = WorkDetails(
        operators=traced.operators,
        python=comparison.python,
        contributions=comparison.assessment.contributions,
        steps=steps,
        memory=locate_memory(traced, {finding.metric for finding in judgement.findings}),
    )
    return explain_change(old, entry, judgement, details)

"""Times several models in turn, in one process, against the first of them."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

from msgspec import structs

from ..analysis import budgets
from ..analysis.evidence import Evidence
from ..analysis.noise_model import CRITICAL_VALUES, MODEL_PAIR_ERROR, Z_INTERVAL
from ..analysis.outputs import compare_outputs
from ..analysis.stored_ratio import compare_pair
from ..analysis.summary import summarize_trials
from ..backends.sources import SourceCache
from ..errors import BenchError
from ..measure.loop import MODEL, TWIN, Trial, choose_block_size
from ..results import Finding, Memory, Result, Speedup
from .build_result import build_result, measure_figures
from .case import Case, Outcome, RunConfig
from .driver import Driver
from .load_model import load_model, warm_up_model
from .measure_memory import measure_memory
from .record_trace import TracedModel, record_trace
from .run_trial import Timer

_TRIAL_SECONDS = 0.5
_TRIAL_COUNTS = (2, 12)
_TARGET_ERROR = 0.008
_MIN_BLOCK_SIZE = 5
"""Another model evicts this one's weights from the caches, which costs each runtime a different part of a call."""
_MAX_BLOCK_SECONDS = 0.2
_REPORTED_SECONDS = 0.1


def create_group(case: Case, models: object) -> dict[str, Case]:
    """`case` has all that the models share."""
    if not isinstance(models, Mapping) or len(models) < 2:
        shown = f"{len(models)} model" if isinstance(models, Mapping) else f"a {type(models).__name__}"
        raise BenchError(f'models: expected a mapping of at least two, such as {{"torch": a, "onnx": b}}; got {shown}')
    for name in ("scenario", "instances"):
        if value := getattr(case.options, name):
            raise BenchError(f"{name}={value!r} does not apply to a comparison of models")
    options = replace(case.options, baseline=False)
    return {
        str(name): replace(case, id=f"{case.id}::{name}", model=model, options=options)
        for name, model in models.items()
    }


def _estimate_speedup(trials: list[Trial], reference: str, name: str, block_size: int) -> Evidence:
    pairs = [replace(each, rounds=[{MODEL: one[reference], TWIN: one[name]} for one in each.rounds]) for each in trials]
    return compare_pair(summarize_trials(pairs, block_size)).typical


def _time_models(traced: Mapping[str, TracedModel], config: RunConfig) -> dict[str, Evidence]:
    (reference, first), *others = traced.items()
    times = [each.warm_up.period_seconds for each in traced.values()]
    block_size = max(_MIN_BLOCK_SIZE, choose_block_size(min(times)))
    block_size = min(block_size, max(choose_block_size(max(times)), int(_MAX_BLOCK_SECONDS / max(times))))
    timer = Timer(first.model.case.options, len(first.model.target.steps), max(times), block_size, config.progress)
    # Each runtime has a thread pool of its own, which must not spin into the next model's block.
    targets = {name: replace(each.model.target, spin=each.warm_up.idle_usage.spin) for name, each in traced.items()}
    keys = {name: MODEL if name == reference else f"model {name}" for name in traced}
    paired, trials = {keys[name]: target for name, target in targets.items()}, []
    while True:
        trials.append(timer.run_trial(paired, _TRIAL_SECONDS, has_calibration=False))
        estimates = {name: _estimate_speedup(trials, MODEL, keys[name], block_size) for name, _ in others}
        is_precise = len(trials) >= _TRIAL_COUNTS[0] and all(
            each.standard_error < _TARGET_ERROR for each in estimates.values()
        )
        if is_precise or len(trials) >= _TRIAL_COUNTS[1] or timer.is_expired:
            return estimates


def _judge_speedup(evidence: Evidence, reference: str, minimum: float | None) -> tuple[Speedup, list[Finding]]:
    error = math.hypot(evidence.standard_error, MODEL_PAIR_ERROR)
    low, value, high = (math.exp(evidence.change + z * error) for z in (-Z_INTERVAL, 0, Z_INTERVAL))
    speedup = Speedup(reference=reference, value=value, interval=(low, high))
    if minimum is None or value >= minimum:
        return speedup, []
    text = f"{speedup}, below min_speedup {minimum:g}"
    if math.log(minimum / value) > CRITICAL_VALUES["typical"] * error:
        return speedup, [Finding("regressed", text, "budget")]
    return speedup, [Finding("inconclusive", f"{text}, but not clearly")]


def compare_models(cases: Mapping[str, Case], config: RunConfig) -> list[Outcome]:
    with ExitStack() as exit_stack:
        models = {name: exit_stack.enter_context(load_model(case, SourceCache())) for name, case in cases.items()}
        if config.once:
            return [
                Outcome(Result(id=each.case.id, device=each.workload.device or "cpu", output=each.output))
                for each in models.values()
            ]
        config.progress("warming up")
        traced = {name: record_trace(model, warm_up_model(model), config.machine) for name, model in models.items()}
        reference, options = next(iter(traced)), next(iter(cases.values())).options
        memories = {
            name: measure_memory(each)[0] if options.measure_memory else Memory() for name, each in traced.items()
        }
        for record in (record for each in traced.values() for record in each.records):
            record.probe.release_copies()
        estimates, outcomes = _time_models(traced, config), []
        for name, each in traced.items():
            driver = Driver(each)
            timer = driver.create_timer(config.progress)
            figures = measure_figures(each, driver.report_times(timer, _REPORTED_SECONDS), memories[name])
            speedup, findings = Speedup(reference=reference, value=1.0, interval=(1.0, 1.0)), list[Finding]()
            if name != reference:
                speedup, findings = _judge_speedup(estimates[name], reference, options.min_speedup)
            if name != reference and options.output_tolerance is not None:
                findings += compare_outputs(
                    models[reference].output, each.model.output, options.output_tolerance, reference
                )
            findings += budgets.check_time_budgets(
                figures.reported.speed, figures.reported.speed_without_cpu_wait, options
            )
            findings += budgets.check_memory_budgets(figures.memory, options)
            outcomes.append(Outcome(structs.replace(build_result(each, figures, findings, None, ()), speedup=speedup)))
        return outcomes

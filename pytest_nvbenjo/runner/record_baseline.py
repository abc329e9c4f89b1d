"""Measures the ratios that a baseline stores, and builds its entry."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime

from msgspec import structs

from ..analysis.summary import compute_quantiles, round_figure, summarize_trials
from ..baselines import codec
from ..baselines.entry import Baseline, Entry, MemorySites, StoredLatency, Timing
from ..errors import TwinUnavailable
from ..measure.generic import INTERPRETER, estimate_interpreter_fraction
from ..measure.loop import MODEL, TWIN, choose_block_size
from ..measure.targets import LocalTarget
from ..results import Generation, Memory, Phases
from .driver import Driver, ReportedTimes
from .record_trace import TracedModel, profile_python, repeat_trace
from .run_trial import Timer
from .trace_python import SAMPLING_SECONDS
from .twins import TwinSet, count_steps

_MIN_TRIAL_COUNT, _MAX_TRIAL_COUNT = 2, 4
_TARGET_ERROR = 0.01
"""A baseline's error is in every later verdict. This one is below the spread between processes."""


@dataclass(frozen=True)
class Figures:
    """What is measured about a model alone."""

    reported: ReportedTimes
    memory: Memory
    phases: Phases | None
    memory_sites: MemorySites = field(default_factory=MemorySites)
    generation: Generation | None = None


def build_entry(
    traced: TracedModel,
    figures: Figures,
    timing: Timing,
    serial_timing: Timing | None = None,
    recipe: str | None = None,
) -> Entry:
    phases, seconds = figures.phases, figures.reported.headline_seconds
    device_fraction = max(0.0, 1 - phases.host / seconds) if phases and phases.host else float(traced.device != "cpu")
    timing = structs.replace(
        timing, median_s=round_figure(seconds), quantiles_s=compute_quantiles(figures.reported.trial.wall)
    )
    latency = StoredLatency(
        **structs.asdict(timing),
        background_cores=round(traced.warm_up.idle_usage.background, 2),
        device_fraction=1.0 if phases and phases.bound == "device" else round(device_fraction, 2),
    )
    return Entry(
        **structs.asdict(traced.trace),
        latency=latency,
        serial_latency=serial_timing,
        memory=figures.memory,
        memory_sites=figures.memory_sites,
        phases=phases,
        token_times=figures.generation,
        recipe=recipe,
        saved_at=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def _measure_ratios(
    driver: Driver, timer: Timer, twin_set: TwinSet, serial_target: LocalTarget | None = None
) -> Timing:
    trials = []
    while True:
        twins = twin_set.build_twins(is_serial=serial_target is not None)
        targets = driver.get_targets(twin_set, twins)
        trials.append(timer.run_trial(targets | ({MODEL: serial_target} if serial_target else {})))
        timing = summarize_trials(trials, timer.block_size, driver.noise, count_steps(twins))
        del twins, targets  # Two builds must not be in memory at once.
        error = (timing.ratios.get(TWIN) or timing.ratios[INTERPRETER]).typical_error
        is_precise = len(trials) >= _MIN_TRIAL_COUNT and error <= _TARGET_ERROR and not timing.is_contended
        has_alternative = timing.is_contended and serial_target is None and driver.supports_serial
        if is_precise or has_alternative or len(trials) >= _MAX_TRIAL_COUNT or timer.is_expired:
            return timing


def record_baseline(driver: Driver, timer: Timer, traced: TracedModel, figures: Figures) -> Baseline:
    traced = profile_python(repeat_trace(traced), timer.limit_seconds(SAMPLING_SECONDS), should_repeat=True)
    recipe, notes, twin_peak = traced.recipe, traced.model.notes, None
    twin_set = TwinSet.from_trace(recipe.twins if recipe else {}, traced.trace, traced)
    timer.block_size, timer.elapsed_seconds = driver.block_size, 0.0  # A comparison may have used up the time.
    try:
        timing = _measure_ratios(driver, timer, twin_set)
        twin_peak = twin_set.measure_peak() if figures.memory.peak is not None else None
    except TwinUnavailable as error:
        notes.append(f"the twin cannot run here, so comparisons will be coarser: {error}")
        timing = _measure_ratios(driver, timer, twin_set := TwinSet({}, twin_set.config))
    serial_timing = None
    if driver.supports_serial and timing.is_threaded:
        with suppress(TwinUnavailable), driver.open_serial_target() as target:
            example_count, timer.elapsed_seconds = len(target.steps), 0.0
            untimed_seconds = traced.warm_up.period_seconds - traced.warm_up.call_seconds
            timer.block_size = choose_block_size(
                target.run_block(0, example_count).total_without_cpu_wait / example_count + untimed_seconds
            )
            serial_timing = _measure_ratios(driver, timer, twin_set, target)
    if (serial_timing or timing).is_contended:
        notes.append(
            "the model's threads had to wait for cores, so a slowdown that changes no operator has to be large to "
            "fail: save again on a quiet machine"
        )
    if TWIN not in timing.ratios and traced.trace.python:
        fraction = estimate_interpreter_fraction(traced.trace.python.call_count, timing.ratios[INTERPRETER].typical)
        timing = structs.replace(timing, interpreter_fraction=fraction)
    entry = build_entry(traced, figures, timing, serial_timing, codec.compute_digest(recipe) if recipe else None)
    return Baseline(structs.replace(entry, twin_peak_bytes=twin_peak), recipe)


def remove_names(entry: Entry) -> Entry:
    """With `twin=False`, an entry shows neither functions nor attributes."""
    if entry.python is None:
        return entry
    lines = [
        structs.replace(each, source="", function="", callees="", library_function="") for each in entry.python.lines
    ]
    return structs.replace(entry, python=structs.replace(entry.python, lines=lines), memory_sites=MemorySites())

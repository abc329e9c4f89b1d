"""Condenses the rounds of several trials into the few figures that a baseline keeps."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean, median, pstdev

import numpy as np

from ..baselines.entry import Ratio, Timing
from ..measure.loop import MODEL, NEW_REPLAY, OLD_REPLAY, TWIN, Round, RoundSample, Trial
from .noise_model import DEFAULT_NOISE, NoiseModel
from .statistics import combine_estimates, estimate_mean_ratio, estimate_typical_ratio

_CLOCK = "clock"
_MIN_CLEAN_ROUND_COUNT = 4
_MAX_CLEAN_WAIT_FRACTION = 0.05
_MIN_HELPER_FRACTION = 0.15
"""Other threads that use or wait for less of a core than this do not make a model threaded."""
_MIN_IDLE_FRACTION = 0.05
_MAX_IDLE_MACHINE_LOAD = 0.2
"""With fewer cores busy elsewhere, the model's threads wait only for each other, which is part of its cost."""


def round_figure(value: float, digits: int = 5) -> float:
    return float(f"{value:.{digits}g}")


def compute_quantiles(times: Sequence[float]) -> tuple[float, ...]:
    return tuple(map(round_figure, np.percentile(times, [5, 25, 50, 75, 95])))


def _compute_fraction(rounds: Sequence[Round], get_seconds: Callable[[RoundSample], float]) -> float:
    """Of the model's time or the twin's. Other threads' times advance in ticks, so all rounds are summed."""
    return max(
        sum(get_seconds(each[name]) for each in rounds) / sum(each[name].mean for each in rounds)
        for name in (MODEL, TWIN)
        if name in rounds[0]
    )


def is_threaded(rounds: Sequence[Round]) -> bool:
    return _compute_fraction(rounds, lambda sample: sample.helper_cpu + sample.helpers_waited) > _MIN_HELPER_FRACTION


def _select_rounds(trials: Sequence[Trial], noise: NoiseModel) -> tuple[list[list[Round]], bool, bool]:
    """Return the undisturbed rounds of each trial; and whether too few remained for the CPU, and for the GPU.

    A single thread's waits for a core are known and subtracted. Several threads' are not, so those rounds are dropped.
    """
    rounds = [each for trial in trials for each in trial.rounds]
    is_wait_known = noise.is_cpu_wait_known and not is_threaded(rounds)

    def is_clean(trial: Trial, index: int) -> bool:
        samples = [trial.rounds[index][name] for name in (MODEL, TWIN) if name in trial.rounds[index]]
        has_no_wait = all(sample.waited < _MAX_CLEAN_WAIT_FRACTION * sample.mean for sample in samples)
        if not trial.is_cpu_wait_known:  # The waits read 0, so only the machine's load tells whether there were any.
            return trial.has_free_cores
        return is_wait_known or has_no_wait or trial.external_load < _MAX_IDLE_MACHINE_LOAD

    indices = [(trial, list(range(len(trial.rounds)))) for trial in trials]
    shortages = []
    for is_usable in (is_clean, lambda trial, index: index not in trial.throttled_rounds):
        usable = [(trial, [index for index in each if is_usable(trial, index)]) for trial, each in indices]
        count, total = (sum(len(each) for _, each in selection) for selection in (usable, indices))
        shortages.append(count < min(_MIN_CLEAN_ROUND_COUNT, total) or count < 0.1 * total)
        indices = indices if shortages[-1] else usable
    return [[trial.rounds[index] for index in each] for trial, each in indices if each], shortages[0], shortages[1]


def _estimate_ratio(trials: list[list[Round]], numerator: str, denominator: str, noise: NoiseModel) -> Ratio:
    def get_times(rounds: list[Round], statistic: str) -> tuple[list[float], list[float]]:
        denominators = [1.0 if denominator == _CLOCK else getattr(each[denominator], statistic) for each in rounds]
        return [getattr(each[numerator], statistic) for each in rounds], denominators

    typical = combine_estimates(
        [estimate_typical_ratio(*get_times(each, "typical"), noise.round) for each in trials], noise.build
    )
    mean = estimate_mean_ratio(*get_times([each for rounds in trials for each in rounds], "mean"))
    return Ratio(
        typical=round_figure(math.exp(typical.value)),
        typical_error=round_figure(typical.error, 2),
        mean=round_figure(math.exp(mean.value)),
        mean_error=round_figure(max(mean.error, typical.error), 2),
    )


def _estimate_idle_fraction(trials: Sequence[Trial]) -> float:
    """A CPU clock that ticks less often than a round lasts is right only in total, and then only within a tick or two.

    Where waits for a core are unknown, they look the same as idle time on a busy machine.
    """
    fractions = [1 - each[MODEL].caller_cpu / each[MODEL].mean for trial in trials for each in trial.rounds]
    if all(trial.is_cpu_wait_known and trial.has_precise_cpu_clock for trial in trials):
        return median(fractions)
    if not all(trial.is_cpu_wait_known or trial.has_free_cores for trial in trials):
        return 0.0
    return fmean(fractions) - 2 * pstdev(fractions) / math.sqrt(len(fractions))


def summarize_trials(
    trials: Sequence[Trial], block_size: int, noise: NoiseModel = DEFAULT_NOISE, twin_step_count: int | None = None
) -> Timing:
    rounds = [each for trial in trials for each in trial.rounds]
    selected, is_contended, is_throttled = _select_rounds(trials, noise)
    idle_fraction = _estimate_idle_fraction(trials)
    stall_fraction = _compute_fraction(rounds, lambda sample: sample.helpers_waited)
    references = [name for name in rounds[0] if name not in (MODEL, OLD_REPLAY, NEW_REPLAY)]
    return Timing(
        median_s=median(each[MODEL].typical for each in rounds),
        calls_per_block=block_size,
        clock=_estimate_ratio(selected, MODEL, _CLOCK, noise),
        ratios={name: _estimate_ratio(selected, MODEL, name, noise) for name in references},
        twin_step_count=twin_step_count,
        idle_fraction=round(idle_fraction, 2) if idle_fraction > _MIN_IDLE_FRACTION and not is_threaded(rounds) else 0,
        is_threaded=is_threaded(rounds),
        is_contended=is_contended,
        stall_fraction=round(min(stall_fraction, 0.999), 3) if is_contended else 0.0,
        is_gpu_disturbed=is_throttled or any(trial.is_gpu_shared for trial in trials),
    )


def estimate_replay_ratio(trials: Sequence[Trial], noise: NoiseModel) -> Ratio | None:
    """Return the time of today's twin over the baseline's, if the trials timed both and had free cores."""
    selected, is_contended, _ = _select_rounds(trials, noise)
    if is_contended or NEW_REPLAY not in selected[0][0]:
        return None
    return _estimate_ratio(selected, NEW_REPLAY, OLD_REPLAY if OLD_REPLAY in selected[0][0] else TWIN, noise)

"""Runs trials. A trial is one run of the timing loop, with twins that were built for it alone."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..analysis.budgets import MIN_P99_CALL_COUNT
from ..analysis.differential import OperatorSamples
from ..backends.base import OperatorProfiler
from ..measure import isolation
from ..measure.generic import create_calibration_targets
from ..measure.loop import MODEL, Trial, alternate_targets
from ..measure.targets import TimingTarget
from ..options import Options
from ..system import contention
from ..system.gpu import GpuDevice

TRIAL_SECONDS = 0.2
_MIN_ROUND_COUNT = 3
_MIN_LOAD_SECONDS = 0.09
"""The kernel counts CPU time in ticks of 10 ms, so a shorter trial cannot tell how busy the machine was."""
_CALIBRATION_CALL_COUNT = 9
_PROFILE_SECONDS = 0.15
_PROFILE_ROUND_COUNTS = {False: 5, True: 10}
"""By whether other processes delay the threads. Each operator then needs one undisturbed run."""
_MAX_PROFILE_SECONDS = 1.5
_MAX_PROFILE_ROUND_COUNT = 300


@dataclass
class Timer:
    options: Options
    example_count: int
    call_seconds: float
    block_size: int
    progress: Callable[[str], None]
    gpu: GpuDevice | None = None
    elapsed_seconds: float = 0.0
    """Spent on warming up and timing. Building twins and starting processes do not count."""

    @property
    def timeout(self) -> float:
        if self.options.max_time is not None:
            return self.options.max_time
        return min(max(100 * self.call_seconds * self.example_count, 12), 30)

    @property
    def is_expired(self) -> bool:
        return self.elapsed_seconds >= self.timeout

    def limit_seconds(self, seconds: float) -> float:
        """Under `max_time`, a trial leaves time for those that may have to confirm it."""
        return min(seconds, (self.options.max_time or math.inf) / 6)

    def _run_loop(
        self,
        paired: Mapping[str, TimingTarget],
        calibration: Mapping[str, tuple[TimingTarget, int]],
        count_remaining_calls: Callable[[Trial, float], float],
    ) -> Trial:
        load_meter = None if contention.is_cpu_wait_known() else contention.LoadMeter()
        external_before, start = contention.get_external_seconds(), time.perf_counter()
        deadline = math.inf if self.options.max_time is None else start + self.timeout - self.elapsed_seconds

        def check_round(trial: Trial) -> float:
            if trial.rounds and self.gpu and self.gpu.is_throttled():
                trial.throttled_rounds.add(len(trial.rounds) - 1)
            self.progress(f"timing, {len(trial.wall)} calls")
            now = time.perf_counter()
            return 0 if trial.rounds and now >= deadline else count_remaining_calls(trial, now - start)

        with isolation.pause_tracers():
            trial = alternate_targets(
                paired,
                calibration,
                example_count=self.example_count,
                block_size=self.block_size,
                count_remaining_calls=check_round,
            )
        elapsed = time.perf_counter() - start
        self.elapsed_seconds += elapsed
        if not math.isnan(external_seconds := contention.get_external_seconds() - external_before):
            trial.external_load = external_seconds / elapsed if elapsed > _MIN_LOAD_SECONDS else math.inf
        trial.is_cpu_wait_known, trial.has_precise_cpu_clock = load_meter is None, contention.is_thread_clock_precise()
        trial.has_free_cores = load_meter is None or load_meter.has_free_cores()
        trial.is_gpu_shared = bool(self.gpu and self.gpu.count_other_processes())
        return trial

    def time_alone(self, model: TimingTarget, seconds: float) -> Trial:
        """Time the calls that are reported. Beside its twin the model would have colder caches than it has in use."""
        options = self.options
        min_call_count = MIN_P99_CALL_COUNT if options.max_p99 is not None else 0

        def count_remaining_calls(trial: Trial, elapsed: float) -> float:
            if options.iterations:
                return options.iterations - len(trial.wall)
            is_short = len(trial.wall) < _MIN_ROUND_COUNT or (
                len(trial.wall) < min_call_count and elapsed < self.timeout / 2
            )
            return math.inf if is_short or elapsed < (options.min_time or self.limit_seconds(seconds)) else 0

        trial = self._run_loop({MODEL: model}, {}, count_remaining_calls)
        if options.max_time is None:  # The default timeout is the verdict's alone.
            self.elapsed_seconds = 0.0
        return trial

    def run_trial(
        self,
        paired: Mapping[str, TimingTarget],
        seconds: float = TRIAL_SECONDS,
        repeat_count: int = 1,
        *,
        min_call_count: int = 0,
        has_calibration: bool = True,
    ) -> Trial:
        """`repeat_count` multiplies both the seconds and the minimum number of rounds."""

        def count_remaining_calls(trial: Trial, elapsed: float) -> float:
            is_short = elapsed < self.limit_seconds(seconds) * repeat_count
            is_short |= len(trial.wall) < min_call_count and self.elapsed_seconds + elapsed < self.timeout
            return math.inf if is_short or len(trial.rounds) < _MIN_ROUND_COUNT * repeat_count else 0

        targets = create_calibration_targets() if has_calibration else {}
        calibration = {name: (target, _CALIBRATION_CALL_COUNT) for name, target in targets.items()}
        return self._run_loop(paired, calibration, count_remaining_calls)

    def profile_operators(
        self, profilers: Sequence[OperatorProfiler | None], is_contended: bool
    ) -> list[OperatorSamples]:
        """Alternate whole replays, in blocks as the model runs, and time each operator in them."""
        repeat_count, round_count, start = min(3, self.block_size), 0, time.perf_counter()
        with isolation.pause_tracers():
            while True:
                for profiler in filter(None, profilers):
                    for _ in range(repeat_count):
                        profiler.run_round()
                round_count, elapsed = round_count + repeat_count, time.perf_counter() - start
                has_enough = round_count >= _PROFILE_ROUND_COUNTS[is_contended] and elapsed >= self.limit_seconds(
                    _PROFILE_SECONDS
                )
                is_late = round_count >= _MIN_ROUND_COUNT and elapsed >= self.limit_seconds(
                    _MAX_PROFILE_SECONDS * (1 + is_contended)
                )
                if has_enough or is_late or round_count >= _MAX_PROFILE_ROUND_COUNT:
                    break
        self.elapsed_seconds += elapsed
        return [profiler.collect_samples() if profiler else OperatorSamples() for profiler in profilers]

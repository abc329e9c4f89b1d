"""A target is anything that can run a timed block: the model, its twin, a calibration workload, another process."""

import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ..system import contention

Step = Callable[[], object]

_MIN_PREEMPTED_SECONDS = 1e-3  # Most shorter calls fit between two preemptions, so their median needs no correction.


class Block(NamedTuple):
    """All in seconds."""

    wall: list[float]
    """Each call's wall time."""
    without_cpu_wait: list[float]
    """The same, less the time that the calling thread waited for a core."""
    total_without_cpu_wait: float
    caller_cpu: float
    helper_cpu: float
    """CPU time of the process's other threads."""
    waited: float
    """Time that any of the process's threads waited for a core."""
    helpers_waited: float = 0.0


class TimingTarget(Protocol):
    def run_block(self, first: int, calls: int) -> Block:
        """Times `calls` calls, from example number `first` on."""


@dataclass
class LocalTarget:
    """Calls in this process. There is one step for each example of the input cycle."""

    steps: Sequence[Step]
    synchronize: Step | None = None
    restore: Callable[[int], None] | None = None
    """Runs before each call, outside the timer, with the example's number."""
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    spin: float = 0.0
    """How long a thread pool of this target's own keeps spinning after a call."""
    _last_call_seconds: float = 0.0

    def call(self, index: int, step: Step | None = None) -> None:
        """One call, untimed, with the example as it was given."""
        if self.restore:
            self.restore(index)
        (step or self.steps[index])()
        if self.synchronize:
            self.synchronize()

    def measure_launch(self) -> tuple[float, float]:
        """Return the median seconds until a call returns, and until its device has finished."""
        with self.context():
            times = []
            for number in range(max(5, len(self.steps))):
                self.call(index := number % len(self.steps), lambda: None)
                start = time.perf_counter()
                self.steps[index]()
                launched = time.perf_counter()
                if self.synchronize:
                    self.synchronize()
                times.append((launched - start, time.perf_counter() - start))
        return statistics.median(each[0] for each in times), statistics.median(each[1] for each in times)

    def run_block(self, first: int, calls: int) -> Block:
        steps, synchronize, restore, clock = self.steps, self.synchronize, self.restore, time.perf_counter
        is_preemptible = self._last_call_seconds >= _MIN_PREEMPTED_SECONDS
        wall, without_cpu_wait = list[float](), list[float]()
        with self.context():
            if synchronize:
                synchronize()
            helpers, process_cpu, caller_cpu = contention.get_helper_wait(), time.process_time(), time.thread_time()
            start_clocks = previous = contention.read_thread_clocks()
            for number in range(first, first + calls):
                index = number % len(steps)
                step = steps[index]
                if restore:
                    restore(index)
                    if synchronize:
                        synchronize()
                start = clock()
                step()
                if synchronize:
                    synchronize()
                elapsed = clock() - start
                if not (self._last_call_seconds or wall):  # A twin is built anew for each trial.
                    is_preemptible = elapsed >= _MIN_PREEMPTED_SECONDS
                wall.append(elapsed)
                if is_preemptible:
                    now = contention.read_thread_clocks()
                    without_cpu_wait.append(min(elapsed, _subtract_cpu_wait(previous, now)))
                    previous = now
            end_clocks = contention.read_thread_clocks()
            total_without_cpu_wait = min(sum(without_cpu_wait or wall), _subtract_cpu_wait(start_clocks, end_clocks))
            caller_cpu = time.thread_time() - caller_cpu
            helper_cpu = max(0.0, time.process_time() - process_cpu - caller_cpu)
            helpers = max(0.0, contention.get_helper_wait() - helpers)
        self._last_call_seconds = total_without_cpu_wait / calls
        resume = clock() + self.spin
        while clock() < resume:  # Sleeping instead would let the core cool down before the next target's block.
            pass
        return Block(
            wall,
            without_cpu_wait or wall,
            total_without_cpu_wait,
            caller_cpu,
            helper_cpu,
            end_clocks[1] - start_clocks[1] + helpers,
            helpers,
        )


def _subtract_cpu_wait(before: tuple[float, float], after: tuple[float, float]) -> float:
    return max(1e-9, (after[0] - before[0]) - (after[1] - before[1]))


@dataclass(frozen=True)
class CompositeTarget:
    """Several targets whose times add up, such as the torch and ONNX twins of one pipeline."""

    targets: Sequence[TimingTarget]

    def run_block(self, first: int, calls: int) -> Block:
        wall, without_cpu_wait, *totals = zip(*(target.run_block(first, calls) for target in self.targets), strict=True)
        return Block(
            list(map(sum, zip(*wall, strict=True))),
            list(map(sum, zip(*without_cpu_wait, strict=True))),
            *map(sum, totals),
        )


def create_delay(seconds: float) -> Step:
    """Return a function that spins for `seconds` on average. What one call overshoots, the next makes up."""
    overshoot = 0.0

    def wait_busily() -> None:
        nonlocal overshoot
        deadline = time.perf_counter() + seconds - overshoot
        while (now := time.perf_counter()) < deadline:
            pass
        overshoot = min(now - deadline, seconds)

    return wait_busily

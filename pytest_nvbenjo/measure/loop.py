"""The one timing loop: targets alternate in short blocks, so that the machine's changing speed affects all alike."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from msgspec import Struct

from .targets import Block, TimingTarget

MODEL = "model"
TWIN = "twin"
OLD_REPLAY = "old replay"
NEW_REPLAY = "new replay"

_BLOCK_SECONDS = 0.010
_LONG_CALL_SECONDS = 0.015
_WARM_UP_SECONDS = (0.06, 3.0)


class RoundSample(Struct, frozen=True, array_like=True):
    """One target's part in one round, in seconds per call. `typical` and `mean` exclude waits for a core."""

    typical: float
    mean: float
    caller_cpu: float
    helper_cpu: float
    waited: float
    helpers_waited: float = 0.0


Round = dict[str, RoundSample]


@dataclass
class Trial:
    """The rounds measured with one build of the twins, and the model's single calls in them."""

    rounds: list[Round] = field(default_factory=list)
    wall: list[float] = field(default_factory=list)
    without_cpu_wait: list[float] = field(default_factory=list)
    external_load: float = math.inf
    """The cores that other processes kept busy meanwhile; infinite if that is unknown."""
    is_cpu_wait_known: bool = True
    has_free_cores: bool = True
    """Without a record of waits: whether other processes left the model the cores that it needs."""
    has_precise_cpu_clock: bool = True
    throttled_rounds: set[int] = field(default_factory=set)
    is_gpu_shared: bool = False


def warm_up(target: TimingTarget, example_count: int, call_count: int | None, timeout: float | None) -> float | None:
    """Call the target until its time stops falling, or `call_count` times. Returns the seconds of a warm call."""
    if call_count is not None:
        return target.run_block(0, call_count).total_without_cpu_wait / call_count if call_count else None
    shortest, longest = (min(bound, math.inf if timeout is None else timeout) for bound in _WARM_UP_SECONDS)
    start, block_size = time.perf_counter(), example_count
    times: list[float] = []
    while True:
        block_start = time.perf_counter()
        times.append(target.run_block(0, block_size).total_without_cpu_wait / block_size)
        period = max(times[-1], (time.perf_counter() - block_start) / block_size)  # It includes the untimed setup.
        block_size = example_count * math.ceil(_BLOCK_SECONDS / period / example_count)
        elapsed = time.perf_counter() - start
        is_stable = len(times) >= 3 and min(times[-2:]) > 0.9 * min(times[:-2])
        if elapsed >= longest or (is_stable and elapsed >= shortest):
            return statistics.median(times[-3:])


def choose_block_size(call_seconds: float) -> int:
    """A block's first call finds the caches cold. That is negligible in a long call, and not the median of three."""
    return 1 if call_seconds >= _LONG_CALL_SECONDS else max(3, math.ceil(_BLOCK_SECONDS / call_seconds))


def alternate_targets(
    paired: Mapping[str, TimingTarget],
    calibration: Mapping[str, tuple[TimingTarget, int]],
    *,
    example_count: int,
    block_size: int,
    count_remaining_calls: Callable[[Trial], float],
) -> Trial:
    """Run rounds while `count_remaining_calls`, which is called before each round and after the last, is positive.

    A round takes the `paired` targets through the same examples, each at least once. The order never changes: a
    target that ran twice in a row would find its weights in the cache, which is worth up to 15%.
    `calibration` holds targets with block sizes of their own, which run ahead of each block.
    """
    trial = Trial()
    calls_per_round = example_count * math.ceil(block_size / example_count)
    while (remaining_call_count := count_remaining_calls(trial)) > 0:
        call_count = int(min(calls_per_round, remaining_call_count))
        size = call_count if block_size >= example_count else block_size
        blocks = defaultdict(list)
        for first in range(0, call_count, size):
            for name, target in paired.items():
                for label, (workload, count) in calibration.items():
                    blocks[label].append(workload.run_block(0, count))
                blocks[name].append(target.run_block(first, min(size, call_count - first)))
        trial.wall += [seconds for block in blocks[MODEL] for seconds in block.wall]
        trial.without_cpu_wait += [seconds for block in blocks[MODEL] for seconds in block.without_cpu_wait]
        if call_count >= example_count or not trial.rounds:
            trial.rounds.append(
                {name: _merge_blocks(parts, example_count if name in paired else 1) for name, parts in blocks.items()}
            )
    return trial


def _merge_blocks(blocks: list[Block], example_count: int) -> RoundSample:
    times = [seconds for block in blocks for seconds in block.without_cpu_wait]
    medians = (statistics.median(times[index::example_count]) for index in range(min(example_count, len(times))))
    return RoundSample(
        typical=statistics.fmean(medians),
        mean=sum(block.total_without_cpu_wait for block in blocks) / len(times),
        caller_cpu=sum(block.caller_cpu for block in blocks) / len(times),
        helper_cpu=sum(block.helper_cpu for block in blocks) / len(times),
        waited=sum(block.waited for block in blocks) / len(times),
        helpers_waited=sum(block.helpers_waited for block in blocks) / len(times),
    )

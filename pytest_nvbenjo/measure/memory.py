"""How much memory a model keeps from call to call."""

import gc
import time
from collections.abc import Callable, Sequence
from itertools import compress, pairwise

from .targets import Step

NOISE_BYTES = 2048
"""Bytes per call that allocators' own caches can account for."""

_MIN_SECONDS = 0.03
_MAX_SECONDS = 1.5


def measure_growth(step: Step, period: int, counters: Sequence[Callable[[], int]]) -> int:
    """Return the bytes that each call retains. Windows of calls double until one retains none, or a timeout.

    A cache that fills, or a buffer that grows once, therefore reads as none.
    """

    def count_live_bytes() -> int:
        gc.collect()
        return sum(count_bytes() for count_bytes in counters)

    start, calls = time.perf_counter(), period
    rates: list[float] = []
    while True:
        before = count_live_bytes()
        for _ in range(calls):
            step()
        kept = count_live_bytes() - before
        rates.append(kept / calls)
        elapsed = time.perf_counter() - start
        if rates[-1] <= NOISE_BYTES and (elapsed >= _MIN_SECONDS or calls >= 256):
            return 0
        # A large leak ends early, before it takes the machine's memory.
        if len(rates) >= 3 and (elapsed >= _MAX_SECONDS or calls >= 512 or kept >= 128 << 20):
            lasting = min(rates[-2:])
            return round(lasting) if lasting > NOISE_BYTES else 0
        calls *= 2


def measure_unseen_growth(
    steps: Sequence[Step], counters: Sequence[Callable[[], int]], is_counted: Sequence[bool]
) -> int:
    """Return the median of what the counted steps keep the first time that they run."""
    levels = []
    for step in (lambda: None, *steps):
        step()
        gc.collect()
        levels.append(sum(count_bytes() for count_bytes in counters))
    kept = sorted(compress((after - before for before, after in pairwise(levels)), is_counted))
    median = kept[(len(kept) - 1) // 2] if kept else 0
    # First calls also fill small caches of the runtime, which only many steps outvote.
    return median if median > (NOISE_BYTES if len(kept) >= 8 else 16 * NOISE_BYTES) else 0

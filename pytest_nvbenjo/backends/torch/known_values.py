"""CUDA calls whose time and memory are known without the plugin, for `nvbenjo-bench doctor`."""

import statistics
import time
from collections.abc import Callable

import torch

ALLOCATION_BYTES = 64 << 20
_WIDTH = 2048
_CALL_COUNT = 20


def allocate_known_bytes() -> object:
    return torch.ones(ALLOCATION_BYTES, dtype=torch.uint8, device="cuda")


def create_products(count: int) -> Callable[[], object]:
    matrix = torch.randn(_WIDTH, _WIDTH, device="cuda")
    return lambda: [(matrix @ matrix).shape for _ in range(count)]


def time_bare_loop(call: Callable[[], object]) -> float:
    times = []
    for _ in range(_CALL_COUNT):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)

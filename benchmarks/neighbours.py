"""Other processes on the machine."""

import multiprocessing
import random
import time
from contextlib import contextmanager

import numpy as np


def _copy_memory():
    source, target = np.ones(1 << 25), np.empty(1 << 25)
    while True:
        np.copyto(target, source)


def _run_bursts():
    """Busy for 0.05 to 1 s, then idle for 0.05 to 1.5 s."""
    random.seed()
    while True:
        end = time.monotonic() + random.uniform(0.05, 1)
        while time.monotonic() < end:
            pass
        time.sleep(random.uniform(0.05, 1.5))


CONDITIONS = {"idle": [], "memory": [_copy_memory], "bursty": [_run_bursts, _run_bursts]}
_OVERLOAD = [_copy_memory, _copy_memory, _run_bursts]


@contextmanager
def run_background_load(condition):
    processes = [
        multiprocessing.get_context("spawn").Process(target=work, daemon=True)
        for work in (_OVERLOAD if condition == "overloaded" else CONDITIONS[condition])
    ]
    for process in processes:
        process.start()
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.join()

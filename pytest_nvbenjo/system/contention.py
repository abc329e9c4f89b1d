"""Measures how long this process's threads wait for a core, and their CPU usage between calls."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple

import psutil

from .machine import get_cpu_quota

_WINDOW_SECONDS = 0.012  # Other threads' CPU time is accounted by scheduler ticks of up to 10 ms.
_MAX_SPIN_SECONDS = 1.0


def _read_wait_seconds(path: str) -> float:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:  # The thread has ended, or this is not Linux.
        return 0.0
    try:
        return int(os.read(descriptor, 128).split()[1]) * 1e-9
    except OSError:
        return 0.0
    finally:
        os.close(descriptor)


def read_thread_clocks() -> tuple[float, float]:
    """Return wall time and the calling thread's total wait for a core, read at the same instant."""
    while True:
        waited = _read_wait_seconds("/proc/thread-self/schedstat")
        now = time.perf_counter()
        if waited == _read_wait_seconds("/proc/thread-self/schedstat"):
            return now, waited


def get_thread_wait(native_id: int) -> float:
    return _read_wait_seconds(f"/proc/self/task/{native_id}/schedstat")


def remove_timer_slack() -> None:
    """Linux lets the calling thread's timers expire 50 us late, unless it is told otherwise."""
    with suppress(OSError), open(f"/proc/{threading.get_native_id()}/timerslack_ns", "w") as file:
        file.write("1")


def get_helper_wait() -> float:
    """Return the total time that this process's other threads have waited for a core."""
    with suppress(OSError):
        others = set(os.listdir("/proc/self/task")) - {str(threading.get_native_id())}
        return sum(_read_wait_seconds(f"/proc/self/task/{thread}/schedstat") for thread in others)
    return 0.0


class IdleUsage(NamedTuple):
    spin: float
    """Seconds for which thread pools kept a core busy."""
    background: float
    """Cores that were still in use after the timeout."""


def measure_idle_usage() -> IdleUsage:
    """Sleeps until the process uses no CPU. Called right after the model, it shows what the model left running."""

    def get_cpu_demand() -> float:
        return time.process_time() - time.thread_time() + get_helper_wait()

    start, first = time.perf_counter(), get_cpu_demand()
    before, busy_until, idle_window_count = first, start, 0
    while (now := time.perf_counter()) - start < _MAX_SPIN_SECONDS:
        time.sleep(_WINDOW_SECONDS)
        after = get_cpu_demand()
        if after - before > 0.15 * (time.perf_counter() - now):
            busy_until, idle_window_count = time.perf_counter(), 0
        elif (idle_window_count := idle_window_count + 1) == 2:
            return IdleUsage(busy_until - start, 0.0)
        before = after
    return IdleUsage(0.0, (before - first) / (now - start))


@cache
def is_cpu_wait_known() -> bool:
    return os.path.exists("/proc/thread-self/schedstat")


class LoadMeter:
    """Measures other processes' use of the CPU since its creation, on any platform, to a tick of the system's clock."""

    def __init__(self) -> None:
        self._before = self._read_clocks()

    @staticmethod
    def _read_clocks() -> tuple[float, float, float]:
        return time.perf_counter(), psutil.cpu_times().idle, _get_own_seconds()

    def has_free_cores(self) -> bool:
        """Return whether part of a core stayed idle, or this process had them all."""
        elapsed, idle, own = (now - then for now, then in zip(self._read_clocks(), self._before, strict=True))
        external_cores = (os.cpu_count() or 1) - (idle + own) / elapsed
        return min(external_cores, 1 - idle / elapsed) < 0.5


def _get_own_seconds() -> float:
    """Return the CPU time of this process and its descendants."""
    seconds = time.process_time()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            seconds += sum(child.cpu_times()[:2])
    return seconds


@cache
def is_thread_clock_precise() -> bool:
    """On Windows, and in some sandboxes, it advances in ticks of 10 ms or more."""
    readings = [time.thread_time() for _ in range(20)]
    return len(set(readings)) > 10


def choose_operator_clock(thread_count: int) -> Callable[[], float]:
    """A single thread's CPU time leaves out its waits for a core."""
    return time.thread_time if thread_count == 1 and is_thread_clock_precise() else time.perf_counter


def get_external_seconds() -> float:
    """Return the CPU time that other processes have used on this one's cores; NaN where that shows no contention.

    Descendants are not other processes: they run the model, or a part of it.
    """
    if sys.platform != "linux" or (get_cpu_quota() or math.inf) < len(cores := os.sched_getaffinity(0)):
        return math.nan
    times = psutil.cpu_times(percpu=True)
    # Idle time is measured exactly, where busy time is sampled at each tick.
    busy = sum(
        time.monotonic() - each.idle - each.iowait - each.steal for core, each in enumerate(times) if core in cores
    )
    return busy - _get_own_seconds()

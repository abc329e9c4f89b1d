"""Physical cores, and pinning a process to them."""

import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import BenchError
from .machine import get_cpu_quota


def list_physical_cores() -> list[int]:
    """Return one logical CPU of each physical core that this process may use."""
    if sys.platform != "linux":
        raise BenchError("instances need Linux, where a process can be pinned to its cores")
    by_core: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        by_core.setdefault(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text(), cpu)
    quota = get_cpu_quota()
    return list(by_core.values())[: max(1, int(quota)) if quota else None]


def divide_cores(available: Sequence[int], instances: int, cores_per_instance: int) -> list[Sequence[int]]:
    count = max(1, len(available) // cores_per_instance) if instances == -1 else instances
    if count * cores_per_instance > len(available):
        raise BenchError(
            f"instances={instances} with cores_per_instance={cores_per_instance} needs "
            f"{count * cores_per_instance} physical cores, "
            f"but this process may use {len(available)}"
        )
    return [
        available[start : start + cores_per_instance]
        for start in range(0, count * cores_per_instance, cores_per_instance)
    ]


def pin_process(cores: Sequence[int]) -> None:
    if sys.platform == "linux":
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)

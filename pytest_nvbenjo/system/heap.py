"""Native memory of this process, whichever library allocated it."""

import gc
import math
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import psutil

from . import gpu
from .temporary import GuardedDirectory

_MIN_COLLECTED_BYTES = 64 << 20
_MIN_LOCATED_BYTES = 1024
_PADDING_BLOCK_COUNT = 12
_padding_generator = random.Random()

StackNamer = Callable[[Iterable[tuple[str, int]]], str]
"""Takes each frame's file and line, the innermost first."""


def get_used_bytes() -> int | None:
    """Return the bytes that malloc has allocated and that are not freed."""
    if not hasattr(psutil, "heap_info"):
        return None
    heap = psutil.heap_info()
    return int(heap.heap_used + heap.mmap_used)


class Allocations(NamedTuple):
    """The bytes that an action allocated. The mappings are by whatever names a stack."""

    peak: int
    at_peak: Counter[str]
    surviving: Counter[str]


def measure_peak(action: Callable[[], object]) -> int | None:
    return allocations.peak if (allocations := trace_allocations(action)) else None


def _group_records(records: Iterable[Any], name_stack: StackNamer) -> Counter[str]:
    sizes = Counter[str]()
    for record in (record for record in records if record.size >= _MIN_LOCATED_BYTES):
        sizes[name_stack((file, line) for _, file, line in record.stack_trace())] += record.size
    return sizes


def trace_allocations(action: Callable[[], object], name_stack: StackNamer | None = None) -> Allocations | None:
    if sys.platform == "win32" or find_spec("memray") is None:
        return None
    import memray

    with GuardedDirectory() as directory:
        path = directory.path / "allocations"
        tracker = memray.Tracker(
            destination=memray.FileDestination(path, compress_on_exit=False),
            # Otherwise Python objects count by the 1 MiB arena, and only if the earlier ones happen to be full.
            trace_python_allocators=True,
            file_format=memray.FileFormat.AGGREGATED_ALLOCATIONS,
        )
        with ExitStack() as stack:
            try:
                stack.enter_context(tracker)
            except RuntimeError:  # The run is itself under memray, which allows one tracker.
                return None
            action()
        with memray.FileReader(path) as reader:
            allocations = Allocations(reader.metadata.peak_memory, Counter(), Counter())
            if name_stack:
                allocations.at_peak.update(_group_records(reader.get_high_watermark_allocation_records(), name_stack))
                allocations.surviving.update(_group_records(reader.get_leaked_allocation_records(), name_stack))
    return allocations


@contextmanager
def limit_allocations(extra_bytes: int) -> Iterator[None]:
    """Allocations beyond `extra_bytes` fail in this context, where otherwise the kernel would kill a process."""
    if sys.platform != "linux":
        yield
        return
    process = psutil.Process()
    soft, hard = process.rlimit(psutil.RLIMIT_DATA)
    limit = process.memory_info().data + extra_bytes
    process.rlimit(psutil.RLIMIT_DATA, (limit if soft == psutil.RLIM_INFINITY else min(soft, limit), hard))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, (soft, hard))


class _Collector:
    _level = math.inf

    def __call__(self) -> None:
        """Release what earlier models left: reference cycles, and free pages in the middle of malloc's heap.

        A full collection takes 0.3 s beside torch, so it waits until the heap has grown.
        """
        if (used := get_used_bytes()) is None:
            return
        if used > self._level + _MIN_COLLECTED_BYTES or gpu.get_gpus():  # malloc does not see a GPU's memory.
            gc.collect()
            self._level = get_used_bytes() or 0
        self._level = min(self._level, used)
        trim_heap()


release_garbage = _Collector()


def trim_heap() -> None:
    """Return free pages in the middle of malloc's heap to the operating system."""
    if hasattr(psutil, "heap_trim"):
        psutil.heap_trim()


def raise_malloc_thresholds() -> None:
    """Puts glibc in the state of any long-running process, whatever ran before.

    Freeing a large block raises its thresholds for mmap and trimming. Below them, a call takes anything from none
    to thousands of page faults, depending on the process's history.
    """
    bytes(31 << 20)


def allocate_padding() -> list[object]:
    """Return blocks of random sizes. While they are held, later allocations get other addresses.

    A buffer's alignment can change a kernel's time by 40%, and it is the same in every process of one revision.
    """
    return [np.empty(int(2 ** _padding_generator.uniform(10, 19)), "B") for _ in range(_PADDING_BLOCK_COUNT)]

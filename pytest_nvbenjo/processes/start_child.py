"""A fresh interpreter that times one start. It imports nothing beyond the standard library until the target has."""

import importlib
import json
import marshal
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any

_CALIBRATION_SOURCE = "".join(
    f"class Class{number}:\n    size = {number}\n    def get(self, key): return {{key: [self.size] * 3}}\n"
    for number in range(40)
)
_CALIBRATION_SECONDS = 0.012
_CALIBRATION_BYTES = 16 << 20
_SAMPLING_INTERVAL_SECONDS = 0.002


def _read_waits(sampler_id: int | None) -> tuple[float, float]:
    """Return how long the main thread and the target's other threads have waited for a core."""
    waits = {}
    with suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            with open(f"/proc/self/task/{thread}/schedstat") as file:
                waits[int(thread)] = int(file.read().split()[1]) * 1e-9
    main_wait = waits.pop(os.getpid(), 0.0)
    return main_wait, sum(seconds for thread_id, seconds in waits.items() if thread_id != sampler_id)


def _read_peak_bytes() -> int | None:
    """On Linux, getrusage would report the parent's peak."""
    if sys.platform == "linux":
        with open("/proc/self/status") as file:
            return next(int(line.split()[1]) << 10 for line in file if line.startswith("VmHWM"))
    return None if sys.platform == "win32" else int(importlib.import_module("resource").getrusage(0).ru_maxrss)


def _time_calibration() -> float:
    """Return the median time of work like an import's. Stored baselines rest on it."""
    times, deadline = list[float](), time.perf_counter() + _CALIBRATION_SECONDS
    while time.perf_counter() < deadline or len(times) < 3:
        start = time.perf_counter()
        exec(marshal.loads(marshal.dumps(compile(_CALIBRATION_SOURCE, "calibration", "exec"))), {})
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 2]


def _time_page_faults() -> float:
    """Return the best time to fill new memory, as loading weights does. Stored baselines rest on it."""
    times, source = [], b"x" * _CALIBRATION_BYTES
    for _ in range(2):
        start = time.thread_time()
        with mmap.mmap(-1, _CALIBRATION_BYTES) as memory:
            memory.write(source)
        times.append(time.thread_time() - start)
    return max(1e-6, min(times))


class _Recorder:
    def __init__(self) -> None:
        self.modules: list[list[Any]] = []
        self.phases: dict[str, list[float]] = {}
        self.samples: list[list[Any]] = []
        self._stack: list[list[Any]] = []

    def _read_stack(self) -> tuple[list[tuple[str, int]], bool]:
        """Return the main thread's lines, from the innermost to the nearest import; and whether there is an import."""
        frame: FrameType | None = sys._current_frames()[threading.main_thread().ident or 0]
        lines = []
        while frame and frame.f_code.co_filename != __file__:
            lines.append((frame.f_code.co_filename, frame.f_lineno or 0))
            frame = frame.f_back
        return lines, frame is not None and frame.f_code.co_name == "record_import"

    @contextmanager
    def _sample_stacks(self, phase: str) -> Iterator[int | None]:
        """Yield the sampler's thread id. Each sample is weighted by the time since the last one."""
        has_ended = threading.Event()

        def take_samples(previous: float) -> None:
            is_last = False
            while not is_last:
                is_last = has_ended.wait(_SAMPLING_INTERVAL_SECONDS)
                now = time.perf_counter()
                self.samples.append([phase, *self._read_stack(), now - previous])
                previous = now

        (sampler := threading.Thread(target=take_samples, args=[time.perf_counter()], daemon=True)).start()
        try:
            yield sampler.native_id
        finally:
            has_ended.set()
            sampler.join()

    def _wrap_import(self, find_and_load: Callable[..., Any]) -> Callable[..., Any]:
        def record_import(name: str, *arguments: Any) -> Any:
            if name in sys.modules or threading.current_thread() is not threading.main_thread():
                return find_and_load(name, *arguments)
            frame = sys._getframe(1)
            while frame.f_back and ("importlib" in frame.f_code.co_filename or frame.f_code is record_import.__code__):
                frame = frame.f_back
            parent = self._stack[-1] if self._stack else None
            record: list[Any] = [name, parent and parent[0], frame.f_code.co_filename, frame.f_lineno, "", 0.0]
            self._stack.append(record)
            start = time.thread_time()
            try:
                module = find_and_load(name, *arguments)
                record[4] = getattr(module, "__dict__", {}).get("__file__") or ""
                self.modules.append(record)
                return module
            finally:
                self._stack.pop()
                seconds = time.thread_time() - start
                record[5] += seconds
                if parent:
                    parent[5] -= seconds

        return record_import

    @contextmanager
    def record_phase(self, name: str) -> Iterator[None]:
        """Every import statement and `import_module` passes through the function that this replaces."""
        bootstrap: Any = importlib._bootstrap
        original = bootstrap._find_and_load
        with self._sample_stacks(name) as sampler_id:
            bootstrap._find_and_load = self._wrap_import(original)
            waits, cpu, start = _read_waits(sampler_id), time.process_time(), time.perf_counter()
            try:
                yield
            finally:
                bootstrap._find_and_load = original
            seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
            pairs = zip(waits, _read_waits(sampler_id), strict=True)
        main_wait, helper_wait = (max(0.0, after - before) for before, after in pairs)
        figures = [max(1e-9, seconds - main_wait), max(0.0, seconds - main_wait - cpu), helper_wait]
        self.phases[name] = [a + b for a, b in zip(figures, self.phases.get(name, [0.0] * 3), strict=True)]


def _start_model(request: dict[str, Any], recorder: _Recorder, exit_stack: ExitStack) -> int | None:
    """Return the peak resident bytes after the import."""
    with recorder.record_phase("import"):
        modules = [importlib.import_module(name) for name in request["modules"]]
    imported_bytes, model = _read_peak_bytes(), None
    if request["function"]:
        with recorder.record_phase("load"):
            model = getattr(modules[0], request["function"])()
    if request["function"] or request["is_source"]:
        from .start_model import call_once, prepare_loader

        load_workload = prepare_loader(request["case"], model, request["index_limits"], exit_stack)
        with recorder.record_phase("load"):
            workload = load_workload()
        call = call_once(workload, exit_stack)
        with recorder.record_phase("first_call"):
            call()
    return imported_bytes


def main() -> None:
    request = json.loads(sys.stdin.readline())
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    sys.path[:] = request["path"]
    recorder, calibration = _Recorder(), _time_calibration()
    try:
        imported_bytes = _start_model(request, recorder, ExitStack())
        reply = {
            "modules": recorder.modules,
            "phases": recorder.phases,
            "samples": recorder.samples,
            "index_limits": request["index_limits"],
            "calibration": (calibration + _time_calibration()) / 2,
            "imported_bytes": imported_bytes,
            "peak_bytes": _read_peak_bytes(),
            "memory_calibration": _time_page_faults(),  # After the peak, which it would raise.
        }
    except Exception as error:
        from .channel import to_child_error

        failure = to_child_error(error, "the start failed")
        reply = {"error": failure.summary, "detail": failure.detail}
    print(json.dumps(reply), file=replies, flush=True)
    os._exit(0)

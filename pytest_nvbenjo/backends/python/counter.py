"""Counts what each line of the user's own code does in a call. Counts repeat exactly, on any machine."""

import math
import os
import sys
import threading
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from types import CodeType
from typing import Any

import numpy as np

from ...baselines.entry import MEASURED_EXECUTION_COUNT
from ..sources import PACKAGE
from .locations import STANDARD_LIBRARY, is_own_file, iter_frames

_MIN_ALLOCATION_BYTES = 1024
"""A smaller rise depends on the interpreter's free lists."""
_TOOL_IDS = (4, 3, 2)
SCHEDULING_FILES = tuple(
    STANDARD_LIBRARY + name for name in ("threading", "concurrent", "queue", "asyncio", "selectors", "multiprocessing")
)
_UNCOUNTED_FILES = (
    # Their work is traced by operator.
    *(PACKAGE, f"{os.sep}torch{os.sep}", f"{os.sep}onnxruntime{os.sep}"),
    # How often they run depends on the scheduler, the collector, the clock or pytest's options.
    *SCHEDULING_FILES,
    *(STANDARD_LIBRARY + name for name in ("_weakref", "weakref", "logging", "warnings")),
    *(f"{os.sep}{name}{os.sep}" for name in ("execnet", "tqdm", "_pytest")),
)
_CONTAINERS = (list, tuple, dict, set)

LineKey = tuple[int, int]
"""The `id` of a code object, and a line number."""
ROOT: LineKey = (0, 0)
"""Stands for the call itself, where library code runs with none of the user's above it."""


@dataclass(slots=True)
class LineCounts:
    code: CodeType | None
    count: int = 0
    library_call_count: int = 0
    allocated_bytes: int = 0
    operand_size: int = 0
    seconds: float = 0.0
    """Under the hooks, so it is only an upper bound."""
    callees: set[str] = field(default_factory=set)


@dataclass
class CallCounts:
    lines: dict[LineKey, LineCounts] = field(default_factory=lambda: {ROOT: LineCounts(None)})
    """In the order of their first execution."""
    dtypes: dict[int, set[str]] = field(default_factory=dict)
    """For each code object, the dtypes of the float arrays among its variables."""
    library_modules: set[str] = field(default_factory=set)
    call_count: int = 0
    has_threads: bool = False


class _ThreadState(threading.local):
    line: LineCounts | None = None
    is_measuring = False
    start = 0.0
    level = 0


@cache
def _is_counted_library(filename: str) -> bool:
    return not any(part in filename for part in _UNCOUNTED_FILES)


def _describe_callee(callee: Any) -> str:
    """Return the name of a library's function; "" for the user's own, which may be renamed."""
    function = getattr(callee, "__func__", callee) if type(callee).__name__ == "method" else callee
    named = function if isinstance(function, type) or "__get__" in dir(type(function)) else None
    if named is None:
        named = function if type(function).__name__ in ("builtin_function_or_method", "ufunc") else type(function)
    code, module = getattr(named, "__code__", None), sys.modules.get(getattr(named, "__module__", None) or "")
    filename = code.co_filename if isinstance(code, CodeType) else getattr(module, "__file__", None)
    name = "" if filename and is_own_file(filename) else str(getattr(named, "__name__", ""))
    return f"{module.__name__}.{name}" if module and module.__name__ in ("gc", "time", "copy") else name


def _measure_operand(callee: object, operand: Any) -> int:
    """Return the size of a call's first argument, where the call's time is likely to follow it."""
    kind = type(operand)
    if callee is len or callee is isinstance:
        return 0
    if kind is np.ndarray:
        return int(operand.nbytes)
    if kind in (str, bytes) or (kind in _CONTAINERS and getattr(callee, "__objclass__", None) is not kind):
        return len(operand)
    if kind.__module__.startswith(("pandas", "PIL.")) and kind.__name__.endswith(("Image", "DataFrame", "Series")):
        return math.prod(operand.size) if isinstance(operand.size, tuple) else int(operand.size)
    return 0


@contextmanager
def _trace_allocations() -> Iterator[None]:
    if tracemalloc.is_tracing():
        yield
        return
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


class LineCounter:
    """The callbacks of `sys.monitoring`. Library code only reports its calls, to the user's line that led to it."""

    def __init__(self, tool_id: int) -> None:
        self.counts = CallCounts()
        self._tool_id, self._state, self._lines = tool_id, _ThreadState(), self.counts.lines
        self._own_codes: dict[int, CodeType] = {}
        self._library_codes: dict[int, CodeType | None] = {}
        self._loop_lines: dict[tuple[int, int], int] = {}

    def _switch_line(self, line: LineCounts | None) -> None:
        state = self._state
        if state.is_measuring and state.line:
            state.line.seconds += time.perf_counter() - state.start
            if (rise := tracemalloc.get_traced_memory()[1] - state.level) >= _MIN_ALLOCATION_BYTES:
                state.line.allocated_bytes += rise
        elif state.line is None and line is not self._lines[ROOT]:
            self.counts.has_threads = True
        state.line = line
        state.is_measuring = is_measuring = line is not None and line.count <= MEASURED_EXECUTION_COUNT
        if is_measuring:
            tracemalloc.reset_peak()
            state.level, state.start = tracemalloc.get_traced_memory()[0], time.perf_counter()

    def _count_start(self, code: CodeType, offset: int) -> None:
        self.counts.call_count += 1
        if (key := id(code)) in self._own_codes:
            return
        if key not in self._library_codes:
            if is_own_file(code.co_filename):
                self._own_codes[key], events = code, sys.monitoring.events
                local_events = events.LINE | events.JUMP | events.CALL | events.PY_RETURN | events.PY_YIELD
                sys.monitoring.set_local_events(self._tool_id, code, local_events)
                return
            self._library_codes[key] = code if _is_counted_library(code.co_filename) else None
            if self._library_codes[key] and self._state.line:
                self.counts.library_modules.add(str(sys._getframe(1).f_globals.get("__name__")).partition(".")[0])
        if self._library_codes[key] and (line := self._state.line):
            line.library_call_count += 1

    def _count_line(self, code: CodeType, number: int) -> None:
        if (line := self._lines.get(key := (id(code), number))) is None:
            line = self._lines.setdefault(key, LineCounts(code))
        line.count += 1
        if line.count > MEASURED_EXECUTION_COUNT and not (state := self._state).is_measuring:
            state.line = line
        else:
            self._switch_line(line)

    def _count_jump(self, code: CodeType, offset: int, destination: int) -> object:
        """A loop within one line raises no line event."""
        if (number := self._loop_lines.get(key := (id(code), offset))) is None:
            numbers = {
                line for start, end, line in code.co_lines() if start <= offset < end or start <= destination < end
            }
            if destination > offset or len(numbers) != 1 or (number := numbers.pop()) is None:
                return sys.monitoring.DISABLE
            self._loop_lines[key] = number
        self._count_line(code, number)
        return None

    def _record_call(self, code: CodeType, offset: int, callee: object, operand: object) -> object:
        line = self._state.line
        if line is None or line.count > MEASURED_EXECUTION_COUNT:
            return sys.monitoring.DISABLE
        if line.count <= 2:
            line.callees.add(_describe_callee(callee))
        line.operand_size += _measure_operand(callee, operand)
        return None

    def _resume_caller(self, code: CodeType, offset: int, value: object) -> None:
        frame = sys._getframe(1)
        if id(code) not in self.counts.dtypes:
            arrays = (each for each in (value, *frame.f_locals.values()) if type(each) is np.ndarray)
            self.counts.dtypes[id(code)] = {array.dtype.name for array in arrays if array.dtype.kind == "f"}
        for caller in iter_frames(frame.f_back):
            if line := self._lines.get((id(caller.f_code), caller.f_lineno)):
                return self._switch_line(line)
            if caller.f_code is _COUNT_CALL_CODE:
                return self._switch_line(self._lines[ROOT])
        return self._switch_line(None)

    def count_call(self, step: Callable[[], object]) -> None:
        monitoring, events = sys.monitoring, sys.monitoring.events
        callbacks: dict[int, Callable[..., object]] = {
            events.PY_START: self._count_start,
            events.LINE: self._count_line,
            events.JUMP: self._count_jump,
            events.CALL: self._record_call,
            events.PY_RETURN: self._resume_caller,
            events.PY_YIELD: self._resume_caller,
        }
        with ExitStack() as exit_stack:
            exit_stack.enter_context(_trace_allocations())
            for event, callback in callbacks.items():
                monitoring.register_callback(self._tool_id, event, callback)
                exit_stack.callback(monitoring.register_callback, self._tool_id, event, None)
            self._lines[ROOT].count += 1
            self._switch_line(self._lines[ROOT])
            monitoring.set_events(self._tool_id, events.PY_START)
            try:
                step()
            finally:
                monitoring.set_events(self._tool_id, 0)
                self._switch_line(None)
                for code in self._own_codes.values():
                    monitoring.set_local_events(self._tool_id, code, 0)
                self._own_codes.clear()


_COUNT_CALL_CODE = LineCounter.count_call.__code__


@contextmanager
def open_counter() -> Iterator[LineCounter | None]:
    """Yield `None` if other tools use every free id of `sys.monitoring`."""
    tool_id = next((each for each in _TOOL_IDS if sys.monitoring.get_tool(each) is None), None)
    if tool_id is None:
        yield None
        return
    sys.monitoring.use_tool_id(tool_id, "nvbenjo")
    try:
        yield LineCounter(tool_id)
    finally:
        sys.monitoring.free_tool_id(tool_id)

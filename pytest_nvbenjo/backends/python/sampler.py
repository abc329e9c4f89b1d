"""Samples where a call spends its time. Unlike a hook, a sampling thread does not slow Python more than native code."""

import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

from ...measure.targets import LocalTarget
from ...system import contention
from .counter import ROOT, SCHEDULING_FILES, LineKey
from .locations import is_own_file, iter_frames

_INTERVAL_SECONDS = 200e-6
_SWITCH_INTERVAL_SECONDS = 5e-6
"""How soon a thread that runs Python hands the GIL to the sampler."""
_RUN_BLOCK_CODE = LocalTarget.run_block.__code__
_TORCH_FILES = (f"{os.sep}torch{os.sep}", "torchinductor", "<eval_with_key>")
_ONNX_DIRECTORY = f"{os.sep}onnxruntime{os.sep}"


class Stack(NamedTuple):
    lines: tuple[LineKey, ...]
    """The user's lines, from the innermost to `ROOT`."""
    library_function: str
    """The function that the innermost of them is calling, if it is written in Python."""
    is_runtime: bool
    """The time belongs to torch or to a run of an ONNX session."""


Sample = tuple[Stack, float]


def _read_stack(frame: FrameType, known_lines: Collection[LineKey]) -> Stack:
    filename, name = frame.f_code.co_filename, frame.f_code.co_name
    is_runtime = any(part in filename for part in _TORCH_FILES) or (_ONNX_DIRECTORY in filename and name[:3] == "run")
    lines, library_function = [], ""
    for each in iter_frames(frame):
        if (key := (id(each.f_code), each.f_lineno)) in known_lines:
            lines.append(key)
        elif each.f_code is _RUN_BLOCK_CODE:
            break
        elif not lines:  # A collector's callback is the first Python code to run after a collection.
            is_callback = any(each.f_code is getattr(callback, "__code__", None) for callback in gc.callbacks)
            library_function = "" if is_callback or is_own_file(each.f_code.co_filename) else each.f_code.co_qualname
    return Stack((*lines, ROOT), library_function, is_runtime)


def run_unsampled(function: Callable[[int], None], index: int) -> None:
    function(index)


def _read_stacks(caller_id: int, known_lines: Collection[LineKey]) -> list[Stack]:
    """While the caller waits for worker threads, its time is theirs."""
    frames = sys._current_frames()
    caller = _read_stack(frame := frames.pop(caller_id), known_lines)
    codes = {id(each.f_code) for each in iter_frames(frame)}
    is_timed = id(_RUN_BLOCK_CODE) in codes and id(run_unsampled.__code__) not in codes
    if not is_timed or frame.f_code.co_filename == contention.__file__:
        return []
    if not frame.f_code.co_filename.startswith(SCHEDULING_FILES):
        return [caller]
    active = (each for each in frames.values() if not each.f_code.co_filename.startswith(SCHEDULING_FILES))
    workers = [stack for each in active if len((stack := _read_stack(each, known_lines)).lines) > 1]
    return [stack._replace(lines=stack.lines[:-1] + caller.lines) for stack in workers] or [caller]


@contextmanager
def _shorten_switch_interval() -> Iterator[None]:
    before = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(before)


def sample_stacks(run_calls: Callable[[], object], known_lines: Collection[LineKey]) -> list[Sample]:
    """Each sample is weighted by the time since the last one, less the caller's wait for a core."""
    caller_id, native_id = threading.get_ident(), threading.get_native_id()
    samples: list[Sample] = []
    is_running = True

    def take_samples() -> None:
        contention.remove_timer_slack()
        waited, previous = contention.get_thread_wait(native_id), list[Stack]()
        start = time.perf_counter()
        while is_running:
            time.sleep(_INTERVAL_SECONDS)
            stacks, seconds = _read_stacks(caller_id, known_lines), time.perf_counter() - start
            start += seconds
            wait = contention.get_thread_wait(native_id) - waited
            waited += wait
            # The kernel reports a wait when it ends. What exceeds this interval was in the earlier samples.
            samples.extend((stack, max(0.0, seconds - wait) / len(stacks)) for stack in stacks)
            samples.extend((stack, (seconds - wait) / len(previous)) for stack in previous if wait > seconds)
            previous = stacks

    thread = threading.Thread(target=take_samples, name="nvbenjo-sampler", daemon=True)
    with _shorten_switch_interval():
        thread.start()
        try:
            run_calls()
        finally:
            is_running = False
            thread.join()
    return samples

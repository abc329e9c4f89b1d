"""Loads a case's model, makes its first call, and warms it up."""

import itertools
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ..backends.base import Runtime, Workload
from ..backends.deferred import Completer, contains_deferred
from ..backends.load import get_runtimes, load_workload
from ..backends.python.retained import Retention, find_retention
from ..backends.sources import SourceCache
from ..errors import BenchError
from ..inputs.examples import Example, map_arrays
from ..inputs.request import MAX_CYCLE_LENGTH, read_request
from ..inputs.snapshot import Snapshot
from ..measure import isolation
from ..measure.loop import warm_up
from ..measure.memory import measure_unseen_growth
from ..measure.targets import LocalTarget, Step
from ..system import contention, heap
from .case import Case

UNUSED_SEEDS = itertools.count(1 << 32)
_MEMOIZATION_RATIO = 3
_MEMOIZATION_CHECK_COUNT = 6
_COLD_INPUT_SECONDS = 50e-6
_MAX_LOOKUP_SECONDS = 5e-3


@dataclass(frozen=True)
class LoadedModel:
    case: Case
    workload: Workload
    runtimes: list[Runtime]
    target: LocalTarget
    output: Any
    first_call_seconds: float
    counters_before: dict[str, int]
    snapshots: list[Snapshot]
    notes: list[str] = field(default_factory=list)

    @property
    def calls(self) -> list[Step]:
        """One untimed call for each example."""
        return [partial(self.target.call, index) for index in range(len(self.target.steps))]


@dataclass(frozen=True)
class WarmUp:
    call_seconds: float
    period_seconds: float
    """A call with the untimed work before it."""
    elapsed_seconds: float
    idle_usage: contention.IdleUsage
    counters: dict[str, int]
    growth_on_unseen_inputs: int
    retention: Retention | None
    """After one call on each example, so that it does not depend on how many calls fit into the warm-up."""
    repeats_output: bool
    """The first call was far slower, and later ones return one and the same object."""


def get_counters(runtimes: list[Runtime]) -> dict[str, int]:
    return {name: count for runtime in runtimes for name, count in runtime.get_counters().items()}


def _create_synchronizer(runtimes: list[Runtime]) -> Step | None:
    return next(filter(None, (runtime.create_synchronizer(None) for runtime in runtimes)), None)


def release_memory() -> None:
    """Return what earlier models left to the operating system and to the GPU's driver."""
    heap.release_garbage()
    for runtime in get_runtimes(None):
        runtime.release_cache()


@contextmanager
def load_model(case: Case, cache: SourceCache) -> Iterator[LoadedModel]:
    """On exit, the user's objects and the process's settings are as they were."""
    release_memory()
    heap.raise_malloc_thresholds()
    inputs = case.options.setup() if case.options.setup else None
    request = read_request(case.inputs if inputs is None else inputs, case.options, case.directories)
    counters = get_counters(get_runtimes(None))
    failure = None
    try:
        with ExitStack() as exit_stack:
            workload = load_workload(case.model, request, case.options, case.directories, cache, exit_stack)
            model = _make_first_call(case, workload, counters, exit_stack)
            if case.options.setup:
                _install_setup(model, case.options.setup, inputs is not None)
            if request.is_truncated:
                model.notes.append(f"input_cycle was cut to its first {MAX_CYCLE_LENGTH} items")
            yield model
    except Exception as error:
        if not (isinstance(error, MemoryError) or any(each.is_out_of_memory(error) for each in get_runtimes(None))):
            raise
        failure = str(error).partition("\n")[0]
    if failure is not None:  # Raised out here, so that no traceback keeps the tensors alive for the next test.
        cache.clear()
        raise BenchError(f"out of memory: use a smaller batch, shape or precision. {failure}")


def _install_setup(model: LoadedModel, setup: Callable[[], Any], has_inputs: bool) -> None:
    bind_example, target = model.workload.bind_example, model.target
    if not has_inputs:
        target.restore = lambda index: setup()
    elif bind_example is None:
        raise BenchError("setup returns inputs, but this model's calls are bound to buffers on the GPU: return None")
    else:
        _replace_steps(model, lambda: bind_example(Example.from_inputs(setup())))


def _replace_steps(model: LoadedModel, create_step: Callable[[], Step]) -> None:
    """Create each call's inputs anew, outside the timer."""
    step = model.target.steps[0]

    def renew_step(index: int) -> None:
        nonlocal step
        step = create_step()

    model.target.steps, model.target.restore = [lambda: step()], renew_step


def _make_first_call(case: Case, workload: Workload, counters: dict[str, int], exit_stack: ExitStack) -> LoadedModel:
    snapshots = [Snapshot.from_example(example) for example in workload.examples]
    for snapshot in snapshots:
        exit_stack.callback(snapshot.restore)
    if synchronize := _create_synchronizer(get_runtimes(workload)):
        synchronize()
    start = time.perf_counter()
    try:
        output = workload.steps[0]()
        if contains_deferred(output):
            complete_output = Completer(exit_stack, case.options.hang_timeout).complete_output
            output, workload = complete_output(output), _append_to_steps(workload, complete_output)
    except Exception as error:
        if workload.expects is None or isinstance(error, BenchError):
            raise
        raise BenchError(
            f"the model failed on ({workload.examples[0]}); {workload.expects}\n{type(error).__name__}: {error}"
        ) from None
    runtimes = get_runtimes(workload)
    if synchronize := _create_synchronizer(runtimes):
        synchronize()
    seconds = time.perf_counter() - start
    output = workload.output(output)
    # Later calls overwrite an output that is an input, a reused buffer or a CUDA graph's.
    with suppress(TypeError):  # An immutable mapping cannot be rebuilt.
        output = map_arrays(output, lambda array: array.copy() if isinstance(array, np.ndarray) else array.clone())
    if snapshots[0].keep_changed():
        snapshots[0].restore()
    target = LocalTarget(workload.steps, synchronize)
    return LoadedModel(case, workload, runtimes, target, output, seconds, counters, snapshots)


def _append_to_steps(workload: Workload, function: Callable[[Any], Any]) -> Workload:
    def extend_step(step: Step) -> Step:
        return lambda: function(step())

    unseen, bind_example = workload.unseen, workload.bind_example
    return replace(
        workload,
        steps=list(map(extend_step, workload.steps)),
        unseen=unseen and (lambda seed: extend_step(unseen(seed))),
        bind_example=bind_example and (lambda example: extend_step(bind_example(example))),
    )


def _call_remaining_examples(model: LoadedModel) -> int:
    """Return the bytes that the model keeps for an input that it has not seen."""
    steps, growth = model.calls[1:], 0
    if steps and model.case.options.measure_memory:
        with ExitStack() as exit_stack:
            exit_stack.enter_context(isolation.freeze_old_objects())
            if not tracemalloc.is_tracing():
                tracemalloc.start()
                exit_stack.callback(tracemalloc.stop)
            counters = [exit_stack.enter_context(runtime.track_live_tensors()) for runtime in model.runtimes]
            # What a model keeps for each new shape is a bounded cache.
            shapes = [example.describe_inputs() for example in model.workload.examples]
            is_counted = [shape in shapes[:index] for index, shape in enumerate(shapes)][1:]
            growth = measure_unseen_growth(steps, [*counters, lambda: tracemalloc.get_traced_memory()[0]], is_counted)
    else:
        for step in steps:
            step()
    for snapshot in model.snapshots[1:]:
        snapshot.keep_changed()
    run_setup = model.target.restore

    def restore_example(index: int) -> None:
        model.snapshots[index].restore()
        if run_setup:
            run_setup(index)

    if any(model.snapshots):
        model.target.restore = restore_example
    return growth


def measure_retention(model: LoadedModel) -> Retention | None:
    inputs = [array for example in model.workload.examples for array in example.list_arrays()]
    with isolation.pause_tracers():
        return find_retention(model.workload.model, inputs, [runtime.read_buffers for runtime in model.runtimes])


def _is_memoized(model: LoadedModel, create_step: Callable[[int], Step]) -> bool:
    """Return whether each of several new inputs takes far longer in its first call than in its second."""
    for _ in range(_MEMOIZATION_CHECK_COUNT):
        step = create_step(next(UNUSED_SEEDS))
        model.target.call(0)
        first, second = replace(model.target, steps=[step], restore=None).run_block(0, 2).without_cpu_wait
        if first < _MEMOIZATION_RATIO * second + _COLD_INPUT_SECONDS:
            return False
    return True


def warm_up_model(model: LoadedModel) -> WarmUp:
    options, target, create_step = model.case.options, model.target, model.workload.unseen
    growth = _call_remaining_examples(model)
    retention = measure_retention(model) if options.measure_memory else None
    start, repeats_output = time.perf_counter(), False

    def run_warm_up() -> float:
        seconds = warm_up(target, len(target.steps), options.warmup, options.max_time and options.max_time / 3)
        return seconds or model.first_call_seconds

    with isolation.pause_tracers():
        seconds = run_warm_up()
        is_first_slow = model.first_call_seconds > _MEMOIZATION_RATIO * seconds
        # An earlier test may have filled the cache, and then the first call is quick too.
        is_suspect = options.warmup is None and not options.setup and (is_first_slow or seconds < _MAX_LOOKUP_SECONDS)
        if is_suspect and create_step and _is_memoized(model, create_step):
            _replace_steps(model, lambda: create_step(next(UNUSED_SEEDS)))
            model.notes.append("the model is faster on an input that it has seen, so each call gets a new one")
            seconds = run_warm_up()
        elif is_suspect and is_first_slow and not (create_step or target.restore):
            output = target.steps[0]()
            repeats_output = output is not None and output is target.steps[0]()
    restore_start = time.perf_counter()
    target.call(0, lambda: None)
    period = seconds + (time.perf_counter() - restore_start) * bool(target.restore)
    elapsed = time.perf_counter() - start
    idle_usage, counters = contention.measure_idle_usage(), get_counters(model.runtimes)
    return WarmUp(seconds, period, elapsed, idle_usage, counters, growth, retention, repeats_output)

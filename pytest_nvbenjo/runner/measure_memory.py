"""The untimed passes that measure a model's memory, and those that locate a regression of it."""

import gc
import itertools
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack

from msgspec import structs

from ..analysis.memory import is_retention_changed
from ..analysis.memory_causes import MemoryDetails
from ..backends.python.locations import format_source, is_own_file
from ..baselines.entry import MemorySites
from ..measure import isolation
from ..measure.memory import measure_growth
from ..measure.targets import Step
from ..results import Memory
from ..system import heap
from .case import RunConfig
from .load_model import UNUSED_SEEDS, LoadedModel, measure_retention
from .record_trace import TracedModel, sum_known

_SMALL_OBJECT_BYTES = 48  # Python's own allocator counts its blocks, not their bytes.
_STORED_SITE_COUNT = 24
_LOCATING_CALL_COUNT = 4


def _create_stack_namer(traced: TracedModel) -> heap.StackNamer:
    """The test's own frames are on the stack too, so only lines that a call executes count."""
    known = {line.source for line in traced.python.lines.values()}

    def name_stack(frames: Iterable[tuple[str, int]]) -> str:
        sources = (format_source(file, line) for file, line in frames if is_own_file(file))
        return next((source for source in sources if source in known), "")

    return name_stack


def _create_next_call(model: LoadedModel, is_unseen: bool) -> Step:
    unseen, cycle = model.workload.unseen, itertools.cycle(model.calls)
    if unseen and is_unseen:
        return lambda: model.target.call(0, unseen(next(UNUSED_SEEDS)))
    return lambda: next(cycle)()


def _select_largest(sizes: Counter[str]) -> dict[str, int]:
    return {name: size for name, size in sizes.most_common(_STORED_SITE_COUNT) if size}


def measure_memory(traced: TracedModel) -> tuple[Memory, MemorySites]:
    model, probes, retention = traced.model, [record.probe for record in traced.records], traced.warm_up.retention
    steps = model.workload.uncaptured_steps or model.target.steps
    counters: list[Callable[[], int]] = [
        lambda: (heap.get_used_bytes() or 0) + _SMALL_OBJECT_BYTES * sys.getallocatedblocks()
    ]
    counters += [probe.get_device_bytes for probe in probes]
    garbage_sizes, allocations = [], None

    def call_each_example() -> None:
        for index, step in enumerate(steps):
            step() if len(steps) == 1 else model.target.call(index, step)
            before = sum(count_bytes() for count_bytes in counters)
            garbage_sizes.append(gc.collect() and max(0, before - sum(count_bytes() for count_bytes in counters)))

    with ExitStack() as exit_stack:
        exit_stack.enter_context(isolation.pause_tracers())
        exit_stack.enter_context(isolation.freeze_old_objects())
        are_visible = [exit_stack.enter_context(probe.expose_allocations()) for probe in probes]
        with isolation.pause_collector():
            for index, step in enumerate(model.workload.uncaptured_steps or ()):
                model.target.call(index, step)  # They were warmed up on another stream, with other workspaces.
            model.target.call(0, gc.collect)  # A newly generated input is not the model's allocation.
            if traced.device == "cpu":
                allocations = (
                    heap.trace_allocations(call_each_example, _create_stack_namer(traced)) if all(are_visible) else None
                )
                peak = allocations and allocations.peak
            else:
                peak = sum_known(probe.measure_device_peak(call_each_example) for probe in probes)
        growth = repeated_growth = None
        if heap.get_used_bytes() is not None:
            growth = repeated_growth = measure_growth(_create_next_call(model, True), len(steps), counters)
            if growth and model.workload.unseen:
                repeated_growth = measure_growth(_create_next_call(model, False), 1, counters)
    unseen_growth = traced.warm_up.growth_on_unseen_inputs
    memory = Memory(
        peak=peak,
        weights=sum_known(record.trace.weights for record in traced.records),
        growth_per_call=unseen_growth if unseen_growth > (growth or 0) else growth,
        gpu_process=traced.gpu.get_process_memory() if traced.gpu else None,
        retained=retention.byte_counts.total() if retention else None,
        cyclic_garbage=max(garbage_sizes, default=None) if growth is not None else None,
        repeated_growth=repeated_growth,
    )
    sites = MemorySites(
        peak=_select_largest(allocations.at_peak) if allocations else {},
        retained=_select_largest(retention.byte_counts) if retention else {},
    )
    return memory, sites


def confirm_retained(expected: Memory, memory: Memory, traced: TracedModel, config: RunConfig) -> Memory:
    """Earlier tests may have filled the caches of a shared model, which a process that runs only this test shows."""
    options = traced.model.case.options
    is_larger = (memory.retained or 0) > (expected.retained or 0)
    if not (is_larger and is_retention_changed(expected, memory, options.memory_tolerance)):
        return memory
    if not (options.fresh_process and config.measure_retained):
        return memory
    config.progress("repeating in a fresh process")
    if isinstance(size := config.measure_retained(), str):
        traced.model.notes.append(f"not confirmed in a fresh process: {size}")
    elif size is not None and size < (memory.retained or 0):
        return structs.replace(memory, retained=size)
    return memory


def locate_memory(traced: TracedModel, metrics: Collection[str]) -> MemoryDetails:
    """`metrics` are the figures that changed."""
    model, retention = traced.model, traced.warm_up.retention
    call_next = _create_next_call(model, True)

    def find_survivors(finish: Step) -> dict[str, int]:
        def run_calls() -> None:
            for _ in range(_LOCATING_CALL_COUNT):
                call_next()
            finish()

        with isolation.pause_tracers(), isolation.freeze_old_objects(), isolation.pause_collector():
            allocations = heap.trace_allocations(run_calls, _create_stack_namer(traced))
        return {
            name: size // _LOCATING_CALL_COUNT for name, size in (allocations.surviving.items() if allocations else ())
        }

    leaked, growing = dict[str, int](), Counter[str]()
    if "growth_per_call" in metrics:
        before = measure_retention(model)
        leaked = find_survivors(gc.collect)
        if before and (retention := measure_retention(model)):
            growing = (retention.byte_counts - before.byte_counts) + (retention.item_counts - before.item_counts)
    holders = [*growing, *_select_largest(retention.byte_counts)] if retention and set(metrics) - {"", "peak"} else []
    return MemoryDetails(
        holder_sources={holder: retention.find_source(holder, holder in growing) for holder in holders if retention},
        growing_holders=growing,
        leaked_by_source=leaked,
        garbage_by_source=find_survivors(lambda: None) if "cyclic_garbage" in metrics else {},
    )

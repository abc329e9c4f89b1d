"""Runs a model under the line counter and under the sampler."""

import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from ..backends.python.counter import open_counter
from ..backends.python.sampler import run_unsampled, sample_stacks
from ..backends.python.trace import PythonTrace, add_counts, add_samples
from ..measure import isolation
from .load_model import LoadedModel, WarmUp

SAMPLING_SECONDS = 0.3
STAGE_SECONDS = 0.08
"""Enough to show how a pipeline's time divides, which decides no verdict."""
_PASS_COUNTS = (3, 12)
_REPEAT_SECONDS = 0.2


def count_lines(model: LoadedModel, trace: PythonTrace) -> PythonTrace:
    """Add one pass through the examples."""
    with ExitStack() as exit_stack:
        exit_stack.enter_context(isolation.pause_tracers())
        if (counter := exit_stack.enter_context(open_counter())) is None:
            return trace
        for runtime in model.runtimes:
            exit_stack.enter_context(runtime.pause_compiler())
        for index, step in enumerate(model.workload.traced_steps or model.target.steps):
            model.target.call(index, lambda step=step: counter.count_call(step))  # type: ignore[misc]
    return add_counts(trace, [counter.counts])


def repeat_counts(model: LoadedModel, trace: PythonTrace) -> PythonTrace:
    """A branch that is taken at random may agree in a few passes, so a quick model gets more."""
    deadline = time.perf_counter() + _REPEAT_SECONDS * (len(trace.counts) == 1)
    while trace.counts and len(trace.counts) < _PASS_COUNTS[time.perf_counter() < deadline]:
        trace = count_lines(model, trace)
    return trace


def sample_lines(model: LoadedModel, trace: PythonTrace, seconds: float, warm_up: WarmUp) -> PythonTrace:
    """A model that runs none of the user's code needs no samples, unless it runs no operator either."""
    if not trace.lines or (len(trace.lines) == 1 and model.workload.runtime):
        return trace
    restore = model.target.restore
    target = replace(model.target, spin=0.0, restore=restore and partial(run_unsampled, restore))
    example_count = len(target.steps)
    call_count = example_count * max(1, round(seconds / warm_up.period_seconds / example_count))
    with isolation.pause_tracers():
        samples = sample_stacks(lambda: target.run_block(0, call_count), trace.counts[0].lines)
    return add_samples(trace, samples, warm_up.call_seconds)


def is_pipeline(model: LoadedModel, trace: PythonTrace) -> bool:
    functions = {line.function for line in trace.lines.values() if line.function and not line.function.startswith("<")}
    return model.workload.runtime is None and len(functions) >= 2

"""The two ends of a timing target that runs in another process."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import psutil
from msgspec import structs

from ..analysis.summary import is_threaded
from ..backends.sources import SourceCache
from ..baselines.entry import Baseline, MemorySites, Recipe
from ..measure import isolation
from ..measure.targets import Block
from ..results import Memory
from ..runner.case import Case
from ..runner.driver import Driver
from ..runner.load_model import load_model, warm_up_model
from ..runner.measure_memory import measure_memory
from ..runner.record_baseline import Figures, build_entry
from ..runner.record_trace import profile_python, record_trace
from ..runner.refine_profile import refine_profile
from ..runner.run_trial import Timer
from ..runner.trace_python import STAGE_SECONDS
from ..system import heap
from .channel import Channel, Child

_PROBE_SECONDS = 0.03


@dataclass(frozen=True)
class RemoteTarget:
    child: Child

    def run_block(self, first: int, calls: int) -> Block:
        core = psutil.Process().cpu_num() if sys.platform == "linux" else None
        self.child.send({"first": first, "calls": calls, "core": core})
        return Block(*self.child.receive())


@contextmanager
def _pin_to_core(core: int | None) -> Iterator[None]:
    """Virtual cores differ in speed for seconds on end, and two processes tend to settle on one each."""
    if core is None or sys.platform != "linux":
        yield
        return
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core} & allowed or allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def serve_blocks(case: Case, channel: Channel, job: dict[str, Any], check_isolation: Callable[[], list[str]]) -> None:
    """Warm the model up, reply, and run blocks until told to stop."""
    case = replace(case, options=replace(case.options, measure_memory=case.options.measure_memory and job["describe"]))
    with load_model(case, SourceCache()) as model:
        warm_up = warm_up_model(model)
        driver = Driver(traced := record_trace(model, warm_up))
        options = replace(case.options, iterations=None, min_time=None, max_p99=None)
        timer = Timer(options, len(model.target.steps), warm_up.call_seconds, driver.block_size, lambda text: None)
        reported, reply = driver.report_times(timer, _PROBE_SECONDS), {}
        if job["describe"]:
            memory, sites = measure_memory(traced) if options.measure_memory else (Memory(), MemorySites())
            figures = Figures(reported, memory, None, sites)
            traced = profile_python(traced, timer.limit_seconds(STAGE_SECONDS), should_repeat=True)
            recipe = Recipe(operators=traced.recipe.operators) if traced.recipe else None
            entry = build_entry(traced, figures, reported.timing)
            entry = structs.replace(entry, profile=refine_profile(traced, timer)) if job["refine_profile"] else entry
            baseline = Baseline(entry, recipe)
            reply = {"baseline": msgspec.to_builtins(baseline), "shared_models": check_isolation()}
        for record in traced.records:
            record.probe.release_copies()
        has_threads = is_threaded(reported.trial.rounds)
        # No pool is shared with the other side, so any that spins would run into its block.
        target = replace(model.target, spin=warm_up.idle_usage.spin if has_threads else 0.0)
        channel.send(reply)
        with isolation.pause_tracers():
            while request := channel.receive():
                padding = heap.allocate_padding()
                with _pin_to_core(None if has_threads else request["core"]):
                    block = target.run_block(request["first"], request["calls"])
                del padding
                channel.send(block)

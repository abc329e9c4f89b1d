"""Builds torch twins from a recipe."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np
import torch

from ...analysis.diff_traces import OperatorKey
from ...analysis.differential import OperatorSamples
from ...measure.targets import LocalTarget, Step, create_delay
from ...system import contention, heap
from ..base import ReplayConfig, Twin
from ..twins import guard_replay
from . import compilers, cuda, devices, settings
from .buffers import Buffers
from .program import CallBinder, Program, validate_steps
from .recipe import ResolvedStep, Settings, TorchRecipe, resolve_steps
from .structure import build_structure

_MAX_THREAD_COUNT = 1024


@contextmanager
def _isolate_replay(device: str, switches: Settings) -> Iterator[None]:
    with (
        torch.no_grad(),
        torch.cuda.device(device) if device.startswith("cuda") else nullcontext(),
        settings.apply_settings(switches),
        devices.seed_generators(device, 0),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


def _choose_thread_count(stored_count: int, is_same_machine: bool) -> int:
    """Return the baseline's thread count, unless today's differs only because the machine does."""
    if is_same_machine:
        return stored_count
    return max(torch.get_num_threads(), min(stored_count, devices.get_default_thread_count()))


class _Profiler:
    """Times the calls alone: the outputs that are freed after a step were mostly allocated by others."""

    def __init__(
        self,
        programs: Sequence[Program],
        keys: Sequence[OperatorKey],
        enter_context: Callable[[], AbstractContextManager[object]],
        clock: Callable[[], float],
    ) -> None:
        self._programs, self._keys, self._enter_context, self._clock = programs, keys, enter_context, clock
        self._rows: list[list[float]] = []

    def run_round(self) -> None:
        clock, row = self._clock, list[float]()

        def time_call(function: Any, args: list[Any], kwargs: dict[str, Any]) -> object:
            start = clock()
            result = function(*args, **kwargs)
            row.append(clock() - start)
            return result

        programs = [program.wrap_calls(time_call) for program in self._programs]
        with self._enter_context():
            for program in programs:
                program.run()
        self._rows.append(row)

    def collect_samples(self) -> OperatorSamples:
        return OperatorSamples(self._keys, np.array(self._rows))


class TorchTwinFactory:
    def __init__(self, data: Any, config: ReplayConfig) -> None:
        with guard_replay(config.device):
            self._recipe = msgspec.convert(data, TorchRecipe)
            # In a pipeline, only another runtime may use the accelerator.
            is_on_host = all(layout.is_on_host for layout in self._recipe.layouts)
            self._config = (
                replace(config, device="cpu", is_captured=False) if is_on_host and self._recipe.layouts else config
            )
            stored_count = self._recipe.settings.get(settings.THREADS) or config.settings["torch threads"]
            thread_count = _choose_thread_count(min(int(stored_count), _MAX_THREAD_COUNT), config.is_same_machine)
            self._settings = self._recipe.settings | {settings.THREADS: thread_count}
            self.structure = build_structure(self._recipe, self._settings)
            self._examples = resolve_steps(self._recipe)
        self._validated: list[dict[int, ResolvedStep]] | None = None

    def _validate_examples(self, buffers: Buffers, binder: CallBinder) -> list[dict[int, ResolvedStep]]:
        if self._config.schema == 1:  # It was validated when it was saved, and its ratio needs every step.
            return [dict(enumerate(steps)) for steps in self._examples]
        if self._validated is None:
            self._validated = [validate_steps(steps, self._recipe.layouts, buffers, binder) for steps in self._examples]
        return self._validated

    def build_twin(self, *, is_serial: bool = False, should_profile: bool = False) -> Twin:
        return self._build_twin(self._settings | ({settings.THREADS: 1} if is_serial else {}), self._config.is_captured)

    def _build_twin(self, switches: Settings, is_captured: bool) -> Twin:
        device = self._config.device
        with guard_replay(device), _isolate_replay(device, switches):
            buffers, binder = Buffers(self._recipe.layouts, device), CallBinder(device)
            is_warm = self._config.schema > 1 and self._validated is None
            examples = self._validate_examples(buffers, binder)
            programs = [Program(list(steps.values()), buffers, binder) for steps in examples]
            steps: list[Step] = [program.run for program in programs]
            if is_captured:
                steps = [compilers.capture_graph(step, device) for step in steps]
            elif not is_warm:
                for step in steps:
                    step()

        @contextmanager
        def enter_block() -> Iterator[None]:
            with _isolate_replay(device, switches):
                buffers.reset_written()
                yield

        target = LocalTarget(steps, synchronize=devices.create_synchronizer([device]), context=enter_block)
        step_count = sum(map(len, examples))
        if device != "cpu":
            add_host_time = partial(_add_host_time, target, programs, step_count / len(programs))
            return Twin(target, step_count, add_host_time=None if is_captured else add_host_time)
        all_keys, keys, offset = self.structure.keys or (), [], 0
        for valid, example in zip(examples, self._examples, strict=True):
            keys += [all_keys[offset + index] for index in valid]
            offset += len(example)
        clock = contention.choose_operator_clock(int(switches[settings.THREADS]))
        return Twin(target, step_count, _Profiler(programs, keys, enter_block, clock))

    def measure_peak(self) -> int | None:
        device = self._config.device
        target = self._build_twin(self._settings, is_captured=False).target
        with guard_replay(device), target.context():

            def run_examples() -> None:
                for step in target.steps:
                    step()

            run_examples()
            if device.startswith("cuda"):
                return cuda.measure_peak(run_examples, [device])
            return heap.measure_peak(run_examples) if device == "cpu" else None


def _add_host_time(target: LocalTarget, programs: list[Program], step_count: float, seconds: float) -> LocalTarget:
    delay = create_delay(seconds / max(1, step_count))

    def call_after_delay(function: Any, args: list[Any], kwargs: dict[str, Any]) -> object:
        delay()
        return function(*args, **kwargs)

    return replace(target, steps=[program.wrap_calls(call_after_delay).run for program in programs])

"""Replays the steps of one example.

Floats flow from step to step and are freed when the model freed them, so a twin uses caches and the allocator as the
model does. Stored ratios rest on this: any change to `Program.run` needs a new `baselines.entry.REPLAY`.
"""

import copy
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from msgspec import structs

from . import cuda, devices, settings
from .buffers import Buffers
from .recipe import Call, Layout, Operand, ResolvedStep, decode_constant, find_operator
from .recorder import list_tensors


class CallBinder:
    """Turns a recipe's calls into functions and arguments. It owns the streams and events that they refer to."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._streams: defaultdict[int, Any] = defaultdict(partial(torch.cuda.Stream, device))
        self._events: defaultdict[int, Any] = defaultdict(torch.cuda.Event)

    def bind_call(self, call: Call) -> tuple[Any, list[Any], dict[str, Any], dict[int, tuple[Any, Any]]]:
        """Return the function, its arguments, and the container and key that each operand goes into."""
        slots: dict[int, tuple[Any, Any]] = {}

        def decode_container(container: Any) -> Any:
            for key in container if isinstance(container, dict) else range(len(container)):
                match container[key]:
                    case {"tensor": index}:
                        slots[index] = container, key
                    case list(items):
                        container[key] = decode_container(list(items))
                    case value:
                        container[key] = decode_constant(value, self._device)
            return container

        if call.operator in cuda.SYNCHRONIZATIONS:
            function, args = cuda.SYNCHRONIZATIONS[call.operator], [self._events[call.args[0]]]
        else:
            function, args = find_operator(call.operator), decode_container(list(call.args))
        if call.flags:
            function = partial(_call_in_context, partial(settings.apply_settings, call.flags), function)
        if call.stream:
            function = partial(_call_in_context, partial(torch.cuda.stream, self._streams[call.stream]), function)
        return function, args, decode_container(dict(call.kwargs)), slots


def _call_in_context(create_context: Callable[[], Any], function: Any, /, *args: Any, **kwargs: Any) -> object:
    with create_context():
        return function(*args, **kwargs)


def _list_releases(steps: list[ResolvedStep]) -> list[list[int]]:
    """Return, for each step, the steps whose outputs are freed after it."""
    last_uses = [min(index + step.lifetime, len(steps) - 1) for index, step in enumerate(steps)]
    for index, step in enumerate(steps):
        for operand in step.operands:
            if operand.distance > index:
                raise ValueError(f"step {index} has an operand from {operand.distance} steps back")
            if operand.distance:
                last_uses[index - operand.distance] = max(index, last_uses[index - operand.distance])
    releases: list[list[int]] = [[] for _ in steps]
    for producer, index in enumerate(last_uses):
        releases[index].append(producer)
    return releases


class Program:
    def __init__(self, steps: list[ResolvedStep], buffers: Buffers, binder: CallBinder) -> None:
        self._plan = []
        self._outputs: list[Any] = [None] * len(steps)
        for index, (step, releases) in enumerate(zip(steps, _list_releases(steps), strict=True)):
            function, args, kwargs, slots = binder.bind_call(step.call)
            flows = []
            for position, operand in enumerate(step.operands):
                container, key = slots[position]
                if operand.distance:
                    flows.append((container, key, index - operand.distance, operand.output))
                else:
                    container[key] = buffers.get_tensor(operand)
            self._plan.append((index, function, args, kwargs, flows, releases))

    def wrap_calls(self, call_function: Callable[..., object]) -> "Program":
        """Return the same replay, with each operator called through `call_function(function, args, kwargs)`."""
        wrapped = copy.copy(self)
        wrapped._plan = [
            (index, partial(call_function, function, args, kwargs), [], {}, flows, releases)
            for index, function, args, kwargs, flows, releases in self._plan
        ]
        return wrapped

    def run(self) -> None:
        outputs = self._outputs
        for index, function, args, kwargs, flows, releases in self._plan:
            for container, key, producer, output in flows:
                container[key] = outputs[producer][output]
            outputs[index] = list_tensors(function(*args, **kwargs))
            for container, key, _, _ in flows:
                container[key] = None
            for producer in releases:
                outputs[producer] = None


def _has_typical_values(tensor: torch.Tensor) -> bool:
    """NaNs, denormals and exponentials that underflow take other paths through the hardware than the model's did."""
    if not tensor.is_floating_point() or tensor.numel() == 0:
        return True
    sample = tensor[tuple(slice(None, None, size // 4 | 1) for size in tensor.shape)]
    magnitude = float(sample.float().abs().mean())
    return magnitude == 0 or 1e-12 < magnitude < 1e3


def validate_steps(
    steps: list[ResolvedStep], layouts: list[Layout], buffers: Buffers, binder: CallBinder
) -> dict[int, ResolvedStep]:
    """Run each step once. Returns those that ran, by index, without the flows that gave other layouts or odd values."""
    valid: dict[int, ResolvedStep] = {}
    outputs: dict[int, tuple[int, list[torch.Tensor | None]]] = {}

    def connect_operand(index: int, operand: Operand) -> tuple[Operand, torch.Tensor]:
        position, tensors = outputs.get(index - operand.distance, (0, []))
        for tensor in tensors[operand.output :][:1]:
            if tensor is not None and Layout.from_tensor(tensor) == layouts[operand.layout]:
                return structs.replace(operand, distance=len(valid) - position), tensor
        return structs.replace(operand, distance=0, output=0), buffers.get_tensor(operand)

    for index, (step, releases) in enumerate(zip(steps, _list_releases(steps), strict=True)):
        if step.call.is_replayable:
            function, args, kwargs, slots = binder.bind_call(step.call)
            connected = [connect_operand(index, operand) for operand in step.operands]
            for position, (_, tensor) in enumerate(connected):
                slots[position][0][slots[position][1]] = tensor
            try:
                tensors = list_tensors(function(*args, **kwargs))
            except (RuntimeError, IndexError, TypeError, ValueError) as error:
                if devices.is_out_of_memory(error):
                    raise
            else:
                is_view = getattr(function, "is_view", False)
                # Uninitialised memory is whatever the allocator last held, so it must not decide which flows exist.
                is_unchecked = is_view or "empty" in step.call.operator
                checked = [each if is_unchecked or _has_typical_values(each) else None for each in tensors]
                outputs[index] = len(valid), checked
                valid[index] = ResolvedStep(step.call, [operand for operand, _ in connected], step.lifetime)
        for producer in releases:
            outputs.pop(producer, None)
    positions = {index: position for position, index in enumerate(valid)}
    position = -1
    last_positions = [position := positions.get(index, position) for index in range(len(steps))]
    return {
        index: structs.replace(
            step, lifetime=last_positions[min(index + step.lifetime, len(steps) - 1)] - positions[index]
        )
        for index, step in valid.items()
    }

"""Turns the operators that a model dispatches into a recipe."""

import math
import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import msgspec
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..twins import POSITIVE, WeightBufferPool, choose_weight_range, hash_data, to_magnitude
from . import operators
from .recipe import MAX_STEPS, Call, Layout, Operand, Settings, Step, TorchRecipe, encode_constant, find_operator


class _Table[T]:
    """Numbers distinct items, which folds a model's repeated layers."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self._indices: dict[bytes, int] = {}

    def add_item(self, item: T) -> int:
        index = self._indices.setdefault(msgspec.json.encode(item), len(self.items))
        if index == len(self.items):
            self.items.append(item)
        return index


def is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
    return is_dense and (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ or type(tensor) is FakeTensor
    )


def list_tensors(value: object) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in list_tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _get_identity(tensor: torch.Tensor) -> tuple[StorageWeakRef, int, Layout]:
    return StorageWeakRef(tensor.untyped_storage()), int(tensor.storage_offset()), Layout.from_tensor(tensor)


class Recorder:
    def __init__(self) -> None:
        self._layouts: _Table[Layout] = _Table()
        self._operands: _Table[Operand] = _Table()
        self._calls: _Table[Call] = _Table()
        self._steps: _Table[Step] = _Table()
        self._examples: list[list[int]] = []
        self._lifetimes: list[list[int]] = []
        self._weight_numbers: dict[Hashable, int] = {}
        self._weight_pool: WeightBufferPool[int] = WeightBufferPool()
        self._producers: dict[Hashable, tuple[int, int]] = {}
        self._created: set[StorageWeakRef] = set()
        self._live_outputs: dict[StorageWeakRef, tuple[int, object]] = {}
        self._data_dependent: set[StorageWeakRef] = set()
        self._dynamic_shapes: list[Sequence[int]] = []
        self.step_seconds: list[float] = []

    def start_example(self) -> None:
        self._examples.append([])
        self._lifetimes.append([])
        self._producers.clear()

    def finish_example(self) -> None:
        for storage in list(self._live_outputs):
            self._release_output(storage)

    def _release_output(self, storage: StorageWeakRef, reference: object = None) -> None:
        if live := self._live_outputs.pop(storage, None):
            lifetimes = self._lifetimes[-1]
            lifetimes[live[0]] = len(lifetimes) - 1 - live[0]

    def describe_call(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], flags: Settings, stream: int
    ) -> Step:
        """Describe a call before it can change its arguments."""
        tensors = list_tensors([*args, *kwargs.values()])
        is_data_dependent = bool(self._data_dependent) and any(
            StorageWeakRef(tensor.untyped_storage()) in self._data_dependent for tensor in tensors if is_plain(tensor)
        )
        try:
            encoded_args, encoded_kwargs, operands = self._encode_arguments(operator, args, kwargs)
        except (ValueError, RuntimeError, IndexError):
            return self.describe_unreplayable(str(operator), [], tensors, is_data_dependent)
        call = Call(str(operator), encoded_args, encoded_kwargs, True, is_data_dependent, flags, stream)
        return Step(self._calls.add_item(call), tuple(map(self._operands.add_item, operands)))

    def describe_unreplayable(
        self, name: str, args: list[Any], tensors: Sequence[torch.Tensor], is_data_dependent: bool = False
    ) -> Step:
        layouts = [
            Layout.from_tensor(tensor)
            if is_plain(tensor)
            else Layout(str(tensor.dtype), () if tensor.is_nested else tuple(tensor.shape), (), tensor.is_cpu)
            for tensor in tensors
        ]
        operands = [Operand(self._layouts.add_item(layout), POSITIVE) for layout in layouts]
        call = Call(name, args, {}, False, is_data_dependent)
        return Step(self._calls.add_item(call), tuple(map(self._operands.add_item, operands)))

    def describe_synchronization(self, name: str, event: int, stream: int) -> Step:
        return Step(self._calls.add_item(Call(name, [event], {}, stream=stream)), ())

    def _encode_arguments(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any], list[Operand]]:
        """Raises `ValueError` if a twin cannot make the call."""
        find_operator(str(operator))
        info, operands = operators.get_operator_info(operator), []
        arguments = dict(zip(info.argument_names, args, strict=False)) | kwargs
        if info.trusts_values or operators.has_dynamic_shape(operator, arguments):
            raise ValueError(f"{operator} depends on its arguments' values")

        def encode_value(name: str, value: Any, list_index: int = 0) -> Any:
            if isinstance(value, list | tuple):
                return [encode_value(name, item, index) for index, item in enumerate(value)]
            if not isinstance(value, torch.Tensor):
                return encode_constant(to_magnitude(value) if operators.is_data_scalar(info, name, value) else value)
            if not is_plain(value):
                raise ValueError(f"the argument {name} is not a dense tensor")
            is_written = name in info.written_names
            if value.is_floating_point() or value.is_complex():
                operands.append(self._describe_floats(value, is_written))
            else:  # Integers never flow: computed from random data, an index could be out of range.
                values = operators.choose_integer_range(operator, arguments, name, list_index, value)
                layout = self._layouts.add_item(Layout.from_tensor(value))
                number = self._get_weight_number(value, layout) if value.dtype in (torch.int8, torch.uint8) else 0
                operands.append(Operand(layout, values, number * (name == "self" or name == "weight"), is_written))
            return {"tensor": len(operands) - 1}

        encoded = {name: encode_value(name, value) for name, value in arguments.items()}
        return list(encoded.values())[: len(args)], {name: encoded[name] for name in kwargs}, operands

    def _get_weight_number(self, tensor: torch.Tensor, layout: int) -> int:
        """Return 0 for a tensor that the model computed."""
        identity = _get_identity(tensor)
        if identity[0] in self._created:
            return 0
        if identity not in self._weight_numbers:
            number = len(self._weight_numbers) + 1
            self._weight_numbers[identity] = self._weight_pool.get_buffer(layout, tensor.nbytes, lambda: number)
        return self._weight_numbers[identity]

    def _describe_floats(self, tensor: torch.Tensor, is_written: bool) -> Operand:
        identity = _get_identity(tensor)
        layout, shape = self._layouts.add_item(identity[2]), identity[2].shape
        if producer := self._producers.get(identity):
            return Operand(layout, POSITIVE, 0, is_written, len(self._examples[-1]) - producer[0], producer[1])
        number = self._get_weight_number(tensor, layout)
        values = choose_weight_range(shape, math.prod(shape[1:])) if number and not is_written else POSITIVE
        return Operand(layout, values, number, is_written)

    def add_step(
        self,
        step: Step,
        seconds: float,
        outputs: Sequence[torch.Tensor] = (),
        input_storages: Sequence[StorageWeakRef] = (),
        has_dynamic_shape: bool = False,
    ) -> None:
        call, index = self._calls.items[step.call], len(self._examples[-1])
        is_recorded = index < MAX_STEPS
        if is_recorded:
            self._examples[-1].append(self._steps.add_item(step))
            self._lifetimes[-1].append(0)
            self.step_seconds.append(seconds)
        for position, tensor in enumerate(outputs):
            if not is_plain(tensor):
                continue
            identity = _get_identity(tensor)
            if (storage := identity[0]) not in input_storages:
                self._created.add(storage)
                if call.is_data_dependent or has_dynamic_shape:
                    self._data_dependent.add(storage)
                if is_recorded:
                    reference = weakref.ref(tensor.untyped_storage(), partial(self._release_output, storage))
                    self._live_outputs[storage] = index, reference
            if has_dynamic_shape:
                self._dynamic_shapes.append(tuple(tensor.shape))
            if is_recorded and call.is_replayable:
                self._producers[identity] = index, position
            else:
                self._producers.pop(identity, None)

    def build_recipe(self, settings: Settings) -> TorchRecipe:
        return TorchRecipe(
            settings=settings,
            layouts=self._layouts.items,
            operands=self._operands.items,
            calls=self._calls.items,
            steps=self._steps.items,
            examples=self._examples,
            lifetimes=self._lifetimes,
            dynamic_shapes=hash_data(self._dynamic_shapes) if self._dynamic_shapes else "",
        )

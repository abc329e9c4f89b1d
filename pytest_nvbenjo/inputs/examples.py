"""The arguments of one call. Arrays are known by their `shape` and `dtype`, so no runtime is imported."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np

from ..errors import BenchError

_MAX_DATACLASS_DEPTH = 3


@dataclass(frozen=True)
class Example:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_inputs(cls, inputs: object) -> "Example":
        if isinstance(inputs, tuple) and not hasattr(inputs, "_fields"):  # A named tuple is one argument.
            return cls(tuple(inputs))
        return cls((), dict(inputs)) if isinstance(inputs, Mapping) else cls((inputs,))

    def map_arrays(self, change: Callable[[Any], Any]) -> "Example":
        return Example(*map_arrays((self.args, self.kwargs), change))

    def list_arrays(self) -> list[Any]:
        return [value for value in iter_values((self.args, self.kwargs)) if is_array(value)]

    def describe_inputs(self, *, has_keys: bool = False) -> str:
        named = (f"{name}={describe_value(value, has_keys=has_keys)}" for name, value in sorted(self.kwargs.items()))
        return ", ".join([*(describe_value(value, has_keys=has_keys) for value in self.args), *named])

    def __str__(self) -> str:
        return self.describe_inputs()


ExampleFactory = Callable[[int], Example]
"""Generates an example from a seed."""


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or (hasattr(value, "is_cuda") and not getattr(value, "is_nested", True))


def iter_values(value: object, depth: int = 0) -> Iterator[Any]:
    yield value
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else None
    if items is None:
        items, depth = _get_fields(value, depth).values(), depth + 1
    for item in items:
        yield from iter_values(item, depth)


def _get_fields(value: Any, depth: int) -> dict[str, Any]:
    """Return a dataclass's values. Dataclasses may refer to each other, so their depth is limited."""
    is_instance = depth < _MAX_DATACLASS_DEPTH and is_dataclass(value) and not isinstance(value, type)
    return {each.name: getattr(value, each.name, None) for each in fields(value)} if is_instance else {}


def map_arrays(value: Any, change: Callable[[Any], Any]) -> Any:
    return map_values(value, is_array, change)


def map_values(value: Any, is_leaf: Callable[[Any], bool], change: Callable[[Any], Any], depth: int = 0) -> Any:
    """Containers keep their types, and stay the same objects where nothing in them changes."""
    if is_leaf(value):
        return change(value)
    if isinstance(value, Mapping):
        changed = {
            key: new for key, item in value.items() if (new := map_values(item, is_leaf, change, depth)) is not item
        }
        result: Any = copy.copy(value) if changed else value
        for key, item in changed.items():
            result[key] = item
        return result
    if isinstance(value, list | tuple):
        items = [map_values(item, is_leaf, change, depth) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return getattr(type(value), "_make", type(value))(items)
    attributes = _get_fields(value, depth)
    if changed := {
        name: new
        for name, item in attributes.items()
        if (new := map_values(item, is_leaf, change, depth + 1)) is not item
    }:
        value = copy.copy(value)
        for name, item in changed.items():
            object.__setattr__(value, name, item)
    return value


def describe_value(value: object, *, is_setting: bool = False, has_keys: bool = False, depth: int = 0) -> str:
    """Return shapes and types, never a user's data. A setting is the test's own, so its keys and plain values show."""
    if is_array(value):
        array: Any = value
        return f"{str(array.dtype).removeprefix('torch.')}{list(array.shape)}"
    if value is None or isinstance(value, bool) or (is_setting and isinstance(value, str | int | float)):
        return str(value)
    describe_item = partial(describe_value, is_setting=is_setting, has_keys=has_keys, depth=depth + 1)
    if depth < 4 and isinstance(value, Mapping) and len(value) <= 64:
        items = (f"{key}: " * (is_setting or has_keys) + describe_item(item) for key, item in value.items())
        return "{" + ", ".join(sorted(items)) + "}"
    if depth < 4 and isinstance(value, list | tuple):
        return f"[{', '.join(map(describe_item, value[:8]))}{f', ... {len(value)} items' * (len(value) > 8)}]"
    return str(value) if is_setting and type(value).__name__ == "dtype" else type(value).__name__


def repeat_to_batch(example: Example, batch_size: int) -> Example:
    """Repeats a single example along its first dimension."""
    leading = {array.shape[0] for array in example.list_arrays() if array.ndim}
    if leading <= {batch_size} or (batch_size > 1 and leading == {1, batch_size}):
        return example
    if leading != {1}:
        raise BenchError(
            f"batch_size={batch_size} contradicts the inputs ({example}): "
            f"give one example, with a first dimension of 1, or a batch of {batch_size}"
        )
    return example.map_arrays(lambda array: array[[0] * batch_size] if array.ndim else array)


def infer_batch_size(examples: Sequence[Example]) -> int | None:
    """Return the mean over examples of the leading size of the first array with a rank above 1."""
    sizes = [next((int(array.shape[0]) for array in each.list_arrays() if array.ndim > 1), 0) for each in examples]
    return round(sum(sizes) / len(sizes)) or None

"""Validates an ONNX model's inputs against its graph, or generates them from it."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from ...errors import BenchError
from ...inputs import specs
from ...inputs.examples import Example, describe_value, is_array
from ...inputs.request import InputRequest
from ...inputs.specs import Spec
from ...options import Options
from . import graph, sessions

Feed = dict[str, Any]

_SEQUENCE_LENGTH = 2


def _get_declared_spec(value: Any) -> Spec:
    element = re.search(r"tensor\((\w+)\)", value.type)
    kind = element[1] if element and not value.type.startswith("map") else value.type
    shape = tuple(f"{value.name}:{axis}" if size is None else size for axis, size in enumerate(value.shape))
    return Spec(shape, value.name, {"float": "float32", "double": "float64"}.get(kind, kind))


def describe_inputs(session: Any) -> str:
    return (
        f"the model takes {', '.join(str(_get_declared_spec(value)) for value in session.get_inputs()) or 'no inputs'}"
    )


def _map_by_name(session: Any, items: list[tuple[str | None, Any]], parameter_name: str) -> Feed:
    """Unnamed items, and those named by a number, go by position."""
    inputs = [value.name for value in session.get_inputs()]
    known = inputs + [value.name for value in session.get_overridable_initializers()]
    feed = {}
    for position, (name, item) in enumerate(items):
        if name not in known and (name is None or name.isdecimal()):
            index = position if name is None else int(name)
            if index >= len(inputs):
                raise BenchError(f"{parameter_name} has too many inputs; {describe_inputs(session)}")
            name = inputs[index]
        if name not in known:
            raise BenchError(f"{parameter_name} names {name!r}, which is not an input; {describe_inputs(session)}")
        feed[str(name)] = item
    return feed


def _check_input(session: Any, declared: Spec, dtype: str, shape: tuple[int | str, ...], description: str) -> None:
    expected_shape = declared.shape or shape  # A scalar and an unknown rank look the same.
    fits = len(expected_shape) == len(shape) and all(
        isinstance(a, str) or isinstance(b, str) or a == b for a, b in zip(expected_shape, shape, strict=True)
    )
    if not fits or dtype != declared.dtype:
        raise BenchError(f"the input {declared.name} is {description}, but {describe_inputs(session)}")


def _to_numpy(value: Any) -> Any:
    if isinstance(value, np.ndarray) or not is_array(value):
        return value
    tensor = value.detach().cpu()
    return tensor.float().numpy().astype(ml_dtypes.bfloat16) if "bfloat16" in str(tensor.dtype) else tensor.numpy()


def build_feed(session: Any, example: Example, from_loader: bool) -> Feed:
    args = example.args[: len(session.get_inputs())] if from_loader else example.args
    feed = _map_by_name(session, [*((None, value) for value in args), *example.kwargs.items()], "inputs")
    for value in session.get_inputs():
        declared = _get_declared_spec(value)
        if value.name not in feed:
            if not value.type.startswith("optional"):
                raise BenchError(f"the input {value.name} is missing; {describe_inputs(session)}")
        elif value.type.startswith("seq") and isinstance(feed[value.name], list):
            feed[value.name] = [_to_numpy(item) for item in feed[value.name]]
        elif (value.type.startswith("tensor") and not hasattr(feed[value.name], "data_ptr")) or is_array(
            feed[value.name]
        ):
            array = _to_numpy(feed[value.name])
            plain = np.asarray(array)
            if not isinstance(array, np.ndarray | np.generic) and np.can_cast(
                plain.dtype, _get_numpy_dtype(declared), "same_kind"
            ):
                plain = plain.astype(_get_numpy_dtype(declared))  # Python's numbers have no width of their own.
            _check_input(
                session,
                declared,
                "string" if plain.dtype.kind in "OUS" else plain.dtype.name,
                plain.shape,
                describe_value(plain),
            )
            feed[value.name] = np.require(plain, requirements="C")
    return feed


def _get_numpy_dtype(spec: Spec) -> np.dtype[Any]:
    return np.dtype({"string": object, "bfloat16": ml_dtypes.bfloat16}.get(str(spec.dtype), spec.dtype))


def _find_batch_names(input_specs: list[Spec]) -> set[str]:
    """Return the dimensions that are named like a batch; without any, those that occur only on axis 0."""
    axes = [(axis, size) for spec in input_specs for axis, size in enumerate(spec.shape or ()) if isinstance(size, str)]
    named = {size for _, size in axes if re.fullmatch(r"b|n|bs|.*batch.*", size, re.IGNORECASE) and ":" not in size}
    later = Counter(size for axis, size in axes if axis)
    leading = {
        size for axis, size in axes if not later[size] and not re.search("seq|len|time|frames|samples", size.lower())
    }
    return named | {size for size in leading if not named or size.endswith(":0")}


def create_feed_factory(session: Any, request: InputRequest, options: Options) -> Callable[[int], Feed]:
    """What `shape` or a schema leaves out comes from the graph."""
    requested_specs = _map_by_name(session, [(spec.name, spec) for spec in request.specs or ()], "shape")
    values = [
        value
        for value in session.get_inputs()
        if value.name in requested_specs or not value.type.startswith("optional")
    ]
    limits = request.index_limits
    if not limits and any("int" in value.type for value in values):
        model = graph.read_model(sessions.get_origin(session))
        limits |= {value.name: None for value in values} | (graph.find_index_limits(model) if model else {})
    input_specs = []
    for value in values:
        declared, spec = _get_declared_spec(value), requested_specs.get(value.name, Spec())
        if "(" in str(declared.dtype) or re.match(r"float[48]|u?int[24]$", str(declared.dtype)):
            raise BenchError(f"cannot generate the input {value.name} of type {value.type}: pass it in inputs")
        shape = spec.shape if spec.shape is not None or spec.file else declared.shape
        if not spec.file:
            _check_input(
                session, declared, spec.dtype or str(declared.dtype), shape or (), str(replace(spec, name=None))
            )
        spec = replace(spec, name=value.name, dtype=declared.dtype, shape=shape)
        if limits.get(value.name) is not None and not (spec.has_data or spec.is_mask):
            spec = replace(spec, high=limits[value.name])
        input_specs.append(spec)
    sized = specs.resolve_dimensions(input_specs, options, batch=_find_batch_names(input_specs))
    for value, spec in zip(values, sized, strict=True):
        if not spec.file:
            _check_input(
                session, _get_declared_spec(value), str(spec.dtype), spec.shape or (), str(replace(spec, name=None))
            )

    def generate_feed(seed: int) -> Feed:
        feed = {}
        for value, spec, array in zip(
            values, sized, specs.generate_arrays(sized, options.distribution, seed), strict=True
        ):
            array = array.astype(_get_numpy_dtype(spec), copy=False)
            feed[value.name] = [array.copy() for _ in range(_SEQUENCE_LENGTH)] if "seq(" in value.type else array
        return feed

    return generate_feed

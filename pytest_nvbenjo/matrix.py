"""Expands a matrix of options into its cells."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from .errors import BenchError
from .options import MATRIX_AXES, parse_options


@dataclass(frozen=True)
class Cell:
    label: str
    """Empty where there is no matrix."""
    axis_options: dict[str, Any]
    """The options that the label names."""
    shared_options: dict[str, Any]


class Matrix(NamedTuple):
    model: object
    inputs: object
    cells: list[Cell]


def build_matrix(layers: Sequence[Mapping[str, Any]]) -> Matrix:
    """`layers` are in descending precedence, and may hold `model` and `inputs` beside the options."""
    subject = ("model", "inputs")
    model, inputs = (next((layer[key] for layer in layers if key in layer), None) for key in subject)
    return Matrix(
        model, inputs, expand_matrix(*({k: v for k, v in layer.items() if k not in subject} for layer in layers))
    )


def expand_matrix(*layers: Mapping[str, Any]) -> list[Cell]:
    """`layers` are in descending precedence, so a test's `device` overrides its module's `devices`."""
    merged: dict[str, Any] = {}
    for layer in reversed(layers):
        for axis, single in MATRIX_AXES.items():
            if axis in layer and single in layer:
                raise BenchError(f"give {axis} or {single}, not both")
            if axis in layer or single in layer:
                merged = {name: value for name, value in merged.items() if name not in (axis, single)}
        merged |= layer
    axes = [
        _parse_axis(axis, single, values)
        for axis, single in MATRIX_AXES.items()
        if (values := merged.pop(axis, None)) is not None
    ]
    if (labelled := merged.pop("runtime_options", None)) is not None:
        if not (
            isinstance(labelled, Mapping) and labelled and all(isinstance(each, Mapping) for each in labelled.values())
        ):
            raise BenchError(
                'runtime_options: expected labels with their options, such as {"one-thread": {"threads": 1}}'
            )
        axes.append([(str(label), parse_options(options)) for label, options in labelled.items()])
    shared, cells = parse_options(merged), []
    for parts in product(*axes):
        if duplicates := [
            name for name, count in Counter(name for _, part in parts for name in part).items() if count > 1
        ]:
            raise BenchError(f"{duplicates[0]} is set both in the matrix and in runtime_options: give it once")
        axis_options = {name: value for _, part in parts for name, value in part.items()}
        cells.append(Cell("-".join(label for label, _ in parts), axis_options, shared))
    return cells


def _parse_axis(axis: str, single: str, values: Any) -> list[tuple[str, dict[str, Any]]]:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    parsed = list(dict.fromkeys(parse_options({single: value})[single] for value in listed))
    if not parsed or None in parsed:
        raise BenchError(f"{axis}={values!r}: expected at least one value, and no None")
    return [
        (f"b{value}" if single == "batch_size" else value, {single: value})
        for value in (sorted(parsed) if isinstance(values, set) else parsed)
    ]

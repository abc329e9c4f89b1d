"""Reads `benchmark_model` markers, and makes a test of each cell of their matrix."""

from typing import Any

import pytest

from ..errors import BenchError
from ..matrix import Cell, Matrix, build_matrix

MARKER = "benchmark_model"
FIXTURE = "model_bench"


def is_benchmark(item: pytest.Item) -> bool:
    return FIXTURE in getattr(item, "fixturenames", ())


def read_markers(node: pytest.Item) -> Matrix:
    layers: list[dict[str, Any]] = []
    for marker in node.iter_markers(MARKER):
        if len(marker.args) > 2:
            raise BenchError(f"{MARKER} takes the model and its inputs by position, and the options by name")
        layers.append({**dict(zip(("model", "inputs"), marker.args, strict=False)), **marker.kwargs})
    return build_matrix(layers)


def parametrize_matrix(metafunc: pytest.Metafunc) -> None:
    try:
        cells = read_markers(metafunc.definition).cells
    except BenchError:  # It is raised again when the test runs, and fails that test alone.
        return
    if cells[0].label:
        labels = [cell.label for cell in cells]
        metafunc.parametrize(FIXTURE, labels, ids=labels, indirect=True)


def get_cell(item: pytest.Item, marked: Matrix) -> Cell:
    label = getattr(getattr(item, "callspec", None), "params", {}).get(FIXTURE, "")
    for cell in marked.cells:
        if cell.label == label:
            return cell
    raise BenchError(
        f"a matrix belongs in a {MARKER} marker on the function, its class or its module, not on a parameter"
    )

"""The object behind the `model_bench` fixture."""

import os
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import pytest

from ..errors import BenchError
from ..options import Options, parse_options, resolve_options
from ..results import Result
from . import marker
from .settings import Settings


class Request(NamedTuple):
    kind: Literal["model", "cold start", "group"]
    model: object
    inputs: object
    options: Options


Measure = Callable[[Request], list[Result]]


class ModelBench:
    """Call it with a model. `device`, `batch_size` and `precision` are the test's cell of the matrix."""

    def __init__(self, item: pytest.Item, settings: Settings, measure: Measure) -> None:
        self._item, self._settings, self._measure = item, settings, measure

    def options(self, **keywords: Any) -> Options:
        """The options of a call with these keywords."""
        cell, call = marker.get_cell(self._item, marker.read_markers(self._item)), parse_options(keywords)
        for name in ("device", "precision", "batch_size"):
            if name in call and name in cell.axis_options and call[name] != cell.axis_options[name]:
                raise BenchError(f"{name}={call[name]!r} contradicts this test's cell of the matrix, {cell.label}")
        return resolve_options(call, cell.axis_options, cell.shared_options, *self._settings.layers)

    @property
    def device(self) -> str:
        return self.options().device or "cpu"

    @property
    def batch_size(self) -> int:
        return self.options().batch_size or 1

    @property
    def precision(self) -> str:
        return self.options().precision or "fp32"

    def __call__(self, model: object = None, inputs: object = None, **options: Any) -> Result:
        """Measures the model. A regression fails the test once its body has run."""
        __tracebackhide__ = True
        return self._measure(self._create_request("model", model, inputs, options))[0]

    def measure_cold_start(
        self, target: "str | os.PathLike[str] | None" = None, inputs: object = None, **options: Any
    ) -> Result:
        """Gate import, load and first call. `target` is a source, "package.module" or "package.module:function"."""
        __tracebackhide__ = True
        return self._measure(self._create_request("cold start", target, inputs, options))[0]

    def compare_models(self, models: Mapping[str, object], inputs: object = None, **options: Any) -> dict[str, Result]:
        """Time the models in turn. Each result's `speedup` refers to the first, and `min_speedup` gates it."""
        __tracebackhide__ = True
        results = self._measure(self._create_request("group", models, inputs, options))
        return dict(zip(models, results, strict=True))

    def _create_request(
        self, kind: Literal["model", "cold start", "group"], model: object, inputs: object, options: dict[str, Any]
    ) -> Request:
        marked = marker.read_markers(self._item)
        sources = ("shape", "input_schema", "input_cycle")
        if inputs is not None or any(options.get(name) is not None for name in sources):
            options = dict.fromkeys(sources) | options  # The call's inputs replace the marker's, of whatever kind.
        else:
            inputs = marked.inputs
        return Request(kind, marked.model if model is None else model, inputs, self.options(**options))

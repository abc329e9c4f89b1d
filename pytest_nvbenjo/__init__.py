"""Latency and memory regression tests for PyTorch and ONNX models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import benchmark, benchmark_models
    from .errors import BenchError
    from .plugin.fixture import ModelBench
    from .results import Result, Verdict
    from .system.machine import system_info

__all__ = ["BenchError", "ModelBench", "Result", "Verdict", "benchmark", "benchmark_models", "system_info"]

_HOMES = {
    "BenchError": "errors",
    "ModelBench": "plugin.fixture",
    "Result": "results",
    "Verdict": "results",
    "benchmark": "api",
    "benchmark_models": "api",
    "system_info": "system.machine",
}


def __getattr__(name: str) -> Any:
    # Every pytest run in the environment imports this package, so its names load on first use.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

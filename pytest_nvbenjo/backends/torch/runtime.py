"""torch behind the runtime protocol."""

import sys
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from ...measure.targets import Step
from ...system.gpu import GpuDevice
from ..base import ReplayConfig
from . import devices, probe
from .dispatch import pause_compiler
from .twin import TorchTwinFactory


@dataclass
class TorchRuntime:
    module: torch.nn.Module | None = None
    """The model, where it is known to be one; a callable's modules are found as they run."""
    name: str = "torch"

    def create_probe(self, schema: int) -> probe.TorchProbe:
        created = probe.TorchProbe(schema)
        if self.module is not None:
            created.register_module(self.module)
        return created

    def load_recipe(self, recipe: Any, config: ReplayConfig) -> TorchTwinFactory:
        return TorchTwinFactory(recipe, config)

    def create_synchronizer(self, names: Iterable[str] | None, /) -> Step | None:
        return devices.create_synchronizer(devices.list_used_accelerators() if names is None else names)

    def track_live_tensors(self) -> AbstractContextManager[Callable[[], int]]:
        return probe.track_live_tensors()

    def read_buffers(self, value: Any, /) -> list[tuple[Hashable, int]] | None:
        if issubclass(type(value), torch.Tensor):
            return probe.list_buffers(value)
        is_script = type(value).__name__ == "RecursiveScriptModule"  # Its tensors are in a C++ object.
        return (
            [each for tensor in value.state_dict().values() for each in probe.list_buffers(tensor)]
            if is_script
            else None
        )

    def pause_compiler(self) -> AbstractContextManager[object]:
        return pause_compiler()

    def get_counters(self) -> dict[str, int]:
        if "torch._dynamo" not in sys.modules:
            return {}
        totals = torch._dynamo.utils.counters
        return {
            "compiled graphs": totals["stats"]["unique_graphs"],
            "graph breaks": sum(totals["graph_break"].values()),
        }

    def find_gpu(self, device: str) -> GpuDevice | None:
        return devices.find_gpu(device)

    def is_out_of_memory(self, error: BaseException) -> bool:
        return devices.is_out_of_memory(error)

    def release_cache(self) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()

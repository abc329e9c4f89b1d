"""ONNX Runtime behind the runtime protocol."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import onnxruntime as ort

from ...measure.targets import Step
from ...system import gpu
from ..base import ReplayConfig
from . import graph, sessions
from .probe import OnnxProbe
from .twin import OnnxTwinFactory


class OnnxRuntime:
    name = "onnx"

    def create_probe(self, schema: int) -> OnnxProbe:
        return OnnxProbe()

    def load_recipe(self, recipe: Any, config: ReplayConfig) -> OnnxTwinFactory:
        return OnnxTwinFactory(recipe, config)

    def create_synchronizer(self, devices: Iterable[str] | None, /) -> Step | None:
        return None  # A run waits for its own stream.

    def track_live_tensors(self) -> AbstractContextManager[Callable[[], int]]:
        return nullcontext(int)

    def read_buffers(self, value: Any, /) -> list[tuple[int, int]] | None:
        """A session's arena is opaque, so it counts as the size of its model."""
        if type(value) is ort.OrtValue:
            return [(value.data_ptr(), value.tensor_size_in_bytes())] if value.is_tensor() else []
        if not issubclass(type(value), ort.InferenceSession):
            return None
        return [(id(value), graph.measure_stored_size(sessions.get_origin(value)))]

    def pause_compiler(self) -> AbstractContextManager[object]:
        return nullcontext()

    def get_counters(self) -> dict[str, int]:
        return {}

    def find_gpu(self, device: str) -> gpu.GpuDevice | None:
        return gpu.get_visible_gpus()[int(device.partition(":")[2])]

    def is_out_of_memory(self, error: BaseException) -> bool:
        return any(words in str(error) for words in ("Failed to allocate memory", "bad_alloc", "out of memory"))

    def release_cache(self) -> None:
        """A session's arena is freed with the session."""

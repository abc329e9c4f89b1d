"""A twin's operands: buffers of seeded random values."""

from collections.abc import Hashable

import numpy as np
import torch

from ...errors import TwinUnavailable
from ..twins import TILE_SIZE, WEIGHTS_CAP, ValueRange
from . import devices
from .recipe import Layout, Operand


class Buffers:
    def __init__(self, layouts: list[Layout], device: str) -> None:
        self._layouts, self._device = layouts, device
        self._generator = np.random.default_rng(0)
        self._tensors: dict[Hashable, torch.Tensor] = {}
        self._first_by_layout: dict[Hashable, torch.Tensor] = {}
        self._initial_values: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._written: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._byte_count = 0
        self._limit_bytes = devices.get_free_bytes(device) // 2

    def get_tensor(self, operand: Operand) -> torch.Tensor:
        kind = operand.layout, operand.values, operand.is_written
        key = (operand.weight, operand.values) if operand.weight else kind
        if key not in self._tensors:
            # Beyond the cap, or half of what is free, equal layouts share one buffer.
            is_full = self._byte_count > min(WEIGHTS_CAP, self._limit_bytes // 2)
            shared = self._first_by_layout.get(kind) if is_full else None
            layout = self._layouts[operand.layout]
            self._tensors[key] = self._create_tensor(layout, operand.values) if shared is None else shared
            self._first_by_layout.setdefault(kind, self._tensors[key])
        tensor = self._tensors[key]
        if operand.is_written:
            self._written[id(tensor)] = self._initial_values[id(tensor)]
        return tensor

    def reset_written(self) -> None:
        """In-place operators would otherwise drift to infinity."""
        for storage, tile in self._written.values():
            _repeat_tile(tile, storage)

    def _create_tensor(self, layout: Layout, values: ValueRange) -> torch.Tensor:
        dtype = layout.torch_dtype
        self._byte_count += layout.storage_length * dtype.itemsize
        if self._byte_count > self._limit_bytes:
            raise TwinUnavailable(f"twin buffers need {self._byte_count} bytes; the limit is {self._limit_bytes}")
        kind = "b" if dtype == torch.bool else "f" if dtype.is_floating_point or dtype.is_complex else "i"
        device = "cpu" if layout.is_on_host else self._device
        storage = torch.empty(layout.storage_length, dtype=dtype, device=device, pin_memory=layout.is_pinned)
        tile = torch.from_numpy(values.draw_tile(kind, len(storage), self._generator)).to(dtype).to(device)
        _repeat_tile(tile, storage)
        tensor = storage.as_strided(layout.shape, layout.stride)
        self._initial_values[id(tensor)] = storage, tile
        return tensor


def _repeat_tile(tile: torch.Tensor, storage: torch.Tensor) -> None:
    tiled_length = len(storage) // TILE_SIZE * TILE_SIZE
    if tiled_length:
        storage[:tiled_length].view(-1, TILE_SIZE).copy_(tile)
    storage[tiled_length:].copy_(tile[: len(storage) - tiled_length])

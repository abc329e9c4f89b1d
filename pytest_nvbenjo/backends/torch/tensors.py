"""Generates a torch model's inputs, and transfers them between devices."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ...errors import BenchError
from ...inputs import specs
from ...inputs.examples import Example, ExampleFactory, is_array, map_values
from ...inputs.specs import Spec
from ...options import Options
from . import devices
from .precision import get_cast_dtype

_DEFAULT_DIMS = {"sequence": 128, "decoder_sequence": 16, "samples": 16000, "height": 224, "width": 224}


def prepare_example(example: Example, options: Options, device: str) -> Example:
    """Return the example on `device`, with floats in the requested precision. `example` is not modified."""
    dtype = get_cast_dtype(options)

    def move_array(array: Any) -> Any:
        if isinstance(array, np.ndarray):
            if array.dtype.kind not in "biufc":
                return array
            array = torch.tensor(array)
        return array.to(device, dtype if getattr(array, "data", array).is_floating_point() else None)

    return transfer_example(_map_movable(example, move_array), options, device)


def _map_movable(example: Example, move: Callable[[Any], Any]) -> Example:
    """A `PackedSequence` moves as a whole, because its batch sizes have to stay on the host."""

    def is_movable(value: object) -> bool:
        return is_array(value) or isinstance(value, torch.nn.utils.rnn.PackedSequence)

    return Example(*map_values((example.args, example.kwargs), is_movable, move))


def transfer_example(example: Example, options: Options, device: str) -> Example:
    if (transfer := options.transfer) is None:
        return _map_movable(example, lambda array: array if isinstance(array, np.ndarray) else array.to(device))
    target = torch.device(device)
    return Example(
        tuple(transfer(value, target) for value in example.args),
        {name: transfer(value, target) for name, value in example.kwargs.items()},
    )


def infer_specs(module: Any, generating: bool) -> tuple[list[Spec], dict[str, int]] | None:
    """Return the inputs that a Hugging Face or torchvision model's configuration implies, and default sizes."""
    if type(module).__module__.startswith("torchvision.models"):
        frames = (16,) if ".video." in type(module).__module__ else ()
        size = getattr(module, "image_size", 299 if type(module).__name__ == "Inception3" else 224)
        return [Spec(("B", 3, *frames, "height", "width"))], {"height": size, "width": size}
    config, main = getattr(module, "config", None), getattr(module, "main_input_name", None)
    if config is None:
        return None
    dims = dict(_DEFAULT_DIMS)
    if main == "input_ids":
        dims["sequence"] = min(16 if generating else 128, max(getattr(config, "max_position_embeddings", 0), 0) or 128)
        described = [Spec(("B", "sequence"), main), Spec(("B", "sequence"), "attention_mask")]
    elif main == "pixel_values":
        size = getattr(getattr(config, "encoder", config), "image_size", 224)
        dims["height"], dims["width"] = (size, size) if isinstance(size, int) else size
        described = [Spec(("B", getattr(config, "num_channels", 3), "height", "width"), main)]
    elif main == "input_features" and hasattr(config, "max_source_positions"):
        described = [Spec(("B", config.num_mel_bins, 2 * config.max_source_positions), main)]
    elif main == "input_values":
        described = [Spec(("B", "samples"), main)]
    else:
        return None
    if (
        getattr(config, "is_encoder_decoder", False)
        and not generating
        and hasattr(module, "generate")
        and module.can_generate()
    ):
        described.append(Spec(("B", "decoder_sequence"), "decoder_input_ids"))
    return described, dims


def _add_token_ranges(module: Any, described: list[Spec]) -> list[Spec]:
    """Ids and masks are integers, and ids fit every embedding that they could reach."""
    parts = module.modules() if isinstance(module, torch.nn.Module) else ()
    rows = [part.num_embeddings for part in parts if isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag)]
    vocabulary = getattr(getattr(module, "config", None), "vocab_size", None)
    completed = []
    for position, spec in enumerate(described):
        name = spec.name or (getattr(module, "main_input_name", "") if position == 0 else "")
        if spec.dtype is None and not spec.file and (name.endswith("_ids") or name == "attention_mask"):
            spec = replace(spec, dtype="int64")
        if "int" in (spec.dtype or "") and not (spec.has_data or spec.is_mask):
            high = vocabulary if vocabulary and name.endswith("input_ids") else min(rows, default=2)
            spec = replace(spec, high=min(high, np.iinfo(str(spec.dtype)).max))
        completed.append(spec)
    return completed


def create_example_factory(
    module: Any, described: list[Spec], options: Options, device: str, dims: dict[str, int] | None = None
) -> ExampleFactory:
    device = devices.require_device(device)
    sized = specs.resolve_dimensions(_add_token_ranges(module, described), options, dims)
    for spec in sized:
        if spec.shape is None and not spec.has_data:
            raise BenchError(f"the input {spec.name} needs a shape: a torch model does not state its own")
    weights = module.parameters() if isinstance(module, torch.nn.Module) else ()
    default = get_cast_dtype(options) or next((w.dtype for w in weights if w.is_floating_point()), torch.float32)

    def to_tensor(spec: Spec, array: np.ndarray) -> Any:
        if array.dtype.kind == "O":
            return array.tolist()
        explicit = getattr(torch, spec.dtype) if spec.dtype else default if array.dtype.kind == "f" else None
        return torch.from_numpy(array).to(device, explicit, copy=True)

    def generate_example(seed: int) -> Example:
        plain = [spec.shape is None and spec.dtype is None and spec.value is not None for spec in sized]
        arrays = iter(
            specs.generate_arrays(
                [s for s, as_is in zip(sized, plain, strict=True) if not as_is], options.distribution, seed
            )
        )
        return specs.build_example(
            sized, [s.value if as_is else to_tensor(s, next(arrays)) for s, as_is in zip(sized, plain, strict=True)]
        )

    return generate_example

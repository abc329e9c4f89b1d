"""Decides where a case's inputs come from: the call, a cycle, files, or a description."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from ..errors import BenchError
from ..options import Options
from .examples import Example, repeat_to_batch
from .files import load_arrays, locate_file
from .schema import read_schema
from .snapshot import make_rewindable
from .specs import Spec, parse_shape

MAX_CYCLE_LENGTH = 64


@dataclass(frozen=True)
class InputRequest:
    examples: list[Example] | None = None
    specs: list[Spec] | None = None
    from_file: bool = False
    """The given arrays are NumPy's because of their file format, not by the user's choice."""
    from_loader: bool = False
    """Each given example is a DataLoader's batch, which may end in labels."""
    is_truncated: bool = False
    index_limits: dict[str, int | None] = field(default_factory=dict)
    """A cache of each ONNX input's upper bound. Finding them parses the model, which is no part of a cold start."""


def read_request(inputs: object, options: Options, directories: Sequence[Path]) -> InputRequest:
    sources = {
        "inputs": inputs,
        "input_cycle": options.input_cycle,
        "shape": options.shape,
        "input_schema": options.input_schema,
    }
    named = [name for name, source in sources.items() if source is not None]
    if len(named) > 1:
        raise BenchError(f"{' and '.join(named)} each define the inputs: give one of them")
    if options.shape is not None:
        return InputRequest(specs=parse_shape(options.shape))
    if options.input_schema is not None:
        return InputRequest(specs=read_schema(locate_file(options.input_schema, directories)))
    if not named:
        return InputRequest()
    if options.dims:
        raise BenchError(f"dims sizes generated inputs, but {named[0]} gives them: leave one out")

    items, from_file = [inputs], False
    from_loader = hasattr(options.input_cycle, "collate_fn")
    if options.input_cycle is not None:
        if isinstance(options.input_cycle, str | bytes | Mapping):
            raise BenchError(
                f"input_cycle is a {type(options.input_cycle).__name__}; expected a list of inputs or a DataLoader"
            )
        items = [
            tuple(item) if from_loader and isinstance(item, list | tuple) else item
            for item in islice(options.input_cycle, MAX_CYCLE_LENGTH + 1)
        ]
        if not items:
            raise BenchError("input_cycle is empty")
    elif isinstance(inputs, str | os.PathLike) and Path(inputs).suffix.lower() in (".npy", ".npz"):
        arrays = load_arrays(locate_file(inputs, directories))
        unnamed = isinstance(arrays, dict) and list(arrays) == [f"arr_{index}" for index in range(len(arrays))]
        items, from_file = [tuple(arrays.values()) if unnamed and isinstance(arrays, dict) else arrays], True
    examples = [make_rewindable(Example.from_inputs(item)) for item in items[:MAX_CYCLE_LENGTH]]
    if options.batch_size:
        examples = [repeat_to_batch(example, options.batch_size) for example in examples]
    return InputRequest(
        examples, from_file=from_file, from_loader=from_loader, is_truncated=len(items) > MAX_CYCLE_LENGTH
    )

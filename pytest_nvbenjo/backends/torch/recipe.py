"""The torch twin's recipe: operators in order, with shapes, strides and dtypes, and no values.

A recipe is data from a file. A twin runs only operators that compute on tensors, with plain arguments.
"""

import math
from functools import cache
from typing import Annotated, Any

import torch
from msgspec import Meta, Struct

from ..twins import ValueRange

MAX_STEPS = 200_000

Size = Annotated[int, Meta(ge=0)]
Settings = dict[str, bool | int | str]

# A user's own operators are not replayed: in the twin they would run today's code, and hide its regression.
_NAMESPACES = {"aten", "torchvision", "mkldnn"}
_NOT_COMPUTATION = (
    "file",
    "print",
    "save",
    "assert",
    "cufft",
    "record_stream",
    "set_",
    "resize",
    "backward_hook",
    "warn",
)
_CONSTANTS = {
    str(value): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format)
}


class Layout(Struct, frozen=True, array_like=True, omit_defaults=True):
    dtype: str
    shape: tuple[Size, ...]
    stride: tuple[Size, ...]
    is_on_host: bool
    is_pinned: bool = False

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> "Layout":
        is_pinned = tensor.is_cpu and torch.cuda.is_initialized() and tensor.is_pinned()
        return cls(str(tensor.dtype), tuple(tensor.shape), tensor.stride(), tensor.is_cpu, is_pinned)

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype = _CONSTANTS[self.dtype]
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"{self.dtype} is not a dtype")
        return dtype

    @property
    def storage_length(self) -> int:
        last_offset = sum((size - 1) * stride for size, stride in zip(self.shape, self.stride, strict=True))
        return last_offset + 1 if math.prod(self.shape) else 0


class Operand(Struct, frozen=True, array_like=True, omit_defaults=True):
    """A tensor argument: output `output` of the step `distance` back, or else random values in a buffer.

    Weights with the same number have the same buffer. Other buffers are shared among operands of equal layout.
    """

    layout: Size
    values: ValueRange
    weight: Size = 0
    is_written: bool = False
    distance: Size = 0
    output: Size = 0


class Call(Struct, frozen=True, array_like=True, omit_defaults=True):
    """Arguments are JSON. A tensor is `{"tensor": n}`, the step's nth operand."""

    operator: str
    args: list[Any]
    kwargs: dict[str, Any]
    is_replayable: bool = True
    is_data_dependent: bool = False
    flags: Settings = {}
    """The backend flags that differ from the recipe's settings during this call."""
    stream: Annotated[int, Meta(ge=0, le=1024)] = 0


class Step(Struct, frozen=True, array_like=True):
    call: Size
    operands: tuple[Size, ...]


class TorchRecipe(Struct, frozen=True, kw_only=True):
    """Each table holds distinct items, which the next refers to by index. `examples` lists steps in order."""

    settings: Settings
    layouts: list[Layout]
    operands: list[Operand]
    calls: list[Call]
    steps: list[Step]
    examples: Annotated[list[Annotated[list[Size], Meta(max_length=MAX_STEPS)]], Meta(min_length=1)]
    lifetimes: list[list[Size]] | None = None
    """For each step of each example, how many later steps the model kept its outputs for."""
    dynamic_shapes: str = ""


class ResolvedStep(Struct, frozen=True):
    call: Call
    operands: list[Operand]
    lifetime: int = 0


def resolve_steps(recipe: TorchRecipe) -> list[list[ResolvedStep]]:
    operands = [[recipe.operands[index] for index in step.operands] for step in recipe.steps]
    lifetimes = recipe.lifetimes or [[0] * len(example) for example in recipe.examples]
    return [
        [
            ResolvedStep(recipe.calls[recipe.steps[index].call], operands[index], lifetime)
            for index, lifetime in zip(*example, strict=True)
        ]
        for example in zip(recipe.examples, lifetimes, strict=True)
    ]


@cache
def find_operator(name: str) -> Any:
    """Return the operator of this name. Raises `ValueError` if a twin may not run it."""
    namespace, packet, overload = name.split(".")
    if namespace not in _NAMESPACES or any(word in packet for word in _NOT_COMPUTATION):
        raise ValueError(f"a twin may not run {name}")
    operator = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload, None)
    if not isinstance(operator, torch._ops.OpOverload) or torch.Tag.inplace_view in operator.tags:
        raise ValueError(f"a twin may not run {name}")
    # What has no kernel is a builtin of TorchScript's interpreter.
    if "Tensor" not in str(operator._schema) or not torch._C._dispatch_has_kernel(operator.name()):
        raise ValueError(f"{name} does not compute on tensors")
    return operator


def encode_constant(value: object) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float) or (isinstance(value, str) and len(value) <= 32):
        return value
    if isinstance(value, torch.device):
        return {"on_host": value.type == "cpu"}
    if isinstance(value, torch.Generator):
        return None
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return {"constant": str(value)}
    raise ValueError(f"a recipe cannot hold a {type(value).__name__}")


def decode_constant(value: Any, device: str) -> object:
    match value:
        case {"float": text}:
            return float(text)
        case {"on_host": is_on_host}:
            return torch.device("cpu" if is_on_host else device)
        case {"constant": name}:
            return _CONSTANTS[name]
    return value

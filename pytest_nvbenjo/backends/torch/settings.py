"""torch's process-wide switches that change how fast an operator runs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial, reduce
from typing import Any, NamedTuple

import torch

Value = bool | int | str

THREADS = "threads"


class _Switch(NamedTuple):
    get_value: Callable[[], Any]
    set_value: Callable[[Any], object]
    first_schema: int = 1


def _is_flushing_denormals() -> bool:
    """torch has no getter for this. The flag is the thread's, so Python's own arithmetic shows it."""
    smallest_normal = 2.3e-308
    return smallest_normal / 2 == 0


def _create_attribute_switch(path: str, first_schema: int) -> _Switch:
    *parents, name = path.split(".")
    owner = reduce(getattr, parents, torch.backends)
    return _Switch(partial(getattr, owner, name), partial(setattr, owner, name), first_schema)


def _create_attention_switch(kernel: str) -> _Switch:
    module = torch.backends.cuda
    return _Switch(getattr(module, f"{kernel}_sdp_enabled"), getattr(module, f"enable_{kernel}_sdp"), 2)


# Precision is read through the `fp32_precision` attributes only: the older getters raise once both kinds were set.
_ATTRIBUTES = {
    1: [
        *("mkldnn.enabled", "mkldnn.matmul.fp32_precision", "mkldnn.conv.fp32_precision"),
        *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic"),
        *("cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision", "cuda.matmul.fp32_precision"),
    ],
    2: [
        "cuda.matmul.allow_fp16_accumulation",
        *(f"cuda.matmul.allow_{dtype}_reduced_precision_reduction" for dtype in ("fp16", "bf16")),
    ],
}
_SWITCHES = {
    THREADS: _Switch(torch.get_num_threads, torch.set_num_threads),
    "deterministic_algorithms": _Switch(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    "flush_denormal": _Switch(_is_flushing_denormals, torch.set_flush_denormal),
    **{path: _create_attribute_switch(path, schema) for schema, paths in _ATTRIBUTES.items() for path in paths},
    **{f"attention.{kernel}": _create_attention_switch(kernel) for kernel in ("flash", "math")},
    **{f"cuda.attention.{kernel}": _create_attention_switch(kernel) for kernel in ("mem_efficient", "cudnn")},
    "cuda.blas": _Switch(
        lambda: str(torch.backends.cuda.preferred_blas_library()).rpartition(".")[2].lower(),
        torch.backends.cuda.preferred_blas_library,
        2,
    ),
}


def read_settings(has_cuda: bool, *, schema: int = 2, is_per_operator: bool = False) -> dict[str, Value]:
    return {
        name: switch.get_value()
        for name, switch in _SWITCHES.items()
        if (has_cuda or not name.startswith(("cuda.", "cudnn."))) and switch.first_schema <= schema
        if not (is_per_operator and name == THREADS)
    }


@contextmanager
def apply_settings(settings: Mapping[str, Value]) -> Iterator[None]:
    before = {name: _SWITCHES[name].get_value() for name in settings}
    differing = [name for name in settings if settings[name] != before[name]]
    try:
        for name in differing:
            _SWITCHES[name].set_value(settings[name])
        yield
    finally:
        for name in differing:
            _SWITCHES[name].set_value(before[name])


@contextmanager
def apply_matmul_precision(level: str) -> Iterator[None]:
    """Set the level through the older call, which changes more than it can read back, so all of it is restored."""
    before = {name: value for name, value in read_settings(True).items() if name.endswith("matmul.fp32_precision")}
    level_before = "highest"
    with suppress(RuntimeError):
        level_before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(level)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(level_before)
        for name, value in before.items():
            _SWITCHES[name].set_value(value)

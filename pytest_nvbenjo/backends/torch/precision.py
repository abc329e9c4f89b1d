"""Precisions, and the process-wide settings that a case asks for."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

import torch

from ...options import Options
from . import devices, settings

_CASTS = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bfloat16": torch.bfloat16,
    "fp8_e4m3fn": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_AUTOCASTS = {"amp": None, "amp_fp16": torch.float16, "amp_bfloat16": torch.bfloat16}


def get_cast_dtype(options: Options) -> torch.dtype | None:
    """Return the dtype that weights and inputs are cast to."""
    return _CASTS.get(options.precision or "")


def prepare_process(
    function: Callable[..., Any], options: Options, exit_stack: ExitStack, device: str | None = None
) -> Callable[..., Any]:
    """Applies the thread count and matmul precision, and returns the function under autocast if that was asked for."""
    if options.threads:
        exit_stack.enter_context(settings.apply_settings({settings.THREADS: options.threads}))
    if options.matmul_precision:
        exit_stack.enter_context(settings.apply_matmul_precision(options.matmul_precision))
    if options.precision not in _AUTOCASTS:
        return function
    kind, dtype = (
        torch.device(device or devices.require_device(options.device or "cpu")).type,
        _AUTOCASTS[options.precision],
    )

    @wraps(function, updated=())
    def call_with_autocast(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(kind, dtype):
            return function(*args, **kwargs)

    return call_with_autocast

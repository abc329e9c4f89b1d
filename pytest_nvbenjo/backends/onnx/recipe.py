"""The ONNX twin's recipe: each session's skeleton and settings, and the runs of each example."""

from typing import Annotated, Any, Literal

import numpy as np
import onnxruntime as ort
from msgspec import Meta, Struct
from onnx import helper

from ..twins import ONES, ValueRange, to_magnitude
from . import sessions
from .feeds import Feed

# The options that choose kernels. Others name files or addresses, which a recipe may not.
CUDA_OPTIONS = (
    "cudnn_conv_algo_search",
    "cudnn_conv_use_max_workspace",
    "prefer_nhwc",
    "use_tf32",
    "enable_cuda_graph",
)
_MAX_SHAPE_INPUT_SIZE = 8

ThreadCount = Annotated[int, Meta(ge=0, le=1024)]


class Input(Struct, frozen=True, array_like=True):
    element_type: int
    shape: tuple[Annotated[int, Meta(ge=0)], ...]
    values: ValueRange


class Session(Struct, frozen=True, kw_only=True):
    model: dict[str, Any]
    threads: ThreadCount
    inter_op_threads: ThreadCount
    is_parallel: bool = False
    level: int
    provider: Literal["CPUExecutionProvider", "CUDAExecutionProvider"]
    provider_options: dict[str, str]


class Run(Struct, frozen=True, array_like=True):
    session: int
    inputs: dict[str, Input]
    outputs: list[str] | None
    is_bound: bool


class OnnxRecipe(Struct, frozen=True, kw_only=True):
    sessions: list[Session]
    examples: Annotated[list[list[Run]], Meta(min_length=1)]


def describe_session(session: Any, skeleton: dict[str, Any] | None) -> Session | None:
    provider, options = sessions.get_providers(session)[0]
    if provider not in (sessions.CPU, sessions.CUDA) or skeleton is None:
        return None
    settings = session.get_session_options()
    is_parallel = settings.execution_mode == ort.ExecutionMode.ORT_PARALLEL
    return Session(
        model=skeleton,
        threads=settings.intra_op_num_threads,
        inter_op_threads=settings.inter_op_num_threads * is_parallel,
        is_parallel=is_parallel,
        level=int(settings.graph_optimization_level),
        provider="CPUExecutionProvider" if provider == sessions.CPU else "CUDAExecutionProvider",
        provider_options={name: value for name, value in options.items() if name in CUDA_OPTIONS},
    )


def _choose_input_range(array: np.ndarray) -> ValueRange:
    if array.dtype.kind not in "biu":
        return ValueRange(0, 1)
    if 0 < array.size <= _MAX_SHAPE_INPUT_SIZE and array.ndim < 2:  # It may be a shape or a length.
        return ValueRange(*[to_magnitude(int(array.min()))] * 2)
    return ValueRange(0, 100) if array.dtype.itemsize == 1 and array.dtype.kind != "b" else ONES


def describe_feed(feed: Feed, index_limits: dict[str, int]) -> dict[str, Input] | None:
    """Return `None` unless every input is a numeric tensor, or an optional one that is absent."""
    values = {name: value for name, value in feed.items() if value is not None}
    arrays = {name: value.numpy() if isinstance(value, ort.OrtValue) else value for name, value in values.items()}
    if not all(
        isinstance(array, np.ndarray | np.generic) and array.dtype.kind not in "OUSc" for array in arrays.values()
    ):
        return None
    return {
        name: Input(
            helper.np_dtype_to_tensor_dtype(array.dtype),
            array.shape,
            ValueRange(0, min(index_limits[name], 1 << 8 * array.itemsize - 1) - 1)
            if name in index_limits and array.dtype.kind in "iu"
            else _choose_input_range(np.asarray(array)),
        )
        for name, array in arrays.items()
    }

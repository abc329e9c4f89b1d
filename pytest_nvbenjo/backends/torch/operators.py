"""What an operator's schema says about its arguments: which are data, and which values a twin may pass."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ..twins import ONES, ValueRange

_COMPUTE_BOUND = re.compile(r"mm|matmul|linear|conv|attention|transformer|rnn|lstm|gru")
_SHAPE_FROM_SCALARS = re.compile(r"_?(arange|range|upsample)")
_KERNEL_SELECTING_NAMES = ("exponent", "p", "ord")
_KERNEL_SELECTING_VALUES = (2, 3, 0.5, -0.5, -2)
# Their kernels assert on, or index with, the values of floats or masks. On a GPU a failed assertion ends the context.
_VALUE_TRUSTING = re.compile(
    r"roi_|masked_scatter|multinomial|bernoulli|poisson|binomial|^normal|binary_cross_entropy(_backward)?$"
    r"|_nested|_sparse|_check"
)
_DATA_ARGUMENT = re.compile(
    r"self|other|input|tensors?\d?|src|source|values?|condition|(attn_)?mask|mat\d|min|max|exponent|(test_)?elements?"
    r"|sorted_sequence|boundaries|out|weight|grad.*"
)
_INDEX_ALONG_DIM = re.compile(r"(index_(select|add|copy|fill|reduce)|gather|scatter(_add|_reduce)?)_?")
_INDEX_LIST = re.compile(r"_?(unsafe_)?index(_put(_impl)?)?_?")
_ZERO_IS_VALID = re.compile(r"(adaptive_)?max_pool.*_backward|nll_loss.*|_scaled_dot_product.*_backward|take|put_?")


@dataclass(frozen=True)
class OperatorInfo:
    argument_names: tuple[str, ...]
    written_names: frozenset[str]
    data_scalar_names: frozenset[str]
    """Numbers given for these select neither a kernel nor a shape."""
    is_compute_bound: bool
    """Backend flags choose its kernel, and no compiler fuses it away."""
    trusts_values: bool
    has_dynamic_shape: bool


@cache
def get_operator_info(operator: Any) -> OperatorInfo:
    name, arguments = operator.overloadpacket.__name__, operator._schema.arguments
    data_scalar_names = {
        argument.name
        for argument in arguments
        if re.search("Tensor|number|float|complex", str(argument.type)) or argument.name == "index"
    }
    return OperatorInfo(
        argument_names=tuple(argument.name for argument in arguments),
        written_names=frozenset(each.name for each in arguments if each.alias_info and each.alias_info.is_write),
        data_scalar_names=frozenset(() if _SHAPE_FROM_SCALARS.match(name) else data_scalar_names),
        is_compute_bound=bool(_COMPUTE_BOUND.search(name)),
        trusts_values=bool(_VALUE_TRUSTING.search(name)),
        has_dynamic_shape=torch.Tag.dynamic_output_shape in operator.tags,
    )


def is_data_scalar(info: OperatorInfo, name: str, value: object) -> bool:
    if name not in info.data_scalar_names or isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return not (name in _KERNEL_SELECTING_NAMES and value in _KERNEL_SELECTING_VALUES)


def has_dynamic_shape(operator: Any, arguments: Mapping[str, Any]) -> bool:
    if operator.overloadpacket.__name__ == "index":  # It has the tag for the sake of boolean masks.
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in arguments["indices"])
    return get_operator_info(operator).has_dynamic_shape


def choose_integer_range(
    operator: Any, arguments: Mapping[str, Any], name: str, list_index: int, tensor: torch.Tensor
) -> ValueRange:
    """Return values that the argument could have had. Raises `ValueError` where shapes alone do not tell."""
    operator_name, is_boolean = operator.overloadpacket.__name__, tensor.dtype == torch.bool
    if _DATA_ARGUMENT.fullmatch(name) or torch.Tag.pointwise in operator.tags:
        return ONES if is_boolean else ValueRange(1, 100)
    if _ZERO_IS_VALID.fullmatch(operator_name):
        return ValueRange(0, 0)
    if operator_name == "embedding":
        size = arguments["weight"].shape[0]
    elif operator_name == "embedding_dense_backward":
        size = arguments["num_weights"]
    elif _INDEX_ALONG_DIM.fullmatch(operator_name):
        size = arguments["self"].shape[arguments["dim"]] if arguments["self"].ndim else 1
    elif _INDEX_LIST.fullmatch(operator_name) and tensor.dtype not in (torch.bool, torch.uint8):
        size = arguments["self"].shape[list_index]
    else:
        raise ValueError(f"no valid values are known for the argument {name} of {operator}")
    return ValueRange(0, max(0, size - 1))

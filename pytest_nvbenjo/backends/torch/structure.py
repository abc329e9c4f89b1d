"""The keys by which two torch recipes are diffed."""

from typing import Any

from ...analysis.diff_traces import OperatorKey, Structure, TensorLayout
from ..twins import hash_data
from . import operators
from .recipe import Call, Settings, TorchRecipe, find_operator


def _describe_call(call: Call) -> tuple[str, bool, bool]:
    """Return a hash of what determines the call's cost; and whether it is fusible, and a view."""
    try:
        operator = find_operator(call.operator)
    except ValueError:
        return hash_data([call.operator, call.args, call.stream]), False, False
    info = operators.get_operator_info(operator)

    def mask_scalars(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [mask_scalars(name, item) for item in value]
        return None if operators.is_data_scalar(info, name, value) else value

    arguments = dict(zip(info.argument_names, call.args, strict=False)) | call.kwargs
    # A view takes the same time whatever its arguments.
    masked = {} if operator.is_view else {name: mask_scalars(name, value) for name, value in arguments.items()}
    return hash_data([call.operator, masked, call.flags, call.stream]), not info.is_compute_bound, operator.is_view


def list_step_keys(recipe: TorchRecipe) -> list[OperatorKey]:
    """Return a key for each row of `recipe.steps`, without distances and weight numbers, which any edit shifts."""
    calls, keys = list(map(_describe_call, recipe.calls)), []
    # The stride of a dimension of size 1 has no effect, and differs between equivalent views.
    layouts = [
        TensorLayout(
            each.dtype,
            each.shape,
            tuple(a * (b > 1) for a, b in zip(each.stride, each.shape, strict=False)),
            each.is_on_host,
            each.is_pinned,
        )
        for each in recipe.layouts
    ]
    for step in recipe.steps:
        call, (digest, is_fusible, is_view) = recipe.calls[step.call], calls[step.call]
        operands = tuple(layouts[recipe.operands[index].layout] for index in step.operands)
        name, flags = (
            ".".join(call.operator.split(".")[:2]),
            tuple(f"{key}={value}" for key, value in call.flags.items()),
        )
        properties = call.is_replayable, call.is_data_dependent, is_fusible, is_view
        keys.append(OperatorKey(name, hash_data([digest, operands]), *properties, operands, flags))
    return keys


def build_structure(recipe: TorchRecipe, settings: Settings) -> Structure:
    step_keys = list_step_keys(recipe)
    indices = [index for example in recipe.examples for index in example]
    weights = [[recipe.operands[index].weight for index in step.operands] for step in recipe.steps]
    return Structure(
        digest=hash_data([(step_keys[index].digest, weights[index]) for index in indices]),
        keys=[step_keys[index] for index in indices],
        dynamic_shapes=recipe.dynamic_shapes,
        settings=settings,
    )

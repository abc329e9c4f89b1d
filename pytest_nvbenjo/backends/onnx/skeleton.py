"""An ONNX graph's skeleton: its structure, without weights, names or notes.

A weight has no data, and its `doc_string` holds the range of the random values that replace it.
"""

import math
import os
from typing import Any

import numpy as np
import onnx
from google.protobuf import json_format
from onnx import TensorProto, external_data_helper, helper, numpy_helper

from ..twins import ONES, ValueRange, choose_weight_range, to_magnitude
from . import graph

_MAX_CONSTANT_SIZE = 64
_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "uint64_data", "double_data", "external_data")
_FUSION_CONSTANTS = (0.5, 2, 3, 6, -3, 1 / 6, 2**0.5, 0.5**0.5, 0.044715, 0.035677, (2 / math.pi) ** 0.5, 1.702)
"""The optimiser looks for these in activations and normalisations, so they select a kernel."""
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Mod", "Neg", "Min", "Max", "Pow", "Sqrt", "Clip", "Floor", "Ceil", "Cast"}
_ELEMENTWISE |= {"Where", "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Not", "And", "Or", "Identity"}
_ELEMENTWISE |= {"Concat", "CastLike", "DequantizeLinear", "QLinearConv"}
_SHAPING = {"Reshape", "Slice", "Expand", "Tile", "Squeeze", "Unsqueeze", "Split", "Pad", "Resize", "Upsample"}
_SHAPING |= {"Gather", "GatherND", "GatherElements", "ScatterND", "ScatterElements", "TopK", "OneHot", "Trilu"}
_SHAPING |= {"Transpose", "Flatten", "ReduceProd"}
"""The first input of these is data, and the others select a shape."""
_ALL_INPUTS_SHAPING = {"Range", "ConstantOfShape", "Loop", "If"}


def _find_shape_values(model: onnx.ModelProto) -> set[str]:
    """Return the names of the values from which a shape or an index is computed."""
    nodes = graph.list_nodes(model)
    producers = {output: node for node in nodes for output in node.output}
    pending = [name for node in nodes if node.op_type in _ALL_INPUTS_SHAPING for name in node.input]
    pending += [name for node in nodes if node.op_type in _SHAPING for name in node.input[1:]]
    names = set()
    while pending:
        if (name := pending.pop()) not in names:
            names.add(name)
            if name in producers and producers[name].op_type in _ELEMENTWISE | _SHAPING | _ALL_INPUTS_SHAPING:
                pending += producers[name].input
    return names


def _redact_scalar(value: Any) -> Any:
    is_known = any(math.isclose(value, constant, rel_tol=1e-3) for constant in _FUSION_CONSTANTS)
    return value if is_known and isinstance(value, float) else to_magnitude(value)


def _choose_range(tensor: TensorProto, is_right_operand: bool) -> ValueRange:
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    if dtype.kind in "iu":
        return ValueRange(np.iinfo(dtype).min // 2, 127) if dtype.itemsize == 1 else ValueRange(0, 0)
    fan_in = tensor.dims[-2] if is_right_operand and len(tensor.dims) > 1 else math.prod(tensor.dims[1:])
    return ONES if dtype.kind == "b" else choose_weight_range(tensor.dims, fan_in)


def _read_values(tensor: TensorProto, directory: str) -> np.ndarray:
    copy = TensorProto()
    copy.CopyFrom(tensor)
    return numpy_helper.to_array(copy, directory)


def redact_constants(model: onnx.ModelProto, directory: str = "") -> None:
    """Keep only the values that select a kernel or a shape. Other scalars keep their order of magnitude."""
    for node in graph.list_nodes(model):
        for attribute in node.attribute if node.op_type == "Constant" else ():
            if attribute.name.startswith(("value_float", "value_int")):
                dtype = np.float32 if "float" in attribute.name else np.int64
                tensor = numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), dtype))
                attribute.CopyFrom(helper.make_attribute("value", tensor))
    nodes, shape_values = graph.list_nodes(model), _find_shape_values(model)
    # An operator that is not known to compute on an integer may need it to be valid.
    opaque_inputs = {name for node in nodes if node.op_type not in _ELEMENTWISE | _SHAPING for name in node.input}
    right_operands = {name for node in nodes if "MatMul" in node.op_type for name in node.input[1:2]}
    for name, tensor in graph.list_constants(model):
        size, kind = math.prod(tensor.dims), helper.tensor_dtype_to_np_dtype(tensor.data_type)
        has_data = any(getattr(tensor, field) for field in _DATA_FIELDS) if size <= _MAX_CONSTANT_SIZE else False
        values = _read_values(tensor, directory) if has_data else None
        is_index = tensor.data_type in graph.INDEX_TYPES
        is_zero_point = kind.itemsize == 1 and size == 1
        is_exact = name in shape_values or (is_index and name in opaque_inputs) or is_zero_point
        if values is not None and not is_exact:
            limit = float(np.finfo(kind).max) if kind.kind == "f" else math.inf
            redacted = max(-limit, min(limit, _redact_scalar(values.item()))) if size == 1 else None
            values = None if redacted is None else np.full(values.shape, redacted, values.dtype)
        for field in (*_DATA_FIELDS, "data_location", "doc_string", "metadata_props"):
            tensor.ClearField(field)
        if values is None:
            value_range = _choose_range(tensor, name in right_operands)
            tensor.doc_string = f"{value_range.low} {value_range.high}"
        else:
            tensor.raw_data = numpy_helper.from_array(values).raw_data


def build_skeleton(model: onnx.ModelProto, origin: str | bytes) -> dict[str, Any] | None:
    """Return the skeleton as JSON, and leave `model` without its weights.

    `None` for a model that keeps learnt values in its attributes, as tree ensembles and vocabularies do.
    """
    if any(getattr(body, "sparse_initializer", None) for body in graph.list_bodies(model)):
        return None
    for node in graph.list_nodes(model):
        lists = (values for each in node.attribute for values in (each.floats, each.ints, each.strings, each.s))
        if node.domain == "ai.onnx.ml" or any(len(values) > _MAX_CONSTANT_SIZE for values in lists):
            return None
    for _, tensor in graph.list_constants(model):
        is_missing = isinstance(origin, bytes) and external_data_helper.uses_external_data(tensor)
        if tensor.data_type == TensorProto.STRING or is_missing:
            return None
    redact_constants(model, os.path.dirname(origin) if isinstance(origin, str) else "")
    anonymize_graph(model)
    return json_format.MessageToDict(model)


def anonymize_graph(model: onnx.ModelProto) -> None:
    """Exporters put paths and stack traces in names and notes. Only the model's inputs and outputs keep theirs."""
    names = {"": "", **{value.name: value.name for value in (*model.graph.input, *model.graph.output)}}

    def rename_value(name: str) -> str:
        return names.setdefault(name, f"~{len(names):x}")

    def clear_notes(message: Any, *fields: str) -> None:
        for field in ("doc_string", "metadata_props", *fields):
            message.ClearField(field)

    clear_notes(model, "producer_name", "producer_version", "training_info", "domain", "model_version")
    for body in graph.list_bodies(model):
        clear_notes(body)
        is_graph = isinstance(body, onnx.GraphProto)
        if is_graph:
            body.name = "graph"
            body.ClearField("quantization_annotation")
        for node in body.node:
            clear_notes(node, "name")
            for attribute in node.attribute:
                attribute.ClearField("doc_string")
                if attribute.HasField("t"):
                    attribute.t.ClearField("name")
        name_lists = [values for node in body.node for values in (node.input, node.output)]
        for values in name_lists + ([] if is_graph else [body.input, body.output]):
            values[:] = map(rename_value, list(values))
        for value in (*body.value_info, *((*body.input, *body.output) if is_graph else ())):
            clear_notes(value)
            value.name = rename_value(value.name)
        for tensor in body.initializer if is_graph else ():
            tensor.name = rename_value(tensor.name)

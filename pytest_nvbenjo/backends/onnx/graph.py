"""Reads an ONNX graph: its nodes, its weights and the ranges of its indices."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import onnx
import onnxruntime as ort
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper

from ...system.temporary import GuardedDirectory

_PASS_THROUGH = {
    "Cast",
    "Concat",
    "Expand",
    "Flatten",
    "Identity",
    "Reshape",
    "Slice",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
}
_MAX_GRAPH_BYTES = 16 << 20
INDEX_TYPES = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)


def read_model(origin: str | bytes) -> onnx.ModelProto | None:
    """Return `None` for a file that is gone or damaged."""
    try:
        if _is_ort_format(origin):
            return _convert_from_ort(origin)
        return (
            onnx.load_model_from_string(origin)
            if isinstance(origin, bytes)
            else onnx.load(origin, "protobuf", load_external_data=False)
        )
    except (OSError, DecodeError):
        return None


def _is_ort_format(origin: str | bytes) -> bool:
    if isinstance(origin, bytes):
        return origin[4:8] == b"ORTM"
    with open(origin, "rb") as file:
        return file.read(8)[4:] == b"ORTM"


def _convert_from_ort(origin: str | bytes) -> onnx.ModelProto | None:
    """Only a session can read the format, and it can write the graph as ONNX."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.load_model_format", "ORT")
    options.add_session_config_entry("session.save_model_format", "ONNX")
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # It may need custom operators, and the runtime's errors share no base class.
    with GuardedDirectory() as directory, suppress(Exception):
        options.optimized_model_filepath = str(directory.path / "model.onnx")
        ort.InferenceSession(origin, options, ["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath)
    return None


def measure_stored_size(origin: str | bytes) -> int:
    """Return the bytes of a model, with its external data. A file too large to be only a graph is not parsed."""
    size = len(origin) if isinstance(origin, bytes) else os.path.getsize(origin) if os.path.isfile(origin) else 0
    model = read_model(origin) if size < _MAX_GRAPH_BYTES else None
    return max(size, count_weights(model)[0]) if model else size


def _iter_bodies(body: Any) -> Iterator[Any]:
    yield body
    for node in body.node:
        for attribute in node.attribute:
            for graph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from _iter_bodies(graph)


def list_bodies(model: onnx.ModelProto) -> list[Any]:
    """Return the graph, its subgraphs and its functions."""
    return [body for top in (model.graph, *model.functions) for body in _iter_bodies(top)]


def list_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for body in list_bodies(model) for node in body.node]


def list_constants(model: onnx.ModelProto) -> list[tuple[str, TensorProto]]:
    found = [(tensor.name, tensor) for body in list_bodies(model) for tensor in getattr(body, "initializer", ())]
    for node in list_nodes(model):
        found += [(node.output[0], t) for a in node.attribute for t in ([a.t] if a.HasField("t") else a.tensors)]
    return found


def count_bytes(tensor: TensorProto) -> int:
    bits = 4 if "4" in TensorProto.DataType.Name(tensor.data_type).replace("64", "").replace("E4", "") else None
    return math.ceil(
        math.prod(tensor.dims) * (bits or 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize) / 8
    )


def count_weights(model: onnx.ModelProto) -> tuple[int, int]:
    """Return the number of bytes and of parameters."""
    tensors = [tensor for _, tensor in list_constants(model)]
    return sum(map(count_bytes, tensors)), sum(
        math.prod(t.dims) for t in tensors if t.dims and t.data_type not in INDEX_TYPES
    )


def compute_fingerprint(model: onnx.ModelProto) -> str:
    kinds = sorted(Counter(node.op_type for node in list_nodes(model)).items())
    shapes = sorted((tensor.data_type, tuple(tensor.dims)) for _, tensor in list_constants(model))
    return hashlib.sha256(repr((kinds, shapes)).encode()).hexdigest()


def find_index_limits(model: onnx.ModelProto) -> dict[str, int]:
    """Return, for each input that indexes lookup tables, the row count of the smallest."""
    shapes = {name: tensor.dims for name, tensor in list_constants(model)}
    sources = {value.name: {value.name} for value in model.graph.input}
    limits: dict[str, int] = {}
    for node in list_nodes(model):
        lookups = []
        if node.op_type in ("Gather", "GatherBlockQuantized"):
            lookups = [(0, 1, next((a.i for a in node.attribute if a.name in ("axis", "gather_axis")), 0))]
        elif node.op_type in ("EmbedLayerNormalization", "QEmbedLayerNormalization"):
            lookups = [(2, 0, 0), (4, 1, 0)]
        elif node.op_type in _PASS_THROUGH | {"DequantizeLinear"} and node.input:
            carried = node.input if node.op_type == "Concat" else node.input[:1]
            sources[node.output[0]] = {name for value in carried for name in sources.get(value, ())}
            if node.op_type in ("Cast", "Identity", "DequantizeLinear") and node.input[0] in shapes:
                shapes[node.output[0]] = shapes[node.input[0]]
        for table, indices, axis in lookups:
            if len(node.input) > table and (shape := shapes.get(node.input[table])):
                for name in sources.get(node.input[indices], ()):
                    limits[name] = min(limits.get(name, shape[axis]), shape[axis])
    return limits

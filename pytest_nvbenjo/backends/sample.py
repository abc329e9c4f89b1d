"""A small model in whichever runtime is installed."""

from functools import partial
from importlib.util import find_spec

import numpy as np

_WIDTH = 512


def create_sample_model() -> object:
    matrix = np.random.default_rng(0).random((_WIDTH, _WIDTH), dtype=np.float32)
    if find_spec("onnxruntime") and find_spec("onnx"):
        from onnx import numpy_helper, parser

        model = parser.parse_model(
            f'<ir_version: 8, opset_import: ["": 17]> sample (float[256, {_WIDTH}] x) => (float[256, {_WIDTH}] y)'
            "{ a = MatMul(x, w) b = Relu(a) y = MatMul(b, w) }"
        )
        model.graph.initializer.append(numpy_helper.from_array(matrix, "w"))
        return model
    if find_spec("torch"):
        import torch

        return partial(torch.mm, torch.from_numpy(matrix), torch.from_numpy(matrix))
    return partial(np.matmul, matrix, matrix)

"""The models whose format 1 baselines are in data/gated-format-1."""

import numpy as np
import torch
from helpers import parse_onnx_model
from torch.nn.functional import linear, scaled_dot_product_attention


def create_attention(extra_count=0):
    data, weight = torch.ones(1, 4, 64, 64), torch.eye(64)

    def attend(options):
        hidden = linear(data, weight) * options["scale"]
        for _ in range(extra_count):
            hidden = hidden @ weight
        return scaled_dot_product_attention(hidden, hidden, hidden).nonzero().shape

    return attend, ({"scale": 0.37},)


def create_graph(extra_count=0):
    extra = " ".join(f"b{index + 1} = MatMul(b{index}, w)" for index in range(extra_count))
    body = f"{{ a = MatMul(x, w) b0 = Mul(a, scale) {extra} y = Tanh(b{extra_count}) }}"
    signature = "g (float[256, 128] x) => (float[256, 128] y)"
    return parse_onnx_model(f"{signature} {body}", w=np.eye(128, dtype="f"), scale=np.float32(0.37)), None

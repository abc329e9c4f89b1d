"""Edits that people make to models: real slowdowns, whose size `amount` sets, and harmless refactors.

A torch edit changes a `Forward` in place. An ONNX edit changes a `ModelProto`.
"""

import itertools
import math
import time
from functools import partial

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_GELU_NAMES = ("GELUActivation", "GELU", "NewGELUActivation")


def _list_modules(forward, *type_names):
    return [module for module in forward.module.modules() if type(module).__name__ in type_names]


def _map_outputs(modules, function):
    for module in modules:
        module.register_forward_hook(lambda module, inputs, output: function(output))


def pad_tokens(forward, amount):
    from torch.nn.functional import pad

    forward.preprocess = lambda ids: pad(ids, (0, amount))


def pad_image(forward, amount):
    from torch.nn.functional import pad

    forward.preprocess = lambda image: pad(image, (0, 2 * amount))


def compute_in_float64(forward, amount):
    for module in _list_modules(forward, "Linear")[:amount]:
        module.double().register_forward_pre_hook(lambda module, inputs: inputs[0].double())
        _map_outputs([module], lambda output: output.float())


def write_gelu_by_hand(forward, amount):
    for module in _list_modules(forward, *_GELU_NAMES)[:amount]:
        module.forward = lambda x: 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())


def write_mish_by_hand(forward, amount):
    for module in _list_modules(forward, "ReLU")[:amount]:
        module.forward = lambda x: x * x.exp().log1p().tanh()


def write_batch_norm_by_hand(forward, amount):
    def normalize(module, x):
        mean, variance, weight, bias = (
            each[:, None, None] for each in (module.running_mean, module.running_var, module.weight, module.bias)
        )
        return (x - mean) / (variance + module.eps).sqrt() * weight + bias

    for module in _list_modules(forward, "BatchNorm2d")[:amount]:
        module.forward = partial(normalize, module)


def fuse_batch_norms(forward, amount=0):
    """The first `amount` stay unfused."""
    import torch

    pairs = [
        (parent, index)
        for parent in forward.module.modules()
        if isinstance(parent, torch.nn.Sequential)
        for index in range(1, len(parent))
        if isinstance(parent[index], torch.nn.BatchNorm2d) and isinstance(parent[index - 1], torch.nn.Conv2d)
    ]
    for parent, index in pairs[amount:]:
        parent[index - 1] = torch.nn.utils.fuse_conv_bn_eval(parent[index - 1], parent[index])
        parent[index] = torch.nn.Identity()


def use_channels_last(forward, amount=0):
    """The first `amount` activations are made contiguous, so that the next convolution converts them back."""
    import torch

    forward.module.to(memory_format=torch.channels_last)
    _map_outputs(_list_modules(forward, "ReLU")[:amount], lambda output: output.contiguous())


def force_math_attention(forward, amount):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    for module in _list_modules(forward, "BertSelfAttention")[:amount]:
        module.forward = sdpa_kernel(SDPBackend.MATH)(module.forward)


def disable_kv_cache(forward, amount):
    forward.kwargs["use_cache"] = False


def check_finite(forward, amount):
    def check_output(output):
        assert output.isfinite().all()

    _map_outputs(_list_modules(forward, "Linear", "Conv2d")[:amount], check_output)


def copy_weights(forward, amount):
    from torch.nn.functional import linear

    for module in _list_modules(forward, "Linear")[:amount]:
        module.forward = lambda x, module=module: linear(x, module.weight.clone(), module.bias)


def _sleep_after(forward, fraction, period):
    function, counter = getattr(forward.module, forward.method), itertools.count(1)

    def run_and_sleep(*args, **kwargs):
        start, output = time.thread_time(), function(*args, **kwargs)
        if next(counter) % period == 0:
            time.sleep(fraction * (time.thread_time() - start))
        return output

    forward.module, forward.method = run_and_sleep, "__call__"


def add_sleep(forward, amount):
    _sleep_after(forward, 0.1, 1)


def add_stalls(forward, amount):
    _sleep_after(forward, 5, 10)


def disable_onednn(forward, amount):
    import torch

    def run_without_onednn(module, *args, **kwargs):
        with torch.backends.mkldnn.flags(enabled=False):
            return module(*args, **kwargs)

    forward.module = partial(run_without_onednn, forward.module)


def limit_threads(forward, amount):
    import torch

    torch.set_num_threads(1)


def break_gelu_fusion(model, amount):
    """An output keeps a node from being fused."""
    for node in [node for node in model.graph.node if node.op_type in ("Erf", "Pow")][:amount]:
        model.graph.output.append(helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None))


def _insert_after(model, op_types, amount, create_nodes):
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        if node.op_type in op_types and amount and node.output[0] not in [each.name for each in model.graph.output]:
            amount, name = amount - 1, node.output[0]
            node.output[0] = f"{name}/original"
            nodes += create_nodes(node.output[0], name)
    copies = [onnx.NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del model.graph.node[:]
    model.graph.node.extend(copies)


def round_to_float16(model, amount):
    def create_nodes(source, target):
        return [
            helper.make_node("Cast", [source], [f"{target}/half"], to=TensorProto.FLOAT16),
            helper.make_node("Abs", [f"{target}/half"], [f"{target}/magnitude"]),
            helper.make_node("Cast", [f"{target}/magnitude"], [target], to=TensorProto.FLOAT),
        ]

    _insert_after(model, ("Relu", "Clip"), amount, create_nodes)


def clamp_activations(model, amount):
    model.graph.initializer.append(numpy_helper.from_array(np.array([1e4], "f"), "limit"))
    _insert_after(
        model, ("Conv",), amount, lambda source, target: [helper.make_node("Min", [source, "limit"], [target])]
    )


def use_inference_mode(forward, amount):
    import torch

    forward.grad_mode = torch.inference_mode


def wrap_in_module(forward, amount):
    import torch

    class Service(torch.nn.Module):
        def __init__(self, backbone):
            super().__init__()
            self.backbone = backbone

        def forward(self, *args, **kwargs):
            return self.backbone(*args, **kwargs)

    forward.module = Service(forward.module)


def add_contiguous(forward, amount):
    _map_outputs(_list_modules(forward, "Linear"), lambda output: output.contiguous())


def add_float_casts(forward, amount):
    _map_outputs(_list_modules(forward, "Linear", "Conv2d")[:8], lambda output: output.float())


def add_views(forward, amount):
    _map_outputs(_list_modules(forward, "Linear", "Conv2d")[:4], lambda output: output.flatten(1).view(output.shape))


def add_inactive_dropout(forward, amount):
    from torch.nn.functional import dropout

    _map_outputs(_list_modules(forward, "Linear", "Conv2d")[:8], partial(dropout, p=0.1, training=False))


def validate_input(forward, amount):
    def check_input(value):
        assert value.ndim > 1 and value.min() >= 0
        return value

    forward.preprocess = check_input


def write_linear_by_hand(forward, amount):
    for module in _list_modules(forward, "Linear")[:2]:
        module.forward = lambda x, module=module: x @ module.weight.T + module.bias


def replace_relu_with_clamp(forward, amount):
    for module in _list_modules(forward, "ReLU"):
        module.forward = lambda x: x.clamp_(min=0)


def retrain_weights(forward, amount):
    import torch

    for parameter in forward.module.parameters():
        parameter.data.mul_(1 + 0.05 * torch.randn_like(parameter))


def insert_identities(model, amount):
    _insert_after(
        model, ("Conv", "MatMul"), 8, lambda source, target: [helper.make_node("Identity", [source], [target])]
    )


def rename_nodes(model, amount):
    for index, node in enumerate(model.graph.node):
        node.name = f"node_{index}"
    model.graph.initializer.sort(key=lambda tensor: tensor.name, reverse=True)


def add_softmax_output(model, amount):
    model.graph.node.append(helper.make_node("Softmax", [model.graph.output[0].name], ["scores"], axis=-1))
    model.graph.output.append(helper.make_tensor_value_info("scores", TensorProto.FLOAT, None))


REAL_EDITS = {
    "tuning": [
        ("small-bert", pad_tokens),
        ("small-bert", write_gelu_by_hand),
        ("small-bert", compute_in_float64),
        ("small-bert", force_math_attention),
        ("resnet18", pad_image),
        ("resnet18", write_mish_by_hand),
        ("mobilenet-v3", check_finite),
        ("mobilenet-v3-fused", fuse_batch_norms),
        ("resnet18-channels-last", use_channels_last),
        ("onnx-mobilenet-v2", clamp_activations),
        ("onnx-mobilenet-v2", round_to_float16),
    ],
    "held-out": [
        ("minilm", pad_tokens),
        ("minilm", write_gelu_by_hand),
        ("minilm", force_math_attention),
        ("minilm", check_finite),
        ("distilbert", compute_in_float64),
        ("distilbert", copy_weights),
        ("distilgpt2-generate", disable_kv_cache),
        ("regnet", pad_image),
        ("regnet", write_mish_by_hand),
        ("shufflenet", write_batch_norm_by_hand),
        ("mnasnet-fused", fuse_batch_norms),
        ("regnet-channels-last", use_channels_last),
        ("onnx-minilm", break_gelu_fusion),
        ("onnx-mnasnet", clamp_activations),
        ("onnx-mnasnet", round_to_float16),
    ],
}
HARMLESS_EDITS = {
    "tuning": [
        ("small-bert", use_inference_mode),
        ("small-bert", write_linear_by_hand),
        ("resnet18", replace_relu_with_clamp),
        ("mobilenet-v3", add_views),
        ("onnx-mobilenet-v2", insert_identities),
        ("onnx-mobilenet-v2", add_softmax_output),
    ],
    "held-out": [
        ("minilm", use_inference_mode),
        ("minilm", write_linear_by_hand),
        ("minilm", add_contiguous),
        ("distilbert", wrap_in_module),
        ("distilbert", add_inactive_dropout),
        ("distilgpt2-generate", retrain_weights),
        ("regnet", replace_relu_with_clamp),
        ("regnet", use_inference_mode),
        ("regnet", validate_input),
        ("shufflenet", add_views),
        ("shufflenet", add_float_casts),
        ("shufflenet", wrap_in_module),
        ("onnx-minilm", insert_identities),
        ("onnx-minilm", rename_nodes),
        ("onnx-mnasnet", insert_identities),
        ("onnx-mnasnet", add_softmax_output),
    ],
}
# What the first line of an explanation has to match, for each real edit.
CAUSES = {
    "pad_tokens": "dimension 1 grew",
    "pad_image": "dimension 3 grew",
    "compute_in_float64": "float64 instead of float32",
    "write_gelu_by_hand": "aten.tanh.*edits.py|aten.gelu.*edits.py",
    "write_mish_by_hand": "aten.(tanh|log1p|exp).*edits.py",
    "write_batch_norm_by_hand": "aten.(div|sub|mul).*edits.py",
    "fuse_batch_norms": "batch_norm",
    "use_channels_last": "aten.clone|channels_last was lost",
    "force_math_attention": "attention.flash=False",
    "disable_kv_cache": "use_cache: True -> False",
    "check_finite": "more aten.*edits.py",
    "copy_weights": "more aten.clone",
    "break_gelu_fusion": "Erf|Gelu",
    "clamp_activations": "more Min",
    "round_to_float16": "more (Cast|Abs)",
}

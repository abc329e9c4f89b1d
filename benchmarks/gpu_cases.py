"""The cases of `benchmarks.gpu`. Each builds a model with `amount` units of a real edit, or with a harmless one."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import nn

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH = 4096 if DEVICE == "cuda" else 192
DTYPE = torch.float16 if DEVICE == "cuda" else torch.float32
LAUNCH_BOUND, DEVICE_BOUND = (0.05, 0.02) if DEVICE == "cuda" else (0.15, 0.15)
"""The slowdowns that the edits are sized for. On a CPU, a paired run of a second is too noisy for smaller ones."""


@dataclass(frozen=True)
class Model:
    call: Callable
    """What a bare loop and the peers time."""
    source: object = None
    """What the gate gets, if that is not `call`."""
    inputs: object = None
    options: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Case:
    build: Callable
    target: float | None
    """`None` for an edit that has one size."""
    needs_cuda: bool = False
    is_other_gpu: bool = False


class Stack(nn.Module):
    """`edit` replaces the output of each of the first `amount` layers."""

    def __init__(self, width, depth, edit=None, amount=0, is_harmless=False, dtype=DTYPE):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, device=DEVICE, dtype=dtype) for _ in range(depth))
        self.edit, self.amount, self.is_harmless = edit, amount, is_harmless

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = layer(x).relu()
            x = self.edit(x) if index < self.amount else x
        return x.view(-1) if self.is_harmless else x


def create_input(row_count, width=WIDTH, dtype=DTYPE):
    return torch.randn(row_count, width, device=DEVICE, dtype=dtype)


def to_model(function, *inputs):
    return Model(torch.no_grad()(lambda: function(*inputs)))


def create_extra_product(amount):
    left, right = create_input(WIDTH // 64 * max(1, amount)), create_input(WIDTH)
    return (lambda: left @ right) if amount else (lambda: None)


def build_launches(amount, is_harmless):
    return to_model(Stack(64, 64, lambda x: x * 2, amount, is_harmless), create_input(8, 64))


def build_kernel(amount, is_harmless):
    stack, run_extra = Stack(WIDTH, 12, is_harmless=is_harmless), create_extra_product(amount)
    return to_model(lambda x: (run_extra(), stack(x)), create_input(WIDTH))


def build_scalar_reads(amount, is_harmless):
    return to_model(Stack(64, 64, lambda x: (x[0, 0].item(), x)[1], amount, is_harmless), create_input(8, 64))


def build_transfer(amount, is_harmless):
    stack, batch = Stack(WIDTH, 12, is_harmless=is_harmless), create_input(WIDTH).cpu()
    return to_model(lambda x: stack(x.to(DEVICE, non_blocking=True)), batch if amount else batch.pin_memory())


def build_tf32(amount, is_harmless):
    stack, matmul = Stack(WIDTH // 2, 24, is_harmless=is_harmless, dtype=torch.float32), torch.backends.cuda.matmul

    def run_stack(x):
        before, matmul.fp32_precision = matmul.fp32_precision, "ieee" if amount else "tf32"
        try:
            return stack(x)
        finally:
            matmul.fp32_precision = before

    return to_model(run_stack, create_input(WIDTH, WIDTH // 2, torch.float32))


def build_side_stream(amount, is_harmless):
    stack, stream = Stack(WIDTH, 12, is_harmless=is_harmless), torch.cuda.Stream()
    run_extra = create_extra_product(4 + amount)

    def run_streams(x):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            side_output = run_extra()
        output = stack(x)
        torch.cuda.current_stream().wait_stream(stream)
        return output, side_output

    return to_model(run_streams, create_input(WIDTH))


def build_training(amount, is_harmless):
    stack, data = (
        Stack(WIDTH, 6, is_harmless=is_harmless, dtype=torch.float32),
        create_input(WIDTH, dtype=torch.float32),
    )
    optimizer = torch.optim.SGD(stack.parameters(), lr=1e-6)
    # A CPU may emulate bfloat16, so that the step is far slower there than the extra product in float32.
    run_extra = create_extra_product(amount * (1 if DEVICE == "cuda" else 256))

    def run_step():
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = stack(data).float().square().mean()
        run_extra()
        loss.backward()
        optimizer.step()

    return Model(run_step)


def build_generate(amount, is_harmless):
    import transformers

    config = transformers.GPT2Config(vocab_size=1000, n_embd=64, n_layer=4, n_head=2, bos_token_id=0, eos_token_id=1)
    model, prompt = (
        transformers.GPT2LMHeadModel(config).eval().to(DEVICE),
        torch.randint(2, 1000, (1, 8), device=DEVICE),
    )

    def edit_output(module, inputs, output):
        for _ in range(amount):
            output = output * 1.0
        return output.view(output.shape) if is_harmless else output

    model.lm_head.register_forward_hook(edit_output)
    return Model(lambda: model.generate(prompt, min_new_tokens=4, max_new_tokens=4, do_sample=False, pad_token_id=0))


def build_graph(amount, is_harmless):
    stack, data = Stack(256, 128, lambda x: x * 2, amount, is_harmless), create_input(8, 256)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.no_grad():
        with torch.cuda.stream(stream):
            stack(data)
        with torch.cuda.graph(graph, stream=stream):
            stack(data)
    return Model(graph.replay, stack, data, {"cuda_graphs": True})


def build_reduce_overhead(amount, is_harmless):
    stack, data = Stack(WIDTH, 8 + amount, is_harmless=is_harmless), create_input(WIDTH // 2)
    stack.layers[-1] = stack.layers[0] if amount else stack.layers[-1]
    options = {"compile": True, "compile_kwargs": {"mode": "reduce-overhead"}}
    return Model(to_model(torch.compile(copy.copy(stack), mode="reduce-overhead"), data).call, stack, data, options)


def build_triton(amount, is_harmless):
    from .gpu_triton import scale_values

    stack, values = Stack(WIDTH, 4, is_harmless=is_harmless), create_input(4 * WIDTH).view(-1)
    block_size = 128 if amount else 2048
    grid = (len(values) // block_size,)
    return to_model(lambda x: (scale_values[grid](values, block_size), stack(x)), create_input(WIDTH))


def build_onnx(amount, is_harmless, has_graph=False):
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    from pytest_nvbenjo.backends.onnx.running import BoundCall

    width, depth = WIDTH // 4, 48
    weight = np.random.default_rng(0).normal(0, width**-0.5, (width, width)).astype("f")
    kinds = ["MatMul", "Tanh"] * depth + ["Softmax"] * amount + ["Identity"] * is_harmless
    nodes = [
        helper.make_node(kind, [f"x{index}", "weight"][: 1 + (kind == "MatMul")], [f"x{index + 1}"])
        for index, kind in enumerate(kinds)
    ]
    values = [
        [helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, [WIDTH, width])] for index in (0, len(kinds))
    ]
    graph = helper.make_graph(nodes, "chain", *values, [numpy_helper.from_array(weight, "weight")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    provider = (
        ("CUDAExecutionProvider", {"enable_cuda_graph": int(has_graph)}) if DEVICE == "cuda" else "CPUExecutionProvider"
    )
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[provider])
    feed = {"x0": np.random.default_rng(0).normal(size=(WIDTH, width)).astype("f")}
    call = BoundCall(session, feed, DEVICE, fixed_outputs=has_graph)
    return Model(call, model, feed, {"device": DEVICE, "cuda_graphs": has_graph})


CASES = {
    "launches": Case(build_launches, LAUNCH_BOUND),
    "kernel": Case(build_kernel, DEVICE_BOUND),
    "item": Case(build_scalar_reads, LAUNCH_BOUND),
    "pinned": Case(build_transfer, None, needs_cuda=True),
    "tf32": Case(build_tf32, None, needs_cuda=True),
    "side-stream": Case(build_side_stream, DEVICE_BOUND, needs_cuda=True),
    "training": Case(build_training, DEVICE_BOUND),
    "generate": Case(build_generate, LAUNCH_BOUND),
    "cuda-graph": Case(build_graph, DEVICE_BOUND, needs_cuda=True),
    "triton-grid": Case(build_triton, None, needs_cuda=True),
    "onnx": Case(build_onnx, DEVICE_BOUND),
    "onnx-graph": Case(lambda *arguments: build_onnx(*arguments, has_graph=True), DEVICE_BOUND, needs_cuda=True),
    "other-gpu": Case(build_kernel, DEVICE_BOUND, is_other_gpu=True),
    "reduce-overhead": Case(build_reduce_overhead, None, needs_cuda=True),
}

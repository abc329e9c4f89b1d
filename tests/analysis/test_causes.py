"""Regressions that people have reported, each with its cause named.

To keep the clock out of it, most compare with a baseline whose stored time is a millionth of the true one.
"""

import re
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from helpers import check_model, format_details, load_twin_factory, parse_onnx_model, save_baseline
from msgspec import structs
from torch import nn

from pytest_nvbenjo.backends.torch import settings


def tighten_baseline(baseline):
    def scale_ratio(ratio):
        return structs.replace(ratio, typical=ratio.typical / 1e6, mean=ratio.mean / 1e6)

    def scale_timing(timing):
        ratios = timing and {name: scale_ratio(ratio) for name, ratio in timing.ratios.items()}
        return timing and structs.replace(timing, clock=scale_ratio(timing.clock), ratios=ratios)

    entry = baseline.entry
    entry = structs.replace(
        entry, latency=scale_timing(entry.latency), serial_latency=scale_timing(entry.serial_latency)
    )
    return structs.replace(baseline, entry=entry)


class Block(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.linear, self.extra = nn.Linear(256, 256), extra

    def forward(self, x):
        return self.extra(self.linear(x)).relu()


def create_network(extra=lambda x: x):
    return nn.Sequential(*(Block(extra) for _ in range(4))).eval()


DATA = torch.randn(512, 256)


@pytest.fixture(scope="module")
def plain():
    return save_baseline(create_network(), DATA, threads=1)


def test_a_lost_no_grad():
    model = create_network()
    result = check_model(save_baseline(torch.no_grad()(lambda: model(DATA))), lambda: model(DATA))
    assert "peak memory regressed" in format_details(result)
    assert result.changes[0] == "autograd: off -> on"


def test_one_more_copy_of_an_activation(plain):
    result = check_model(plain, create_network(lambda x: (x.clone(), x.clone(), x)[2]), DATA, threads=1)
    assert "peak memory regressed" in format_details(result)
    assert "  8 more aten.clone [copies], in 0 ... 3  (tests/analysis/test_causes.py:" in result.changes[0]
    assert re.search(r"\+51\d.\d KiB  8 more aten.clone", format_details(result))


def test_scalar_reads(plain):
    result = check_model(tighten_baseline(plain), create_network(lambda x: (x[0, 0].item(), x)[1]), DATA, threads=1)
    assert "4 more aten._local_scalar_dense [scalar reads" in format_details(result)


def test_another_dtype(plain):
    result = check_model(tighten_baseline(plain), create_network(lambda x: x.double().float()), DATA, threads=1)
    assert "8 more aten._to_copy [casts or transfers]" in format_details(result)


def test_the_same_operators_on_other_values(plain):
    assert "operators unchanged" in format_details(
        check_model(tighten_baseline(plain), create_network(), DATA, threads=1)
    )


def test_more_operators_alone_make_no_verdict(plain):
    assert (
        check_model(
            plain, create_network(lambda x: x.view(512, 256)), DATA, threads=1, latency_tolerance="1000%"
        ).verdict
        != "regressed"
    )


@pytest.mark.parametrize(
    "inputs", [{"input_cycle": list(torch.randn(6, 8, 256))}, {"shape": (8, 256)}], ids=["cycle", "generated"]
)
def test_a_leak_only_for_unseen_inputs(inputs):
    model, cache = torch.no_grad()(create_network()), {}

    def call_with_cache(x):
        cache.setdefault(float(x.sum()), torch.ones(1 << 16))
        return model(x)

    assert "memory leaks: each call keeps 25" in format_details(
        check_model(save_baseline(lambda x: torch.relu(model(x)), **inputs), call_with_cache, **inputs)
    )


def test_slow_only_when_shapes_alternate():
    model, cycle, last = torch.no_grad()(create_network()), [DATA[:32], DATA[:64]], [None]

    def call_with_replanning(x):
        for _ in range(30 * (x.shape != last[0])):
            model(x)
        last[0] = x.shape
        return model(x)

    result = check_model(
        save_baseline(model, input_cycle=cycle, threads=1), call_with_replanning, input_cycle=cycle, threads=1
    )
    assert "latency regressed" in format_details(result)
    assert "120 more aten.linear" in result.changes[0]


@pytest.mark.parametrize(("name", "before", "after"), [("threads", 2, 1), ("mkldnn.enabled", True, False)])
def test_the_twin_keeps_the_baselines_settings_and_the_change_is_named(name, before, after):
    with settings.apply_settings({name: before}):
        baseline = save_baseline(create_network(), DATA)
    with settings.apply_settings({name: after}):
        with (
            load_twin_factory("torch", baseline.recipe.twins["torch"], **baseline.entry.settings)
            .build_twin()
            .target.context()
        ):
            assert settings.read_settings(has_cuda=False)[name] == before
        assert f"torch {name}: {before} -> {after}" in format_details(
            check_model(tighten_baseline(baseline), create_network(), DATA)
        )


@contextmanager
def create_busy_model(work):
    stop = threading.Event()

    def spin_cpu():
        while not stop.is_set():
            work()

    thread = threading.Thread(target=spin_cpu)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("work", [lambda: None, lambda: np.sin(np.ones(1 << 12))], ids=["python", "native"])
def test_a_busy_thread(work):
    options = {"measure_memory": False, "threads": 1}
    baseline = save_baseline(nn.Linear(256, 256), DATA, **options)
    with create_busy_model(work):
        assert "a background thread keeps" in format_details(
            check_model(baseline, nn.Linear(256, 256), DATA, **options)
        )


def test_a_new_graph_break():
    def compile_model(broken):
        def model(x):
            x = x.sin()
            if broken:
                torch._dynamo.graph_break()
            return x.cos()

        torch.compiler.reset()
        return torch.compile(model, backend="eager")

    text = format_details(
        check_model(tighten_baseline(save_baseline(compile_model(False), DATA)), compile_model(True), DATA)
    )
    assert "compiled graphs: 1 -> 2" in text
    assert "graph breaks: none -> 1" in text


def test_a_lost_onnx_fusion():
    def create_gelu_graph(root):
        body = "{ a = Div(x, root) b = Erf(a) c = Add(b, one) d = Mul(x, c) y = Mul(d, half) }"
        return parse_onnx_model(
            f"g (float[512, 256] x) => (float[512, 256] y) {body}",
            root=np.float32(root),
            one=np.float32(1),
            half=np.float32(0.5),
        )

    text = format_details(
        check_model(
            tighten_baseline(save_baseline(create_gelu_graph(2**0.5), threads=1)), create_gelu_graph(1.5), threads=1
        )
    )
    assert all(line in text for line in ("onnx nodes per provider: CPU 1 -> CPU 5", "1 more ", "in place of 1 Gelu"))


def test_a_library_upgrade_shows_the_versions(plain):
    older = structs.replace(
        plain, entry=structs.replace(plain.entry, versions=plain.entry.versions | {"torch": "2.0.0"})
    )
    assert "torch: 2.0.0 -> " in format_details(check_model(tighten_baseline(older), create_network(), DATA, threads=1))


def explain_edit(before, after, inputs=DATA):
    return check_model(
        tighten_baseline(save_baseline(before, inputs, threads=1)), after, inputs, threads=1, measure_memory=False
    ).changes


def test_one_grown_dimension_is_one_line():
    model = torch.no_grad()(create_network())
    changes = explain_edit(lambda x: model(x[:100]), lambda x: model(x[:400]))
    (line,) = [line for line in changes if "dimension" in line]
    assert "dimension 0 grew from 100 to 400 in 8 operators, first in 0.linear  (tests/analysis/test_causes.py:" in line
    assert line == changes[0]


def test_a_lost_channels_last():
    def create_model(memory_format):
        return nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3)).to(memory_format=memory_format)

    changes = explain_edit(
        create_model(torch.channels_last), create_model(torch.contiguous_format), torch.ones(1, 8, 32, 32)
    )
    assert "channels_last was lost in 2 operators, first in 0" in changes[0]


def test_float64_is_one_line_with_its_casts():
    model, wide = torch.no_grad()(create_network()), torch.no_grad()(create_network().double())
    assert (
        "float64 instead of float32 in 9 operators" in explain_edit(lambda x: model(x), lambda x: wide(x.double()))[0]
    )


def test_a_lost_kv_cache():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=1, vocab_size=50)).eval()

    def generate_tokens(use_cache):
        return lambda ids: model.generate(ids, max_new_tokens=3, do_sample=False, pad_token_id=0, use_cache=use_cache)

    assert (
        explain_edit(generate_tokens(True), generate_tokens(False), torch.ones(1, 4, dtype=torch.long))[0]
        == "use_cache: True -> False"
    )


def test_a_leaked_loss_tensor():
    def create_step(should_keep):
        model, losses = nn.Linear(256, 256), []

        def run_step(x):
            loss = model(x).square().mean()
            losses.append(loss if should_keep else 0)

        return run_step

    result = check_model(save_baseline(create_step(False), DATA), create_step(True), DATA, latency_tolerance="10000%")
    assert result.changes[0].startswith("losses grows in every call  (tests/analysis/test_causes.py:")

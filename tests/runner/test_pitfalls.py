"""Edits on which a naive diff of traces would give a wrong verdict. Most tests check the diff, and time nothing."""

import base64
import contextlib
import itertools
import threading

import format_1_models
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import (
    DATA_DIRECTORY,
    check_model,
    create_onnx_mlp,
    diff_model,
    format_details,
    parse_onnx_model,
    run_gate,
    save_baseline,
)
from msgspec import structs
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from pytest_nvbenjo.backends.torch import program
from pytest_nvbenjo.baselines import codec
from pytest_nvbenjo.baselines.store import Store

DATA = torch.randn(128, 128)


def list_changes(work):
    return {key.name: count for key, count in work.structures["torch"].count_changes.items()}


def create_products(count=4):
    return lambda: [(DATA @ DATA).sum() for _ in range(count)]


def edit_entry(baseline, **changes):
    return structs.replace(baseline, entry=structs.replace(baseline.entry, **changes))


def move_to_other_platform(baseline):
    hardware = structs.replace(baseline.entry.hardware, os="Darwin", arch="arm64", cpu="Apple M3", cores=8)
    return edit_entry(baseline, hardware=hardware, machine=hardware.get_key())


def test_common_work_cancels_and_added_work_fails_from_any_machine():
    baseline = move_to_other_platform(save_baseline(create_products(), threads=1))
    assert not diff_model(baseline, create_products(), threads=1).is_changed
    assert list_changes(diff_model(baseline, create_products(5), threads=1)) == {"aten.mm": 1, "aten.sum": 1}
    result = check_model(baseline, create_products(40), threads=1)
    assert result.verdict == "regressed"
    assert "36 more aten.mm" in format_details(result)


def test_the_grad_mode_scalars_and_weights_make_no_difference():
    def create_model(grad_mode, scale):
        module = nn.Sequential(nn.Conv1d(128, 8, 1), nn.GELU(), nn.LayerNorm(128), nn.Linear(128, 4), nn.Softmax(1))
        return grad_mode()(lambda: module(DATA).reshape(-1) * scale)

    assert not diff_model(
        save_baseline(create_model(torch.no_grad, 0.5)), create_model(torch.inference_mode, 70.0)
    ).structures


def test_attention_and_recurrent_layers_are_recorded_as_the_model_asked_for_them():
    lstm, query = nn.LSTM(128, 16), DATA.view(1, 4, 32, 128)
    model = torch.no_grad()(lambda: (lstm(DATA), scaled_dot_product_attention(query, query, query)))
    names = {operator.name for operator in save_baseline(model).recipe.operators}
    assert {"aten.lstm", "aten.scaled_dot_product_attention"} <= names
    assert not [name for name in names if "mkldnn" in name or "flash" in name]


@pytest.mark.parametrize("operator", ["custom", "data-dependent", "higher-order"])
def test_an_unreplayable_operator_stays_in_the_trace(operator):
    library = torch.library.Library("pitfalls", "FRAGMENT")
    library.define("square(Tensor x) -> Tensor")
    library.impl("square", lambda x: x @ x, "CPU")
    function = {
        "custom": torch.ops.pitfalls.square,
        "data-dependent": torch.nonzero,
        "higher-order": lambda x: torch.ops.higher_order.cond(torch.tensor(True), torch.sin, torch.cos, (x,)),
    }[operator]
    work = diff_model(save_baseline(create_products()), lambda: (create_products()(), function(DATA)))
    (key,) = [key for key in work.structures["torch"].count_changes if not key.is_replayable]
    assert work.key_seconds[key.digest] > 0
    library._destroy()


def test_flags_around_one_operator_are_a_difference():
    def create_model(context):
        def compute_attention():
            query = DATA.relu().view(1, 4, 32, 128)
            with context():
                return scaled_dot_product_attention(query, query, query)

        return compute_attention

    work = diff_model(
        save_baseline(create_model(contextlib.nullcontext)), create_model(lambda: sdpa_kernel(SDPBackend.MATH))
    )
    assert sorted(work.structures["torch"].count_changes.values()) == [-1, 1]


def test_order_and_lost_weight_sharing_time_both_twins_in_full():
    other = torch.randn(128, 128)
    baseline = save_baseline(lambda: (DATA @ DATA, DATA.sin()))
    for model in (lambda: (DATA.sin(), DATA @ DATA), lambda: (DATA @ other, DATA.sin())):
        assert diff_model(baseline, model).structures["torch"].is_total


@pytest.mark.parametrize("offset", range(3))
def test_periodic_work_is_no_difference(offset):
    def create_model(counter):
        return lambda: (DATA @ DATA, DATA.sort() if next(counter) % 3 == 0 else None)

    assert not diff_model(
        save_baseline(create_model(itertools.count())), create_model(itertools.count(offset))
    ).structures


def test_data_dependent_shapes_are_no_difference_unless_the_data_is_the_same():
    def create_model(threshold):
        return lambda: DATA[DATA[:, 0] > threshold] @ DATA

    baseline = save_baseline(create_model(0))
    assert not diff_model(baseline, create_model(-1)).structures
    assert list_changes(diff_model(baseline, lambda: (DATA[DATA[:, 0] > 0] @ DATA).exp())) == {"aten.exp": 1}


def test_lost_compilation_is_changed_work_though_the_operators_are_the_same():
    def apply_sine():
        return DATA.sin()

    torch.compiler.reset()
    work = diff_model(save_baseline(torch.compile(apply_sine, backend="eager")), apply_sine)
    assert (work.structures, work.has_unmeasurable_change) == ({}, True)


def test_a_step_that_cannot_be_replayed_here_is_no_difference(monkeypatch):
    baseline, find_operator = save_baseline(create_products(), threads=1), program.find_operator

    def raise_error(*arguments):
        raise RuntimeError("not implemented on this machine")

    monkeypatch.setattr(program, "find_operator", lambda name: raise_error if "sum" in name else find_operator(name))
    comparison = check_model(baseline, create_products(), threads=1, latency_tolerance="1000%").comparison
    assert (comparison.is_work_changed, comparison.method) == (False, "generic")


def test_an_upgrade_is_no_change_of_the_models():
    baseline = save_baseline(create_products())
    versions = baseline.entry.versions
    assert not diff_model(edit_entry(baseline, versions=versions | {"torch": "2.0.0"}), create_products(5)).structures
    assert not diff_model(
        edit_entry(baseline, versions=versions | {"python": "3.1.0"}), lambda: create_products()()
    ).python.is_changed
    assert diff_model(
        edit_entry(baseline, versions=versions | {"torch": versions["torch"] + "+cpu"}), create_products(5)
    ).structures


def test_work_that_moves_to_a_thread_is_no_improvement():
    def run_in_thread():
        thread = threading.Thread(target=create_products(200))
        thread.start()
        thread.join()
        return create_products(1)()

    result = check_model(
        save_baseline(create_products(20), threads=1),
        run_in_thread,
        threads=1,
        latency_tolerance="5%",
        measure_memory=False,
    )
    assert result.verdict in ("regressed", "inconclusive")


def test_python_code_changes_with_its_logic_and_calls_but_not_with_its_names():
    def compile_function(source):
        namespace = {}
        exec(compile(source, "service.py", "exec"), namespace)
        return namespace["run"]

    baseline = save_baseline(compile_function("def run():\n    total = 0\n    for a in range(900): total += abs(a)"))
    renamed = compile_function("\n\ndef run():\n    result = 0\n    for b in range(900): result += abs(b)")
    longer = compile_function("def run():\n    total = 0\n    for a in range(2700): total += abs(a)")
    assert (diff_model(baseline, renamed).is_changed, diff_model(baseline, longer).is_changed) == (False, True)


@pytest.mark.parametrize("runtime", ["torch", "onnx"])
def test_saving_unchanged_work_gives_the_same_recipe(runtime):
    def save_recipe(seed, threads):
        generator = np.random.default_rng(seed)
        if runtime == "onnx":
            model = parse_onnx_model(
                "g (float[8, 8] x) => (float[8, 8] y) { y = MatMul(x, w) }", w=generator.random((8, 8), "f") * seed
            )
            return save_baseline(model, generator.random((8, 8), "f") * seed).recipe
        module = nn.Sequential(nn.Embedding(500, 8), nn.Linear(8, 8), nn.ReLU())
        return save_baseline(
            module, torch.from_numpy(generator.integers(50 * seed, size=(4, 9))), threads=threads
        ).recipe

    assert codec.encode_recipe(save_recipe(1, 1)) == codec.encode_recipe(save_recipe(7, 2))


def test_a_baseline_holds_no_values_keys_or_paths(tmp_path):
    def to_text(baseline):
        return (codec.encode_document(baseline.entry) + codec.encode_recipe(baseline.recipe)).decode()

    secret, token = torch.tensor(0.731594), torch.tensor(117)
    model = lambda inputs: (DATA * secret.item()).clamp(max=secret.item())[token.item()]  # noqa: E731
    text = to_text(save_baseline(model, ({"alice@example.com": DATA},)))
    assert not [value for value in ("0.7315", ",117]", "alice") if value in text]

    body = """{ a = Mul(x, scale) b = Equal(ids, token) c = Constant<value_float=0.482913>()
        d = Where(b, a, c) y = Reshape(d, shape) }"""
    graph = parse_onnx_model(
        f"g (float[6, 7] x, int64[6, 7] ids) => (float[21, 2] y) {body}",
        scale=np.float32(0.731594),
        token=np.int64(31337),
        shape=np.array([21, 2]),
    )
    graph.graph.name = str(tmp_path)
    baseline = save_baseline(graph, provider_options={"cpu": {"cache_path": str(tmp_path)}})
    assert "twin" in baseline.entry.latency.ratios
    encoded = [
        base64.b64encode(np.asarray(value).tobytes()).decode()
        for value in (np.float32(0.731594), np.float32(0.482913), np.int64(31337))
    ]
    assert not [value for value in (*encoded, "0.4829", str(tmp_path)) if value in to_text(baseline)]


def test_a_twin_gets_only_indices_that_are_valid():
    table, offsets = torch.randn(3, 4), torch.tensor([0, 2])

    def gather_rows():
        indices = torch.tensor([0, 1, 2, 2])
        bag = nn.functional.embedding_bag(indices, table, offsets)
        return (
            bag,
            table.index_select(0, indices),
            indices.repeat_interleave(indices),
            table.masked_scatter(table > 9, table[0]),
        )

    twin = save_baseline(gather_rows).recipe.twins["torch"]
    is_replayed = {call[0].split(".")[1]: len(call) < 4 or call[3] for call in twin["calls"]}
    assert is_replayed["index_select"]
    assert not any(
        value for name, value in is_replayed.items() if name.endswith(("bag_forward_only", "interleave", "scatter"))
    )


@pytest.mark.parametrize(
    "model", [nn.Sequential(nn.Conv2d(8, 64, 3), nn.ReLU()), create_onnx_mlp(512)], ids=["torch", "onnx"]
)
def test_another_machines_peak_is_translated_by_the_twin(model):
    inputs = torch.randn(8, 8, 64, 64) if isinstance(model, nn.Module) else np.ones((4096, 512), "f")
    entry = (baseline := move_to_other_platform(save_baseline(model, inputs, threads=1))).entry

    def check_peak(scratch_bytes, saved_bytes):
        memory = structs.replace(entry.memory, peak=entry.memory.peak + scratch_bytes - saved_bytes)
        edited = edit_entry(baseline, memory=memory, twin_peak_bytes=entry.twin_peak_bytes + scratch_bytes)
        return format_details(check_model(edited, model, inputs, threads=1, latency_tolerance="1000%"))

    assert "peak memory" not in check_peak(-entry.memory.peak // 3, 0)
    assert "peak memory regressed" in check_peak(entry.memory.peak // 3, entry.memory.peak // 20)


@pytest.mark.parametrize("name", ["attention", "graph"])
def test_a_format_1_baseline_gates_with_the_differential_estimate(name):
    (baseline,) = Store(DATA_DIRECTORY / "gated-format-1").find_baselines(name)
    versions = baseline.entry.versions | {"torch": str(torch.__version__), "onnxruntime": onnxruntime.__version__}
    baseline = edit_entry(
        move_to_other_platform(baseline), versions={key: versions[key] for key in baseline.entry.versions}
    )
    create_model = getattr(format_1_models, f"create_{name}")
    unchanged = check_model(baseline, *create_model(), threads=1, latency_tolerance="1000%").comparison
    assert (unchanged.method, unchanged.is_work_changed) == ("twin", False)
    slower = run_gate(baseline, *create_model(200), threads=1, measure_memory=False)
    assert (slower.result.verdict, slower.assessment.differential.change > 0.5) == ("regressed", True)

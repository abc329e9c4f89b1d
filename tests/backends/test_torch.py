import os
import shutil
import warnings
from typing import NamedTuple

import msgspec
import pytest
import torch
from helpers import build_twin, check_model, measure_model, save_baseline
from torch import nn

from pytest_nvbenjo import BenchError
from pytest_nvbenjo.backends.torch import buffers, settings
from pytest_nvbenjo.backends.torch.recipe import TorchRecipe
from pytest_nvbenjo.errors import TwinUnavailable

HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")
needs_torchscript = pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="run it with tox -e torchscript")
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")


def create_mlp():
    return nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4))


def test_a_module_runs_in_eval_mode_and_comes_back_as_it_was():
    module, data = create_mlp(), torch.randn(2, 16)
    module[2].eval()
    state = {name: value.clone() for name, value in module.state_dict().items()}
    before = (
        settings.read_settings(has_cuda=True),
        torch.get_float32_matmul_precision(),
        torch.random.get_rng_state().tolist(),
    )
    assert not measure_model(module, data).output.requires_grad
    assert (
        measure_model(module, data, precision="bfloat16", threads=3, matmul_precision="medium").output.dtype
        == torch.bfloat16
    )
    save_baseline(module, shape=(2, 16))
    assert [part.training for part in module.modules()] == [True, True, True, False, True]
    assert all(torch.equal(value, state[name]) for name, value in module.state_dict().items())
    assert (
        settings.read_settings(has_cuda=True),
        torch.get_float32_matmul_precision(),
        torch.random.get_rng_state().tolist(),
    ) == before
    assert torch.is_grad_enabled()


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [
        ("fp32", torch.float32),
        ("FP16", torch.float16),
        ("bfloat16", torch.bfloat16),
        ("amp", torch.bfloat16),
        ("amp_fp16", torch.float16),
        ("amp_bfloat16", torch.bfloat16),
    ],
)
def test_precisions(precision, dtype):
    options = {"shape": ("B", 16), "batch_size": 3, "precision": precision}
    result = check_model(
        save_baseline(nn.Linear(16, 4), **options), nn.Linear(16, 4), latency_tolerance="1000%", **options
    )
    assert (result.output.dtype, result.output.shape, result.verdict != "regressed") == (dtype, (3, 4), True)


@pytest.mark.parametrize("precision", ["fp8_e4m3fn", "fp8_e5m2"])
def test_fp8_casts(precision):
    result = measure_model(nn.Embedding(8, 4), torch.tensor([[1]]), precision=precision, measure_memory=True)
    assert (str(result.output.dtype), result.memory.weights) == (f"torch.float8_{precision[4:]}", 32)


@pytest.mark.parametrize(
    "compiler",
    [
        pytest.param("torchscript", marks=needs_torchscript),
        pytest.param("torch_compile", marks=needs_compiler),
        pytest.param("aot_compile", marks=needs_compiler),
    ],
)
def test_compilers(compiler):
    module, data = nn.Linear(16, 4).eval(), torch.randn(2, 16)
    result = check_model(
        save_baseline(module, data, compile=compiler), module, data, compile=compiler, latency_tolerance="1000%"
    )
    torch.testing.assert_close(result.output, module(data))
    assert (result.compile_time > 0, result.verdict != "regressed", result.memory.weights) == (True, True, 272)


@pytest.mark.skipif(HAS_TORCHSCRIPT, reason="this torch has TorchScript")
def test_without_torchscript_the_error_names_torchexport(tmp_path):
    (tmp_path / "model.pt").touch()
    for model, options in [(create_mlp(), {"compile": "torchscript"}), (f"jit:{tmp_path / 'model.pt'}", {})]:
        with pytest.raises(BenchError, match="torchexport:PATH"):
            measure_model(model, shape=(2, 16), **options)


def _write_model(kind, module, data, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if kind == "jit":
            torch.jit.save(torch.jit.trace(module, data), path)
        elif kind == "torchexport":
            torch.export.save(torch.export.export(module, (data,)), path)
        elif kind == "aot":
            torch._inductor.aoti_compile_and_package(torch.export.export(module, (data,)), package_path=str(path))
        else:
            torch.save(module, path)


@pytest.mark.parametrize(
    "kind",
    [pytest.param("jit", marks=needs_torchscript), "torchexport", "pickle", pytest.param("aot", marks=needs_compiler)],
)
def test_files_that_run_code_load_only_by_prefix(kind, tmp_path):
    module, data, path = create_mlp().eval(), torch.randn(2, 16), tmp_path / "model.pt2"
    _write_model(kind, module, data, path)
    with pytest.raises(BenchError, match=f'write "{kind}:{path}"'):
        measure_model(path, data)
    source = f"{kind}:{path}"
    torch.testing.assert_close(measure_model(source, data).output, module(data))
    assert check_model(save_baseline(source, data), source, data, latency_tolerance="1000%").verdict != "regressed"


def test_a_bare_path_runs_no_pickled_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    torch.save(Payload(), tmp_path / "model.pt")
    with pytest.raises(BenchError, match="pickle:"):
        measure_model(tmp_path / "model.pt", shape=(1, 1), model_kwargs={"weights_only": False})
    assert not (tmp_path / "executed").exists()


def test_sources_that_are_no_model(tmp_path):
    torch.save(create_mlp().state_dict(), tmp_path / "weights.pt")
    (tmp_path / "pointer.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    for source, message in [
        (tmp_path / "weights.pt", "load_state_dict"),
        (tmp_path / "pointer.onnx", "git lfs pull"),
        ("torchvision:resnet19", "did you mean 'resnet18'"),
        ("torchvison:resnet18", "did you mean 'torchvision'"),
    ]:
        with pytest.raises(BenchError, match=message):
            measure_model(source, shape=(1, 16))


def test_a_torchvision_source_gets_a_twin_that_covers_it():
    options = {"model_kwargs": {"num_classes": 7}, "threads": 1}
    baseline = save_baseline("torchvision:squeezenet1_1", **options)
    result = check_model(baseline, "torchvision:squeezenet1_1", latency_tolerance="1000%", **options)
    assert (result.output.shape, result.comparison.method, result.comparison.memory_change) == (
        (1, 7),
        "twin",
        pytest.approx(0, abs=0.01),
    )


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    directory = tmp_path_factory.mktemp("gpt")
    config = transformers.GPT2Config(
        vocab_size=50, n_positions=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=1
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(directory)
    return directory


def test_a_hugging_face_model_takes_its_inputs_from_its_config(language_model):
    result = measure_model(f"huggingface:{language_model}", batch_size=2, dims={"sequence": 9})
    assert result.output.logits.shape == (2, 9, 50)


def test_a_loaders_token_is_never_stored(language_model):
    baseline = save_baseline(language_model, model_kwargs={"token": "secret", "attn_implementation": "eager"})
    assert "secret" not in repr(baseline)
    assert baseline.entry.declared["model_kwargs"] == "{attn_implementation: eager}"


def test_generate_runs_a_fixed_number_of_tokens(language_model):
    result = check_model(
        save_baseline(language_model, generate=6), language_model, generate=6, latency_tolerance="1000%"
    )
    assert (result.output.shape, result.generation.tokens, result.verdict != "regressed") == ((1, 22), 6, True)
    assert result.generation.tokens_per_second == pytest.approx(6 / result.latency.median)


def test_generated_ids_fit_the_smallest_table():
    assert measure_model(nn.Embedding(2, 4), shape={"shape": (1, 500), "type": "long"}).output.shape == (1, 500, 4)


def test_a_wrong_shape_shows_what_the_model_expects():
    with pytest.raises(BenchError, match=r"first layer is Linear\(in_features=16"):
        measure_model(create_mlp(), shape=(2, 15))
    with pytest.raises(BenchError, match=r"it takes \(input\)"):
        measure_model(create_mlp(), {"pixels": torch.ones(1)})


class Pair(NamedTuple):
    values: torch.Tensor
    label: str


class Passing(nn.Module):
    def forward(self, pair, extra, flag=None):
        return {"label": pair.label, "values": (pair.values + extra["values"], None), "flag": flag}


def test_containers_none_and_strings_pass_through():
    inputs = Pair(torch.ones(1), "cat"), {"values": torch.ones(1)}
    output = measure_model(Passing(), inputs, kwargs={"flag": "on"}, precision="bfloat16").output
    assert (output["label"], output["values"][0].dtype, output["flag"]) == ("cat", torch.bfloat16, "on")


def test_a_transfer_function_gets_each_argument():
    assert (
        measure_model(nn.Identity(), "text", transfer=lambda value, device: f"{value} on {device}").output
        == "text on cpu"
    )


def test_a_data_loader_loses_its_labels():
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(torch.randn(8, 16), torch.arange(8)), batch_size=4
    )
    assert measure_model(create_mlp(), input_cycle=loader).output.shape == (4, 4)


def test_an_option_that_would_be_ignored_is_refused():
    for model, options in [
        (create_mlp(), {"providers": "cpu"}),
        (create_mlp(), {"cuda_graphs": True}),
        (lambda x: x, {"compile": True}),
    ]:
        with pytest.raises(BenchError, match=next(iter(options))):
            measure_model(model, torch.ones(2, 16), **options)


def test_a_recipe_holds_no_weights_or_inputs_and_twin_false_no_architecture():
    module = nn.Sequential(nn.Embedding(50_000, 4), nn.Linear(4, 4))
    nn.init.constant_(module[1].bias, 0.123456)
    text = repr(save_baseline(module, torch.tensor([[31337, 27182]])))
    assert "aten.embedding" in text
    assert not any(secret in text for secret in ("31337", "27182", "0.12345"))
    assert "aten." not in repr(save_baseline(module, torch.tensor([[1]]), twin=False))


@pytest.mark.parametrize(
    "operator",
    [
        "aten.from_file.default",
        "aten._print.default",
        "aten.save.default",
        "prim.Print.default",
        "aten.mm.__class__",
        "os.system",
    ],
)
def test_a_recipe_cannot_name_what_does_not_compute(operator):
    data = {
        "settings": {"threads": 1},
        "layouts": [],
        "operands": [],
        "calls": [[operator, ["file"], {}]],
        "steps": [[0, []]],
        "examples": [[0]],
    }
    with pytest.raises(TwinUnavailable, match=r"may not run|not enough values"):
        build_twin("torch", data, 1)


def test_a_recipe_is_bounded_before_anything_is_allocated():
    layout = ["torch.float32", [2**45], [1], True]
    data = {
        "settings": {"threads": 1},
        "layouts": [layout],
        "operands": [[0, [0, 1]]],
        "calls": [["aten.relu.default", [{"tensor": 0}], {}]],
        "steps": [[0, [0]]],
        "examples": [[0]],
    }
    with pytest.raises(TwinUnavailable, match="twin buffers need"):
        build_twin("torch", data, 1)


def test_the_twins_weights_are_capped(monkeypatch):
    from pytest_nvbenjo.system import heap

    module = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(32)))
    recipe = save_baseline(module, torch.randn(16, 512)).recipe.twins["torch"]
    monkeypatch.setattr(buffers, "WEIGHTS_CAP", 4 << 20)
    before, side = heap.get_used_bytes(), build_twin("torch", recipe)
    assert side.steps
    assert heap.get_used_bytes() - before < 16 << 20


def test_a_twin_that_does_not_fit_is_left_out(monkeypatch):
    from pytest_nvbenjo.system import machine

    module, example = nn.Linear(2048, 2048), torch.randn(8, 2048)
    monkeypatch.setattr(machine, "get_available_memory", lambda: 8 << 20)
    saved = save_baseline(module, example)
    assert saved.recipe.operators
    assert "twin" not in saved.entry.latency.ratios
    assert check_model(saved, module, example).comparison.method == "generic"


def test_every_missing_package_is_named_at_once(monkeypatch):
    monkeypatch.setattr("pytest_nvbenjo.errors.find_spec", lambda module: None)
    with pytest.raises(BenchError, match=r"pip install torch transformers$"):
        measure_model("huggingface:distilbert/distilgpt2")


def test_beyond_the_cap_weights_take_turns_in_the_earlier_buffers(monkeypatch):
    monkeypatch.setattr("pytest_nvbenjo.backends.twins.WEIGHTS_CAP", 2 << 20)
    module = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(7)))
    recipe = msgspec.convert(save_baseline(module, torch.randn(64, 512)).recipe.twins["torch"], TorchRecipe)
    operands = [recipe.operands[number] for step in recipe.examples[0] for number in recipe.steps[step].operands]
    used = [operand.weight for operand in operands if operand.weight and recipe.layouts[operand.layout].shape[0] == 512]
    assert len(set(used)) == 2
    assert used == (used[:2] * 4)[:7]

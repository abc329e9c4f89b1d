"""Saves and then gates models that were not written for this project. It downloads five from Hugging Face.

python -m benchmarks.sweep [pytest's arguments]
"""

import json
import subprocess
import sys
from collections import Counter
from importlib.resources import files
from pathlib import Path

import onnx
import pytest
from torchvision import models

DIRECTORY = Path(__file__).parent.resolve() / "runs" / "sweep"
GOOD_COVERAGE = 0.7

CLASSIFIERS = [
    name for name in models.list_models(models) if models.get_model_weights(name).DEFAULT.meta["num_params"] < 30e6
]
TORCHVISION = [*CLASSIFIERS, "fasterrcnn_mobilenet_v3_large_320_fpn", "lraspp_mobilenet_v3_large"]
HUB = ["distilbert/distilbert-base-uncased", "distilbert/distilgpt2", "google-t5/t5-small", "openai/whisper-tiny"]
ONNX_DATA = Path(files("onnx") / "backend/test/data")
SHIPPED = [*sorted(Path(files("onnxruntime")).glob("datasets/*.onnx")), *sorted(ONNX_DATA.glob("light/*.onnx"))]
# ONNX Runtime's inference builds have no Gradient operator.
WITH_INPUTS = [path for path in sorted(ONNX_DATA.glob("simple/*")) if "gradient" not in path.name]


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvision(model_bench, name):
    model_bench(f"torchvision:{name}", threads=1)


@pytest.mark.parametrize("name", HUB)
def test_hugging_face(model_bench, name):
    model_bench(f"huggingface:{name}", threads=1)


def test_minilm(model_bench):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    model_bench(path, dims={"sequence_length": 128}, threads=1)


def test_mixture_of_experts(model_bench):
    import torch
    from transformers import MixtralConfig, MixtralModel

    torch.manual_seed(0)
    config = MixtralConfig(
        vocab_size=1000, hidden_size=128, intermediate_size=256, num_hidden_layers=2, num_attention_heads=8
    )
    model_bench(MixtralModel(config), torch.randint(1000, (1, 64)), threads=1)


def test_quantised_export(model_bench, tmp_path):
    from huggingface_hub import hf_hub_download
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), tmp_path / "quantised.onnx")
    model_bench(tmp_path / "quantised.onnx", dims={"sequence_length": 128}, threads=1)


def test_decoding_step(model_bench):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    with torch.no_grad():
        cache = model(torch.arange(64)[None]).past_key_values
    model_bench(model, {"input_ids": torch.tensor([[5]]), "past_key_values": cache}, threads=1)


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_shipped(model_bench, path):
    model_bench(path, threads=1)


@pytest.mark.parametrize("directory", WITH_INPUTS, ids=lambda directory: directory.name)
def test_shipped_with_inputs(model_bench, directory):
    inputs = [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in sorted(directory.glob("*_0/input_*.pb"))]
    model_bench(directory / "model.onnx", tuple(inputs), threads=1)


if __name__ == "__main__":
    command = [sys.executable, "-m", "pytest", "-q", __file__, f"--bench-baseline={DIRECTORY}", *sys.argv[1:]]
    codes = [subprocess.call([*command, flag]) for flag in ("--bench-save", f"--bench-json={DIRECTORY / 'run.json'}")]
    results = json.loads((DIRECTORY / "run.json").read_text())["results"]
    coverage = {result["id"]: (result["comparison"] or {}).get("twin_coverage") or 0 for result in results}
    poor = {id.partition("::")[2]: round(share, 2) for id, share in coverage.items() if share < GOOD_COVERAGE}
    print(dict(Counter(result["verdict"] for result in results)))
    print(f"a twin covers at least {GOOD_COVERAGE:.0%} of {len(results) - len(poor)} of {len(results)}; not: {poor}")
    sys.exit(max(codes))

"""These download two small models from Hugging Face."""

import pytest
import torch
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

GENERATOR = "distilbert/distilgpt2"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PROMPT = torch.arange(1000, 1032)[None]


@pytest.fixture(scope="module")
def generator():
    return AutoModelForCausalLM.from_pretrained(GENERATOR)


def test_generation(model_bench, generator):  # The first token gets a result of its own.
    options = {"max_new_tokens": 4, "pad_token_id": 0}
    model_bench(generator, PROMPT, generate=options, max_time_to_first_token="2s", output_tolerance="0%", threads=1)


def test_decoding_step(model_bench, generator):  # Every call gets the cache as it is here.
    with torch.no_grad():
        cache = generator(PROMPT).past_key_values
    model_bench(generator, {"input_ids": PROMPT[:, :1], "past_key_values": cache}, threads=1)


@pytest.mark.usefixtures("generator")  # It has downloaded the files.
def test_cold_start(model_bench):
    model_bench.measure_cold_start(f"huggingface:{GENERATOR}", model_kwargs={"local_files_only": True}, threads=1)


def test_quantised_export(model_bench, tmp_path):
    quantize_dynamic(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), tmp_path / "encoder.onnx")
    tokens = AutoTokenizer.from_pretrained(ENCODER)(["How do I reset my password?"], return_tensors="pt")
    models = {"torch": AutoModel.from_pretrained(ENCODER), "quantised": tmp_path / "encoder.onnx"}
    model_bench.compare_models(models, tokens, min_speedup=1.2, output_tolerance="30%", threads=1)

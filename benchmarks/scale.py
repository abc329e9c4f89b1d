"""Wall time and peak memory of saving and gating, through each interface, at one size and at ten times that size.

python -m benchmarks.scale [operators] [weights] [models] [cases]
"""

import csv
import json
import shutil
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path

from .speed import COMMAND, PYTEST, enter_temporary_directory, time_command

# The models are files, so that every interface measures the same ones.
TESTS = """
import pytest, yaml
MODELS = yaml.safe_load(open("suite.yaml"))["nvbenjo"]["models"]

@pytest.mark.parametrize("name", MODELS)
def test_model(model_bench, name):
    model_bench(**MODELS[name])
"""
INTERFACES = {
    "pytest": ((*PYTEST, "-p", "nvbenjo"), "--bench-"),
    "pytest -n 2": ((*PYTEST, "-p", "nvbenjo", "-p", "xdist", "-n2"), "--bench-"),
    "command": ((COMMAND, "run", "suite.yaml"), "--"),
}


def write_torch(name, layers, width):
    """Each layer is three operators: a transpose, a product and a tanh."""
    import torch

    parts = (part for _ in range(layers) for part in (torch.nn.Linear(width, width), torch.nn.Tanh()))
    torch.save(torch.nn.Sequential(*parts), path := f"{name}.pt")
    return f"pickle:{path}"


def write_onnx(name, layers, width):
    import numpy as np
    import onnx
    from onnx import helper, numpy_helper

    ends = [helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, [8, width]) for n in (0, layers)]
    model = helper.make_model(helper.make_graph([], name, ends[:1], ends[1:]), ir_version=9)
    model.opset_import[0].version = 17
    random = np.random.default_rng(0)
    for before, after in pairwise(range(layers + 1)):
        weight = random.standard_normal((width, width), np.float32) / np.float32(width**0.5)
        model.graph.initializer.add().CopyFrom(numpy_helper.from_array(weight, f"w{after}"))
        model.graph.node.append(helper.make_node("MatMul", [f"x{before}", f"w{after}"], [f"a{after}"]))
        model.graph.node.append(helper.make_node("Sin", [f"a{after}"], [f"b{after}"]))
        model.graph.node.append(helper.make_node("Tanh", [f"b{after}"], [f"x{after}"]))
    onnx.save(
        model, path := f"{name}.onnx", save_as_external_data=True, location=f"{name}.data", size_threshold=1 << 20
    )
    return path


def describe_model(writer, name, layers, width):
    return {"model": writer(name, layers, width), "shape": [8, width], "threads": 1}


def time_interfaces(label, models, copies=1, **options):
    """`models` holds a writer, a depth and a width for each."""
    with ProcessPoolExecutor(1) as executor:  # A child's peak memory starts at its parent's.
        made = {f"m{n}": executor.submit(describe_model, w, f"m{n}", *size) for n, (w, *size) in enumerate(models)}
    suite = {f"{name}-{copy}": model.result() | options for name, model in made.items() for copy in range(copies)}
    Path("suite.yaml").write_text(json.dumps({"nvbenjo": {"models": suite}}))
    Path("test_models.py").write_text(TESTS)
    for name, (command, prefix) in INTERFACES.items():
        shutil.rmtree("baselines", ignore_errors=True)
        save = time_command(*command, f"{prefix}baseline=baselines", f"{prefix}save")
        gate = time_command(*command, f"{prefix}baseline=baselines", f"{prefix}csv=run.csv", f"{prefix}html=run.html")
        results = csv.DictReader(Path("run.csv").read_text().splitlines())
        found = Counter(f"{result['verdict']} by {result['method']}" for result in results)
        figures = "save {:.1f} s, {} MiB; gate {:.1f} s, {} MiB".format(*save, *gate)
        print(f"{label}, {name}: {figures}; {dict(found)}", flush=True)


def time_operators():
    for runtime, writer in (("torch", write_torch), ("ONNX", write_onnx)):
        for layers in (667, 6667):
            with enter_temporary_directory():
                time_interfaces(f"{runtime}, {3 * layers} operators", [(writer, layers, 16)])


def time_weights():
    for runtime, writer in (("torch", write_torch), ("ONNX", write_onnx)):
        for layers in (14, 140):
            with enter_temporary_directory():
                time_interfaces(f"{runtime}, {layers * 4 * 2048**2 / 1e9:.2f} GB", [(writer, layers, 2048)])


def time_models():
    """No two have the same shapes. The timing is cut short, since it is the memory that counts here."""
    for count in (20, 200):
        listed = [((write_torch, write_onnx)[number % 2], 4, 400 + number * 200 // count) for number in range(count)]
        with enter_temporary_directory():
            time_interfaces(f"{count} models", listed, max_time="0.1s", latency_tolerance="400%")


def time_cases():
    """One small model under many names, barely timed, so that what is left is the plugin's own work."""
    brief = {"max_time": "1ms", "latency_tolerance": "1000%", "measure_memory": False, "fresh_process": False}
    for count in (200, 2000):
        with enter_temporary_directory():
            time_interfaces(f"{count} cases", [(write_onnx, 1, 16)], count, **brief)


PARTS = {part.__name__.removeprefix("time_"): part for part in (time_operators, time_weights, time_models, time_cases)}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()

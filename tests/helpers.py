"""Shortcuts to the runner, and small models and records."""

import subprocess
from pathlib import Path

import numpy as np
from msgspec import structs
from onnx import numpy_helper, parser

from pytest_nvbenjo.backends.base import ReplayConfig
from pytest_nvbenjo.backends.load import get_runtime
from pytest_nvbenjo.backends.sources import SourceCache
from pytest_nvbenjo.baselines import codec
from pytest_nvbenjo.baselines.entry import Baseline, Entry, Operator, Ratio, Recipe, StoredLatency
from pytest_nvbenjo.options import parse_options, resolve_options
from pytest_nvbenjo.report import text
from pytest_nvbenjo.results import Memory
from pytest_nvbenjo.runner.case import Case, RunConfig
from pytest_nvbenjo.runner.diff_work import diff_work
from pytest_nvbenjo.runner.load_model import load_model, warm_up_model
from pytest_nvbenjo.runner.record_trace import record_trace
from pytest_nvbenjo.runner.run_case import run_case
from pytest_nvbenjo.runner.twins import TwinSet
from pytest_nvbenjo.system.machine import Hardware

REPOSITORY = Path(__file__).parents[1]
DATA_DIRECTORY = REPOSITORY / "tests" / "data"
MIB = 1 << 20
HARDWARE = Hardware(os="Linux", arch="x86_64", cpu="Some CPU", cores=2, device="cpu")


def _run_model(model, inputs, options, stored, config, defaults):
    return run_case(
        Case("case", model, inputs, resolve_options(parse_options(options), parse_options(defaults)), [Path.cwd()]),
        stored,
        config,
    )


def measure_model(model, inputs=None, **options):
    return _run_model(
        model,
        inputs,
        options,
        [],
        RunConfig(),
        {"baseline": False, "iterations": 3, "warmup": 1, "measure_memory": False},
    ).result


_GATE = {"max_time": 0.5, "latency_tolerance": "100%"}


def save_baseline(model, inputs=None, **options):
    """The baseline, as it is read back from its files."""
    saved = _run_model(model, inputs, options, [], RunConfig(save=True), _GATE).measured
    recipe = saved.recipe and codec.decode_document(codec.encode_recipe(saved.recipe), Recipe, "recipe")
    return Baseline(codec.decode_document(codec.encode_entry(saved.entry), Entry, "entry"), recipe)


def run_gate(baseline, model, inputs=None, **options):
    return _run_model(model, inputs, options, [baseline], RunConfig(), _GATE)


def check_model(baseline, model, inputs=None, **options):
    return run_gate(baseline, model, inputs, **options).result


def diff_model(baseline, model, inputs=None, **options):
    """Return how the model's work differs from the baseline's, without timing it."""
    case = Case("case", model, inputs, resolve_options(parse_options({"warmup": 3, **options})), [Path.cwd()])
    with load_model(case, SourceCache()) as loaded:
        traced = record_trace(loaded, warm_up_model(loaded), schema=baseline.entry.schema)
        return diff_work(baseline, TwinSet.from_trace(baseline.recipe.twins, baseline.entry, traced), traced)[0]


def format_details(result):
    return "\n".join(text.format_details(result))


def parse_onnx_model(source, opset=17, **weights):
    model = parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {source}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    return model


def create_onnx_mlp(width=64, rows="batch"):
    random = np.random.default_rng(0)
    weights = {name: random.standard_normal((width, width), dtype=np.float32) for name in ("w1", "w2")}
    body = "{ a = MatMul(x, w1) b = Relu(a) y = MatMul(b, w2) }"
    return parse_onnx_model(f"mlp (float[{rows}, {width}] x) => (float[{rows}, {width}] y) {body}", **weights)


def create_ratio(value, error=0.003, mean=None):
    return Ratio(typical=value, typical_error=error, mean=mean or value, mean_error=error)


def create_timing(slowdown=1.0, machine=1.0, runtime=1.0, error=0.003, mean=None, **changes):
    """A 10 ms model. `machine` slows every side, and `runtime` the model and its twin."""
    mean = mean or slowdown
    ratios = {
        side: create_ratio(100 * slowdown * runtime, error, 100 * mean * runtime) for side in ("interpreter", "numeric")
    }
    clock = create_ratio(0.01 * slowdown * machine * runtime, error, 0.01 * mean * machine * runtime)
    return StoredLatency(
        median_s=clock.typical,
        calls_per_block=3,
        clock=clock,
        ratios={"twin": create_ratio(slowdown, error, mean), **ratios},
        **changes,
    )


def create_baseline(id="test_a.py::test_a", machine="one", work=1, **changes):
    operator = Operator("aten.mm", "float32", "", "forward", "a.py:1", float(work), 8, 8, 0.01)
    recipe = Recipe(operators=[operator])
    entry = Entry(
        id=id,
        test=id,
        file=id.partition("::")[0],
        machine=machine,
        hardware=HARDWARE,
        declared={"inputs": "float32[1]"},
        fingerprint=str(work),
        latency=create_timing(),
        memory=Memory(peak=10 * MIB, weights=MIB, growth_per_call=0),
        recipe=codec.compute_digest(recipe),
        settings={},
        profile=[operator],
        versions={"torch": "2.14.1"},
        saved_at="2027-01-01T00:00:00+00:00",
    )
    return Baseline(structs.replace(entry, **changes), recipe)


def load_twin_factory(runtime, recipe, schema=2, **settings):
    config = ReplayConfig(schema=schema, settings={"torch threads": "1", **settings})
    return get_runtime(runtime).load_recipe(recipe, config)


def build_twin(runtime, recipe, schema=2):
    return load_twin_factory(runtime, recipe, schema).build_twin().target


def run_git(directory, *arguments):
    return subprocess.check_output(
        ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments], cwd=directory, text=True
    )


def commit_all(project):
    project.write(".git/info/exclude", "stdout\nstderr\nrunpytest-*\n")
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Change"]):
        run_git(project.path, *command)

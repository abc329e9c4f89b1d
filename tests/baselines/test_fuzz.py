"""Each kind of file, with some of its values replaced, is either used or refused with an error of ours."""

import copy
import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import DATA_DIRECTORY, build_twin
from hypothesis import given
from hypothesis import strategies as st

from pytest_nvbenjo import BenchError
from pytest_nvbenjo.api import iter_cases
from pytest_nvbenjo.cli import accept, compare, profile, report
from pytest_nvbenjo.cli.main import create_parser
from pytest_nvbenjo.cli.suite import read_suite
from pytest_nvbenjo.errors import TwinUnavailable
from pytest_nvbenjo.inputs import specs
from pytest_nvbenjo.inputs.schema import read_schema
from pytest_nvbenjo.options import Options
from pytest_nvbenjo.report.run import read_run

DATA = DATA_DIRECTORY / "format-1"
TWINS = {
    name: twin
    for path in sorted(DATA.glob("baselines/twins/*"))
    for name, twin in json.loads(path.read_text())["twins"].items()
}
ODD = [None, True, 0, 1, -1, 3, 2**40, 2**70, 0.0, 0.5, -2.5, 1e300, float("nan"), float("inf")]
ODD += ["", "x", "0", "-1", "nan", "../x", "\0", "\ud800", [], [0], [[]], ["x"], {}, {"x": 1}, {"tensor": 9}]
REMOVED = object()


def list_paths(value, path=()):
    """Long lists repeat themselves, so their first items stand for all."""
    keys = value if isinstance(value, dict) else range(min(len(value), 5)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(*path, key), *list_paths(value[key], (*path, key))]]


def apply_edits(document, edits):
    document = copy.deepcopy(document)
    for (*parents, key), value in edits:
        with suppress(LookupError, TypeError):  # An earlier edit took the place away.
            container = document
            for parent in parents:
                container = container[parent]
            if value is REMOVED:
                del container[key]
            else:
                container[key] = copy.deepcopy(value)
    return document


def mutate_document(document):
    edit = st.tuples(st.sampled_from(list_paths(document)), st.sampled_from([*ODD, REMOVED]))
    return st.lists(edit, min_size=1, max_size=2).map(lambda edits: apply_edits(document, edits))


def run_command(module, *arguments):
    """The exit code, where an error that is not ours is raised instead."""
    try:
        return module.run_command(
            create_parser().parse_args([module.__name__.rpartition(".")[2], *map(str, arguments)])
        )
    except BenchError:
        return 2


@pytest.mark.parametrize("runtime", ["torch", "onnx"])
@pytest.mark.parametrize("schema", [1, 2])
@given(st.data())
def test_a_recipe(runtime, schema, data):
    try:
        side = build_twin(runtime, data.draw(mutate_document(TWINS[runtime])), schema)
    except TwinUnavailable as error:
        assert str(error)
    else:
        assert len(side.run_block(0, 2).wall) == 2


@given(mutate_document(json.loads((DATA / "run.json").read_text())))
def test_a_run(run):
    with tempfile.TemporaryDirectory() as scratch:
        directory, path = Path(scratch, "baselines"), Path(scratch, "run.json")
        shutil.copytree(DATA / "baselines", directory)
        path.write_text(json.dumps(run))
        reports = [f"--{kind}={scratch}/{kind}" for kind in ("html", "csv", "markdown", "bencher", "github-benchmark")]
        assert run_command(report, path, path, *reports) in (0, 2)
        assert {run_command(compare, directory, path), run_command(compare, path, directory)} <= {0, 1, 2}
        assert run_command(accept, path, f"--baseline={directory}") in (0, 2)
        assert run_command(compare, directory, directory) == 0
        assert {each.name for each in Path(scratch).iterdir() if each.is_dir()} == {"baselines"}


@pytest.mark.parametrize(("key", "value"), [("machine", ".."), ("schema", 3)])
def test_a_run_whose_entry_no_directory_could_hold_is_refused(tmp_path, key, value):
    run = json.loads((DATA / "run.json").read_text())
    for measured in run["measured"]:
        measured["entry"][key] = value
    (tmp_path / "run.json").write_text(json.dumps(run))
    with pytest.raises(BenchError, match=f"damaged.*entry.{key}"):
        read_run(tmp_path / "run.json")


NODE = {"name": "a_kernel_time", "dur": 5, "args": {"op_name": "Conv", "provider": "CPU", "output_size": "4"}}
PROFILE = [event for ts in (0, 20, 40) for event in ({**NODE, "ts": ts + 1}, {"name": "model_run", "ts": ts, "dur": 9})]


@given(mutate_document(json.loads(json.dumps(PROFILE))))
def test_a_profile(events):
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "profile.json").write_text(json.dumps(events))
        code = run_command(profile, Path(scratch, "profile.json"), f"--output={scratch}")
        assert (code, len(list(Path(scratch).glob("*.csv")))) in ((0, 2), (2, 0))


SCHEMA = """
inputs:
  - {input_name: x, shape: "?x4xf32", data: {random: {uniform: {min: 0, max: 1}}}}
  - {input_name: y, compile_shape: 2xsi64, data: {constant: 3}}
  - {input_name: z, shape: 2xf64, data: {file: {path: z.npy}}}
"""


@given(mutate_document(yaml.safe_load(SCHEMA)))
def test_a_schema(schema):
    with tempfile.TemporaryDirectory() as scratch, suppress(BenchError):
        np.save(Path(scratch, "z.npy"), np.ones(2))
        Path(scratch, "schema.yaml").write_text(yaml.safe_dump(schema))
        described = specs.resolve_dimensions(read_schema(Path(scratch, "schema.yaml")), Options())
        assert len(specs.generate_arrays(described, "normal", 0)) == len(schema["inputs"])


SUITE = """
nvbenjo:
  measure_memory: true
  models:
    encoder:
      type_or_path: model.onnx
      shape: [{name: x, shape: [B, 8], type: float, min_max: [0, 1]}]
      batch_sizes: [1, 4]
      devices: [cpu]
      custom_batchmetrics: {fps: 1}
      runtime_options: {plain: {graph_optimization_level: ORT_DISABLE_ALL, execution_providers: [CPU]}}
"""


@given(mutate_document(yaml.safe_load(SUITE)))
def test_a_suite(suite):
    with tempfile.TemporaryDirectory() as scratch, suppress(BenchError):
        Path(scratch, "suite.yaml").write_text(yaml.safe_dump(suite))
        for name, layers in read_suite(Path(scratch, "suite.yaml")).items():
            assert all(case.id.startswith(name) for case in iter_cases(name, layers, []))

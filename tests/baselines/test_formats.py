"""Files of every released format open, whole. tests/data is never regenerated."""

import json
import shutil

import msgspec
import pytest
from helpers import DATA_DIRECTORY, build_twin

from pytest_nvbenjo.baselines.store import Store
from pytest_nvbenjo.cli.main import main
from pytest_nvbenjo.report import run

pytestmark = pytest.mark.parametrize("directory", sorted(DATA_DIRECTORY.glob("format-*")))


def contains_all(read, stored):
    """Later formats may add keys, but lose none."""
    if isinstance(stored, dict):
        return all(key in read and contains_all(read[key], value) for key, value in stored.items() if key != "schema")
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(contains_all, read, stored))
    return read == stored


def test_nothing_is_lost_in_reading(directory):
    stored = [json.loads(path.read_bytes()) for path in sorted(directory.glob("baselines/*/test*.json"))]
    assert len(stored) == 3
    assert contains_all(msgspec.to_builtins(Store(directory / "baselines").read_entries()), stored)
    assert contains_all(
        msgspec.to_builtins(run.read_run(directory / "run.json")), json.loads((directory / "run.json").read_bytes())
    )


def test_the_twins_still_run(directory):
    store = Store(directory / "baselines")
    twins = [
        (name, data, entry.schema)
        for entry in store.read_entries()
        for name, data in store.read_recipe(entry).twins.items()
    ]
    assert {name for name, _, _ in twins} == {"torch", "onnx"}
    assert all(build_twin(*twin).run_block(0, 1).wall for twin in twins)


def test_the_run_is_compared_reported_and_accepted(directory, tmp_path):
    baselines, path = shutil.copytree(directory / "baselines", tmp_path / "baselines"), str(directory / "run.json")
    assert main(["compare", str(baselines), path]) == 1
    assert main(["report", path, f"--html={tmp_path / 'run.html'}"]) == 0
    assert main(["accept", path, f"--baseline={baselines}"]) == 0
    assert main(["compare", str(baselines), path]) == 0

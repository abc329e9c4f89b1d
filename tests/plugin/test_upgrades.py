"""`--bench-against-versions`, with uv and a local directory of wheels in place of an index."""

import json
import re
import shlex
import socket
import zipfile

import onnx
import pytest
from helpers import create_onnx_mlp

from pytest_nvbenjo import BenchError
from pytest_nvbenjo.processes.environments import get_overlay

# The installed release under another version number.
EARLIER_RELEASE = """
import importlib, pathlib, sys
directory = str(pathlib.Path(__file__).parent)
sys.path[:] = [each for each in sys.path if each != directory]
del sys.modules["onnxruntime"]
importlib.import_module("onnxruntime").__version__ = "1.0.0"
"""


@pytest.fixture
def wheels(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "onnxruntime-1.0.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("onnxruntime.py", EARLIER_RELEASE)
        for name, content in {
            "METADATA": "Metadata-Version: 2.1\nName: onnxruntime\nVersion: 1.0.0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            wheel.writestr(f"onnxruntime-1.0.0.dist-info/{name}", content)
    (tmp_path / "uv.toml").write_text(f"no-index = true\nfind-links = [{json.dumps(str(tmp_path))}]")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "uv.toml"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path


def test_an_upgrade_is_inconclusive_until_it_is_measured(project, wheels):
    onnx.save(create_onnx_mlp(), project.path / "model.onnx")
    project.write_tests("def test_one(model_bench): model_bench('model.onnx', threads=1)")
    project.run("--bench-save")
    entry = json.loads((path := project.list_entries()["test_one"]).read_text())
    path.write_text(json.dumps(entry | {"versions": entry["versions"] | {"onnxruntime": "1.0.0"}}))
    output = project.run().stdout.str()
    assert "1 inconclusive" in output
    command = shlex.split(re.search("To measure the upgrade: pytest (.*)", output)[1])
    project.run(*command, "--bench-json=run.json").assert_outcomes(passed=1)
    result = project.read_results()["test_one"]
    assert (result["comparison"]["method"], result["notes"]) == ("revision", ["timed against onnxruntime 1.0.0"])
    next(wheels.glob("*.whl")).unlink()
    assert (get_overlay({"onnxruntime": "1.0.0"}) / "onnxruntime.py").exists()


def test_an_unreachable_index_is_named(wheels, monkeypatch):
    (wheels / "uv.toml").write_text("")
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{server.getsockname()[1]}/simple")
    with pytest.raises(BenchError, match=r"cannot install onnxruntime==1\.1\.0: no package index can be reached"):
        get_overlay({"onnxruntime": "1.1.0"})


def test_a_baselines_version_is_never_a_requirement(wheels):
    with pytest.raises(BenchError, match="expected a release"):
        get_overlay({"onnxruntime": "1.0\nother-package"})

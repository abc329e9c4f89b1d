"""Input past a stated limit is refused, in a process that could not have held it."""

import json
import subprocess
import sys

import onnx
import pytest
from google.protobuf import json_format
from helpers import build_twin, create_onnx_mlp, parse_onnx_model

from pytest_nvbenjo.errors import TwinUnavailable
from pytest_nvbenjo.system import machine

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")

CAPPED = """
import sys
from pytest_nvbenjo.cli import compare, profile, run
from pytest_nvbenjo.cli.main import main
from pytest_nvbenjo.system import heap
with heap.limit_allocations(300 << 20):
    sys.exit(main(sys.argv[1:]))
"""
LISTS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
SUITE, SCHEMA = ("run", "file.yaml"), ("run", "model.onnx", "--input-schema=file.yaml")
REFUSED = {
    "a long suite": (SUITE, 1 << 30, "larger than the limit of 1 MiB"),
    "a long schema": (SCHEMA, 1 << 30, "larger than the limit of 1 MiB"),
    "a long run": (("report", "file.json"), 1 << 30, "larger than the limit of 512 MiB"),
    "a long profile": (("profile", "file.json"), 3 << 30, "larger than the limit of 2048 MiB"),
    "aliases of lists": (SCHEMA, LISTS, "more than 100000 values"),
    "aliases that merge": (SUITE, MERGES, "more than"),
    "an alias of itself": (SUITE, "a: &a [*a]", "nested more than 64 deep"),
    "a deep schema": (SCHEMA, "[" * 500_000, "nested more than 64 deep"),
    "a deep run": (("report", "file.json"), "[" * 500_000, "is damaged"),
    "a deep profile": (("profile", "file.json"), '[{"a":' + "[" * 500_000, "not a whole ONNX Runtime profile"),
    "a large shape": (("run", "model.onnx", "--batch-size=999999999999"), "", "of memory is free"),
    "a long quantity": (("run", "model.onnx", f"--max-latency={'1' * 100_000} a b"), "", "expected a quantity"),
}


def run_with_memory_limit(directory, *arguments):
    return subprocess.run([sys.executable, "-c", CAPPED, *arguments], cwd=directory, capture_output=True, timeout=60)


@pytest.mark.parametrize(("arguments", "content", "message"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_needs_little_memory(tmp_path, arguments, content, message):
    onnx.save(create_onnx_mlp(), tmp_path / "model.onnx")
    for name in ("file.yaml", "file.json"):
        with open(tmp_path / name, "w") as file:
            file.truncate(content) if isinstance(content, int) else file.write(content)
    done = run_with_memory_limit(tmp_path, *arguments, *["--threads=1"] * (arguments[0] == "run"))
    assert (done.returncode, message in done.stderr.decode(), b"Traceback" in done.stderr) == (2, True, False)


def test_a_profile_with_new_nodes_in_every_run_grows_with_its_length(tmp_path):
    events = [
        {"name": name, "ts": 9 * n, "dur": 5} for n in range(20_000) for name in ("model_run", f"{n}_kernel_time")
    ]
    (tmp_path / "profile.json").write_text(json.dumps(events))
    assert run_with_memory_limit(tmp_path, "profile", "profile.json").returncode == 0


@pytest.fixture
def small_machine(monkeypatch):
    monkeypatch.setattr(machine, "get_available_memory", lambda: 300 << 20)


def test_what_a_torch_twin_computes_is_capped(small_machine):
    def create_recipe(elements):
        calls = [["aten.ones.default", [[elements]], {}]]
        tables = {"layouts": [], "operands": [], "calls": calls, "steps": [[0, []]], "examples": [[0]]}
        return {"settings": {"threads": 1}, **tables}

    with pytest.raises(TwinUnavailable, match="allocate"):
        build_twin("torch", create_recipe(500 << 20), 1)
    assert build_twin("torch", create_recipe(10 << 20), 1).steps
    assert len(bytes(400 << 20))  # The cap is gone.


def test_what_an_onnx_twin_computes_is_capped(small_machine):
    def create_recipe(elements):
        model = parse_onnx_model(
            "large () => (float y) { a = ConstantOfShape(size) y = ReduceSum(a) }", size=[elements]
        )
        settings = {"threads": 1, "inter_op_threads": 0, "level": 0, "provider_options": {}}
        session = {"model": json_format.MessageToDict(model), "provider": "CPUExecutionProvider", **settings}
        return {"sessions": [session], "examples": [[[0, {}, None, False]]]}

    with pytest.raises(TwinUnavailable, match="alloc"):
        build_twin("onnx", create_recipe(500 << 20))
    assert build_twin("onnx", create_recipe(10 << 20)).steps

import csv
import json

import onnx
import pytest
from helpers import create_onnx_mlp

from pytest_nvbenjo.cli.main import main


def read_table(directory, kind):
    (path,) = directory.glob(f"*.{kind}.csv")
    with path.open() as file:
        return {row["name"]: row for row in csv.DictReader(file)}


def test_an_onnx_model_and_then_its_own_trace(tmp_path):
    onnx.save(create_onnx_mlp(256, rows=64), tmp_path / "model.onnx")
    assert (
        main(
            [
                "profile",
                str(tmp_path / "model.onnx"),
                "--graph-optimization-level=disable",
                f"--output={tmp_path / 'live'}",
            ]
        )
        == 0
    )
    operators = read_table(tmp_path / "live", "operators")
    assert {name: (row["calls"], row["provider"]) for name, row in operators.items()} == {
        "MatMul": ("2.0", "CPU"),
        "Relu": ("1.0", "CPU"),
    }
    (trace,) = (tmp_path / "live").glob("*trace.json")
    assert main(["profile", str(trace), f"--output={tmp_path / 'read'}"]) == 0
    assert read_table(tmp_path / "read", "operators") == operators


def test_an_old_profile_with_fences_and_one_cut_short(tmp_path, capsys):
    events = []
    for start, duration in ((0, 900), (1000, 10), (2000, 30)):
        node = {
            "cat": "Node",
            "ts": start + 1,
            "args": {"op_name": "Conv", "provider": "CPUExecutionProvider", "output_size": "4"},
        }
        events += [
            {**node, "name": "conv_fence_before", "dur": 5},
            {**node, "name": "conv_kernel_time", "dur": duration},
        ]
        events.append({"cat": "Session", "name": "model_run", "ts": start, "dur": 950, "args": {}})
    (path := tmp_path / "profile.json").write_text(json.dumps(events))
    assert main(["profile", str(path), f"--output={tmp_path}"]) == 0
    row = read_table(tmp_path, "nodes")["conv"]
    assert [float(row[name]) for name in ("mean_s", "deviation_s", "share")] == pytest.approx(
        [20e-6, 200**0.5 * 1e-6, 1]
    )
    path.write_text(json.dumps(events)[:-40])
    assert main(["profile", str(path)]) == 2
    assert "not a whole ONNX Runtime profile" in capsys.readouterr().err


def test_a_torch_model_from_pytest(project):
    project.write_tests("""
        import torch
        def test_one(model_bench):
            layers = torch.nn.Linear(8, 8), torch.nn.ReLU(), torch.nn.Linear(8, 8)
            model_bench(torch.nn.Sequential(*layers), shape=(2, 8), profiler_kwargs={"record_shapes": True})
    """)
    project.run("--bench-profile=profiles").assert_outcomes(passed=1)
    directory = project.path / "profiles"
    assert {name: row["calls"] for name, row in read_table(directory, "operators").items()} == {
        "aten::linear": "2.0",
        "aten::relu": "1.0",
    }
    assert set(read_table(directory, "nodes")) == {"0", "1", "2"}
    assert "Input Dims" in next(directory.glob("*trace.json")).read_text()
    assert "aten::linear" in next(directory.glob("*.html")).read_text()

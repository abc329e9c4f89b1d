import csv
import getpass
import json
import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from helpers import create_onnx_mlp

from pytest_nvbenjo.baselines.store import Store
from pytest_nvbenjo.cli.main import main

QUICK = ["--max-time=0.2s"]
SUITE = """\
defaults: [base, _self_]
output_dir: ./output
nvbenjo:
  measure_memory: false
  models:
    first: &first
      type_or_path: onnx:model.onnx
      kwargs: {}
      shape: [{name: x, shape: [B, 64], type: float, min_max: [0, 1]}]
      num_warmup_batches: 1
      num_batches: 4
      batch_sizes: [1, 2]
      devices: [cpu]
      custom_batchmetrics: {fps: 1.0}
      runtime_options:
        basic:
          execution_providers: [[CPUExecutionProvider, {}]]
          graph_optimization_level: ORT_ENABLE_BASIC
          intra_op_num_threads: 2
          enable_profiling: false
    broken: {<<: *first, type_or_path: absent.onnx}
    vision:
      type_or_path: torchvision:squeezenet1_1
      shape: [B, 3, 64, 64]
      num_batches: 2
      runtime_options:
        FP32: {precision: FP32, compile: false}
"""


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(create_onnx_mlp(), "model.onnx")
    return tmp_path


def test_run_with_no_other_argument(capsys):
    assert main(["run", "model.onnx"]) == 0
    printed = capsys.readouterr().out
    assert all(
        words in printed
        for words in ("inputs: x=float32[1, 64]", "outputs: [float32[1, 64]]", "median", "per second", "32.0 KiB")
    )


def test_options_as_flags_and_a_run_file_without_names(directory):
    assert (
        main(
            [
                "run",
                "model.onnx",
                "--shape=Bx64",
                "--batch-sizes=2,3",
                "--metrics",
                "fps=2",
                "--iterations=3",
                "--json=run.json",
            ]
        )
        == 0
    )
    run = json.loads((directory / "run.json").read_text())
    assert [(each["id"], each["latency"]["calls"], list(each["metrics"])) for each in run["results"]] == [
        ("model.onnx[b2]", 3, ["fps"]),
        ("model.onnx[b3]", 3, ["fps"]),
    ]
    assert {"os", "cpu", "cpu_quota", "memory_bytes", "gpus", "versions"} <= set(run["machine"])
    assert not {socket.gethostname(), getpass.getuser()} & set(map(str, run["machine"].values()))


def test_exit_codes_tell_a_regression_from_a_mistake(capsys):
    gate = ["run", "model.onnx", "--baseline=baselines", "--latency-tolerance=1000%", *QUICK]
    assert main([*gate, "--save"]) == 0
    assert main(gate) == 0
    assert main(["run", "model.onnx", "--max-memory=1B", *QUICK]) == 1
    assert main(["run", "absent.onnx"]) == 2
    assert main(["run", "model.onnx", "--threads=many"]) == 2
    assert "Traceback" not in capsys.readouterr().err


def test_an_nvbenjo_suite_keeps_what_finished(directory, capsys):
    (directory / "suite.yaml").write_text(SUITE)
    assert main(["run", "suite.yaml", "--csv=run.csv"]) == 2
    assert "error: broken[cpu-b1-basic]: absent.onnx not found" in capsys.readouterr().err
    with open("run.csv") as file:
        rows = list(csv.DictReader(file))
        assert [row["id"] for row in rows if row["verdict"] == "error"] == [
            "broken[cpu-b1-basic]",
            "broken[cpu-b2-basic]",
        ]
        assert [row["id"] for row in rows if row["verdict"] != "error"] == [
            "first[cpu-b1-basic]",
            "first[cpu-b2-basic]",
            "vision[FP32]",
        ]


def test_a_suite_that_expands_without_end_is_refused(directory, capsys):
    (directory / "suite.yaml").write_text("nvbenjo: &loop {models: {a: {shape: [*loop, *loop]}}}")
    assert main(["run", "suite.yaml"]) == 2
    assert "nested more than 64 deep" in capsys.readouterr().err


def test_compare_runs_and_directories_without_a_runtime(directory):
    for name, level in (("old", "disable"), ("new", "all")):
        model = create_onnx_mlp()
        if name == "new":
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(model.graph.initializer[0]), level)
            )
        onnx.save(model, "model.onnx")
        assert main(["run", "model.onnx", "--save", f"--baseline={name}", f"--json={name}.json", *QUICK]) == 0

    def run_without_runtimes(*arguments):
        script = (
            "import sys; sys.modules.update(torch=None, onnxruntime=None, onnx=None); from pytest_nvbenjo.cli.main "
            "import main; sys.exit(main())"
        )
        return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)

    same, worse = (
        run_without_runtimes("compare", "old.json", "old"),
        run_without_runtimes("compare", "old", "new.json", "--html=report.html"),
    )
    assert (same.returncode, worse.returncode) == (0, 1)
    assert "weights regressed" in worse.stdout
    assert "share no twin" in worse.stdout
    assert run_without_runtimes("report", "old.json", "new.json", "--html=history.html").returncode == 0
    assert run_without_runtimes("accept", "new.json").returncode == 0


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from pytest_nvbenjo.cli.main import create_parser; create_parser().format_help(); "
        "sys.exit('numpy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_name_that_the_terminal_cannot_show_is_saved(directory):
    command = [Path(sys.executable).with_name("nvbenjo-bench"), "run", "model.onnx", "--name=größe", "--max-time=0.1"]
    output = subprocess.check_output([*command, "--save"], env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert rb"gr\xf6\xdfe" in output
    assert len(list(directory.glob("bench_baselines/*/gre-*.json"))) == 1


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    assert "one thread: calls vary by" in capsys.readouterr().out


def test_the_command_applies_pytests_policy(directory, monkeypatch, capsys):
    gate = ["--baseline=baselines", "--latency-tolerance=1000%", "--threads=1", *QUICK]
    assert main(["run", "model.onnx", *gate]) == 2
    assert "no such directory" in capsys.readouterr().err
    assert main(["run", str(directory / "model.onnx"), *gate, "--save"]) == 0
    assert not any(str(directory) in path.read_text() for path in directory.glob("baselines/*/*.json"))
    assert main(["run", "model.onnx", "--name=other", *gate]) == 0
    assert main(["run", "model.onnx", "--name=other", "--strict", *gate]) == 1
    monkeypatch.setenv("CI", "true")
    assert main(["run", "model.onnx", "--name=other", *gate]) == 1
    for spelling in ("model.onnx", "./model.onnx", f"onnx:../{directory.name}/model.onnx"):
        assert main(["run", spelling, *gate]) == 0


def test_accept_keeps_a_newer_entry(directory, capsys):
    assert main(["run", "model.onnx", "--save", "--json=run.json", *QUICK]) == 0
    (path,) = directory.glob("bench_baselines/*/model*.json")
    path.write_text(newer := json.dumps(json.loads(path.read_text()) | {"saved_at": "2999-01-01T00:00:00+00:00"}))
    assert main(["accept", "run.json"]) == 2
    assert ("is newer" in capsys.readouterr().err, path.read_text()) == (True, newer)
    assert main(["accept", "run.json", "--force"]) == 0
    assert "2999" not in json.loads(path.read_text())["saved_at"]


def test_a_suite_takes_all_of_nvbenjos_values(directory):
    options = "intra_op_num_threads: 0, inter_op_num_threads: 0, graph_optimization_level: ORT_ENABLE_LAYOUT"
    torch_model = "type_or_path: 'torchvision:squeezenet1_1', shape: [B, 3, 32, 32]"
    (directory / "suite.yaml").write_text(
        f"""nvbenjo:
          measure_memory: false
          num_batches: 2
          models:
            onnx: {{type_or_path: model.onnx, runtime_options: {{a: {{{options}}}}}}}
            torch: {{{torch_model}, runtime_options: {{a: {{precision: LONG, compile: none}}}}}}"""
    )
    assert main(["run", "suite.yaml"]) == 0


def test_the_suggested_command_saves(capsys):
    gate = ["run", "model.onnx", "--baseline=my baselines", "--latency-tolerance=1000%", *QUICK]
    assert main([*gate, "--save"]) == 0
    onnx.save(create_onnx_mlp(rows=2), "model.onnx")
    assert main([*gate, "--strict"]) == 1
    command = shlex.split(capsys.readouterr().out.splitlines()[-1].removeprefix("to record it: nvbenjo-bench"))
    assert (main([*command, "--reason=two rows"]), main([*gate, "--strict"])) == (0, 0)
    assert Store(Path("my baselines")).read_entries()[0].reason == "two rows"

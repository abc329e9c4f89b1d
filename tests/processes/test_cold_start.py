"""Import, load and first call, in fresh interpreters."""

import json

import numpy as np
import onnx
import pytest
from helpers import commit_all, create_baseline, create_onnx_mlp, parse_onnx_model
from msgspec import structs

from pytest_nvbenjo.analysis.cold_start import hash_text, judge_cold_start
from pytest_nvbenjo.baselines.entry import ImportGroup, StartLine, StartProfile
from pytest_nvbenjo.cli.main import main
from pytest_nvbenjo.options import Options
from pytest_nvbenjo.processes.cold_start import run_cold_start
from pytest_nvbenjo.runner.case import Case, RunConfig

SERVICE = """
import os, time
import decimal
{extra_import}

def create_model():
    weights = bytearray(b"x") * ({mebibytes} << 20)
    return lambda text: time.sleep({first_call}) or len(weights)
"""


def write_service(project, extra_import="", mebibytes=1, first_call=0.01):
    project.write(
        "src/service/app.py", SERVICE.format(extra_import=extra_import, mebibytes=mebibytes, first_call=first_call)
    )


@pytest.fixture
def service(project):
    project.write("pytest.ini", "[pytest]\npythonpath = src\nbench_latency_tolerance = 400%\nbench_iterations = 2\n")
    project.write("src/service/__init__.py", "")
    project.write(
        "tests/test_start.py",
        'def test_start(model_bench): model_bench.measure_cold_start("service.app:create_model", "a")',
    )
    write_service(project)
    return project


def test_a_heavy_import_a_slow_first_call_and_more_memory_fail(service):
    service.run("--bench-save", "-n1").stdout.fnmatch_lines(
        ["*import *, load *, first call *; * modules*peak resident*"]
    )
    assert service.run(CI="true").ret == 0
    write_service(service, "import pandas")
    service.run().stdout.fnmatch_lines(
        ["cold start regressed*", "what changed:", "  +* import of pandas: * modules, * MiB  (src/service/app.py:4)"]
    )
    write_service(service, mebibytes=100, first_call=1)
    service.run().stdout.fnmatch_lines(
        [
            "cold start regressed*",
            "peak resident memory regressed*",
            "  +* the first call: * line  (src/service/app.py:8)",
        ]
    )


def test_a_revision_starts_its_own_code(service):
    commit_all(service)
    write_service(service, first_call=1)
    service.run("--bench-against=HEAD").stdout.fnmatch_lines(
        ["cold start regressed*", "  +* the first call: * line  (src/service/app.py:8)"]
    )


def test_bad_targets_are_named(project):
    project.write_tests("""
        def test_object(model_bench): model_bench.measure_cold_start(model)
        def test_missing(model_bench): model_bench.measure_cold_start("no_such_module")
        def test_option(model_bench): model_bench.measure_cold_start("json", max_p99="1s")
        def test_budget(model_bench): model_bench.measure_cold_start("decimal", max_latency="1us", iterations=1)
    """)
    project.run().stdout.fnmatch_lines(
        [
            "target: expected a source*got a function",
            "*No module named 'no_such_module'",
            "max_p99=1.0 does not apply*",
            "over budget: cold start*",
        ]
    )


def test_the_command_gates_a_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(create_onnx_mlp(), "model.onnx")
    start = ["run", "model.onnx", "--cold-start", "--iterations=1", "--latency-tolerance=900%"]
    assert main([*start, "--save"]) == 0
    assert main([*start, "--baseline=bench_baselines", "--json=run.json", "--strict"]) == 0
    (result,) = json.loads((tmp_path / "run.json").read_text())["results"]
    assert min(result["cold_start"][name] for name in ("import_s", "load_s", "first_call_s")) > 0
    assert main(["compare", "bench_baselines", "run.json", "--latency-tolerance=900%"]) == 0


def create_entry(imports, speed=1.0, other_seconds=0.1, cpu="Some CPU", lines=None, helper_wait=0):
    groups = [
        ImportGroup(
            name=name,
            source="a.py:1",
            is_direct=True,
            digests=" ".join(map(hash_text, (name, *children))),
            byte_count=1,
            seconds=seconds * speed,
        )
        for name, seconds, *children in imports
    ]
    profile = StartProfile(
        phases={"import": 1.0},
        imports=groups,
        other_seconds=other_seconds * speed,
        idle_seconds=0,
        helper_wait=0,
        calibration=speed,
        memory_calibration=speed,
        imported_bytes=None,
        peak_bytes=None,
        lines=lines
        and [
            StartLine(
                digest=name,
                source=f"{name}.py:1",
                phase="load",
                min_seconds=seconds * speed,
                max_seconds=seconds * speed,
                helper_wait=helper_wait * speed,
            )
            for name, seconds in lines.items()
        ],
    )
    entry = create_baseline(cold_start=profile).entry
    return structs.replace(entry, hardware=structs.replace(entry.hardware, cpu=cpu))


@pytest.mark.parametrize(
    ("imports", "other_seconds", "verdict"),
    [
        ([("torch", 1.0, "numpy"), ("scipy", 0.1)], 0.1, "regressed"),
        ([("torch", 1.9, "numpy", "triton")], 0.13, "unchanged"),
        ([("numpy", 0.2), ("torch", 0.8)], 0.1, "unchanged"),
        ([("torch", 1.0, "numpy")], 0.5, "regressed"),
    ],
    ids=["a new import", "another build of a library", "another order", "a slower load"],
)
def test_a_baseline_from_another_machine(imports, other_seconds, verdict):
    old, new = create_entry([("torch", 1.0, "numpy")]), create_entry(imports, 2.5, other_seconds, "Other CPU")
    judgement, _ = judge_cold_start(old, new, Options())
    assert [finding.verdict for finding in judgement.findings] == [verdict] * (verdict != "unchanged")


def test_finding_the_bounds_of_index_inputs_is_no_part_of_the_load(tmp_path):
    source = "g (int64[4] ids) => (float[4, 8] y) { y = Gather(table, ids) }"
    onnx.save(parse_onnx_model(source, table=np.ones((3, 8), "f")), tmp_path / "model.onnx")
    (tmp_path / "slow_parser.py").write_text(
        "import onnx, onnxruntime, time\n"
        "load = onnx.load\n"
        "onnx.load = lambda *args, **kwargs: time.sleep(3) or load(*args, **kwargs)\n"
        f"def create_model(): return onnxruntime.InferenceSession({str(tmp_path / 'model.onnx')!r})\n"
    )
    case = Case("start", "slow_parser:create_model", None, Options(iterations=1), [tmp_path], is_cold_start=True)
    assert run_cold_start(case, [], RunConfig()).result.cold_start.load_time < 3


@pytest.mark.parametrize(
    ("lines", "helper_wait", "cpu", "source"),
    [
        ({"load": 0.7, "call": 0.3, "checksum": 0.25}, 0, "Some CPU", "checksum.py:1"),
        ({"load": 0.7, "call": 0.3, "checksum": 0.25}, 0, "Other CPU", "checksum.py:1"),
        ({"load": 0.7, "call": 0.3, "checksum": 0.25}, 0.3, "Some CPU", None),
        ({"renamed load": 0.85, "call": 0.3}, 0, "Some CPU", None),
        ({"load": 0.7, "warm-up": 0.32, "call": 0.02}, 0, "Some CPU", None),
        ({"load": 0.4, "moved": 0.3, "call": 0.3}, 0, "Some CPU", None),
    ],
    ids=["a new step", "on another machine", "threads wait for cores", "a rename", "an earlier first call", "a move"],
)
def test_a_new_step_of_the_load_fails_below_the_noise_of_the_whole(lines, helper_wait, cpu, source):
    old = create_entry([], other_seconds=1.0, lines={"load": 0.7, "call": 0.3})
    new = create_entry([], 2, sum(lines.values()), cpu, lines, helper_wait)
    judgement, changes = judge_cold_start(old, new, Options())
    assert [finding.verdict for finding in judgement.findings] == ["regressed"] * bool(source)
    assert not source or (source in changes[0] and judgement.comparison.latency_change == pytest.approx(0.25))

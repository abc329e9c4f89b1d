"""Measures the gate against a stored baseline, in real pytest runs with CI set. An interrupted run resumes.

python -m benchmarks.gate held-out | tuning
"""

import argparse
import itertools
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from msgspec import structs

from pytest_nvbenjo.baselines.store import Store

from .calibrate import load_calibration
from .edits import HARMLESS_EDITS, REAL_EDITS
from .gate_tables import render_tables
from .neighbours import run_background_load
from .workloads import ADDED_OPERATORS, BY_NAME, HELD_OUT, TUNING

HERE = Path(__file__).parent.resolve()
WORKLOADS = {"held-out": HELD_OUT, "tuning": TUNING}
# In the MLPs of 0.1 ms, the smallest operator is more than 2% of a call.
ADDED_TO = {
    "held-out": ["train-adam", "shufflenet", "minilm", "onnx-minilm", "onnx-mnasnet"],
    "tuning": ["train-sgd", "resnet18", "onnx-mobilenet-v2"],
}
SAME_OPERATORS = {
    "held-out": [
        *itertools.product(["shufflenet", "minilm"], ["add_sleep", "add_stalls"]),
        ("mnasnet-fused", "disable_onednn"),
        ("distilbert", "limit_threads"),  # It is last, since it changes the process.
    ],
    "tuning": [("resnet18", "add_sleep"), ("small-bert", "add_stalls")],
}
# Below AVX2, oneDNN has only reference kernels, which are a hundred times slower.
CAPPED_ENVIRONMENT = {
    "ATEN_CPU_CAPABILITY": "default",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
}
BASELINES = ("own", "capped", "other-platform")
THREADS = (1, None)
PRELOADED_MODULES = [
    *("__main__", "torchvision", "torch._inductor.compile_fx"),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("auto", "bert", "distilbert", "gpt2")),
]
CLEAN_SUITE_COUNTS = {"held-out": 17, "tuning": 2}
"""For each of the twelve conditions."""


@dataclass(frozen=True)
class Job:
    kind: str
    baseline: str
    threads: int | None
    load: str
    index: int = 0
    tests: dict = field(default_factory=dict)
    has_peer: bool = False

    @property
    def name(self):
        return f"{self.kind}-{self.baseline}-{self.threads}-{self.load}-{self.index}"


def describe_test(workload, edit=None, tolerance=0.05, amount=0, **truth):
    return {"workload": workload, "edit": edit, "tolerance": f"{tolerance:.0%}", "amount": amount, "true": 0.0, **truth}


def list_jobs(setting, models):
    workloads = WORKLOADS[setting]
    plain = {workload.name: describe_test(workload.name) for workload in workloads}
    for threads in THREADS:
        yield Job("save", "own", threads, "idle", tests=plain, has_peer=True)
        yield Job("save", "capped", threads, "idle", tests=plain)
        yield Job("save", "overloaded", threads, "overloaded", tests=plain)

    conditions = list(itertools.product(THREADS, BASELINES, (False, True)))
    loads = itertools.cycle(["memory", "bursty"])
    for index, (threads, baseline, is_loaded) in enumerate(conditions):
        tests = {}
        for position, (name, function) in enumerate(REAL_EDITS[setting]):
            if (position + index + index // 2) % 2:  # Each edit runs under half of the conditions.
                continue
            tolerance = (0.03, 0.05)[(position // 2 + index // 2) % 2]
            size = load_calibration(models, name, function.__name__, 2 * tolerance, threads)
            tests[f"{name}+{function.__name__}"] = describe_test(name, function.__name__, tolerance, **size)
        for name in ADDED_TO[setting]:
            size = load_calibration(models, name, ADDED_OPERATORS, 0.02, threads)
            tests[f"{name}+{ADDED_OPERATORS}"] = describe_test(name, ADDED_OPERATORS, 0.01, **size)
        yield Job("edits", baseline, threads, next(loads) if is_loaded else "idle", 0, tests, baseline == "own")

    for threads, load in itertools.product(THREADS, ["idle", "memory"]):
        tests = [(name, edit) for name, edit in SAME_OPERATORS[setting] if not (threads and edit == "limit_threads")]
        yield Job("same-operators", "own", threads, load, 0, {f"{a}+{b}": describe_test(a, b) for a, b in tests})

    # A suite has two tests of one family, so that it imports one set of libraries.
    candidates = [(name, None) for name in plain] + [(name, each.__name__) for name, each in HARMLESS_EDITS[setting]]
    families = {}
    for name, edit in candidates:
        families.setdefault(BY_NAME[name].suite, []).append((name, edit))
    cycles = {family: itertools.cycle(members) for family, members in families.items()}
    pattern = ["onnx", "vision", "language", "small", "onnx", "vision"] * 4 + ["compiled"]
    order = itertools.cycle([family for family in pattern if family in families])
    tolerances = itertools.cycle([0.01, 0.03, 0.05, 0.03, 0.05])
    for index in range(CLEAN_SUITE_COUNTS[setting]):
        for threads, baseline, is_loaded in conditions:
            tests = {}
            for name, edit in itertools.islice(cycles[next(order)], 2):
                # A harmless edit may cost a little, so it is not held to 1%.
                size = load_calibration(models, name, edit, 0, threads) if edit else {}
                tolerance = max(next(tolerances), 0.03 * bool(edit))
                tests[f"{name}+{edit}"] = describe_test(name, edit, tolerance, **size)
            chosen = "overloaded" if baseline == "own" and index % 3 == 2 else baseline
            yield Job("clean", chosen, threads, next(loads) if is_loaded else "idle", index, tests, chosen == "own")
        next(loads)


def claim_other_machine(baseline, is_other_platform):
    changes = (
        {"os": "Darwin", "arch": "arm64", "cpu": "Apple M3", "cores": 8} if is_other_platform else {"cpu": "Capped"}
    )
    hardware = structs.replace(baseline.entry.hardware, **changes)
    return structs.replace(
        baseline, entry=structs.replace(baseline.entry, hardware=hardware, machine=hardware.get_key())
    )


def copy_baselines(job, source, target):
    """Give each test of the job its workload's baseline."""
    shutil.rmtree(target, ignore_errors=True)
    copies = []
    for name, test in job.tests.items():
        (baseline,) = Store(source).find_baselines(f"test_suite.py::test_nvbenjo[{test['workload']}]")
        test_id = f"test_suite.py::test_nvbenjo[{name}]"
        entry = structs.replace(baseline.entry, id=test_id, test=test_id)
        baseline = structs.replace(baseline, entry=entry)
        copies.append(claim_other_machine(baseline, True) if job.baseline == "other-platform" else baseline)
    Store(target).save_baselines(copies)


def _run_forked(arguments, project, environment):
    import pytest

    os.chdir(project)
    os.environ.update(environment)
    with open("log", "w") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    sys.exit(int(pytest.main(arguments)))


def run_pytest(arguments, project, environment, is_forked):
    """Imports take most of a short suite's time, so those suites start from a process that has made them."""
    if is_forked:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED_MODULES)
        (process := context.Process(target=_run_forked, args=(arguments, project, environment))).start()
        process.join()
        return process.exitcode
    with open(project / "log", "w") as log:
        return subprocess.call(
            [sys.executable, "-m", "pytest", *arguments], cwd=project, env=environment, stdout=log, stderr=log
        )


def run_job(job, directory):
    project, output = directory / "project", directory / "records.jsonl"
    project.mkdir(parents=True, exist_ok=True)
    shutil.copy(HERE / "gate_suite.py", project / "test_suite.py")
    (project / "pytest.ini").write_text("[pytest]\n")
    output.unlink(missing_ok=True)
    for test in job.tests.values():
        if (workload := BY_NAME[test["workload"]]).runtime == "onnx":
            workload.create_model(directory / "models", test["edit"], test["amount"])
    settings = asdict(job) | {"models": str(directory / "models"), "output": str(output)}
    environment = os.environ | {"BENCH_JOB": json.dumps(settings), "PYTHONPATH": str(HERE.parent), "CI": "true"}
    baselines = directory / "baselines" / f"{job.baseline.replace('other-platform', 'capped')}-{job.threads}"
    command = ["-q", "-p", "no:cacheprovider"]
    if job.kind == "save":
        command += ["--bench-save", f"--bench-baseline={baselines}"]
    else:
        copy_baselines(job, baselines, project / "bench_baselines")
    if job.kind == "save" and job.baseline == "capped":
        # Inductor's cache ignores the instruction set.
        environment |= CAPPED_ENVIRONMENT | {"TORCHINDUCTOR_CACHE_DIR": str(directory / "inductor")}
        command.append("--bench-machine=capped")
    with run_background_load(job.load):
        is_forked = job.kind == "clean" and any(
            BY_NAME[each["workload"]].runtime == "torch" for each in job.tests.values()
        )
        exit_code = run_pytest(command, project, environment, is_forked)
    records = list(map(json.loads, output.read_text().splitlines())) if output.exists() else []
    if {record["name"] for record in records if record["tool"] == "nvbenjo"} != job.tests.keys():
        raise SystemExit(f"{job.name} did not run:\n{(project / 'log').read_text()}")
    return asdict(job) | {"exit_code": exit_code, "records": records}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setting", choices=WORKLOADS)
    parser.add_argument("--tables", action="store_true", help="only print the tables of the runs so far")
    arguments = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    directory = HERE / "runs" / arguments.setting
    for job in () if arguments.tables else list(list_jobs(arguments.setting, directory / "models")):
        if not (path := directory / "jobs" / f"{job.name}.json").exists():
            start, result = time.monotonic(), run_job(job, directory)
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(result))
            print(f"{job.name}: exit code {result['exit_code']}, {time.monotonic() - start:.0f} s", flush=True)
    print(render_tables([json.loads(path.read_text()) for path in sorted(directory.glob("jobs/*.json"))]))


if __name__ == "__main__":
    main()

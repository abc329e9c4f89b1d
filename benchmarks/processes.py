"""Measures the gate where it uses child processes: against a git revision, and under load.

python -m benchmarks.processes revision | load
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
from tabulate import tabulate

from . import asv_peer
from .calibrate import load_calibration
from .gate_tables import format_rate
from .neighbours import CONDITIONS, run_background_load
from .workloads import ADDED_OPERATORS

HERE = Path(__file__).parent.resolve()
DRIVES = ("single_stream", "multi_stream", "server", "offline", "instances")
# The workloads of scenarios and instances, each with about a quarter of the queries per second that it can answer.
REVISION_SUITES = {
    "onnx": ["onnx-mlp", "onnx-mnasnet", "python-beam-search"],
    "torch": ["mlp", "train-adam", "shufflenet"],
}
TARGET_QPS = {"onnx-mlp": 2000, "onnx-mnasnet": 20, "mlp": 2000}


@dataclass(frozen=True)
class Job:
    kind: str
    suite: str
    load: str = "idle"
    slowdown: float = 0.0
    repeat: int = 0
    drive: str = ""

    @property
    def name(self):
        return "-".join(map(str, asdict(self).values())).rstrip("-")

    @property
    def workloads(self):
        return list(TARGET_QPS) if self.drive else REVISION_SUITES[self.suite]

    def get_options(self, workload):
        if self.drive == "instances":
            return {"instances": 2}
        return {"scenario": self.drive or None, "target_qps": TARGET_QPS[workload] if self.drive == "server" else None}


def list_jobs(setting):
    if setting == "revision":
        jobs = [Job("revision", suite, repeat=repeat) for repeat in range(2) for suite in REVISION_SUITES]
        jobs += [replace(job, kind="asv") for job in jobs if not job.repeat]
        jobs.sort(key=lambda job: job.repeat)
        return [each for job in jobs for each in (job, replace(job, slowdown=0.05))]
    jobs = [Job("save", "load"), Job("gate", "load"), Job("gate", "load", slowdown=0.25)]
    jobs += [Job("gate", "load", load=load, repeat=1) for load in CONDITIONS]
    return [replace(job, drive=drive) for job in jobs for drive in DRIVES]


def create_project(directory):
    project = directory / "project"
    if not (project / ".git").exists():
        project.mkdir(parents=True, exist_ok=True)
        shutil.copy(HERE / "processes_suite.py", project / "test_suite.py")
        (project / "pytest.ini").write_text("[pytest]\njunit_family = xunit1\njunit_duration_report = call\n")
        (project / "extra.json").write_text("{}")
        for command in (["init", "-q"], ["add", "."], [*asv_peer.AUTHOR, "commit", "-qm", "Start"]):
            subprocess.run(["git", *command], cwd=project, check=True)
    return project


def run_job(job, directory):
    project, junit = create_project(directory), directory / "junit.xml"
    extra = {
        name: load_calibration(directory / "models", name, ADDED_OPERATORS, job.slowdown, 1)["amount"]
        for name in job.workloads
        if job.slowdown
    }
    if job.kind == "asv":
        return {**asdict(job), **asv_peer.compare_revisions(directory, job.workloads, extra)}
    (project / "extra.json").write_text(json.dumps(extra))
    described = {
        "workloads": {name: job.get_options(name) for name in job.workloads},
        "models": str(directory / "models"),
    }
    environment = os.environ | {
        "BENCH_JOB": json.dumps(described),
        "PYTHONPATH": str(HERE.parent),
        "ORT_DISABLE_TELEMETRY": "1",
        "CI": "",
    }
    # --bench-json would add a recording to every failure, which is not what the default run does.
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        f"--junitxml={junit}",
        f"--bench-baseline={directory / 'baselines' / job.drive}",
    ]
    command += {
        "save": ["--bench-save"],
        "revision": ["--bench-against=HEAD", "--bench-latency-tolerance=2%"],
    }.get(job.kind, [])
    junit.unlink(missing_ok=True)
    with run_background_load(job.load):
        done = subprocess.run(command, cwd=project, env=environment, capture_output=True, text=True)
    tests = []
    for case in ElementTree.parse(junit).iter("testcase"):
        figures = {each.get("name").removeprefix("nvbenjo."): each.get("value") for each in case.iter("property")}
        if not figures:
            raise SystemExit(f"{job.name} did not run:\n{done.stdout}{done.stderr}")
        tests.append({"tool": "nvbenjo", "seconds": float(case.get("time")), **figures})
    return {**asdict(job), "exit_code": done.returncode, "tests": tests}


def render_table(jobs):
    rows = pd.DataFrame([{**job, **test, "job": index} for index, job in enumerate(jobs) for test in job["tests"]])
    table = []
    for (tool, drive), tests in rows[rows.kind != "save"].groupby(["tool", "drive"]):
        clean, slowed = tests[tests.slowdown == 0], tests[tests.slowdown > 0]
        rates = (clean.verdict == "regressed", clean.verdict == "inconclusive", slowed.verdict == "regressed")
        times = f"{clean.seconds.median():.1f} s, {slowed.seconds.median():.1f} s"
        table.append([drive or tool, *map(format_rate, rates), times])
    return tabulate(table, ["", "clean tests failed", "`inconclusive`", "caught", "time: clean, slowed"], "github")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setting", choices=["revision", "load"])
    setting = parser.parse_args().setting
    directory, jobs = HERE / "runs" / setting, list_jobs(setting)
    for job in jobs:
        if not (path := directory / "jobs" / f"{job.name}.json").exists():
            start, result = time.monotonic(), run_job(job, directory)
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(result))
            print(f"{job.name}: exit code {result['exit_code']}, {time.monotonic() - start:.0f} s", flush=True)
    print(render_table([json.loads(path.read_text()) for path in sorted(directory.glob("jobs/*.json"))]))


if __name__ == "__main__":
    main()

"""Measures the gate on Python and native code, in real pytest runs with CI set. An interrupted run resumes.

python -m benchmarks.python_gate held-out | tuning
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
from tabulate import tabulate

from pytest_nvbenjo.baselines.store import Store

from . import python_workloads
from .asv_peer import AUTHOR
from .calibrate import find_smallest_amount, measure_paired
from .gate import claim_other_machine
from .gate_tables import format_rate
from .neighbours import run_background_load
from .python_workloads import HARMLESS_EDITS, edit_source

HERE = Path(__file__).parent.resolve()
WORKLOADS = {"held-out": python_workloads.HELD_OUT, "tuning": python_workloads.TUNING}
SUITE = """
import importlib, json, time, msgspec, pytest

@pytest.mark.parametrize("name", {names})
def test_service(model_bench, name, record_property):
    model, start = importlib.import_module(name).create_model(), time.perf_counter()
    result = model_bench(model, latency_tolerance="3%")
    fields = msgspec.to_builtins(msgspec.structs.replace(result, output=None, samples=()))
    record_property("result", json.dumps(fields | dict(name=name, seconds=time.perf_counter() - start)))
"""
ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"], "1")
CAPPED_ENVIRONMENT = {"NPY_DISABLE_CPU_FEATURES": "X86_V3 X86_V4 AVX512_ICL AVX512_SPR", "OPENBLAS_CORETYPE": "Nehalem"}
BASELINES = ("own", "capped", "other-platform")


def get_module_name(workload):
    return "service_" + workload.name.replace("-", "_")


def calibrate_code(workload, path):
    """Return the smallest amount of the slower code that costs 10% in a paired run, and what it costs."""

    def create_model(source):
        exec(source, namespace := {})
        return namespace["create_model"]()

    def measure_amount(amount, seconds=0.5):
        return measure_paired(plain, create_model(edit_source(workload, "slower_code", amount)), seconds)[0]

    if not path.exists():
        plain = create_model(workload.source)
        amount = find_smallest_amount(measure_amount, 0.1, 4096)
        path.write_text(json.dumps({"amount": amount, "true": measure_amount(amount, 2)}))
    return json.loads(path.read_text())


def list_jobs():
    """Each job is one pytest run of every workload."""
    loads = itertools.cycle(["memory", "bursty", "bursty", "memory"])
    conditions = [
        {"threads": threads, "baseline": baseline, "load": next(loads) if is_loaded else "idle"}
        for threads, baseline, is_loaded in itertools.product((1, None), BASELINES, (False, True))
    ]
    for index, condition in enumerate(conditions):
        if condition["baseline"] != "own":
            yield condition | {"edit": "more_calls", "has_git": False}
        if index in (3, 10):
            yield condition | {"edit": "more_data", "has_git": False}
        if index in (0, 3, 10):
            yield condition | {"edit": "slower_code", "has_git": True}
    for index, condition in enumerate(conditions):
        yield condition | {"edit": None, "has_git": False}
        yield condition | {"edit": "harmless", "has_git": False, "offset": index}
        yield condition | {"edit": "harmless", "has_git": index in (4, 9), "offset": index + 2}
        if index % 6 == 3 or index % 6 == 1:
            yield condition | {"edit": None, "has_git": False, "offset": 1}


def run_pytest(project, threads, *arguments, **environment):
    environment |= os.environ | {"CI": "true", "HF_HUB_OFFLINE": "1"}
    # The project is inside this repository, whose history is not the project's.
    environment |= {"GIT_CEILING_DIRECTORIES": str(project.parent), "PYTHONPATH": str(HERE.parent)}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=project, env=environment | (ONE_THREAD if threads else {}), capture_output=True)


def create_project(directory, workloads):
    shutil.rmtree(project := directory / "project", ignore_errors=True)
    project.mkdir(parents=True)
    (project / "pytest.ini").write_text("[pytest]\njunit_family = xunit1\n")
    (project / ".gitignore").write_text("junit.xml\n__pycache__\n")
    (project / "test_suite.py").write_text(SUITE.format(names=list(map(get_module_name, workloads))))
    for workload in workloads:
        (project / f"{get_module_name(workload)}.py").write_text(workload.source)
    return project


def load_baselines(directory, workloads, job):
    is_capped = job["baseline"] != "own"
    store = Store(directory / f"baselines-{is_capped}-{job['threads']}")
    if not store.directory.exists():
        flags = ["--bench-save", f"--bench-baseline={store.directory}", *["--bench-machine=capped"] * is_capped]
        environment = CAPPED_ENVIRONMENT if is_capped else {}
        run_pytest(create_project(directory, workloads), job["threads"], *flags, **environment).check_returncode()
    baselines = [baseline for entry in store.read_entries() for baseline in store.find_baselines(entry.id)]
    if is_capped:  # No runtime reports an instruction set here, so the entry has to name its CPU.
        baselines = [claim_other_machine(each, job["baseline"] == "other-platform") for each in baselines]
    return baselines


def run_job(job, directory, workloads):
    baselines, project = load_baselines(directory, workloads, job), create_project(directory, workloads)
    Store(project / "bench_baselines").save_baselines(baselines)
    for command in (["init", "-q"], ["add", "."], [*AUTHOR, "commit", "-qm", "Save"]) if job["has_git"] else ():
        subprocess.run(["git", *command], cwd=project, check=True)
    rows = {}
    for index, workload in enumerate(workloads):
        name, edit, size = get_module_name(workload), job["edit"], {}
        if edit == "harmless":
            edit = HARMLESS_EDITS[(index + job["offset"]) % len(HARMLESS_EDITS)].__name__
        if edit == "slower_code":
            size = calibrate_code(workload, directory / f"{name}.json")
        (project / f"{name}.py").write_text(edit_source(workload, edit, size.get("amount")))
        rows[name] = job | size | {"workload": workload.name, "applied": edit}
    with run_background_load(job["load"]):
        completed = run_pytest(project, job["threads"], "--junitxml=junit.xml")
    for case in ElementTree.parse(project / "junit.xml").iter("testcase"):
        if (recorded := case.find("properties/property[@name='result']")) is None:
            raise SystemExit(completed.stdout.decode())
        result = json.loads(recorded.get("value"))
        is_caught = any((each["kind"], each["verdict"]) == ("latency", "regressed") for each in result["findings"])
        rows[result["name"]] |= result | {"is_caught": is_caught, "has_failed": case.find("failure") is not None}
    return list(rows.values())


def render_tables(records):
    rows = pd.DataFrame(records).fillna({"threads": 0, "edit": "unchanged"})
    rows["first_line"] = [next(iter(changes), "") for changes in rows.changes]

    def list_criteria(rows):
        clean, real = rows[rows.edit.isin(["unchanged", "harmless"])], rows[rows.is_caught & (rows.edit != "harmless")]
        causes = {
            "more_calls": "runs [0-9]+ times instead of",
            "more_data": "allocates|the data|runs [0-9]+ times",
            "slower_code": "code in process",
        }
        return {
            "Tests that failed, unchanged or after a harmless edit": clean.has_failed,
            "`inconclusive` on unchanged code": clean[clean.edit == "unchanged"].verdict == "inconclusive",
            "`inconclusive` after a harmless edit": clean[clean.edit == "harmless"].verdict == "inconclusive",
            "+6% from more calls caught at 3%, without git history": rows[rows.edit == "more_calls"].is_caught,
            "+10% from changed code caught at 3%, with git history": rows[rows.edit == "slower_code"].is_caught,
            "Five times the data: the test failed": rows[rows.edit == "more_data"].has_failed,
            "The first line names the cause": [
                flag
                for edit, pattern in causes.items()
                for flag in real[real.edit == edit].first_line.str.contains(pattern)
            ],
        }

    selections = {"idle": rows.load == "idle", "loaded": rows.load != "idle", "one thread": rows.threads == 1}
    selections |= {
        "default threads": rows.threads == 0,
        **{f"{each} baseline": rows.baseline == each for each in BASELINES},
    }
    columns = [list_criteria(rows[selection]) for selection in selections.values()]
    table = [
        [name, format_rate(flags), *(format_rate(column[name], False) for column in columns)]
        for name, flags in list_criteria(rows).items()
    ]
    times = rows.groupby(["edit", "has_git"]).seconds.median().reset_index().values.tolist()
    return "\n\n".join(
        [
            tabulate(table, ["", "all", *selections], "github"),
            tabulate(times, ["edit", "git history", "median seconds a test"], "github", floatfmt=".1f"),
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("setting", choices=WORKLOADS)
    parser.add_argument("--tables", action="store_true", help="only print the tables of the runs so far")
    arguments = parser.parse_args()
    directory = HERE / "runs" / f"python-{arguments.setting}"
    (directory / "jobs").mkdir(parents=True, exist_ok=True)
    for job in () if arguments.tables else list_jobs():
        if not (path := directory / "jobs" / f"{'-'.join(map(str, job.values()))}.json").exists():
            start = time.monotonic()
            path.write_text(json.dumps(run_job(job, directory, WORKLOADS[arguments.setting])))
            print(f"{path.stem}: {time.monotonic() - start:.0f} s", flush=True)
    print(render_tables([row for path in directory.glob("jobs/*.json") for row in json.loads(path.read_text())]))


if __name__ == "__main__":
    main()

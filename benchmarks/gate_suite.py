"""The tests that `benchmarks.gate` runs. `BENCH_JOB` lists each one's workload, edit and tolerance."""

import json
import os
import time
from functools import partial
from pathlib import Path

import msgspec
import pytest

from benchmarks.workloads import BY_NAME

JOB = json.loads(os.environ["BENCH_JOB"])


@pytest.fixture(scope="module", params=list(JOB["tests"]))
def case(request):
    test = JOB["tests"][request.param]
    workload = BY_NAME[test["workload"]]
    return request.param, test, workload, workload.create_model(Path(JOB["models"]), test["edit"], test["amount"])


def write_record(**record):
    with open(JOB["output"], "a") as file:
        print(json.dumps({"pid": os.getpid(), **record}), file=file)


def test_nvbenjo(case, model_bench):
    name, test, _, model = case
    start = time.perf_counter()
    result = model_bench(model, threads=JOB["threads"], latency_tolerance=test["tolerance"])
    fields = {key: msgspec.to_builtins(getattr(result, key)) for key in ("verdict", "findings", "changes", "notes")}
    comparison = msgspec.to_builtins(result.comparison) or {}
    seconds = time.perf_counter() - start
    write_record(tool="nvbenjo", name=name, seconds=seconds, median=result.latency.median, **fields, **comparison)


if JOB["has_peer"]:

    def test_pytest_benchmark(case, benchmark, request):
        name, _, workload, model = case
        if workload.runtime == "torch" and JOB["threads"]:
            import torch

            request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
            torch.set_num_threads(JOB["threads"])
        start = time.perf_counter()
        benchmark(workload.to_callable(model, JOB["threads"]))
        statistics, seconds = benchmark.stats.stats, time.perf_counter() - start
        write_record(tool="pytest-benchmark", name=name, seconds=seconds, median=statistics.median, min=statistics.min)

"""The tests that `benchmarks.processes` runs. `BENCH_JOB` says which workloads, and with how much extra work."""

import json
import os
from pathlib import Path

import pytest

from benchmarks.workloads import ADDED_OPERATORS, BY_NAME

JOB = json.loads(os.environ["BENCH_JOB"])
MODELS = Path(JOB["models"])
# Against a revision the extra work has to be part of the tree.
EXTRA = json.loads(Path(__file__).with_name("extra.json").read_text())


@pytest.fixture(scope="module", params=list(JOB["workloads"]))
def case(request):
    workload = BY_NAME[request.param]
    return workload, workload.create_model(
        MODELS, ADDED_OPERATORS if workload.name in EXTRA else None, EXTRA.get(workload.name, 0)
    )


def test_nvbenjo(case, model_bench):
    workload, model = case
    model_bench(model, threads=1, **JOB["workloads"][workload.name])

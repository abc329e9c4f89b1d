"""Measures the cold-start gate and `compare_models`, in this process.

python -m benchmarks.features
"""

import itertools
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from tabulate import tabulate

from pytest_nvbenjo.options import parse_options, resolve_options
from pytest_nvbenjo.processes.cold_start import run_cold_start
from pytest_nvbenjo.runner.case import Case, RunConfig
from pytest_nvbenjo.runner.compare_models import compare_models, create_group

from .gate import claim_other_machine
from .gate_tables import format_rate
from .neighbours import run_background_load
from .workloads import BY_NAME

MODELS = Path(__file__).parent.resolve() / "runs" / "held-out" / "models"
SPEEDUP_RUN_COUNT = 5
SERVICE = """
import time
import {runtime}
{extra_import}

def create_model():
    deadline = time.thread_time() + {extra_seconds}
    while time.thread_time() < deadline:
        pass
    return {model}
"""
# Each has its runtime, its model, and an import that it does not need.
STARTS = {
    "ONNX": ("onnxruntime", "onnxruntime.InferenceSession({path!r})", "import jinja2, yaml, asyncio"),
    "NumPy": ("numpy", "numpy.sort(numpy.random.default_rng(0).random(3_000_000)).sum", "import jinja2, yaml"),
    "torch": ("torch", "lambda: torch.nn.Linear(512, 512)(torch.ones(8, 512))", "import pandas, scipy.sparse"),
}


def measure_starts(directory):
    rows, path = [], str(BY_NAME["onnx-minilm"].create_model(MODELS))
    sys.path.insert(0, str(directory))
    loads = itertools.cycle(["idle", "memory", "bursty", "idle", "memory"])
    for name, (runtime, model, extra_import) in STARTS.items():
        model = model.format(path=path)

        def run_gate(stored, extra_import="", extra_seconds=0, *, runtime=runtime, model=model):
            source = SERVICE.format(
                runtime=runtime, model=model, extra_import=extra_import, extra_seconds=extra_seconds
            )
            (directory / "service.py").write_text(source)
            options = resolve_options()
            case = Case("start", "service:create_model", None, options, [directory], is_cold_start=True)
            start = time.perf_counter()
            return run_cold_start(case, stored, RunConfig(save=not stored)), time.perf_counter() - start

        saved, save_seconds = run_gate([])
        seconds, own = saved.measured.entry.latency.median_s, saved.measured
        foreign, count = claim_other_machine(own, True), 4 if name == "torch" else 8
        edits = [("unchanged", own, {}), ("unchanged", foreign, {})] * (count // 2)
        edits += [("harmless", own, {"model": f"({model})"}), ("harmless", foreign, {"model": f"({model})"})] * (
            count // 4
        )
        edits += [("load +25%", each, {"extra_seconds": 0.25 * seconds}) for each in (own, own, foreign)] * (count // 2)
        edits += [("new import", foreign, {"extra_import": extra_import})] * (count // 4)
        for edit, baseline, keywords in edits:
            with run_background_load(load := next(loads)):
                outcome, elapsed = run_gate([baseline], **keywords)
            start_seconds = save_seconds / len(saved.result.samples)
            change, verdict = outcome.result.comparison.latency_change, outcome.result.verdict
            rows.append((name, edit, load, verdict, change, elapsed / start_seconds))
        next(loads)
    print(tabulate(rows, ["start", "edit", "load", "verdict", "change", "time, in starts"], floatfmt=".2f"))
    for edit in ("unchanged", "harmless", "load +25%", "new import"):
        print(f"{edit}: {format_rate([row[3] == 'regressed' for row in rows if row[1] == edit])} failed")


def measure_speedup(first, second):
    """Return the median ratio of the medians of alternating blocks. It uses no code of the gate."""

    def time_block(call):
        times, deadline = [], time.perf_counter() + 0.02
        while len(times) < 5 or time.perf_counter() < deadline:
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    ratios, deadline = [], time.perf_counter() + 3
    while time.perf_counter() < deadline:
        ratios.append(time_block(first) / time_block(second))
    return statistics.median(ratios)


def measure_speedups():
    """The true speed-up follows the machine's state, so each reading is compared with the paired runs around it."""
    rows = []
    torch.set_num_threads(1)
    for first, second in (("mlp", "onnx-mlp"), ("mnasnet-fused", "onnx-mnasnet"), ("minilm", "onnx-minilm")):
        models = {name: BY_NAME[name].to_callable(BY_NAME[name].create_model(MODELS)) for name in (first, second)}
        case = Case("group", None, None, resolve_options(parse_options({"threads": 1, "measure_memory": False})), [])
        run_paired = partial(measure_speedup, models[first], models[second])
        readings, paired, seconds = [], [run_paired()], []
        for _ in range(SPEEDUP_RUN_COUNT):
            start = time.perf_counter()
            readings.append(compare_models(create_group(case, models), RunConfig())[1].result.speedup.value)
            seconds.append(time.perf_counter() - start)
            paired.append(run_paired())
        errors = np.array(readings) / np.convolve(paired, [0.5, 0.5], "valid") - 1
        steps = np.diff(np.log(paired))
        figures = (f"{errors.mean():+.1%}", *(f"{np.sqrt(np.mean(each**2)):.1%}" for each in (errors, steps)))
        rows.append((f"{second} over {first}", f"{np.mean(paired):.2f}", *figures, f"{np.median(seconds):.1f} s"))
    headers = ["models", "speed-up in paired runs", "mean error", "rms error", "rms between paired runs", "time"]
    print(tabulate(rows, headers, "github"))


if __name__ == "__main__":
    measure_speedups()
    with tempfile.TemporaryDirectory() as name:
        measure_starts(Path(name))

"""Checks the gate on a GPU: the CUDA tests, and then each case unchanged, after a harmless edit and after a real one.

python -m benchmarks.gpu [CASE ...]

It needs no network and no install. Without a GPU it runs the cases that a CPU can, at a small size.
"""

import argparse
import inspect
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import torch
from msgspec import structs

from pytest_nvbenjo.baselines.store import Store
from pytest_nvbenjo.options import parse_options, resolve_options
from pytest_nvbenjo.report import text
from pytest_nvbenjo.runner import case as runner
from pytest_nvbenjo.runner.run_case import run_case

from .calibrate import find_smallest_amount, measure_paired
from .gpu_cases import CASES, DEVICE

ROOT = Path(__file__).parents[1]
TIMEOUT_SECONDS = 470
_HEADERS = (
    *("case", "bound", "call", "against a bare loop", "unchanged, harmless", "time to pass"),
    *("paired run", "edited", "read", "pytest-benchmark: clean, edited", "do_bench: clean, edited"),
)
synchronize = torch.cuda.synchronize if DEVICE == "cuda" else lambda: None


def run_gate(name, model, stored=(), should_save=False):
    options = resolve_options(parse_options({"latency_tolerance": "1%", **model.options}))
    case = runner.Case(name, model.call if model.source is None else model.source, model.inputs, options, [])
    start = time.perf_counter()
    return run_case(case, stored, runner.RunConfig(save=should_save)), time.perf_counter() - start


def time_bare_loop(call, seconds=0.15):
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def time_with_peers(call):
    """Return the median by pytest-benchmark with synchronisation, and by Triton's do_bench."""
    from pytest_benchmark.fixture import BenchmarkFixture
    from pytest_benchmark.utils import NameWrapper

    keywords = dict.fromkeys(inspect.signature(BenchmarkFixture).parameters) | {
        "node": SimpleNamespace(name="peer", _nodeid="peer", nodeid="peer"),
        "timer": NameWrapper(time.perf_counter),
        "logger": SimpleNamespace(debug=lambda *arguments, **keywords: None),
        "add_stats": lambda stats: None,
        "min_rounds": 5,
        "min_time": 5e-6,
        "max_time": 0.3,
        "calibration_precision": 10,
        "warmup_iterations": 0,
    }
    fixture = BenchmarkFixture(**keywords)
    fixture(lambda: (call(), synchronize()))
    if DEVICE != "cuda":
        return [fixture.stats.stats.median, float("nan")]
    from triton.testing import do_bench

    return [fixture.stats.stats.median, do_bench(call, return_mode="median")]


def save_case(name, directory):
    model = CASES[name].build(0, False)
    model.call()
    peer_times = time_with_peers(model.call)
    baseline = run_gate(name, model, should_save=True)[0].measured
    if CASES[name].is_other_gpu:
        hardware = structs.replace(baseline.entry.hardware, gpu="NVIDIA T4", cpu="Another CPU")
        entry = structs.replace(baseline.entry, hardware=hardware, machine=hardware.get_key())
        baseline = structs.replace(baseline, entry=entry)
    Store(directory / "baselines").save_baselines([baseline])
    return peer_times


def gate_case(name, directory):
    case, stored = CASES[name], Store(directory / "baselines").find_baselines(name)
    stored_peer_times = json.loads((directory / f"save-{name}.json").read_text())
    plain = case.build(0, False)
    plain.call()

    def measure_amount(amount, seconds=0.25):
        return measure_paired(plain.call, case.build(amount, False).call, seconds, synchronize)[0]

    def read_peers(model):
        return [now / then - 1 for now, then in zip(time_with_peers(model.call), stored_peer_times, strict=True)]

    amount = find_smallest_amount(measure_amount, case.target) if case.target else 1
    for attempt in range(3):  # One noisy reading can end the search early.
        amount += max(1, amount // 2) * bool(attempt)
        if (true_change := measure_amount(amount, 1)) >= (case.target or -1):
            break
    edited = case.build(amount, False)
    edited.call()
    clean_readings, edited_readings = [read_peers(plain) for _ in range(2)], read_peers(edited)
    bare_seconds = time_bare_loop(plain.call)
    clean = [run_gate(name, model, stored) for model in (plain, plain, case.build(0, True))]
    clean_results, result = [outcome.result for outcome, _ in clean], run_gate(name, edited, stored)[0].result
    for each in (*clean_results, result):
        if each.verdict != "unchanged" or each.notes:
            print(*(f"    {name}: {line}" for line in text.format_details(each)[:5]), sep="\n", file=sys.stderr)
    latency, phases = clean_results[0].latency.median, clean_results[0].phases
    is_caught = any((finding.kind, finding.verdict) == ("latency", "regressed") for finding in result.findings)
    cells = [
        name,
        phases.bound if phases else "-",
        f"{latency * 1e3:.2f} ms",
        f"{latency / bare_seconds - 1:+.1%}",
        ", ".join(each.verdict for each in clean_results),
        f"{clean[1][1]:.1f} s",
        f"{true_change:+.1%}",
        "caught" if is_caught else "missed",
        f"{result.comparison.latency_change:+.1%} ({result.comparison.method})",
        *(
            f"{max((readings[index] for readings in clean_readings), key=abs):+.1%}, {edited_readings[index]:+.1%}"
            for index in range(2)
        ),
    ]
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    return {"is_caught": is_caught, "has_false_alarm": any(each.verdict == "regressed" for each in clean_results)}


def run_phase(phase, names, directory, deadline):
    """One process takes the cases in turn. After a crash, another continues with the next case."""
    remaining = list(names)
    while remaining and time.monotonic() < deadline:
        command = [sys.executable, "-m", "benchmarks.gpu", f"--phase={phase}", f"--directory={directory}", *remaining]
        try:
            subprocess.run(command, cwd=ROOT, timeout=deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            break
        remaining = [name for name in remaining if not (directory / f"{phase}-{name}.json").exists()][1:]
    paths = {name: directory / f"{phase}-{name}.json" for name in names}
    return {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}


def run_cuda_tests():
    is_installed = any(point.name == "nvbenjo" for point in metadata.entry_points(group="pytest11"))
    plugin = [] if is_installed else ["-p", "pytest_nvbenjo.plugin.hooks"]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *plugin, "tests/backends/test_cuda.py"]
    return subprocess.run(command, cwd=ROOT).returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"without the CUDA tests, only some of: {', '.join(CASES)}")
    parser.add_argument("--phase", choices=["save", "gate"], help=argparse.SUPPRESS)
    parser.add_argument("--directory", type=Path, help=argparse.SUPPRESS)
    arguments, deadline = parser.parse_args(), time.monotonic() + TIMEOUT_SECONDS
    names = [name for name in arguments.cases or CASES if DEVICE == "cuda" or not CASES[name].needs_cuda]
    if arguments.phase:
        for name in names:
            record = {"save": save_case, "gate": gate_case}[arguments.phase](name, arguments.directory)
            (arguments.directory / f"{arguments.phase}-{name}.json").write_text(json.dumps(record))
        return 0
    have_tests_passed = bool(arguments.cases) or DEVICE != "cuda" or run_cuda_tests()
    with tempfile.TemporaryDirectory() as directory:
        saved = run_phase("save", names, Path(directory), deadline)
        print(f"| {' | '.join(_HEADERS)} |\n{'|---' * len(_HEADERS)}|", flush=True)
        records = run_phase("gate", saved, Path(directory), deadline)
    problems = {
        "crashed or timed out": [name for name in names if name not in records],
        "false alarms": [name for name, record in records.items() if record["has_false_alarm"]],
        "missed": [name for name, record in records.items() if not record["is_caught"]],
    }
    for label, affected in problems.items():
        print(f"{label}: {', '.join(affected) or 'none'}")
    return int(any(problems.values()) or not have_tests_passed)


if __name__ == "__main__":
    sys.exit(main())

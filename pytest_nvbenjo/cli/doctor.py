"""`nvbenjo-bench doctor`."""

from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

from tabulate import tabulate

from ..backends.load import require_device
from ..backends.sample import create_sample_model
from ..baselines.entry import Baseline
from ..options import Options
from ..runner.case import Case, Outcome, RunConfig
from ..runner.run_case import run_case
from ..system import machine
from ..units import format_bytes, format_change

_MAX_LATENCY_ERROR = 0.05
"""Wide enough for a GPU whose clock drifts between the two loops."""


def _check_gpu() -> int:
    """Print each check against a known value, and return the exit code."""
    require_device("cuda")
    from ..backends.torch import known_values

    def run_model(model: object, stored: list[Baseline], should_save: bool = False) -> Outcome:
        case = Case("doctor", model, None, Options(latency_tolerance=0.01), [])
        return run_case(case, stored, RunConfig(save=should_save))

    print("\nChecking the GPU:", flush=True)
    model = known_values.create_products(25)
    saved = run_model(model, [], should_save=True).measured
    unchanged, slowed = (
        run_model(each, [saved] if saved else []).result for each in (model, known_values.create_products(26))
    )
    latency_error = (unchanged.latency.median if unchanged.latency else 0) / known_values.time_bare_loop(model) - 1
    peak_error = (
        run_model(known_values.allocate_known_bytes, []).result.memory.peak or 0
    ) / known_values.ALLOCATION_BYTES - 1
    checks = {
        f"latency against a bare loop: {format_change(latency_error)}": abs(latency_error) < _MAX_LATENCY_ERROR,
        f"peak memory against a known allocation: {format_change(peak_error)}": abs(peak_error) < 0.01,
        f"unchanged code: {unchanged.verdict}": unchanged.verdict == "unchanged",
        f"4% more kernels: {slowed.verdict}": slowed.verdict == "regressed",
    }
    for text, has_passed in checks.items():
        print(f"  {'ok' if has_passed else 'FAILED'}: {text}")
    return int(not all(checks.values()))


def run_command(arguments: Namespace) -> int:
    info = machine.system_info()
    versions = info["versions"]
    rows = [
        ("machine", machine.detect_hardware("cpu").get_key()),
        ("cores", f"{info['cores']}{f', quota {quota:g}' if (quota := info['cpu_quota']) else ''}"),
        ("memory", format_bytes(info["memory_bytes"])),
        *([("GPU", f"{gpu['name']}, driver {gpu['driver']}") for gpu in info["gpus"]] or [("GPU", "none")]),
        *versions.items(),
        *((name, "not installed") for name in ("torch", "onnxruntime") if not find_spec(name)),
    ]
    print(tabulate(rows, tablefmt="plain", disable_numparse=True), flush=True)
    if "onnxruntime" in versions and "onnxruntime-gpu" in versions:
        print("onnxruntime and onnxruntime-gpu overwrite each other: uninstall both, then install one")
    print("\nSaving and checking a small model:", flush=True)
    for label, threads in (("one thread", 1), ("all threads", None)):
        case = Case("doctor", create_sample_model(), None, Options(threads=threads, measure_memory=False), [Path.cwd()])
        saved = run_case(case, [], RunConfig(save=True)).measured
        result = run_case(case, [saved] if saved else [], RunConfig()).result
        if (latency := result.latency) and latency.stdev is not None and result.comparison:
            print(
                f"  {label}: calls vary by {latency.stdev / latency.mean:.0%}; with the same operators, "
                f"{format_change(result.comparison.resolution)} would fail (method: {result.comparison.method})"
            )
    return _check_gpu() if info["gpus"] and find_spec("torch") else 0

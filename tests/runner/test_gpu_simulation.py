"""The runner and the analysis on a simulated asynchronous device, where the true change of an edit is known.

The device has a queue: a kernel starts when it has been launched and the one before it has ended. Time is simulated
too, so that no result depends on the machine that runs the test.
"""

import random
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pytest
from helpers import check_model, format_details, save_baseline
from msgspec import structs

from pytest_nvbenjo.analysis.diff_traces import OperatorKey, Structure
from pytest_nvbenjo.backends.base import RuntimeTrace, Twin, Workload, merge_operators
from pytest_nvbenjo.baselines.entry import Operator
from pytest_nvbenjo.inputs.examples import Example
from pytest_nvbenjo.measure.targets import LocalTarget, create_delay
from pytest_nvbenjo.runner import load_model, twins
from pytest_nvbenjo.system import contention

LAUNCH_SECONDS, MODULE_SECONDS = 10e-6, 15e-6
OPTIONS = {"latency_tolerance": "1%", "max_time": None, "measure_memory": False}


class Kernel(NamedTuple):
    name: str
    seconds: float
    is_blocking: bool = False


class Device:
    name = "Simulated GPU"

    def __init__(self):
        self.now = self.busy_until = 0.0
        self.random = random.Random(0)
        self.kernel_scale, self.other_process_count, self.throttled_fraction = 1.0, 0, 0.0
        self.is_slowed = False

    def read_clock(self):
        self.now += 1e-6
        return self.now

    def run_kernels(self, kernels, module_seconds=0.0, after_step=None):
        for kernel in kernels:
            self.now += (LAUNCH_SECONDS + module_seconds) * self.random.lognormvariate(0, 0.05)
            # Throttling hits the model alone here, which is the worst case for a ratio.
            scale = self.kernel_scale * (2 if self.is_slowed and module_seconds else 1)
            self.busy_until = max(self.now, self.busy_until) + kernel.seconds * scale * self.random.lognormvariate(
                0, 0.01
            )
            if kernel.is_blocking:
                self.synchronize()
            if after_step:
                after_step()

    def synchronize(self):
        self.now = max(self.now, self.busy_until)

    def time_model(self, kernels):
        start = self.now
        for _ in range(200):
            self.run_kernels(kernels, MODULE_SECONDS)
            self.synchronize()
        return (self.now - start) / 200

    def is_throttled(self):
        was_slowed, self.is_slowed = self.is_slowed, self.random.random() < self.throttled_fraction
        return was_slowed

    def count_other_processes(self):
        return self.other_process_count

    def list_throttle_reasons(self):
        return []


class SimulatedRuntime:
    """The runtime, its probe and its twin factory in one."""

    name = "torch"

    def __init__(self, device, kernels=()):
        self.device, self.kernels = device, [Kernel(*kernel) for kernel in kernels]
        self.structure = Structure(repr(self.kernels), [OperatorKey(each.name, repr(each)) for each in self.kernels])
        self.create_probe, self.trace_call, self.get_counters = lambda schema: self, nullcontext, dict
        self.pause_compiler, self.read_buffers = nullcontext, lambda value: None
        self.create_synchronizer, self.find_gpu = lambda names: device.synchronize, lambda name: device
        self.load_recipe = lambda recipe, config: SimulatedRuntime(device, recipe)
        self.release_copies = self.release_cache = lambda: None

    def build_trace(self):
        operators = merge_operators(Operator(each.name, "", "", "", "", 1, 0, 0, each.seconds) for each in self.kernels)
        recipe = list(map(list, self.kernels))
        return RuntimeTrace({"cuda:0"}, operators, repr(self.kernels), recipe, versions={"torch": "2"})

    def measure_phases(self, step):
        seconds = sum(kernel.seconds for kernel in self.kernels) * self.device.kernel_scale
        return LocalTarget([step], self.device.synchronize).measure_launch()[0], seconds

    def build_twin(self, is_serial=False, should_profile=False):
        target = LocalTarget([partial(self.device.run_kernels, self.kernels)], self.device.synchronize)

        def add_host_time(seconds):
            return replace(target, steps=[partial(target.steps[0], 0.0, create_delay(seconds / len(self.kernels)))])

        return Twin(target, len(self.kernels), add_host_time=add_host_time)


@pytest.fixture
def device(monkeypatch):
    device = Device()

    def load_kernels(kernels, *arguments):
        step = partial(device.run_kernels, kernels, MODULE_SECONDS)
        return Workload([Example()], [step], SimulatedRuntime(device, kernels))

    monkeypatch.setattr(load_model, "load_workload", load_kernels)
    monkeypatch.setattr(load_model, "get_runtimes", lambda workload: [workload.runtime] if workload else [])
    monkeypatch.setattr(twins, "get_runtime", lambda name: SimulatedRuntime(device))
    monkeypatch.setattr(contention, "_read_wait_seconds", lambda path: 0.0)
    monkeypatch.setattr(contention, "measure_idle_usage", lambda: contention.IdleUsage(0.0, 0.0))

    @contextmanager
    def simulate_time():
        with monkeypatch.context() as patch:
            patch.setattr(time, "perf_counter", device.read_clock)
            for name in ("thread_time", "process_time"):
                patch.setattr(time, name, lambda: device.now)
            yield

    device.simulate_time = simulate_time
    return device


def gate_edit(device, before, after, edit_baseline=lambda baseline: baseline, **options):
    with device.simulate_time():
        baseline = edit_baseline(save_baseline(before, **OPTIONS | options))
        return check_model(baseline, after, **OPTIONS | options)


LAUNCH_BOUND = [Kernel("small", 4e-6)] * 80
DEVICE_BOUND = [Kernel("large", 400e-6)] * 25
# Its launches outrun the device only without the module code around them.
BARELY_LAUNCH_BOUND = [Kernel("medium", 18e-6)] * 80
EDITS = {
    "launches in a launch-bound model": (LAUNCH_BOUND, [Kernel("small", 4e-6)] * 6, "regressed", "host"),
    "a kernel in a device-bound model": (DEVICE_BOUND, [Kernel("extra", 210e-6)], "regressed", "device"),
    "launches in a device-bound model": (DEVICE_BOUND, [Kernel("view", 0)] * 20, "unchanged", None),
}


@pytest.mark.parametrize(("before", "added", "verdict", "phase"), EDITS.values(), ids=EDITS)
def test_added_work_costs_what_the_bottleneck_makes_of_it(device, before, added, verdict, phase):
    after = [*before[:5], *added, *before[5:]]
    true_change, result = device.time_model(after) / device.time_model(before) - 1, gate_edit(device, before, after)
    assert (result.verdict, result.comparison.method) == (verdict, "differential")
    low, high = result.comparison.latency_interval
    assert low < true_change < high
    assert result.phases.bound == ("host" if before is LAUNCH_BOUND else "device")
    assert phase is None or f"{phase} time grew most" in format_details(result)


def test_a_replay_gets_the_models_host_time(device):
    """Bare replays are device-bound, so they would read this free change as +11%."""
    assert gate_edit(device, BARELY_LAUNCH_BOUND, [Kernel("medium", 20e-6)] * 80).verdict == "unchanged"


def test_scalar_reads_cost_the_overlap_that_they_end(device):
    before = [Kernel("large", 400e-6), *LAUNCH_BOUND[:12]] * 10
    after = [Kernel("large", 400e-6), Kernel("item", 0, is_blocking=True), *LAUNCH_BOUND[:12]] * 10
    true_change, result = device.time_model(after) / device.time_model(before) - 1, gate_edit(device, before, after)
    assert result.verdict == "regressed"
    assert result.comparison.latency_change == pytest.approx(true_change, rel=0.25)


@pytest.mark.parametrize(("added", "verdict"), [([], "unchanged"), ([Kernel("extra", 210e-6)], "regressed")])
def test_a_baseline_from_another_gpu_model_gates(device, added, verdict):
    def move_to_faster_gpu(baseline):
        device.kernel_scale = 0.4
        hardware = structs.replace(baseline.entry.hardware, gpu="Slower GPU")
        return structs.replace(baseline, entry=structs.replace(baseline.entry, hardware=hardware, machine="slower"))

    assert gate_edit(device, DEVICE_BOUND, DEVICE_BOUND + added, move_to_faster_gpu).verdict == verdict


def test_without_a_twin_device_time_is_not_divided_by_host_workloads(device):
    def slow_down_host_workloads(baseline):
        latency = baseline.entry.latency
        ratios = {
            name: structs.replace(each, typical=each.typical / 2, mean=each.mean / 2)
            for name, each in latency.ratios.items()
        }
        return structs.replace(
            baseline, entry=structs.replace(baseline.entry, latency=structs.replace(latency, ratios=ratios))
        )

    result = gate_edit(device, DEVICE_BOUND, DEVICE_BOUND, slow_down_host_workloads, twin=False)
    assert (result.verdict, result.comparison.latency_change) == ("unchanged", pytest.approx(0, abs=0.005))


def test_throttled_rounds_are_discarded_and_another_process_widens_the_interval(device):
    def measure_width(**state):
        def apply_state(baseline):
            vars(device).update(state)
            return baseline

        result = gate_edit(device, DEVICE_BOUND, DEVICE_BOUND, apply_state)
        vars(device).update(dict.fromkeys(state, 0), is_slowed=False)
        assert (result.verdict, result.comparison.latency_change) == ("unchanged", pytest.approx(0, abs=0.01))
        return result.comparison.latency_interval[1]

    assert measure_width(throttled_fraction=0.4) < 0.06 < measure_width(other_process_count=1)

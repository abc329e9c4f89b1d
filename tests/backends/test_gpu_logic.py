"""What can be checked without a GPU: NVML's replies, the mapping of devices, and where the loop waits."""

import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import filelock
import pynvml
import pytest
import torch
from helpers import REPOSITORY, measure_model
from torch._subclasses.fake_tensor import FakeTensorMode

from pytest_nvbenjo.analysis.diff_traces import diff_structures
from pytest_nvbenjo.backends.base import ReplayConfig
from pytest_nvbenjo.backends.load import require_device
from pytest_nvbenjo.backends.onnx import sessions
from pytest_nvbenjo.backends.onnx.events import Arguments, Node, read_events
from pytest_nvbenjo.backends.onnx.probe import compute_device_peak
from pytest_nvbenjo.backends.torch import cuda, devices, settings
from pytest_nvbenjo.backends.torch.probe import TorchProbe
from pytest_nvbenjo.backends.torch.twin import TorchTwinFactory
from pytest_nvbenjo.errors import DeviceUnavailable
from pytest_nvbenjo.measure.targets import LocalTarget
from pytest_nvbenjo.options import Options
from pytest_nvbenjo.plugin.worker_lock import WorkerLock
from pytest_nvbenjo.policy import Policy
from pytest_nvbenjo.system import gpu, machine


def raise_unsupported(*arguments):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def two_cards(monkeypatch):
    monkeypatch.setattr(gpu, "get_gpus", lambda: (gpu.GpuDevice("a"), gpu.GpuDevice("b")))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", lambda uuid: uuid[-1])


@pytest.mark.parametrize(("visible", "handles"), [("1,0", "ba"), ("GPU-b", "b"), ("", ""), ("0,-1,1", "a"), ("7", "")])
def test_cuda_visible_devices(two_cards, monkeypatch, visible, handles):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert "".join(card.handle for card in gpu.get_visible_gpus()) == handles


@pytest.mark.parametrize(
    ("processes", "memory", "others"),
    [
        ([(os.getpid(), 5), (1, 9)], 5, 1),
        ([(1, 9)], None, 0),
        ([(os.getpid(), 0)], None, 0),
        ([(os.getpid(), None)], None, 0),
        ([], None, None),
    ],
    ids=["plain", "host pid", "container", "wddm", "hidden"],
)
def test_the_process_list(monkeypatch, processes, memory, others):
    listed = [SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in processes]
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", lambda handle: listed)
    assert (gpu.GpuDevice("a").get_process_memory(), gpu.GpuDevice("a").count_other_processes()) == (memory, others)


def test_idle_is_not_throttled_and_unsupported_is_none(monkeypatch):
    for bits, reasons in ((0x1 | 0x2, []), (0x4 | 0x20, ["power cap", "thermal"])):
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda handle, bits=bits: bits)
        assert gpu.GpuDevice("a").list_throttle_reasons() == reasons
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", raise_unsupported)
    assert gpu.GpuDevice("a").get_energy() is None


def test_a_gpu_that_torch_cannot_use_counts_as_present(two_cards, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(DeviceUnavailable) as error:
        devices.require_device("cuda:1")
    assert error.value.present


def test_the_device_in_use_is_the_one_waited_for(monkeypatch):
    waited = []
    monkeypatch.setattr(torch.cuda, "synchronize", waited.append)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    devices.create_synchronizer({"cpu", "cuda:1"})()
    assert waited == [torch.device("cuda:1")]


def test_the_wait_is_inside_the_timer():
    queue = []
    side = LocalTarget([lambda: queue.append(0.01)], synchronize=lambda: time.sleep(queue.pop() if queue else 0))
    assert min(side.run_block(0, 3).wall) >= 0.01


def test_an_arenas_peak_leaves_out_what_it_held_before():
    nodes = [
        Node("n", args=Arguments(mem_bytes_requested_in_use=level, mem_requested_in_use_delta=delta))
        for level, delta in ((110, 10), (170, 60), (120, -50))
    ]
    assert (compute_device_peak(nodes), compute_device_peak([Node("n")])) == (70, None)


def test_a_gpu_has_a_key_of_its_own():
    keys = {
        machine.detect_hardware(*device).get_key()
        for device in [("cpu",), ("cuda:0", "H100"), ("cuda:1", "H100"), ("cuda:0", "A10")]
    }
    assert len(keys) == 3


@pytest.mark.parametrize(
    ("code", "is_present"),
    [(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, True), (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, False)],
)
def test_a_broken_driver_fails_in_ci_and_a_missing_one_skips(monkeypatch, code, is_present):
    def raise_error():
        raise pynvml.NVMLError(code)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlInit", raise_error)
    monkeypatch.setattr(gpu, "_enumerate_gpus", gpu._enumerate_gpus.__wrapped__)
    with pytest.raises(DeviceUnavailable) as error:
        require_device("cuda")
    assert Policy(is_ci=True).should_skip(error.value) != is_present


def test_a_mig_slice_is_found_and_every_architecture_has_a_name(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="1"))
    monkeypatch.setattr(gpu, "find_gpu_by_uuid", {"MIG-1": "slice"}.get)
    assert devices.find_gpu("cuda:0") == "slice"
    assert (gpu._ARCHITECTURES[9], 13 in gpu._ARCHITECTURES) == ("Hopper", True)


@pytest.mark.parametrize(("reasons", "clock", "expected"), [(0x4, 1700, False), (0x20, 1000, True), (0x1, 300, False)])
def test_only_a_forced_low_clock_is_throttling(monkeypatch, reasons, clock, expected):
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda handle: reasons)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetClockInfo", lambda handle, kind: clock)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxClockInfo", lambda handle, kind: 1980)
    assert gpu.GpuDevice("a").is_throttled() == expected


def test_the_peak_counts_graph_pools_and_the_asynchronous_allocator(monkeypatch):
    class Graph:
        def replay(self):
            pass

        def pool(self):
            return (0, 7)

    statistics = {f"requested_bytes.all.{name}": 0 for name in ("current", "peak")}
    statistics |= {"allocated_bytes.all.current": 10, "allocated_bytes.all.peak": 50}
    segments = [{"segment_pool_id": pool, "total_size": size} for pool, size in [((0, 7), 300), ((0, 0), 9000)]]
    for name, value in {
        "CUDAGraph": Graph,
        "memory_stats": lambda device: statistics,
        "reset_peak_memory_stats": lambda device: None,
        "memory_snapshot": lambda: segments,
        "get_allocator_backend": lambda: "native",
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    assert cuda.measure_peak(lambda: Graph().replay(), ["cuda:0"]) == 300
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    assert cuda.measure_peak(lambda: None, ["cuda:0"]) == 40


def trace_on_fake_gpu(function):
    """torch's own dispatch and shape logic run on fake tensors, which need no GPU."""
    with FakeTensorMode():
        matrix, probe = torch.empty(8, 8, device="cuda"), TorchProbe(2)
        with probe.trace_call():
            function(matrix)
        probe._count_weights = lambda: (None, None)
        trace = probe.build_trace()
    config = ReplayConfig("cuda:0", settings=trace.settings)
    return trace, TorchTwinFactory(trace.recipe, config).structure


def test_gpu_edits_are_recorded_and_diffed_on_fake_tensors(monkeypatch):
    monkeypatch.setattr(devices, "get_cuda_versions", dict)

    def multiply_in_tf32(matrix):
        matrix = matrix.relu()
        with settings.apply_settings({"cuda.matmul.fp32_precision": "tf32"}):
            return matrix.mm(matrix)

    def list_changes(function):
        return sorted(
            (key.name, count)
            for key, count in diff_structures(old, trace_on_fake_gpu(function)[1]).count_changes.items()
        )

    trace, old = trace_on_fake_gpu(lambda matrix: (hidden := matrix.relu()).mm(hidden))
    assert trace.devices == {"cuda:0"}
    assert {"torch cuda.matmul.allow_fp16_accumulation", "torch cuda.blas"} <= trace.settings.keys()
    assert list_changes(multiply_in_tf32) == [("aten.mm", -1), ("aten.mm", 1)]
    assert list_changes(lambda matrix: (hidden := matrix.relu()).mm(hidden).cpu()) == [("aten._to_copy", 1)]


def test_every_setting_can_be_written_back():
    for name, value in settings.read_settings(has_cuda=True).items():
        settings._SWITCHES[name].set_value(value)
        assert settings.read_settings(has_cuda=True)[name] == value


def test_the_first_output_survives_a_reused_buffer():
    buffer = torch.zeros(1)
    assert measure_model(lambda: {"count": buffer.add_(1)}).output["count"].item() == 1


def test_tensorrt_gets_options_in_the_form_that_it_accepts():
    reported = {
        "trt_fp16_enable": "1",
        "trt_dump_subgraphs": "0",
        "trt_min_subgraph_size": "1",
        "trt_engine_cache_path": "",
    }
    expected = {"trt_fp16_enable": "True", "trt_dump_subgraphs": "False", "trt_min_subgraph_size": "1"}
    assert sessions.normalize_options(reported) == expected
    for provider, key in (("tensorrt", "trt_cuda_graph_enable"), ("nvtensorrtrtx", "enable_cuda_graph")):
        assert list(sessions.choose_providers(Options(providers=provider, cuda_graphs=True))[0][1]) == [key]


def test_coreml_is_the_mps_device_and_no_provider_reaches_torchs_synchronizer():
    session = SimpleNamespace(get_providers=lambda: [sessions.COREML], get_provider_options=dict)
    assert sessions.get_device(session) == "mps"
    assert devices.create_synchronizer({"openvino"}) is None


@pytest.mark.parametrize(
    ("has_kernels", "provider", "seconds"), [(True, "CUDA", 70e-6), (False, "CUDA (host time)", 5e-6)]
)
def test_a_cuda_profile_shows_device_times_or_says_that_it_does_not(tmp_path, has_kernels, provider, seconds):
    node = {"name": "a_kernel_time", "cat": "Node", "ts": 1, "dur": 5, "args": {"provider": "CUDAExecutionProvider"}}
    kernels = [{"name": "gemm", "cat": "Kernel", "ts": 3, "dur": duration} for duration in (30, 40)] * has_kernels
    (tmp_path / "profile.json").write_text(json.dumps([node, *kernels, {"name": "model_run", "ts": 0, "dur": 99}]))
    (event,) = read_events(tmp_path / "profile.json", 0)
    assert (event.provider, event.seconds) == (provider, pytest.approx(seconds))


def test_measurements_on_different_gpus_overlap_and_a_cpu_measurement_excludes_them(tmp_path):
    first, second = (WorkerLock(tmp_path, name) for name in ("gw0", "gw1"))
    with first.hold_shared(), first.hold_gpu("cuda:0"), second.hold_shared():
        with second.hold_gpu("cuda:1"):
            pass
        for name in ("cuda-0", "worker-gw0"):  # The second is what a CPU measurement waits for.
            with pytest.raises(filelock.Timeout), filelock.FileLock(tmp_path / name, timeout=0):
                pass


def test_the_gpu_benchmark_runs_at_a_small_size_on_a_cpu():
    command = [sys.executable, "-m", "benchmarks.gpu", "kernel", "onnx"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    completed = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)
    assert [line.split()[1] for line in completed.stdout.splitlines() if line.startswith("| ")] == [
        "case",
        "kernel",
        "onnx",
    ]
    assert "crashed or timed out: none" in completed.stdout

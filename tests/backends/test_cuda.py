"""Checks against independent values on a real GPU: `tox -e cuda`."""

import numpy as np
import pytest
import torch
from helpers import MIB, check_model, create_onnx_mlp, diff_model, measure_model, parse_onnx_model, save_baseline
from torch import nn

from pytest_nvbenjo import BenchError
from pytest_nvbenjo.backends.onnx import sessions
from pytest_nvbenjo.cli.main import main

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")]
needs_provider = pytest.mark.skipif(not sessions.has_cuda(), reason="needs onnxruntime-gpu")
DEVICES = [f"cuda:{index}" for index in range(min(2, torch.cuda.device_count()))] or ["cuda:0"]


def create_layers(count=10):
    return nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(count)))


@pytest.mark.parametrize("device", DEVICES)
def test_an_asynchronous_kernel_of_known_length(device):
    def launch_kernels():
        with torch.cuda.device(device):
            torch.cuda._sleep(50_000_000)
            return torch.ones(1, device=device)

    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        launch_kernels()
        start.record()
        launch_kernels()
        end.record()
        end.synchronize()
    result = measure_model(launch_kernels)
    assert (result.device, result.latency.median) == (device, pytest.approx(start.elapsed_time(end) / 1000, rel=0.3))


@pytest.mark.parametrize("device", DEVICES)
def test_a_known_allocation_and_a_known_leak(device):
    kept = []
    memory = measure_model(lambda: torch.ones(16 * MIB, device=device), measure_memory=True).memory
    assert (memory.peak, memory.growth_per_call) == (64 * MIB, 0)
    assert memory.gpu_process is None or memory.gpu_process > 64 * MIB
    leak = measure_model(
        lambda: kept.append(torch.ones(MIB, device=device)), measure_memory=True
    ).memory.growth_per_call
    assert leak == pytest.approx(4 * MIB, rel=0.05)


def test_clean_passes_and_ten_percent_fails():
    options = {
        "shape": (4096, 2048),
        "device": "cuda",
        "max_time": 10,
        "latency_tolerance": "5%",
        "measure_memory": False,
    }
    baseline = save_baseline(create_layers(), **options)
    clean, slower = (
        check_model(baseline, create_layers(), **options),
        check_model(baseline, create_layers(11), **options),
    )
    assert (clean.verdict, clean.comparison.method) == ("unchanged", "twin")
    assert (slower.verdict, slower.comparison.method, slower.phases.bound) == ("regressed", "differential", "device")


@pytest.mark.parametrize(
    "options", [{}, {"cuda_graphs": True}, {"precision": "amp_fp16"}, {"timing_basis": "total"}], ids=str
)
def test_a_module_is_timed_in_phases_and_stays_on_the_cpu(options):
    module, data = create_layers(2), torch.randn(1024, 2048)
    result = measure_model(module, data, device="cuda", **options)
    torch.testing.assert_close(result.output.float().cpu(), module(data), atol=0.02, rtol=0.02)
    assert min(result.phases.host_to_device, result.phases.device_to_host, result.phases.cuda_event) > 0


def test_out_of_memory_leaves_the_gpu_usable():
    with pytest.raises(BenchError, match="out of memory"):
        measure_model(lambda: torch.empty(2**42, device="cuda"))
    assert measure_model(create_layers(1), shape=(1, 2048), device="cuda").device == "cuda:0"


@needs_provider
@pytest.mark.parametrize("graphs", [False, True])
def test_onnx_through_io_binding(graphs):
    model, data = create_onnx_mlp(1024, rows=2048), np.ones((2048, 1024), "f")
    options = {"device": "cuda", "cuda_graphs": graphs, "provider_options": {"use_tf32": 0}}
    result = check_model(save_baseline(model, data, **options), model, data, **options)
    np.testing.assert_allclose(result.output[0], measure_model(model, data).output[0], rtol=0.01, atol=0.5)
    assert (result.device, result.comparison.method, result.phases.host_to_device > 0) == ("cuda:0", "twin", True)


@needs_provider
def test_a_known_onnx_allocation():
    model = parse_onnx_model("g (float[4096, 1] a, float[1, 4096] b) => (float[4096, 4096] y) { y = Add(a, b) }")
    assert measure_model(model, device="cuda", measure_memory=True).memory.peak == pytest.approx(64 * MIB, rel=0.01)


def test_the_peak_of_a_cuda_graph():
    class Temporary(nn.Module):
        def forward(self, x):
            return x.expand(64 * MIB).clone()

    data, graph = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        Temporary()(data)
    for result in (
        measure_model(Temporary(), data, device="cuda", cuda_graphs=True, measure_memory=True),
        measure_model(graph.replay, measure_memory=True),
    ):
        assert (result.device, result.memory.peak) == ("cuda:0", pytest.approx(256 * MIB, rel=0.01))


def test_the_phases_of_a_known_kernel():
    def launch_kernels():
        torch.cuda._sleep(10_000_000)
        return torch.ones(1, device="cuda")

    result = measure_model(launch_kernels)
    assert (result.phases.bound, result.phases.device) == ("device", pytest.approx(result.latency.median, rel=0.1))
    assert measure_model(create_layers(30), shape=(1, 2048), device="cuda", precision="fp16").phases.bound == "host"


def test_a_recipe_keeps_streams_waits_and_pinned_memory():
    data, stream = torch.randn(512, 512).pin_memory(), torch.cuda.Stream()

    def run_streams():
        matrix = data.to("cuda", non_blocking=True)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            product = matrix @ matrix
        torch.cuda.current_stream().wait_stream(stream)
        return product.sum().item()

    baseline = save_baseline(run_streams)
    assert {"cuda.event_wait", "aten._local_scalar_dense"} <= {each.name for each in baseline.recipe.operators}
    assert baseline.entry.latency.twin_step_count == len(baseline.recipe.twins["torch"]["examples"][0])
    assert not diff_model(baseline, run_streams).is_changed
    data = data.clone()
    assert {key.name for key in diff_model(baseline, run_streams).structures["torch"].count_changes} == {
        "aten._to_copy"
    }


def test_operators_that_trust_their_indices_leave_the_gpu_usable():
    table, indices = torch.randn(3, 4, device="cuda"), torch.tensor([0, 1, 2, 2], device="cuda")
    targets = torch.tensor([-100, 1, 3], device="cuda")

    def gather_rows():
        bag = nn.functional.embedding_bag(indices, table, indices[:2])
        return bag, nn.functional.nll_loss(table, targets), table.masked_scatter(table > 9, table[0]), table[indices]

    assert check_model(save_baseline(gather_rows), gather_rows, latency_tolerance="1000%").verdict == "unchanged"


def test_doctor_checks_the_gpu(capsys):
    assert main(["doctor"]) == 0
    assert capsys.readouterr().out.count("  ok: ") == 4

"""The timing loop and the memory passes, for any kind of model."""

import asyncio
import gc
import io
import itertools
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import MIB, check_model, measure_model, parse_onnx_model, save_baseline

import pytest_nvbenjo
from pytest_nvbenjo import BenchError
from pytest_nvbenjo.runner.run_trial import Timer

ELEMENTS = 16 * MIB


def create_onnx_with_temporary():
    source = "g (float[1] x, int64[1] size) => (float y) { big = Expand(x, size) y = ReduceMax<keepdims=0>(big) }"
    return parse_onnx_model(source), {"x": np.ones(1, np.float32), "size": np.array([ELEMENTS])}


def create_onnx_callable():
    model, feed = create_onnx_with_temporary()
    run = onnxruntime.InferenceSession(model.SerializeToString()).run
    return lambda: run(None, feed), None


@pytest.mark.skipif(sys.platform == "win32", reason="memray does not run on Windows")
@pytest.mark.parametrize(
    "build",
    [
        lambda: (lambda: torch.ones(ELEMENTS).sum(), None),
        lambda: (lambda: np.ones(ELEMENTS, np.float32).sum(), None),
        create_onnx_with_temporary,
        create_onnx_callable,
    ],
    ids=["torch", "numpy", "onnx", "onnx in a callable"],
)
def test_a_64_mib_temporary_shows_as_64_mib_whatever_ran_before(build):
    for _ in range(2):
        memory = measure_model(*build(), measure_memory=True).memory
        assert (memory.peak, memory.growth_per_call) == (pytest.approx(64 * MIB, rel=0.01), 0)
        measure_model(lambda: torch.ones(2 * ELEMENTS))


def test_a_cache_that_fills_is_no_leak_and_small_objects_are():
    cache, numbers, kept = {}, itertools.count(), []
    assert (
        measure_model(
            lambda: cache.setdefault(next(numbers) % 20, bytearray(MIB)), measure_memory=True
        ).memory.growth_per_call
        == 0
    )
    assert (
        measure_model(
            lambda: kept.append([(next(numbers),) for _ in range(500)]), measure_memory=True
        ).memory.growth_per_call
        > 20_000
    )


def test_what_was_not_measured_is_none():
    result = measure_model(lambda: None)
    assert (result.memory.peak, result.memory.weights, result.parameters, result.phases, result.gpu) == (None,) * 5
    assert measure_model(lambda: None, max_memory="1MiB").verdict == "inconclusive"


def test_the_first_call_stands_apart():
    delays = itertools.chain([0.5], itertools.repeat(0))
    latency = measure_model(lambda: time.sleep(next(delays)), iterations=20).latency
    assert latency.first_call >= 0.5 > latency.median
    assert latency.calls == 20


def test_max_time_caps_the_calls():
    assert measure_model(lambda: time.sleep(0.05), iterations=1000, max_time="0.3s").latency.calls <= 9


async def _run_coroutine():
    await asyncio.sleep(0.02)
    return "done"


def _yield_items():
    time.sleep(0.02)
    yield "done"


def _sleep_and_return(value):
    time.sleep(0.02)
    return value


def test_an_endless_iterator_is_refused_and_a_file_is_not_read():
    with pytest.raises(BenchError, match="does not end"):
        measure_model(itertools.count, hang_timeout=0.2)
    assert measure_model(lambda: io.BytesIO(b"image")).output.read() == b"image"


@pytest.mark.parametrize(
    ("model", "output"),
    [
        (_run_coroutine, "done"),
        (_yield_items, ["done"]),
        (lambda: map(_sleep_and_return, ["done"]), ["done"]),
        (lambda: {"labels": (filter(_sleep_and_return, ["done"]), 1)}, {"labels": (["done"], 1)}),
        (lambda: ThreadPoolExecutor(1).submit(_sleep_and_return, "done"), "done"),
    ],
)
def test_promised_work_is_done_inside_the_timer(model, output):
    async def measure_in_event_loop():
        return measure_model(model)

    for result in (measure_model(model), asyncio.run(measure_in_event_loop())):
        assert (result.output, result.latency.min > 0.015) == (output, True)


def test_a_device_that_did_not_run_labels_nothing():
    with pytest.raises(BenchError, match="cuda:63"):
        measure_model(lambda: torch.ones(1), device="cuda:63")


def test_out_of_memory_is_a_clear_error():
    with pytest.raises(BenchError, match="out of memory"):
        measure_model(lambda: torch.empty(2**46))


def test_a_model_that_raises_later_keeps_its_error_and_changes_nothing():
    calls, threads = itertools.count(), torch.get_num_threads()
    with pytest.raises(ZeroDivisionError):
        measure_model(lambda: 1 / (50 - next(calls)), iterations=100, threads=threads + 1)
    assert torch.get_num_threads() == threads


def test_figures():
    result = measure_model(torch.nn.Linear(4, 2), torch.ones(8, 4), metrics={"fps": 3}, iterations=5)
    assert result.throughput == pytest.approx(8 / result.latency.median)
    assert (result.metrics["fps"], result.parameters) == (pytest.approx(3 * result.throughput), 10)
    frame = result.to_dataframe()
    assert (len(frame), frame.fps.median()) == (5, pytest.approx(result.metrics["fps"]))
    with pytest.raises(AttributeError):
        result.verdict = "saved"


def test_outside_pytest():
    quick = {"iterations": 2, "warmup": 0, "measure_memory": False}
    assert pytest_nvbenjo.benchmark(lambda: time.sleep(0.01), max_latency="1ms", **quick).verdict in (
        "regressed",
        "inconclusive",
    )
    seen = []
    options = {"model": torch.nn.Linear(4, 2), "shape": ("B", 4), "batch_sizes": [1, 3], **quick}
    frame = pytest_nvbenjo.benchmark_models({"linear": options}, lambda done, total, result: seen.append((done, total)))
    assert (frame.batch_size.tolist(), set(frame.model), seen) == ([1, 1, 3, 3], {"linear"}, [(1, 2), (2, 2)])


def test_models_that_refer_to_themselves_do_not_pile_up():
    class Model:
        def __init__(self):
            self.weights, self.hook = np.ones(40 * MIB, np.uint8), self.__call__

        def __call__(self):
            return self.weights[0]

    alive, most = weakref.WeakSet(), 0
    for _ in range(12):
        alive.add(model := Model())
        measure_model(model)
        most = max(most, len(alive))
    assert most <= 4


def test_a_models_own_collections_are_timed_in_full():
    freeze_counts = []
    measure_model(lambda: freeze_counts.append(gc.get_freeze_count()), iterations=5, measure_memory=True)
    assert freeze_counts[-5:] == [gc.get_freeze_count()] * 5


def test_changed_code_passes_only_after_consecutive_calls_that_would_show_a_stall(monkeypatch):
    call_counts, run_trial = [], Timer.run_trial

    def count_calls(*arguments, **keywords):
        call_counts.append(len((trial := run_trial(*arguments, **keywords)).wall))
        return trial

    def create_model(last_line):
        namespace = {"time": time}
        exec(compile(f"def run():\n    time.sleep(0.05)\n    {last_line}", "service.py", "exec"), namespace)
        return namespace["run"]

    options = {"max_time": 30, "latency_tolerance": "1000%", "measure_memory": False, "warmup": 1}
    baseline = save_baseline(create_model("return 1"), **options)
    monkeypatch.setattr(Timer, "run_trial", count_calls)
    assert check_model(baseline, create_model("return abs(1)"), **options).verdict == "unchanged"
    assert call_counts[0] < 12 <= max(call_counts)

"""The memory that a model holds between calls, leaves to the collector, or leaks; and results that it caches."""

import functools
import gc
import time

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from helpers import MIB, check_model, create_onnx_mlp, format_details, measure_model, save_baseline
from torch import nn

TABLE = np.ones(MIB, "B")
UNREAD_TABLE = np.ones(MIB, "B")


class Index:
    def __init__(self, copy=None):
        self.vectors = np.ones((1024, 256), "f")
        self.copy = copy

    def search(self, query):
        return (self.vectors @ query).argmax()


def read_table():
    return TABLE[0]


def measure_retained(model, inputs=None, **options):
    return measure_model(model, inputs, measure_memory=True, **options).memory.retained


@pytest.mark.parametrize(
    "create_value",
    [
        lambda: np.ones(MIB, "B"),
        lambda: np.ones(MIB, "B")[:10],
        lambda: {"key": [torch.ones(MIB // 4)]},
        lambda: [(tensor := torch.ones(MIB // 4)), tensor[:5], tensor.numpy()],
        lambda: bytearray(MIB),
        lambda: pd.DataFrame({"value": np.ones(MIB // 8)}),
        lambda: nn.Linear(512, 512, bias=False),
        lambda: onnxruntime.InferenceSession(create_onnx_mlp(362).SerializeToString()),
        lambda: read_table,
    ],
)
def test_retained_memory_counts_each_buffer_once(create_value):
    assert measure_retained(Index(create_value()).search, np.ones(256, "f")) == pytest.approx(2 * MIB, rel=0.01)


def test_inputs_mapped_files_and_pytests_objects_are_not_retained(request, tmp_path):
    data, mapped = np.ones(MIB, "B"), np.memmap(tmp_path / "index", "B", "w+", shape=MIB)
    assert measure_retained(lambda value: (request, data, mapped[0], read_table()), data) == MIB


def test_a_larger_index_fails_and_names_its_attribute():
    query = np.ones(256, "f")
    result = check_model(save_baseline(Index().search, query), Index(np.ones(4 * MIB, "B")).search, query)
    assert "retained memory regressed: 1.0 MiB -> 5.0 MiB" in format_details(result)
    line_number = Index.__init__.__code__.co_firstlineno + 2
    assert f"+4.0 MiB  held by Index.copy  (tests/runner/test_memory.py:{line_number})" in result.changes


def test_larger_weights_are_one_finding():
    result = check_model(
        save_baseline(nn.Embedding(1000, 256), torch.tensor([1])), nn.Embedding(2000, 256), torch.tensor([1])
    )
    assert [finding.metric for finding in result.findings if finding.kind == "memory"] == ["weights"]


def test_the_total_budget_adds_the_peak_to_what_is_retained():
    def get_verdict(limit):
        return measure_model(lambda: TABLE * 2, measure_memory=True, max_total_memory=limit).verdict

    assert (get_verdict("1.5MiB"), get_verdict("2.5MiB")) == ("regressed", "unchanged")


def test_a_cache_that_another_test_filled_is_not_this_tests(project):
    project.write("pytest.ini", "[pytest]\nbench_max_time = 0.3s\nbench_latency_tolerance = 900%\n")
    project.write_tests("""
        CACHE = {}
        def look_up(key):
            if key not in CACHE:
                CACHE[key] = bytearray(1 << 20)
        def test_first(): look_up(1)
        def test_second(model_bench): model_bench(look_up, 2)
    """)
    project.run("--bench-save", "-k", "second")
    project.run("--bench-json=run.json")
    assert project.read_results()["test_second"]["memory"]["retained_bytes"] == MIB


def test_activations_in_a_reference_cycle_fail():
    def create_model(has_cycle):
        def predict():
            context = {"activations": np.ones(MIB, "B")}
            context["parent"] = context if has_cycle else None

        return predict

    result = check_model(save_baseline(create_model(False)), create_model(True))
    assert [finding.metric for finding in result.findings if finding.kind == "memory"] == ["cyclic_garbage"]
    assert result.memory.cyclic_garbage == pytest.approx(MIB, rel=0.05)
    line_number = create_model(True).__code__.co_firstlineno + 1
    assert any(
        f"reference cycle, allocated in predict, which calls ones  (tests/runner/test_memory.py:{line_number})" in line
        for line in result.changes
    )


class PositionBias(nn.Module):
    def __init__(self, is_per_shape=True, leaks=False):
        super().__init__()
        self.cache, self.history, self.is_per_shape, self.leaks = {}, [], is_per_shape, leaks

    def forward(self, x):
        if (key := len(x) * self.is_per_shape) not in self.cache:
            self.cache[key] = torch.ones(512, 512)
        if self.leaks:
            self.history.append(torch.ones(4096))
        return x + self.cache[key][0, 0]


CYCLE = [torch.ones(length, 64) for length in (8, 16, 24, 32)]


def test_a_bounded_cache_is_retained_memory_and_not_growth():
    result = check_model(save_baseline(PositionBias(False), input_cycle=CYCLE), PositionBias(), input_cycle=CYCLE)
    assert [finding.metric for finding in result.findings if finding.kind == "memory"] == ["retained"]
    assert "+3.0 MiB  held by PositionBias.cache" in format_details(result)


def test_a_cache_hides_no_leak():
    result = check_model(save_baseline(PositionBias(), input_cycle=CYCLE), PositionBias(leaks=True), input_cycle=CYCLE)
    assert "memory leaks: each call keeps 16." in format_details(result)
    line_number = PositionBias.forward.__code__.co_firstlineno + 4
    assert f"PositionBias.history grows in every call  (tests/runner/test_memory.py:{line_number})" in result.changes


def test_a_collection_in_every_call_is_timed():
    def predict():
        time.sleep(0.0005)
        gc.collect() if should_collect else None

    should_collect = False
    baseline = save_baseline(predict, measure_memory=False)
    should_collect = True
    result = check_model(baseline, predict, measure_memory=False, max_latency="5ms")
    assert "latency regressed" in format_details(result)
    assert "which calls gc.collect" in result.changes[0]


def test_generated_inputs_vary_for_a_model_that_caches_its_results():
    cache = {}

    def predict(x):
        if (key := np.asarray(x).tobytes()) not in cache:
            cache[key] = time.sleep(0.02)

    assert measure_model(predict, shape=(4,), warmup=None).latency.median >= 0.02


def test_a_cached_result_for_a_given_input_is_no_improvement():
    def predict(text):
        time.sleep(0.02)
        return [text]

    result = check_model(
        save_baseline(predict, "query", measure_memory=False), functools.cache(predict), "query", measure_memory=False
    )
    assert [(finding.verdict, finding.kind) for finding in result.findings] == [("inconclusive", "unbounded")]
    assert "may only read a cached result" in format_details(result)


def test_a_session_that_each_call_creates_is_no_leak():
    model, feed = create_onnx_mlp().SerializeToString(), {"x": np.ones((4, 64), "f")}
    result = measure_model(lambda: onnxruntime.InferenceSession(model).run(None, feed), measure_memory=True)
    assert result.memory.growth_per_call == 0

"""The same answer: against a baseline, and between models that are compared in one run."""

import json

import numpy as np
import onnx
import pytest
import torch
from helpers import check_model, create_onnx_mlp, format_details, save_baseline
from hypothesis import given
from hypothesis import strategies as st

from pytest_nvbenjo.analysis.outputs import compare_outputs, compare_summaries, summarize_output
from pytest_nvbenjo.cli.main import main

OPTIONS = {"measure_memory": False, "latency_tolerance": "100000%"}
VALUES = np.random.default_rng(0).normal(size=5000)


def list_verdicts(old, new, tolerance):
    summaries = summarize_output(old, tolerance), summarize_output(new, tolerance)
    return [finding.verdict for finding in compare_summaries(*summaries, is_revision=False)]


@given(st.integers(0, 10_000), st.sampled_from([1, 7, 33, 5000]), st.booleans())
def test_the_projections_measure_the_error_within_a_factor_of_two(seed, size, is_one_value):
    generator, values = np.random.default_rng(seed), VALUES[:size]
    error = np.eye(1, size, seed % size)[0] if is_one_value else generator.normal(size=size)
    changed = values + 0.01 * error * np.linalg.norm(values) / np.linalg.norm(error)
    assert (list_verdicts(values, changed, 0.02), list_verdicts(values, changed, 0.005)) == ([], ["regressed"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            {"logits": torch.ones(3), "hidden": 1e6 * torch.ones(99)},
            {"logits": torch.zeros(3), "hidden": 1e6 * torch.ones(99)},
        ),
        ([("cat", 0.9)], [("dog", 0.9)]),
        ([0.5, 0.5], [0.5, 0.6]),
        (np.array([1, -np.inf]), np.array([-np.inf, 1])),
        (torch.ones(4, dtype=torch.bfloat16), torch.ones(5, dtype=torch.bfloat16)),
    ],
)
def test_any_part_of_an_output_counts(old, new):
    assert (list_verdicts(old, old, 0.001), list_verdicts(old, new, 0.001)) == ([], ["regressed"])
    assert (len(compare_outputs(old, old, 0.001, "a")), len(compare_outputs(old, new, 0.001, "a"))) == (0, 1)


def test_only_a_tolerance_stores_and_gates_the_values():
    plain = save_baseline(lambda: VALUES * 1, **OPTIONS)
    assert plain.entry.output.projections == []
    assert check_model(plain, lambda: VALUES * 2, **OPTIONS).verdict == "unchanged"
    assert "it was finite, and is now NaN throughout" in format_details(
        check_model(plain, lambda: VALUES * np.nan, **OPTIONS)
    )
    assert check_model(plain, lambda: VALUES * 1, output_tolerance="1%", **OPTIONS).verdict == "new"
    exact = save_baseline(lambda: VALUES * 1, output_tolerance="1%", **OPTIONS)
    result = check_model(exact, lambda: VALUES * 1.1, output_tolerance="1%", **OPTIONS)
    assert "the output differs from the baseline's by 9.7% (output_tolerance 1%)" in format_details(result)


GROUP = """
    import time
    def create_model(seconds, value=1.0):
        return lambda x: time.sleep(seconds) or [x * value]
    def test_export(model_bench):
        models = {"torch": create_model(0.03), "onnx": create_model(*eval(os.environ["EXPORT"]))}
        results = model_bench.compare_models(models, 2.0, min_speedup=3, output_tolerance="1%")
        assert results["onnx"].speedup.reference == "torch"
"""


def test_a_group_gates_its_speed_up_and_its_output_without_a_baseline(project):
    project.write_tests(GROUP)
    assert project.run("-n1", "--bench-markdown=run.md", "--bench-html=run.html", EXPORT="0.001,", CI="true").ret == 0
    assert all("x as fast" in (project.path / name).read_text() for name in ("run.md", "run.html"))
    project.run(EXPORT="0.09, 1.5").stdout.fnmatch_lines(
        ["onnx:", "0.?? times as fast as torch (*), below min_speedup 3", "the output differs from torch's by 50%*"]
    )
    assert not project.baselines.exists()


def test_bad_groups_are_refused(project):
    project.write_tests("""
        def test_list(model_bench): model_bench.compare_models([model, model])
        def test_factor(model_bench): model_bench.compare_models({"a": model, "b": model}, min_speedup="fast")
        def test_single(model_bench): model_bench(model, min_speedup=2)
    """)
    project.run().stdout.fnmatch_lines(
        [
            "models: expected a mapping*got a list",
            "min_speedup='fast': expected a factor*",
            "min_speedup=2 needs several*",
        ]
    )


def test_the_command_compares_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.onnx", "b.onnx"):
        onnx.save(create_onnx_mlp(), name)
    start = ["run", "a.onnx", "b.onnx", "--threads=1", "--max-time=1s", "--output-tolerance=0%"]
    assert main([*start, "--min-speedup=0.01", "--json=run.json"]) == 0
    results = json.loads((tmp_path / "run.json").read_text())["results"]
    assert [(each["id"], each["speedup"]["reference"]) for each in results] == [
        ("compared::a.onnx", "a.onnx"),
        ("compared::b.onnx", "a.onnx"),
    ]
    assert (main([*start, "--min-speedup=100"]), main([*start, "--save"])) == (1, 2)

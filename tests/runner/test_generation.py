"""The time to the first token and the time per token are each stored, gated and budgeted."""

import json

import pytest
from msgspec import structs

from pytest_nvbenjo import BenchError
from pytest_nvbenjo.analysis.generation import judge_time_per_token
from pytest_nvbenjo.options import parse_options, resolve_options
from pytest_nvbenjo.results import Comparison, Generation, Latency, Result

SUITE = """
    import time, torch
    class Generator(torch.nn.Module):
        def generate(self, ids, max_new_tokens, **keywords):
            time.sleep(float(os.environ.get("PREFILL", 0.002)))
            time.sleep(0.005 * (max_new_tokens - 1))
    def test_generate(model_bench):
        budgets = eval(os.environ.get("BUDGET", "{}"))
        model_bench(Generator(), torch.ones(1, 4), generate=9, measure_memory=False, **budgets)
"""


def test_a_slower_prefill_cannot_hide_behind_the_decoding_steps(project):
    project.write_tests(SUITE)
    project.run("--bench-save")
    path = project.list_entries()["test_generate"]
    assert json.loads(path.read_text())["token_times"]["time_to_first_token_s"] >= 0.002
    budgets = '{"max_time_to_first_token": "10ms", "max_time_per_token": "1ms"}'
    run = project.run("--bench-json=run.json", PREFILL=0.05, BUDGET=budgets)
    run.stdout.fnmatch_lines(
        ["over budget: time to first token*", "over budget: time per token*", "first token:", "latency regressed*"]
    )
    assert {finding["kind"] for finding in project.read_results()["test_generate"]["findings"]} == {"budget"}

    # An earlier release stored neither.
    project.list_entries()["test_generate::first token"].unlink()
    path.write_text(json.dumps(json.loads(path.read_text()) | {"token_times": None}))
    assert project.run(CI="true").ret == 0


def create_result(seconds, change, is_work_changed):
    comparison = Comparison(
        method="differential",
        is_work_changed=is_work_changed,
        baseline_machine="",
        baseline_commit=None,
        baseline_latency=seconds,
        latency_change=change,
        latency_interval=(0.75 * change, 1.25 * change),
        mean_change=change,
        resolution=0.05,
        latency_tolerance=0.05,
        twin_coverage=1,
        memory_change=None,
    )
    return Result(id="", device="cpu", latency=Latency(median=seconds, mean=seconds), comparison=comparison)


def test_a_slower_step_cannot_hide_behind_a_long_prefill():
    generation = Generation(tokens=11, time_to_first_token=0.9, time_per_token=0.012, tokens_per_second=1)
    whole = structs.replace(create_result(1.02, 0.02, True), generation=generation)
    (finding,) = judge_time_per_token(whole, create_result(0.9, 0.03, False))
    assert finding.text == "time per token regressed: +20% (tolerance 5%), 10.0 ms -> 12.0 ms on this machine"
    assert not judge_time_per_token(whole, create_result(0.9, 0.0227, True))


def test_token_budgets_need_generate():
    with pytest.raises(BenchError, match=r"max_time_per_token=5.00 ms needs generate"):
        resolve_options(parse_options({"max_time_per_token": "5ms"}))

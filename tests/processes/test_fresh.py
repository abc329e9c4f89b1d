"""A slowdown that only the stored ratio shows is repeated in fresh processes. Nothing else runs a test twice."""

import math
import time

import pytest
from helpers import save_baseline
from msgspec import structs

from pytest_nvbenjo.options import Options
from pytest_nvbenjo.runner import compare_baseline
from pytest_nvbenjo.runner.case import Case, RunConfig
from pytest_nvbenjo.runner.run_case import run_case

ALWAYS_CONFIRM = "from pytest_nvbenjo.runner import compare_baseline; compare_baseline.EXTREME_CHANGE = 99"
OPTIONS = Options(max_time=0.6, latency_tolerance=2.0, measure_memory=False)


def create_sleeping_model(seconds):
    return lambda: time.sleep(seconds)


@pytest.fixture(scope="module")
def fast():
    return save_baseline(create_sleeping_model(0.002), measure_memory=False)


@pytest.mark.parametrize(
    ("same_operators", "answers", "verdict", "note"),
    [
        (True, ["fast"], "unchanged", "did not repeat"),
        (True, ["slow", "slow", "fast"], "unchanged", "did not repeat"),
        (True, ["slow", "slow", "slow"], "regressed", ""),
        (False, ["slow"], "regressed", ""),
        (True, ["the port is taken"], "regressed", "not confirmed in a fresh process: the port is taken"),
    ],
)
def test_a_suspect_fails_only_if_fresh_processes_agree(monkeypatch, fast, same_operators, answers, verdict, note):
    monkeypatch.setattr(compare_baseline, "EXTREME_CHANGE", math.inf)
    old = fast if same_operators else structs.replace(fast, entry=structs.replace(fast.entry, fingerprint="other"))
    cases = {
        name: Case("case", create_sleeping_model(seconds), None, OPTIONS, [])
        for name, seconds in [("fast", 0.002), ("slow", 0.04)]
    }
    remaining = list(answers)

    def repeat_case(baseline, should_reuse):
        answer = remaining.pop(0)
        return run_case(cases[answer], [fast], RunConfig()).assessment if answer in cases else answer

    result = run_case(cases["slow"], [old], RunConfig(repeat=repeat_case)).result
    assert (result.verdict, remaining) == (verdict, [])
    assert note in " ".join(result.notes)


def test_fixtures_run_once_in_a_save_and_in_a_failure_that_the_diff_shows(project):
    project.write("conftest.py", ALWAYS_CONFIRM)
    project.write_tests("""
        import torch

        @pytest.fixture
        def matrix():
            open("fixture.log", "a").write("x")
            return torch.eye(256)

        def test_products(model_bench, matrix):
            count = int(os.environ.get("COUNT", 1))
            model_bench(lambda: [(matrix @ matrix).sum() for _ in range(count)], threads=1)
    """)
    project.run("--bench-save", "--bench-fresh-process=yes").assert_outcomes(passed=1)
    project.run("--bench-fresh-process=yes", "--bench-latency-tolerance=50%", COUNT=6).assert_outcomes(failed=1)
    assert (project.path / "fixture.log").read_text() == "xx"


@pytest.mark.parametrize(
    ("body", "timeout", "reason"),
    [
        ("open('password', 'x').close()", "200s", "*FileExistsError at test_perf.py*"),
        ("FileLock('lock').acquire()", "5s", "*did not answer*"),
    ],
)
def test_a_test_that_cannot_run_twice_fails_with_a_note(project, body, timeout, reason):
    project.write("conftest.py", ALWAYS_CONFIRM)
    project.write_tests("def test_once(model_bench): model_bench(model)")
    project.run("--bench-save")
    project.write_tests(f"""
        from filelock import FileLock

        def test_once(model_bench):
            held = {body}
            model_bench(model, hang_timeout="{timeout}")
    """)
    result = project.run("--bench-fresh-process=yes", "--bench-json=run.json", SLEEP=0.1)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines([f"*not confirmed in a fresh process:{reason}"])
    assert "password" not in (project.path / "run.json").read_text()

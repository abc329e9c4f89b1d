"""The statistics and the rule, on made-up samples and a made-up clock."""

import math
import time
from statistics import NormalDist

import numpy as np
import pytest
from helpers import HARDWARE, MIB, create_baseline, create_ratio, create_timing
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from pytest_nvbenjo.analysis import budgets, noise_model
from pytest_nvbenjo.analysis.assessment import CostSamples, WorkDiff, assess_latency
from pytest_nvbenjo.analysis.baseline_choice import choose_entry, compute_generation
from pytest_nvbenjo.analysis.decision import compute_interval, decide_latency, should_stop
from pytest_nvbenjo.analysis.diff_python import LineChange, PythonDiff
from pytest_nvbenjo.analysis.diff_traces import OperatorKey, Structure, diff_structures
from pytest_nvbenjo.analysis.differential import (
    CostChange,
    OperatorSamples,
    add_serial_estimate,
    compute_operator_costs,
)
from pytest_nvbenjo.analysis.explanation import WorkDetails, explain_change
from pytest_nvbenjo.analysis.operator_causes import list_operators
from pytest_nvbenjo.analysis.statistics import estimate_mean_ratio, estimate_typical_ratio
from pytest_nvbenjo.analysis.stored_ratio import ComparisonContext, compare_timings
from pytest_nvbenjo.analysis.summary import summarize_trials
from pytest_nvbenjo.analysis.verdict import Judgement, find_redeclaration, judge_entry
from pytest_nvbenjo.baselines.entry import CodeLine, Operator, PythonCode
from pytest_nvbenjo.measure.generic import estimate_interpreter_fraction
from pytest_nvbenjo.measure.loop import RoundSample, Trial, alternate_targets
from pytest_nvbenjo.measure.targets import Block, LocalTarget
from pytest_nvbenjo.options import Options
from pytest_nvbenjo.policy import Policy
from pytest_nvbenjo.results import Finding, Memory, combine_findings
from pytest_nvbenjo.system import contention
from pytest_nvbenjo.units import format_change

OTHER_CPU = structs.replace(HARDWARE, cpu="Other CPU")
TIMES = st.lists(st.tuples(st.floats(1e-6, 10), st.floats(1e-6, 10)), min_size=1, max_size=40)


@pytest.mark.parametrize("estimator", [estimate_typical_ratio, estimate_mean_ratio])
@given(TIMES, st.floats(0.1, 10))
def test_scaling_one_side_shifts_the_estimate_and_keeps_its_error(estimator, pairs, factor):
    above, below = zip(*pairs, strict=True)
    plain, scaled = estimator(above, below), estimator([each * factor for each in above], below)
    assert scaled.value - plain.value == pytest.approx(math.log(factor), abs=1e-9)
    assert scaled.error == pytest.approx(plain.error, rel=1e-6)
    assert plain.error > 0


@pytest.mark.parametrize("estimator", [estimate_typical_ratio, estimate_mean_ratio])
def test_the_interval_holds_the_truth(estimator):
    random = np.random.default_rng(0)
    estimates = [
        estimator(np.exp(random.normal(0.1, 0.04, 20)), np.exp(random.normal(0, 0.04, 20))) for _ in range(500)
    ]
    assert 0.88 < np.mean([abs(value - 0.1) < 1.96 * error for value, error in estimates]) < 0.99


class Machine:
    """Its speed wanders between 1 and 2 times, and every side feels that."""

    def __init__(self, seed):
        self.random, self.now = np.random.default_rng(seed), seed * 1.7

    def create_target(self, cost, threads=1, waited=0.0):
        machine = self

        class TimingTarget:
            calls = 0

            def run_block(self, first, calls):
                times = []
                for _ in range(calls):
                    self.calls += 1
                    times.append(
                        cost(self.calls) * (1.5 + 0.5 * math.sin(machine.now)) * machine.random.lognormal(0, 0.02)
                    )
                    machine.now += times[-1]
                total = sum(times)
                return Block(times, times, total, total, total * (threads - 1), total * waited)

        return TimingTarget()

    def measure_timing(self, cost, external_load=1.0, **keywords):
        targets = {
            "model": self.create_target(cost, **keywords),
            "twin": self.create_target(lambda _: 0.004, **keywords),
        }
        calibration = {name: (self.create_target(lambda _: 1e-4), 3) for name in ("interpreter", "numeric")}
        trials = [
            alternate_targets(
                targets,
                calibration,
                example_count=1,
                block_size=3,
                count_remaining_calls=lambda trial: 90 - len(trial.wall),
            )
            for _ in range(3)
        ]
        for trial in trials:
            trial.external_load = external_load
        return summarize_trials(trials, 3)


def decide_verdict(old, new, **context):
    return decide_latency(compare_timings(old, new, ComparisonContext(**context)), 0.05)


def count_verdicts(cost, **keywords):
    old = Machine(0).measure_timing(lambda _: 0.004)
    return {decide_verdict(old, Machine(seed).measure_timing(cost, **keywords)).verdict for seed in range(1, 15)}


def test_verdicts_on_a_wandering_machine():
    assert count_verdicts(lambda _: 0.004) == {"unchanged"}
    assert count_verdicts(lambda _: 0.004 * 1.15) == {"regressed"}
    assert count_verdicts(lambda _: 0.004 / 3) == {"improved"}


def test_a_stall_in_one_call_of_ten_fails_and_a_lone_one_does_not():
    assert count_verdicts(lambda call: 0.03 if call % 10 == 0 else 0.004) == {"regressed"}
    assert count_verdicts(lambda call: 0.5 if call == 50 else 0.004) == {"unchanged"}


def test_stalls_fail_although_the_reference_has_drifted():
    old = create_timing(is_threaded=True)
    assert decide_verdict(old, create_timing(0.95, mean=1.2, is_threaded=True)).verdict == "regressed"
    assert decide_verdict(old, create_timing(1.2, is_threaded=True)).verdict == "inconclusive"


def test_a_new_target_subtracts_its_waits_from_its_first_block(monkeypatch):
    """Each trial has a new twin. If its waits counted, a baseline that is saved under load would fail later runs."""
    start = time.perf_counter()
    monkeypatch.setattr(contention, "read_thread_clocks", lambda: (now := time.perf_counter(), (now - start) * 0.9))
    block = LocalTarget([lambda: time.sleep(0.01)]).run_block(0, 1)
    assert block.without_cpu_wait == pytest.approx([block.total_without_cpu_wait], rel=0.5)
    assert block.without_cpu_wait < block.wall


def test_threads_without_cores_hide_no_large_slowdown():
    assert count_verdicts(lambda _: 0.004, threads=2, waited=0.5) == {"unchanged"}
    assert count_verdicts(lambda _: 0.004 * 2.1, threads=2, waited=0.5) == {"inconclusive"}
    assert count_verdicts(lambda _: 0.04, threads=2, waited=0.5) == {"regressed"}


def test_threads_that_wait_only_for_each_other_are_not_contended():
    assert count_verdicts(lambda _: 0.004 * 1.3, threads=2, waited=1.5, external_load=0.02) == {"regressed"}


@given(st.floats(0.3, 5), st.floats(1, 2), st.floats(0.001, 0.2))
def test_a_slower_model_never_does_better(slowdown, more, error):
    first, second = (
        decide_verdict(create_timing(), create_timing(each, error=error)) for each in (slowdown, slowdown * more)
    )
    assert first.verdict != "regressed" or (second.verdict == "regressed" and slowdown > 1.05)
    low, high = compute_interval(first.evidence)
    assert low < slowdown - 1 < high


def judge_work(old=None, work=None, samples=None, tolerance=0.05, **changes):
    old = old or create_baseline().entry
    new = structs.replace(old, **changes)
    timings, is_same_twin = (old.latency, new.latency), old.recipe == new.recipe
    assessment = assess_latency(old, new, timings, work or WorkDiff(), samples, is_same_twin=is_same_twin)
    findings, comparison = judge_entry(old, new, assessment, Options(latency_tolerance=tolerance))
    return combine_findings(findings), "\n".join(finding.text for finding in findings), comparison, findings


def test_a_failure_gives_its_figures_on_this_machine():
    found, text, comparison, _ = judge_work(latency=create_timing(1.18, machine=1.5))
    assert (found, comparison.method) == ("regressed", "twin")
    assert text.startswith("latency regressed: +18% (+")
    assert text.endswith("tolerance 5%), 15.0 ms -> 17.7 ms on this machine")
    assert list(map(format_change, (0.5, 16.4, 18432.76))) == ["+50%", "17x", "over 1000x"]


def test_an_upgrade_that_slows_the_twin_too_fails_or_is_inconclusive():
    assert judge_work(latency=create_timing(runtime=4), versions={"torch": "2.15.0"})[0] == "regressed"
    found, text, _, findings = judge_work(versions={"torch": "2.15.0"}, tolerance=4.0)
    assert found == "inconclusive"
    assert "torch 2.14.1 -> 2.15.0" in text
    assert findings[0].remedy == "upgrade"


def test_on_another_cpu_the_stored_ratio_has_a_wider_resolution():
    found, _, comparison, _ = judge_work(hardware=OTHER_CPU, latency=create_timing(1.08, machine=2))
    assert found == "unchanged"
    assert comparison.resolution > 3 * judge_work()[2].resolution
    assert judge_work(hardware=OTHER_CPU, latency=create_timing(1.5, machine=2))[0] == "regressed"


def time_without_twin(slowdown=1.0, numeric=25, **changes):
    ratios = {"interpreter": create_ratio(30 * slowdown), "numeric": create_ratio(numeric * slowdown)}
    return structs.replace(create_timing(slowdown, **changes), ratios=ratios)


def test_python_code_is_held_against_the_interpreter_alone():
    fractions = [estimate_interpreter_fraction(calls, steps=30) for calls in (10, 30_000)]
    readings = [
        decide_verdict(time_without_twin(interpreter_fraction=fraction), time_without_twin(numeric=20)).evidence.change
        for fraction in fractions
    ]
    assert readings == pytest.approx([math.log(0.8) / 2, 0])


def test_without_a_twin_only_changed_work_or_idle_time_fails_within_what_a_machine_can_cause():
    old = time_without_twin()
    assert decide_verdict(old, time_without_twin(1.9)).verdict == "inconclusive"
    assert decide_verdict(old, time_without_twin(2.6)).verdict == "regressed"
    assert decide_verdict(old, time_without_twin(1.3), changed_fraction=0.3).verdict == "regressed"
    assert decide_verdict(old, time_without_twin(1.3, idle_fraction=0.23)).verdict == "regressed"


def test_in_ci_changed_work_fails_unless_a_large_slowdown_is_ruled_out():
    old = create_baseline(latency=time_without_twin(), versions={}).entry
    changed, contended = WorkDiff(python=PythonDiff(0.9, 0, True)), time_without_twin(3, is_contended=True)

    def is_failure(work, latency, is_ci=True):
        return any(map(Policy(is_ci).is_failure, judge_work(old, work, latency=latency)[3]))

    assert is_failure(changed, contended)
    assert not is_failure(changed, contended, is_ci=False)
    assert not is_failure(WorkDiff(), contended)
    assert not is_failure(changed, time_without_twin())


def test_another_cpu_does_not_fail_a_compiled_model_for_its_kernels():
    def judge_settings(**settings):
        return judge_work(create_baseline(settings=settings).entry, latency=create_timing(1.8), hardware=OTHER_CPU)[0]

    assert (judge_settings(), judge_settings(**{"compiled graphs": "1"})) == ("regressed", "inconclusive")


def test_a_barrier_that_waits_for_a_starved_thread_is_no_regression():
    def summarize_calls(call, helpers_waited):
        sample = RoundSample(call, call, call, 0, helpers_waited, helpers_waited)
        return summarize_trials([Trial([{"model": sample}] * 20)], 1)

    idle = summarize_calls(40e-6, 0)
    assert decide_verdict(idle, summarize_calls(5e-3, 4.97e-3)).verdict == "inconclusive"
    assert decide_verdict(idle, summarize_calls(5e-3, 2e-3)).verdict == "regressed"


@pytest.mark.parametrize("changes", [{"recipe": "0" * 24}, {"latency": create_timing(replay=0)}])
def test_a_ratio_holds_only_for_the_replay_that_gave_it(changes):
    assert judge_work(**changes)[2].method == "generic"


def test_the_schedule_spends_no_more_than_the_false_alarm_probability():
    stopping_counts = [
        count for count in range(1, 9) if should_stop(decide_verdict(create_timing(), create_timing(2)), count)
    ]
    assert tuple(stopping_counts) == noise_model.FAILING_TRIAL_COUNTS
    spent = sum(NormalDist().cdf(-value) for value in noise_model.CRITICAL_VALUES.values()) * len(stopping_counts)
    assert spent == pytest.approx(noise_model.FALSE_ALARM_PROBABILITY)
    assert should_stop(decide_verdict(create_timing(), create_timing()), 1)


SECONDS = {"mm": 1e-3, "relu": 5e-5, "copy": 2e-4, "view": 2e-6, "custom": 3e-3}
LAYERS = ["mm"] * 9 + ["copy"] * 5


def judge_edit(before, after, slowdown, *, old=None, python=None, delay_probability=0.0, coverage=1.0, **changes):
    """A 10 ms model whose twins run on a machine of another speed. `slowdown` is what the whole call shows."""
    generator = np.random.default_rng(0)
    keys = [
        [OperatorKey(name, name, name != "custom", is_view=name == "view") for name in names]
        for names in (before, after)
    ]
    difference = diff_structures(*(Structure(repr(each), each) for each in keys))

    def sample_operators(all_keys):
        replayed = [key for key in all_keys if key.is_replayable]
        seconds = (
            1.7 * np.array([SECONDS[key.name] for key in replayed]) * generator.lognormal(0, 0.03, (10, len(replayed)))
        )
        return OperatorSamples(replayed, seconds + 3e-3 * (generator.random(seconds.shape) < delay_probability))

    costs = [
        [compute_operator_costs(difference, *map(sample_operators, keys), delay_probability > 0)] for _ in range(2)
    ]
    work = WorkDiff({"torch": difference}, python or PythonDiff(), key_seconds=SECONDS)
    latency = create_timing(slowdown)
    latency = structs.replace(latency, ratios=latency.ratios | {"twin": create_ratio(slowdown / coverage)})
    samples = CostSamples(costs, SECONDS.keys() - {"custom"}, None, 0.0)
    return judge_work(old, work, samples, 0.01, latency=latency, hardware=OTHER_CPU, **changes)


def create_entry(coverage, **changes):
    latency = create_timing()
    return create_baseline(
        latency=structs.replace(latency, ratios=latency.ratios | {"twin": create_ratio(1 / coverage)}), **changes
    ).entry


@pytest.mark.parametrize("delay_probability", [0, 0.5])
def test_two_percent_of_added_operators_fail_on_another_cpu_and_views_do_not(delay_probability):
    found, _, comparison, _ = judge_edit(LAYERS, [*LAYERS, "copy"], 0.95, delay_probability=delay_probability)
    assert (found, comparison.method) == ("regressed", "differential")
    assert comparison.latency_change == pytest.approx(0.02, rel=0.1)
    assert judge_edit(LAYERS, LAYERS + ["view"] * 8, 1.05, delay_probability=delay_probability)[0] == "unchanged"


def test_an_estimate_on_one_thread_narrows_a_similar_one_under_contention():
    threaded = CostChange(0.08, 0.02, 0.025)
    assert add_serial_estimate(threaded, CostChange(0.07, 0.002, 0.01)).estimate.error < threaded.estimate.error / 2
    assert add_serial_estimate(threaded, CostChange(0.01, 0.002, 0.002)) == threaded


def test_many_tiny_operators_explain_a_slower_call_that_the_twin_hardly_covers():
    keys = [[OperatorKey("mm", "mm", True), *[OperatorKey("mul", "mul", True)] * count] for count in (0, 2500)]
    difference = diff_structures(*(Structure(repr(each), each) for each in keys))
    samples = [OperatorSamples(each, np.array([[2e-3, *[2e-6] * (len(each) - 1)]] * 5)) for each in keys]
    costs = CostSamples([[compute_operator_costs(difference, *samples, False)]], {"mm", "mul"}, None, 0.0)
    latency = create_timing(1.5)
    latency = structs.replace(latency, ratios=latency.ratios | {"twin": create_ratio(1.5 / 0.2)})
    assert judge_work(create_entry(0.2), WorkDiff({"torch": difference}), costs, latency=latency)[0] == "regressed"
    assert judge_work(create_entry(0.2), latency=latency)[0] == "inconclusive"


@given(st.lists(st.sampled_from(["mm", "relu", "copy", "view"]), min_size=1, max_size=30), st.floats(0.05, 20))
def test_a_replay_that_is_slower_than_the_model_gives_a_finite_change(added, coverage):
    comparison = judge_edit(["relu"], ["relu", *added], 1, old=create_entry(coverage), coverage=coverage)[2]
    assert -1 < comparison.latency_interval[0] <= comparison.latency_change < math.inf


def test_work_that_moves_out_of_the_runtime_is_no_improvement_and_into_it_no_regression():
    assert judge_edit(LAYERS, LAYERS[5:], 1)[0] == "unchanged"
    assert judge_edit(LAYERS, LAYERS[5:], 0.5)[0] == "improved"
    moved = {"old": create_entry(0.85), "coverage": 0.85}
    assert judge_edit(LAYERS, [*LAYERS, "mm"], 1, python=PythonDiff(0, 0.1, True), **moved)[0] != "regressed"
    assert judge_edit(LAYERS, [*LAYERS, "mm"], 1.085, **moved)[0] == "regressed"


def test_unreplayable_work_is_priced_on_both_sides():
    old = create_entry(0.7, profile=[Operator("custom", "", "", "", "", 1, 0, 0, 3e-3)])
    assert judge_edit(["mm"] * 7 + ["custom"], ["mm"] * 10, 1, old=old, coverage=0.7)[0] != "regressed"
    assert judge_edit(["mm"] * 10, ["mm"] * 7 + ["custom"], 1)[0] != "improved"
    assert judge_edit(LAYERS, [*LAYERS, "custom"], 1.3)[0] == "regressed"


@pytest.mark.parametrize(
    ("memory", "expected", "words"),
    [
        (Memory(peak=int(10.1 * MIB), weights=MIB, growth_per_call=0), "unchanged", ""),
        (
            Memory(peak=11 * MIB, weights=MIB, growth_per_call=0),
            "regressed",
            "10.0 MiB -> 11.0 MiB (+10%, tolerance 2%)",
        ),
        (Memory(peak=10 * MIB, weights=2 * MIB, growth_per_call=0), "regressed", "weights regressed"),
        (Memory(peak=10 * MIB, weights=MIB, growth_per_call=9000), "regressed", "leaks"),
        (Memory(peak=3 * MIB, weights=MIB, growth_per_call=0), "improved", "peak memory improved"),
        (Memory(), "inconclusive", "cannot be measured"),
    ],
)
def test_memory(memory, expected, words):
    found, text, *_ = judge_work(memory=memory)
    assert found == expected
    assert words in text


def test_other_shapes_are_new_and_both_are_shown():
    finding = find_redeclaration(create_baseline().entry, create_baseline(declared={"inputs": "float32[2]"}).entry)
    assert (finding.verdict, finding.text) == (
        "new",
        "the test declares something else than its baseline: inputs: float32[1] -> float32[2]",
    )


def test_which_baseline():
    own, newer = create_baseline().entry, create_baseline(machine="two", saved_at="2027-02-01").entry
    mac = create_baseline(machine="mac", hardware=structs.replace(HARDWARE, os="Darwin"), saved_at="2027-03-01").entry
    assert choose_entry([own, newer, mac], own) is own
    assert choose_entry([own, newer, mac], create_baseline(machine="three").entry) is newer
    assert choose_entry([mac], own) is mac
    assert choose_entry([own], create_baseline(hardware=structs.replace(HARDWARE, device="cuda")).entry) is None


def test_saving_changed_work_supersedes_other_machines():
    own, same, changed = (
        create_baseline().entry,
        create_baseline(machine="two").entry,
        create_baseline(machine="two", work=2).entry,
    )
    assert compute_generation(own, same, has_changed=False) == 1
    changed = structs.replace(changed, generation=compute_generation(own, changed, has_changed=False))
    assert choose_entry([own, changed], own) is changed


@pytest.mark.parametrize(
    ("wall", "own", "options", "expected"),
    [
        ([0.01] * 9, [0.01] * 9, {"max_latency": 0.02}, []),
        ([0.03] * 9, [0.03] * 9, {"max_latency": 0.02}, ["regressed"]),
        ([0.03] * 9, [0.01] * 9, {"max_latency": 0.02}, ["inconclusive"]),
        ([0.03] * 9, [0.03] * 9, {"min_throughput": 100}, ["regressed"]),
        ([0.01] * 9, [0.01] * 9, {"max_p99": 0.02}, ["inconclusive"]),
        ([0.01] * 300, [0.01] * 300, {"max_p99": 0.02}, []),
        ([0.01] * 294 + [1] * 6, [0.01] * 294 + [1] * 6, {"max_p99": 0.02}, ["regressed"]),
    ],
)
def test_budgets(wall, own, options, expected):
    seen, without_cpu_wait = (budgets.summarize_speed(times, 2, options.get("max_p99")) for times in (wall, own))
    assert [
        finding.verdict for finding in budgets.check_time_budgets(seen, without_cpu_wait, Options(**options))
    ] == expected


@pytest.mark.parametrize(
    ("modules", "shown"),
    [
        (["layer1.0", "layer2.0", "layer4.1"], "in layer1.0 ... layer4.1"),
        ([f"bert.layer.{number}.ffn" for number in range(6)], "in bert.layer.{0..5}.ffn"),
        (["a.b", "a.c", "a.b.c"], "in a.b ... a.b.c"),
    ],
)
def test_the_modules_that_changed_are_named_briefly(modules, shown):
    old = create_baseline()
    added = [structs.replace(old.recipe.operators[0], name="aten.exp", module=module) for module in modules]
    (line,) = explain_slowdown(old, WorkDetails(list_operators(old) + added))
    assert f"{shown}  (a.py:1)" in line


def test_a_slowdown_far_beyond_the_added_operators_is_reported_in_full():
    old = create_baseline().entry
    found, _, comparison, _ = judge_edit(LAYERS, [*LAYERS, *["mm"] * 3], 6, old=old)
    assert (found, comparison.latency_change) == ("regressed", pytest.approx(5))


def explain_slowdown(old, details):
    return explain_change(old, old.entry, Judgement([Finding("inconclusive", "", "latency")]), details)


def test_an_operators_time_is_not_blamed_on_its_line_too():
    line = CodeLine(
        source="a.py:1", function="f", function_digest="a", digest="b", count=1, is_runtime=True, fraction=1
    )
    old = create_baseline(python=PythonCode(call_count=1, lines=[line]))
    python = PythonDiff(is_changed=True, changes=[LineChange("count", line, structs.replace(line, count=3), 0.66)])
    operators = [structs.replace(old.recipe.operators[0], count=3, seconds=0.03)]
    (text,) = explain_slowdown(old, WorkDetails(operators, python, {"aten.mm": 2}))
    assert text == "+20.0 ms  2 more aten.mm  (a.py:1)"

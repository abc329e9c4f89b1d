"""LoadGen's scenarios and several instances. Both run in child processes."""

import os
import sys

import psutil
import pytest
from helpers import create_onnx_mlp

import pytest_nvbenjo
from pytest_nvbenjo.errors import BenchError
from pytest_nvbenjo.options import parse_options, resolve_options
from pytest_nvbenjo.system import cores

two_cores = pytest.mark.skipif(
    sys.platform != "linux" or len(cores.list_physical_cores()) < 2, reason="needs two physical cores"
)


def test_each_scenario_reports_loadgens_figures(project):
    project.write_tests("""
        SCENARIOS = {name: {"scenario": name} for name in ("single_stream", "multi_stream", "offline")}
        SCENARIOS["server"] = {"scenario": "server", "target_qps": 100}

        @pytest.mark.benchmark_model(runtime_options=SCENARIOS, iterations=80, baseline=False, measure_memory=False)
        def test_load(model_bench):
            assert model_bench(model).output == 4 << 20
    """)
    before = set(os.listdir(project.path))
    project.run("--bench-json=run.json", "-p", "no:cacheprovider").assert_outcomes(passed=4)
    found = {result["scenario"]["name"]: result["scenario"] for result in project.read_results().values()}
    for figures in found.values():
        assert figures["calls"] == 80
        assert 0.002 <= figures["min_s"] <= figures["median_s"] <= figures["p99_s"] <= figures["max_s"]
        assert 0 < figures["qps"] < 500
    assert found["multi_stream"]["min_s"] >= 8 * 0.002
    assert found["offline"]["max_s"] >= 80 * 0.002
    assert found["server"]["qps"] < 150
    assert found["single_stream"]["valid"]
    assert not found["server"]["valid"]  # It needs 459 queries.
    assert not [name for name in set(os.listdir(project.path)) - before if "mlperf" in name]


@pytest.mark.parametrize("options", ['scenario="offline"', pytest.param("instances=2", marks=two_cores)])
def test_a_load_is_saved_and_gated(project, options):
    project.write_tests(f"def test_load(model_bench): model_bench(model, {options})")
    project.run("--bench-save").assert_outcomes(passed=1)
    project.run().assert_outcomes(passed=1)
    slower = project.run("--bench-max-time=3s", SLEEP=0.06)
    slower.assert_outcomes(failed=1)
    slower.stdout.fnmatch_lines(["*latency regressed*"])


def test_a_model_that_raises_hangs_or_exits_under_load_fails_its_own_test(project):
    project.write_tests("""
        import sys, time

        def fail_under_load(fault):
            def call():
                frame = sys._getframe()
                while frame := frame.f_back:
                    if frame.f_code.co_name == "issue_queries":
                        fault()
            return call

        FAULTS = {"raises": lambda: 1 / 0, "hangs": lambda: time.sleep(600), "exits": lambda: os._exit(7)}

        @pytest.mark.parametrize("kind", FAULTS)
        def test_fault(model_bench, kind):
            timeout = "5s" if kind == "hangs" else None
            model_bench(fail_under_load(FAULTS[kind]), scenario="single_stream", hang_timeout=timeout)

        def test_next():
            import psutil
            assert not psutil.Process().children()
    """)
    result = project.run()
    result.assert_outcomes(failed=3, passed=1)
    result.stdout.fnmatch_lines(["ZeroDivisionError*", "the model hangs*5 s*", "*ended with code 7*"])


@two_cores
def test_instances_run_on_cores_of_their_own(project):
    project.write_tests("""
        def test_crowd(model_bench):
            def call():
                with open(f"seen-{os.getpid()}", "w") as file:
                    file.write(str(sorted(os.sched_getaffinity(0))))
                return model()
            model_bench(call, instances=2, baseline=False, measure_memory=False)
    """)
    project.run("--bench-json=run.json").assert_outcomes(passed=1)
    result = project.read_results()["test_crowd"]
    seen = {int(path.name[5:]): path.read_text() for path in project.path.glob("seen-*")}
    placed = [str(instance["cores"]) for instance in result["instances"]]
    assert len(set(placed)) == 2
    assert set(placed) < set(seen.values())
    assert result["throughput"] == pytest.approx(sum(1 / instance["median_s"] for instance in result["instances"]))
    assert not any(map(psutil.pid_exists, seen))


@pytest.mark.parametrize("options", [{"scenario": "offline"}, pytest.param({"instances": -1}, marks=two_cores)])
def test_outside_pytest_the_model_travels_as_a_pickle(options):
    result = pytest_nvbenjo.benchmark(create_onnx_mlp(), iterations=5, measure_memory=False, **options)
    assert result.output[0].shape == (1, 64)
    assert (
        result.scenario.calls == 5
        if "scenario" in options
        else len(result.instances) == len(cores.list_physical_cores())
    )
    with pytest.raises(BenchError, match="has to be a source"):
        pytest_nvbenjo.benchmark(lambda: None, **options)


def test_cores_are_divided_or_refused_with_the_numbers():
    assert cores.divide_cores([0, 2, 4, 6, 8], -1, 2) == [[0, 2], [4, 6]]
    for instances, each, needed in ((3, 2, 6), (-1, 8, 8)):
        with pytest.raises(BenchError, match=f"needs {needed} physical cores, but this process may use 5"):
            cores.divide_cores([0, 2, 4, 6, 8], instances, each)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scenario": "server"}, "target_qps"),
        ({"target_qps": 5}, "target_qps"),
        ({"cores_per_instance": 1}, "needs instances"),
        ({"instances": 0}, "as many as fit"),
        ({"instances": 2, "scenario": "offline"}, "not both"),
    ],
)
def test_load_options_that_do_not_fit_together(options, message):
    with pytest.raises(BenchError, match=message):
        resolve_options(parse_options(options))

"""The plugin as a user meets it: save, regress, accept."""

import json
import sys
from xml.etree import ElementTree

import pytest

from pytest_nvbenjo.cli.main import main

ONE = "def test_one(model_bench): model_bench(model)\n"
TWO = ONE + "def test_two(model_bench): model_bench(model)\n"


def test_save_pass_regress_and_save_again(project):
    project.write_tests(ONE)
    project.run().stdout.fnmatch_lines(["*test_one*new*", "*pytest --bench-save", "0 compared, 1 new, 0 orphaned"])
    project.run("--bench-save").assert_outcomes(passed=1)
    saved = project.read_stored_files()
    assert project.run().ret == 0

    slow = project.run("--junitxml=junit.xml", "--bench-json=run.json", SLEEP=0.1)
    assert slow.ret == 1
    slow.stdout.fnmatch_lines(
        [
            "latency regressed: * (* to *, tolerance 400%)*",
            "what changed:",
            "*which calls *time.sleep, takes longer*(model.py:*",
            "if this is intended: pytest --bench-save test_perf.py::test_one",
        ]
    )
    case = ElementTree.parse(project.path / "junit.xml").find(".//testcase")
    assert case.find("failure") is not None
    assert {"name": "nvbenjo.verdict", "value": "regressed"} in [each.attrib for each in case.iter("property")]
    result = project.read_results()["test_one"]
    assert result["latency"]["median_s"] >= 0.1
    assert {"method", "latency_change", "latency_interval", "memory_change"} <= set(result["comparison"])

    project.run(MIB=8).stdout.fnmatch_lines(["peak memory regressed: 4.0 MiB -> 8.0 MiB (+100%, tolerance 2%)"])
    project.run(LEAK=100_000).stdout.fnmatch_lines(["memory leaks: each call keeps 9*KiB*"])
    project.run(MIB=1).stdout.fnmatch_lines(["*peak memory improved*", "*--bench-save", "*1 passed*"])
    assert project.read_stored_files() == saved
    project.run("--bench-save", MIB=8)
    assert project.run(MIB=8).ret == 0
    assert len(list(project.baselines.glob("twins/*"))) == 1


def test_saving_again_rewrites_only_what_changed(project):
    project.write_tests(TWO)
    project.run("--bench-save")
    saved = project.read_stored_files()
    project.run("--bench-save", "--bench-latency-tolerance=100000%").assert_outcomes(passed=2)
    assert project.run("--bench-save", "-k", "nothing").ret == 1
    assert project.read_stored_files() == saved
    project.run("--bench-save", "-k", "one", MIB=8)
    entries = project.list_entries()
    assert [entries[name].read_bytes() == saved[entries[name]] for name in ("test_one", "test_two")] == [False, True]


def test_in_ci_new_fails_and_the_run_can_be_accepted(project, capsys):
    project.write_tests(TWO)
    first = project.run("--bench-json=run.json", CI="true")
    first.assert_outcomes(failed=2)
    first.stdout.fnmatch_lines(["to record it: nvbenjo-bench accept run.json*"])
    assert main(["accept", "run.json", "-k", "not two"]) == 0
    project.run(CI="true").assert_outcomes(passed=1, failed=1)
    project.run("--bench-json=run.json", CI="true", MIB=8).assert_outcomes(failed=2)
    assert main(["accept", "run.json"]) == 0
    project.run(CI="true", MIB=8).assert_outcomes(passed=2)


def test_a_test_that_does_not_pass_saves_nothing(project):
    project.write_tests("""
        @pytest.fixture
        def bad_teardown():
            yield
            raise RuntimeError
        def test_body(model_bench): assert model_bench(model).output == 0
        def test_teardown(model_bench, bad_teardown): model_bench(model)
        def test_budget(model_bench): model_bench(model, max_memory="1MiB")
        def test_budgets_only(model_bench): model_bench(model, baseline=False, max_memory="9MiB")
        def test_fine(model_bench): model_bench(model)
    """)
    result = project.run("--bench-save", "--bench-json=run.json")
    result.assert_outcomes(passed=3, failed=2, errors=1)
    result.stdout.fnmatch_lines(["over budget: peak memory 4.0 MiB, max_memory 1.0 MiB"])
    assert list(project.list_entries()) == ["test_fine"]
    assert [name for name, result in project.read_results().items() if result["verdict"] == "saved"] == ["test_fine"]


def test_orphans_are_only_tests_that_no_longer_exist(project):
    named = "def test_named(model_bench):\n    for name in {}: model_bench(model, name=name)\n"
    project.write_tests(TWO + named.format("'ab'") + "def test_old(model_bench): model_bench(model)\n")
    for name in ("gone", "broken", "skipped"):
        project.write_tests(f"def test_{name}(model_bench): model_bench(model)\n", f"test_{name}.py")
    project.run("--bench-save", "--bench-max-time=0.05").assert_outcomes(passed=7)
    (project.path / "test_gone.py").unlink()
    project.write_tests("raise ImportError", "test_broken.py")
    project.write_tests("pytest.importorskip('absent')", "test_skipped.py")
    project.write_tests(
        "@pytest.mark.skip\n" + TWO + named.format("'a'") + "def test_new(model_bench): model_bench(model, threads=1)\n"
    )
    options = "--continue-on-collection-errors", "-k", "not test_two"
    project.run(*options).stdout.fnmatch_lines(
        ["orphaned: test_perf.py::test_old on *", "*1 compared, 1 new, 3 orphaned"]
    )
    project.run("--bench-prune", "test_perf.py::test_one")
    assert "test_old" in project.list_entries()
    project.run("--bench-prune", *options)
    assert set(project.list_entries()) == {"test_one", "test_two", "test_named::a", "test_broken", "test_skipped"}


def test_matrix_and_the_order_of_options(project):
    project.write(
        "pytest.ini", "[pytest]\nbench_iterations = 2\nbench_seed = 1\nbench_warmup = 1\nbench_measure_memory = false\n"
    )
    project.write_tests("""
        pytestmark = pytest.mark.benchmark_model(model, seed=3, baseline=False)
        @pytest.fixture
        def gpu_only(model_bench): assert model_bench.device == "cpu"
        @pytest.mark.benchmark_model(batch_sizes=[1, 8], devices=["cpu", "cuda:63"], precisions=["fp32"])
        def test_matrix(model_bench, gpu_only, request):
            assert request.node.name == f"test_matrix[cpu-fp32-b{model_bench.batch_size}]"
            assert model_bench().latency.calls == 4
        @pytest.mark.benchmark_model(iterations=5)
        class TestClass:
            def test_marker(self, model_bench):
                options = model_bench.options()
                assert (model_bench().latency.calls, options.seed, options.warmup) == (5, 3, 1)
            def test_call(self, model_bench): assert model_bench(iterations=6).latency.calls == 6
        def test_ordinary(): pass
    """)
    result = project.run("--bench-iterations=4", "-rs")
    result.assert_outcomes(passed=5, skipped=2)
    result.stdout.fnmatch_lines(["SKIPPED*test_perf.py*cuda:63 is not available*"])


def test_a_required_device_fails_instead_of_skipping(project):
    project.write_tests("""
        @pytest.mark.benchmark_model(model, device="cuda:63")
        def test_marked(model_bench): model_bench()
        def test_called(model_bench): model_bench(model, device="cuda:63")
    """)
    project.run().assert_outcomes(skipped=2)
    project.run("--bench-require=cuda").assert_outcomes(failed=2)


def test_mistakes_fail_their_own_test_without_a_traceback(project):
    project.write_tests("""
        @pytest.mark.benchmark_model(model, batch_sises=[1])
        def test_misspelt(model_bench): model_bench()
        def test_twice(model_bench): model_bench(model); model_bench(model)
        def test_no_file(model_bench): model_bench("absent.onnx")
        @pytest.mark.benchmark_model(model=model)
        def test_no_fixture(): pass
        @pytest.mark.benchmark_model(model=model)
        def test_not_called(model_bench): pass
        def test_fine(): pass
    """)
    result = project.run()
    result.assert_outcomes(failed=5, passed=1)
    result.stdout.fnmatch_lines(
        [
            "*did you mean 'batch_sizes'*",
            "*give each call a name*",
            "absent.onnx not found*",
            "*needs the model_bench fixture*",
            "*never called model_bench()*",
        ]
    )
    assert "pytest_nvbenjo/" not in result.stdout.str()
    assert project.run("--bench-max-latency=5").ret == pytest.ExitCode.USAGE_ERROR


def test_only_skip_once_and_strict(project):
    project.write_tests("""
        CALLS = []
        @pytest.fixture
        def costly(): open("fixture_ran", "w").close()
        def test_bench(model_bench, costly, pytestconfig):
            result = model_bench(lambda: CALLS.append(1))
            assert (len(CALLS) == 1) == (result.latency is None) == pytestconfig.option.bench_once
        def test_ordinary(): pass
    """)
    project.run("--bench-skip").assert_outcomes(passed=1, skipped=1)
    assert not (project.path / "fixture_ran").exists()
    project.run("--bench-once", CI=1).assert_outcomes(passed=2)
    project.run("--bench-skip", "--bench-only").assert_outcomes(passed=1, deselected=1)
    project.run("--bench-strict").assert_outcomes(passed=1, failed=1)
    nothing = project.run("--bench-strict", "-k", "ordinary")
    assert nothing.ret == 1
    nothing.stdout.fnmatch_lines(["error: no benchmark was measured"])


def test_a_regression_works_with_xfail_and_reruns(project):
    project.write_tests(
        ONE + "@pytest.mark.xfail('MIB' in os.environ, reason='known', strict=True)\n" + ONE.replace("one", "two")
    )
    project.run("--bench-save")
    result = project.run("--reruns=1", "--bench-json=run.json", MIB=8)
    assert result.parseoutcomes() == {"failed": 1, "xfailed": 1, "rerun": 1}
    assert len(json.loads((project.path / "run.json").read_text())["results"]) == 2


def test_a_damaged_baseline_fails_its_test_and_stays(project):
    project.write_tests(TWO)
    project.run("--bench-save")
    path = project.list_entries()["test_one"]
    path.write_text("{")
    result = project.run("--bench-save")
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines([f"{path} is damaged*"])
    assert path.read_text() == "{"


def test_machines_live_side_by_side(project):
    project.write_tests(ONE)
    project.run("--bench-save", "--bench-machine=Laptop")
    project.run("--bench-machine=runner", MIB=16).stdout.fnmatch_lines(
        ["compared with the baseline of another machine, laptop"]
    )
    project.run("--bench-save", "--bench-machine=runner")
    assert {path.parent.name for path in project.read_stored_files()} == {"laptop", "runner", "twins"}


def test_what_finished_before_ctrl_c_is_saved(project):
    project.write_tests(ONE + "def stop(): raise KeyboardInterrupt\ndef test_stopped(model_bench): model_bench(stop)\n")
    assert project.run("--bench-save").ret == pytest.ExitCode.INTERRUPTED
    assert list(project.list_entries()) == ["test_one"]


@pytest.mark.parametrize("arguments", [(), ("-n2",)])
def test_unused_it_says_and_imports_nothing(project, arguments):
    project.write(
        "test_plain.py",
        """
        import sys
        def test_plain():
            assert not {"torch", "onnxruntime", "numpy", "pandas", "msgspec", "psutil", "filelock"} & set(sys.modules)
    """,
    )
    result = project.run("-q", "-W", "error", "-p", "no:benchmark", *arguments)
    result.assert_outcomes(passed=1)
    assert "bench" not in result.stdout.str() + result.stderr.str()


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="coverage uses no trace function there")
def test_beside_pytest_benchmark_and_coverage(project):
    project.write_tests("""
        import sys
        def test_both(model_bench, benchmark):
            benchmark.pedantic(model)
            traced = []
            note = lambda: traced.append(sys.gettrace() is not None)
            model_bench(note, iterations=50, warmup=0, measure_memory=False)
            assert traced[-50:] == [False] * 50 and sys.gettrace() is not None
    """)
    project.run("--cov=.").assert_outcomes(passed=1)


@pytest.mark.skipif(pytest.version_tuple < (9, 2), reason="takes only strings there")
def test_numbers_and_booleans_in_pytests_own_toml_table(project):
    (project.path / "pytest.ini").unlink()
    keys = ["bench_threads = 1", "bench_twin = false", "bench_max_time = 0.5", 'bench_seed = "7"']
    project.write("pyproject.toml", "\n".join(["[tool.pytest]", *keys]))
    project.write_tests("""
        def test_options(model_bench):
            options = model_bench.options()
            assert (options.threads, options.twin, options.max_time, options.seed) == (1, False, 0.5, 7)
    """)
    project.run().assert_outcomes(passed=1)


def test_compare_gives_the_verdicts_that_pytest_gave(project):
    project.write_tests(
        TWO + "def test_budget(model_bench): model_bench(model, max_memory='6MiB', memory_tolerance='900%')"
    )
    project.run("--bench-save").assert_outcomes(passed=3)
    for environment in ({"SLEEP": 0.004}, {"MIB": 8}):
        exit_code = project.run("--bench-json=run.json", **environment).ret
        assert main(["compare", "bench_baselines", "run.json", "--json=compared.json"]) == exit_code
        assert project.read_results("compared.json") == project.read_results()


def test_a_threefold_slowdown_in_worker_threads_fails_in_ci(project):
    project.write_tests("""
        import time
        from concurrent.futures import ThreadPoolExecutor
        def work(index):
            time.sleep(0.02)
        def test_pool(model_bench):
            with ThreadPoolExecutor(4) as pool:
                tasks = range(int(os.environ.get("TASKS", 4)))
                model_bench(lambda: pool.map(work, tasks), latency_tolerance="5%", max_time=3, measure_memory=False)
    """)
    project.run("--bench-save").assert_outcomes(passed=1)
    project.run(CI=1, TASKS=12).assert_outcomes(failed=1)

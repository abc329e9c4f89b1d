"""When CI is set, a run exits 0 only if every selected benchmark was compared. A regression always fails."""

import pytest

ONE = "def test_one(model_bench): model_bench(model)\n"


def test_a_regression_fails_whatever_the_test_does_afterwards(project):
    project.write_tests("""
        import unittest
        IS_WORSE = "MIB" in os.environ
        @pytest.fixture
        def in_teardown(model_bench):
            yield
            model_bench(model)
        @pytest.fixture
        def in_setup(model_bench):
            model_bench(model)
            if IS_WORSE: pytest.skip()
        def test_skip(model_bench):
            model_bench(model)
            if IS_WORSE: pytest.skip()
        def test_xfail(model_bench):
            model_bench(model)
            if IS_WORSE: pytest.xfail()
        @pytest.mark.xfail(raises=KeyError)
        def test_expected_exception(model_bench):
            model_bench(model)
            if IS_WORSE: raise KeyError
        def test_setup(in_setup): pass
        def test_teardown(in_teardown): pass
        def test_subtest(model_bench, subtests):
            with subtests.test("inner"):
                model_bench(model)
                if IS_WORSE: pytest.skip()
        class TestUnittest(unittest.TestCase):
            @pytest.fixture(autouse=True)
            def bench(self, model_bench): self.model_bench = model_bench
            def test_unittest(self):
                self.model_bench(model)
                if IS_WORSE: self.skipTest("")
    """)
    project.run("--bench-save", "--bench-max-time=0.05")
    assert len(project.list_entries()) == 7
    assert project.run("--bench-max-time=0.05", CI=1).ret == 0
    result = project.run("--bench-max-time=0.05", "-rfE", MIB=8)
    failures = " ".join(line for line in result.outlines if line.startswith(("FAILED", "ERROR", "SUBFAILED")))
    assert not [name for name in project.list_entries() if f"::{name}" not in failures]


def test_a_subtest_skips_without_its_device_and_fails_over_budget(project):
    project.write_tests("""
        def test_device(model_bench, subtests):
            with subtests.test("gpu"): model_bench(model, device="cuda:63")
        def test_budget(model_bench, subtests):
            with subtests.test("small"): model_bench(model, baseline=False, max_memory="1MiB")
    """)
    assert project.run("-k", "device").ret == 0
    project.run("-k", "budget").stdout.fnmatch_lines(["SUBFAILED*small*test_budget*"])


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_test_that_stops_measuring_fails_in_ci(project, workers):
    named = "def test_named(model_bench):\n    for name in {!r}: model_bench(model, name=name)\n"
    project.write_tests(ONE + ONE.replace("one", "two") + named.format("ab"))
    project.run("--bench-save").assert_outcomes(passed=3)
    project.write_tests("def test_one(model_bench): pass\ndef test_two(): pass\n" + named.format("a"))
    assert project.run(workers).ret == 0
    project.run("--bench-only", workers, CI=1).assert_outcomes(passed=3, errors=3)
    project.write_tests("def test_two(): pass")
    project.run(workers, CI=1).stdout.fnmatch_lines(
        ["*test_two has a baseline, but*--bench-prune test_perf.py::test_two"]
    )
    project.run("--bench-prune", workers, CI=1)
    assert (project.list_entries(), project.run(CI=1).ret) == ({}, 0)


def test_bench_only_overrides_bench_once_from_addopts(project):
    project.write_tests(ONE)
    project.run("--bench-save")
    project.run("--bench-only", PYTEST_ADDOPTS="--bench-once", MIB=8).assert_outcomes(failed=1)
    project.run("--bench-only", "--bench-once", MIB=8).assert_outcomes(passed=1)


def test_a_metric_that_the_baseline_lacks_is_not_compared(project):
    project.write_tests(ONE)
    project.run("--bench-save", "--bench-measure-memory=no")
    result = project.run(CI=1)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["memory was not compared*"])
    project.run("--bench-save")
    project.run(CI=1).assert_outcomes(passed=1)


MATRIX = "@pytest.mark.{}\ndef test_matrix(model_bench): model_bench(model)\n"


def test_pruning_deletes_only_what_is_proven_gone(project):
    project.write_tests(ONE + MATRIX.format("benchmark_model(batch_sizes=[1, 2])"), "tests/test_perf.py")
    project.run("--bench-save", "--bench-max-time=0.05").assert_outcomes(passed=3)
    stored = project.read_stored_files()
    prune = "--bench-prune", "--bench-once", f"--bench-baseline={project.baselines}"
    for flag in ("--collect-only", "--setup-plan", "--setup-only", "--rootdir=tests", "--rootdir=.."):
        project.run(*prune, flag)
        assert project.read_stored_files() == stored, flag
    for mark in (
        "benchmark_model(batch_sises=[1])",
        "benchmark_modl(batch_sizes=[1])",
        "parametrize('model_bench', [])",
    ):
        project.write_tests(ONE + MATRIX.format(mark), "tests/test_perf.py")
        project.run(*prune)
        assert project.read_stored_files() == stored, mark
    project.write_tests(ONE + MATRIX.format("benchmark_model(batch_sizes=[1])"), "tests/test_perf.py")
    project.run(*prune)
    assert set(project.list_entries()) == {"test_one", "test_matrix[b1]"}

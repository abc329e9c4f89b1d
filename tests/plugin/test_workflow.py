"""A team's use of the gate over several commits, through the documented commands."""

import json
import re
import shlex

import pytest
from helpers import commit_all, run_git

from pytest_nvbenjo.baselines.store import Store
from pytest_nvbenjo.cli.main import main

SERVICE = """
    import time

    def predict():
        buffer = bytearray({mib} << 20)
        for _ in range({count}):
            time.sleep(0.002)
        return len(buffer)
"""


@pytest.fixture
def repository(project):
    project.write(".gitignore", "stdout\nstderr\nrunpytest-*\nrun.json\n")
    write_service(project)
    write_test(project)
    run_git(project.path, "init", "-q")
    return project


def write_service(project, count=1, mib=1):
    project.write("service.py", SERVICE.format(count=count, mib=mib))


def write_test(project, name="test_predict", file="test_perf.py"):
    project.write(file, f"from service import predict\ndef {name}(model_bench): model_bench(predict)")


def find_command(result, label):
    """Return the arguments of the command that the output suggests after `label`."""
    return shlex.split(re.search(f"{label}: (?:pytest|nvbenjo-bench) (.*)", result.stdout.str())[1])


def test_a_month_with_the_gate(repository, capsys):
    ci = ["--bench-machine=runner", "--bench-json=run.json"]
    saved = repository.run("--bench-save", "--bench-machine=laptop")
    saved.stdout.fnmatch_lines(["*::test_predict on laptop (new):", "  latency * ms, peak memory 1.0 MiB"])
    commit_all(repository)

    repository.run(*ci, CI="true").assert_outcomes(passed=1)
    assert main(["accept", "run.json"]) == 0
    assert {entry.machine for entry in Store(repository.baselines).read_entries()} == {"laptop", "runner"}
    commit_all(repository)

    write_service(repository, count=20, mib=2)
    failed = repository.run(*ci, CI="true")
    failed.assert_outcomes(failed=1)
    accept, before = find_command(failed, "if this is intended"), repository.read_stored_files()
    capsys.readouterr()
    assert main([*accept, "--dry-run"]) == 0
    review = capsys.readouterr().out
    assert re.search(r"latency .* -> .*, peak memory 1.0 MiB -> 2.0 MiB\n  cause: .*service.py:\d", review)
    assert repository.read_stored_files() == before
    assert main([*accept, "--reason", "<b>more</b> retries"]) == 0
    commit_all(repository)

    (repository.path / "test_perf.py").unlink()
    write_test(repository, "test_inference", "test_service.py")
    moved = repository.run(*ci, "--bench-prune", CI="true")
    moved.assert_outcomes(passed=1)
    moved.stdout.fnmatch_lines(["*its former name, test_perf.py::test_predict", "*1 compared, 0 new, 0 pruned"])
    repository.run("--bench-save", "--bench-machine=runner").stdout.fnmatch_lines(["moved: *::test_predict -> *"])
    assert [entry.id for entry in Store(repository.baselines).read_entries()] == ["test_service.py::test_inference"] * 2
    commit_all(repository)

    capsys.readouterr()
    assert main(["history", "--html=history.html"]) == 0
    name, _, _, first, _, accepted, renamed = capsys.readouterr().out.splitlines()
    assert (name, first.split()[2]) == ("test_service.py::test_inference", "first")
    assert re.search(r"(\+\d{3}%|\d\dx) +\S+ +2.0 MiB .* <b>more</b> retries", accepted)
    assert renamed.endswith("moved from test_perf.py::test_predict")
    assert "&lt;b&gt;more" in (repository.path / "history.html").read_text()
    assert main(["history", "-k", "absent"]) == 2


def test_an_intended_slowdown_merges_once_its_baseline_is_saved(repository):
    repository.run("--bench-save")
    commit_all(repository)
    write_service(repository, mib=2)
    failed = repository.run("--bench-against=HEAD")
    failed.assert_outcomes(failed=1)
    repository.run(*find_command(failed, "if this is intended"), "--bench-reason=larger buffer")
    repository.run("--bench-against=HEAD", "--bench-markdown=comment.md", CI="true").assert_outcomes(passed=1)
    comment = (repository.path / "comment.md").read_text()
    assert re.search(r"### accepted: .*peak memory regressed.*saves the baseline: larger buffer", comment, re.DOTALL)
    write_service(repository, mib=3)
    repository.run("--bench-against=HEAD").assert_outcomes(failed=1)


def test_a_renamed_test_that_regressed_fails_and_its_save_moves_the_entry(repository):
    repository.run("--bench-save")
    commit_all(repository)
    repository.write("test_perf.py", "def test_other(): pass")
    write_test(repository, "test_inference", "test_service.py")
    write_service(repository, mib=2)
    repository.run("-n1").assert_outcomes(failed=1, passed=1)
    repository.run("--bench-against=HEAD", "--bench-only").assert_outcomes(failed=1, deselected=1)
    repository.run(*find_command(repository.run("test_service.py"), "if this is intended")).assert_outcomes(passed=1)
    assert list(repository.list_entries()) == ["test_inference"]


def test_a_save_keeps_what_holds_and_accept_refuses_a_leak(project, capsys):
    project.write_tests("def test_one(model_bench): model_bench(model)")
    project.run("--bench-save", LEAK=0)
    before = project.read_stored_files()
    project.run("--bench-save", LEAK=0).stdout.fnmatch_lines(["kept 1 baseline within tolerance"])
    assert project.read_stored_files() == before
    project.run("--bench-save-all", LEAK=0)
    assert (rewritten := project.read_stored_files()) != before
    failed = project.run("--bench-json=run.json", LEAK=100_000, CI="true")
    capsys.readouterr()
    assert main(["accept", "run.json"]) == 2
    assert ("leaks memory" in capsys.readouterr().err, project.read_stored_files()) == (True, rewritten)
    assert main(find_command(failed, "if this is intended")) == 0
    assert json.loads(project.list_entries()["test_one"].read_text())["memory"]["growth_per_call_bytes"] > 90_000

"""Whatever goes wrong in a save, the baselines stay as they were and the message names the cause."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
    import itertools
    calls = itertools.count(1)
    def faulty():
        if next(calls) == 50:
            exec(os.environ.get("FAULT", ""))
        return model()
    def test_faulty(model_bench): model_bench(faulty, iterations=60)
    def test_sound(model_bench): model_bench(model)
"""


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("raise KeyError('the 50th')", "E * KeyError: 'the 50th'"),
        ("os._exit(3)", "*crashed while*test_faulty*"),
    ],
)
def test_a_model_that_fails_on_its_50th_call_under_xdist(project, fault, said):
    project.write_tests(TESTS)
    project.run("--bench-save").assert_outcomes(passed=2)
    before = project.read_stored_files()
    result = project.run("-n2", "--bench-save", "--bench-prune", FAULT=fault, MIB=8)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines([said])
    entries = project.list_entries()
    assert {name: path.read_bytes() == before[path] for name, path in entries.items()} == {
        "test_faulty": True,
        "test_sound": False,
    }
    project.run("-k", "faulty").assert_outcomes(passed=1)


@pytest.mark.skipif(not shutil.which("setpriv"), reason="root writes anywhere unless setpriv takes that right away")
def test_a_read_only_directory_still_gates_and_its_run_can_be_accepted(project):
    def run_suite(*arguments):
        bound = ["setpriv", "--bounding-set=-dac_override"] * (os.getuid() == 0)
        return subprocess.run([*bound, *arguments], capture_output=True, text=True)

    project.write_tests("def test_one(model_bench): model_bench(model)")
    project.run("--bench-save").assert_outcomes(passed=1)
    before = project.read_stored_files()
    subprocess.run(["chmod", "-R", "a-w", project.baselines], check=True)
    pytest_ = (sys.executable, "-m", "pytest")
    assert run_suite(*pytest_).returncode == 0
    refused = run_suite("env", "MIB=8", *pytest_, "--bench-save", "--bench-json=run.json")
    assert refused.returncode == 1
    assert f"cannot write to {project.baselines}: Permission denied" in refused.stdout
    assert project.read_stored_files() == before
    subprocess.run(["chmod", "-R", "u+w", project.baselines], check=True)
    assert run_suite(Path(sys.executable).with_name("nvbenjo-bench"), "accept", "run.json").returncode == 0
    project.run(MIB=8).assert_outcomes(passed=1)

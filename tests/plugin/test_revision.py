import json
import sys
import time
import venv

import onnx
import psutil
import pytest
from helpers import commit_all, create_onnx_mlp, run_git

LIBRARY = """
import time
def work():
    temporary = bytearray({mib} << 20)
    time.sleep({sleep})
"""
TEST = """
    from library import work
    def test_work(model_bench):
        assert open("weights.bin").read() == "ignored by git"
        model_bench(work)
"""
# What setuptools and hatchling install for an editable package: a finder, with no entry on sys.path.
FINDER = """
import importlib.util, sys
class Finder:
    def find_spec(self, name, path, target=None):
        return importlib.util.spec_from_file_location(name, {file!r}) if name == "library" else None
sys.meta_path.append(Finder())
"""


@pytest.fixture
def repository(project):
    project.write("src/library/__init__.py", LIBRARY.format(mib=4, sleep=0.002))
    project.write(".gitignore", "weights.bin\nstdout\nstderr\nrunpytest-*\n")
    project.write("weights.bin", "ignored by git")
    project.write("requirements.txt", "torch==2.13\n")
    project.write_tests(TEST + "    def test_broken_there(model_bench): raise ValueError('old fault')\n")
    run_git(project.path, "init", "-q")
    run_git(project.path, "add", ".")
    run_git(project.path, "commit", "-qm", "Start")
    return project


@pytest.mark.parametrize("install", ["path", "finder", "copy"])
def test_each_side_imports_its_own_code(repository, install, tmp_path_factory):
    changed, outside = LIBRARY.format(mib=8, sleep=0.05), tmp_path_factory.mktemp("site-packages")
    repository.write("src/library/__init__.py", changed)
    if install == "finder":
        (outside / "sitecustomize.py").write_text(FINDER.format(file=str(repository.path / "src/library/__init__.py")))
    if install == "copy":
        repository.write(outside / "library/__init__.py", changed)
    scratch = tmp_path_factory.mktemp("scratch")
    before = run_git(repository.path, "status", "--porcelain"), (repository.path / ".git/index").read_bytes()
    result = repository.run(
        "--bench-against=HEAD",
        "-k",
        "work",
        PYTHONPATH=repository.path / "src" if install == "path" else outside,
        TMPDIR=scratch,
    )
    result.assert_outcomes(failed=1, deselected=1)
    result.stdout.fnmatch_lines(
        [
            "latency regressed: *",
            "peak memory regressed: 4.0 MiB -> 8.0 MiB*",
            "*changed code in work, which calls time.sleep*",
        ]
    )
    assert (run_git(repository.path, "status", "--porcelain"), (repository.path / ".git/index").read_bytes()) == before
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_only_what_the_revision_lacks_is_new(repository, workers):
    repository.write_tests(
        TEST
        + "    def test_broken_there(model_bench): model_bench(work)\n"
        + "    def test_added(model_bench): model_bench(work)\n"
    )
    repository.write("requirements.txt", "torch==2.14\n")
    arguments = "--bench-against=HEAD", "--bench-json=run.json", "--bench-html=run.html", workers
    result = repository.run(*arguments, PYTHONPATH=repository.path / "src", CI="true")
    result.assert_outcomes(passed=2, failed=1)
    results = repository.read_results()
    assert results["test_work"]["comparison"]["method"] == "revision"
    assert "no such test" in results["test_added"]["findings"][0]["text"]
    assert results["test_broken_there"]["verdict"] == "error"
    assert "ValueError at test_perf.py:" in results["test_broken_there"]["findings"][0]["text"]
    result.stdout.fnmatch_lines(["ValueError: old fault", "*requirements.txt changed*upgrade was not compared*"])
    assert not any("old fault" in (repository.path / name).read_text() for name in ("run.json", "run.html"))


FAULTS = {
    "import": ("tests/test_a.py", "raise KeyError('password')", "KeyError at test_a.py:1"),
    "conftest": ("tests/conftest.py", "raise KeyError('password')", ""),
    "memory": ("tests/test_a.py", "def test_a(model_bench): model_bench(lambda: bytes(1 << 60))", "BenchError"),
    "skip": ("tests/test_a.py", "import pytest; pytest.importorskip('password')", "skipped"),
    "signal": ("tests/test_a.py", "import os\ndef test_a(model_bench): os.kill(os.getpid(), 9)", "SIGKILL"),
}


@pytest.mark.parametrize(("name", "content", "reason"), FAULTS.values(), ids=FAULTS)
def test_a_revision_that_cannot_run_falls_back_to_the_stored_baseline(project, name, content, reason):
    test = "from model import model\ndef test_a(model_bench): model_bench(model)"
    project.write("tests/test_a.py", test)
    project.write(name, content)
    commit_all(project)
    project.write("tests/conftest.py", "")
    project.write("tests/test_a.py", test)
    project.run("--bench-save").assert_outcomes(passed=1)
    result = project.run("--bench-against=HEAD", "--bench-json=run.json", MIB=8)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["peak memory regressed*", f"not compared with HEAD: *{reason}*"])
    assert "password" not in (project.path / "run.json").read_text()


def test_every_test_in_a_child_has_its_conftest_fixtures(project):
    project.write("tests/conftest.py", "import pytest\n@pytest.fixture(scope='session')\ndef size(): return 1")
    project.write("tests/nested/conftest.py", "import pytest\n@pytest.fixture\ndef scale(size): return size")
    body = "from model import model\n" + "def test_{}(model_bench, {}): model_bench(model)\n" * 2
    project.write("tests/test_a.py", body.format("a", "size", "b", "size"))
    project.write("tests/nested/test_c.py", body.format("c", "scale", "d", "scale"))
    commit_all(project)
    (temporary_path := project.path / "base").mkdir()
    project.write("tests/test_z.py", "def test_z(tmp_path): assert len(list(tmp_path.parent.glob('test_y*'))) == 2")
    project.write("tests/nested/test_b.py", "import logging\ndef test_y(tmp_path): logging.error('first')")
    result = project.run("--bench-against=HEAD", f"--basetemp={temporary_path}", "--log-file=log", "--", "tests")
    result.assert_outcomes(passed=6)
    result.stdout.fnmatch_lines(["*4 compared, 0 new*"])
    assert "first" in (project.path / "log").read_text()


@pytest.mark.parametrize(
    ("source", "installed", "is_stale"),
    [
        ("services/search/src/library/__init__.py", "library/__init__.py", False),
        ("library.py", "library.py", False),
        ("src/company/library.py", "company/library.py", False),
        ("services/search/library.py", "library.py", True),
    ],
    ids=["subdirectory", "single module", "namespace package", "stale copy"],
)
def test_an_installed_copy_is_redirected(project, tmp_path_factory, source, installed, is_stale):
    site_packages = tmp_path_factory.mktemp("environment") / "site-packages"
    module = installed.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    project.write(source, LIBRARY.format(mib=4, sleep=0.002))
    project.write("tests/test_a.py", f"from {module} import work\ndef test_a(model_bench): model_bench(work)")
    commit_all(project)
    project.write(source, LIBRARY.format(mib=16 if is_stale else 8, sleep=0.002))
    project.write(site_packages / installed, LIBRARY.format(mib=8, sleep=0.002))
    if is_stale:
        url = json.dumps({"url": (project.path / source).parent.as_uri(), "dir_info": {}})
        for name, content in {"METADATA": "Name: library", "RECORD": f"{installed},,", "direct_url.json": url}.items():
            project.write(site_packages / "library-1.dist-info" / name, content)
    result = project.run("--bench-against=HEAD", PYTHONPATH=site_packages, PYTHONSAFEPATH=1)
    result.stdout.fnmatch_lines(["peak memory regressed: 4.0 MiB -> 8.0 MiB*"])


def test_model_files_are_redirected_refused_or_stated(project):
    project.write(".gitignore", "ignored/\n")
    project.write("ignored/log.txt", "working tree")
    project.write("size.bin", "1")
    for name in ("tracked.onnx", "ignored/shared.onnx"):
        onnx.save(create_onnx_mlp(64), project.path / name)
    project.write_tests(f"""
        import numpy, pathlib
        def test_absolute(model_bench): model_bench("{project.path}/tracked.onnx", threads=1)
        def test_opened(model_bench): model_bench(bytes, int(pathlib.Path("{project.path}/size.bin").read_text()))
        def test_shared(model_bench): model_bench("ignored/shared.onnx", threads=1)
        def test_padded(model_bench): model_bench(numpy.sin, numpy.ones(int(pathlib.Path("size.bin").read_text())))
        def test_writes(model_bench):
            if os.getcwd() != "{project.path}":
                pathlib.Path("ignored/log.txt").write_text("revision")
            model_bench(model)
    """)
    commit_all(project)
    onnx.save(create_onnx_mlp(128), project.path / "tracked.onnx")
    project.write("size.bin", "1000000")
    project.run("--bench-against=HEAD", "--bench-strict", "--bench-json=run.json").assert_outcomes(passed=1, failed=4)
    results = project.read_results()
    texts = {name: " ".join(finding["text"] for finding in result["findings"]) for name, result in results.items()}
    assert "weights regressed" in texts["test_absolute"]
    assert "read size.bin from the working tree" in texts["test_opened"]
    assert "git ignores ignored/shared.onnx" in texts["test_shared"]
    assert results["test_padded"]["verdict"] == "regressed"
    assert "inputs: float64[1] -> float64[1000000]" in results["test_padded"]["changes"]
    assert (project.path / "ignored/log.txt").read_text() == "working tree"


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.parametrize(
    ("fault", "timeout", "message"),
    [
        ("time.sleep(600)", "10s", "did not answer within hang_timeout (10 s)"),
        ("os.fork() or time.sleep(600); os.kill(os.getpid(), 15)", "200s", "killed by SIGTERM"),
    ],
    ids=["hang", "fork and crash"],
)
def test_no_wait_for_a_child_is_endless(project, fault, timeout, message):
    project.write_tests(f"import time\ndef test_a(model_bench): {fault}")
    commit_all(project)
    project.write_tests("def test_a(model_bench): model_bench(model)")
    result = project.run("--bench-against=HEAD", f"--bench-hang-timeout={timeout}")
    result.assert_outcomes(failed=1)
    assert message in result.stdout.str()


@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
@pytest.mark.parametrize(("name", "exit_code"), [("SIGINT", 2), ("SIGTERM", -15), ("SIGKILL", -9)])
def test_a_terminated_pytest_leaves_nothing_behind(repository, tmp_path_factory, name, exit_code):
    repository.write_tests(f"""
        import psutil, signal, time
        def test_work(model_bench):
            if "plugin.child" in " ".join(psutil.Process().cmdline()):
                open(os.environ["PIDS"], "a").write(f"{{os.getpid()}} ")
                os.kill(os.getppid(), signal.{name})
                time.sleep(600)
            model_bench(model)
    """)
    run_git(repository.path, "commit", "-qam", "Interrupt")
    directory, pids = tmp_path_factory.mktemp("temporary"), tmp_path_factory.mktemp("pids") / "pids"
    assert repository.run("--bench-against=HEAD", TMPDIR=directory, PIDS=pids).ret == exit_code
    (pid,) = map(int, pids.read_text().split())
    deadline = time.monotonic() + 60 * (name != "SIGINT")
    while list(directory.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not list(directory.iterdir())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_shallow_clone_gets_the_fetch_command(repository):
    run_git(repository.path, "commit", "-qm", "Second", "--allow-empty")
    run_git(repository.path, "clone", "-q", "--depth=1", repository.path.as_uri(), "shallow")
    repository.write_tests("def test_one(model_bench): model_bench(model)", "shallow/test_perf.py")
    result = repository.run("shallow", "--bench-against=HEAD~1")
    result.stdout.fnmatch_lines(["*shallow clone has no such revision*git fetch --unshallow*"])


@pytest.mark.skipif(sys.platform == "win32", reason="uses a shell script")
def test_the_other_side_in_another_interpreter(project):
    project.write_tests("def test_one(model_bench): model_bench(model)")
    project.write("older", f'#!/bin/sh\nMIB=1 exec "{sys.executable}" "$@"\n')
    (project.path / "older").chmod(0o755)
    project.run("--bench-against-python=./older").stdout.fnmatch_lines(["peak memory regressed: 1.0 MiB -> 4.0 MiB*"])
    venv.create(project.path / "empty")
    project.run("--bench-against-python=empty/bin/python", "test_perf.py").stdout.fnmatch_lines(
        ["*does not have this release of pytest-nvbenjo*"]
    )

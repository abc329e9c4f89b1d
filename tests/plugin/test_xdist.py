import json
import socket
import subprocess
import sys

import pytest

from pytest_nvbenjo.plugin.measurement import choose_gpu

MIXED = """
    import time
    def log(kind, action):
        start = time.time()
        action()
        with open("spans", "a") as file: file.write(f"{kind} {start} {time.time()}\\n")
    @pytest.mark.parametrize("number", range(12))
    def test_mixed(number, model_bench):
        if number % 4:
            log("ordinary", lambda: time.sleep(0.1))
        else:
            model_bench(lambda: log(f"bench{number}", model))
"""


def test_a_measurement_has_the_machine_to_itself(project):
    project.write_tests(MIXED)
    project.run("-n2", "--bench-save").assert_outcomes(passed=12)
    spans = [
        (kind, float(start), float(end))
        for kind, start, end in map(str.split, (project.path / "spans").read_text().splitlines())
    ]
    for name in ("bench0", "bench4", "bench8"):
        first, last = (
            min(start for kind, start, _ in spans if kind == name),
            max(end for kind, _, end in spans if kind == name),
        )
        assert not [kind for kind, start, end in spans if kind != name and start < last and end > first]
    assert len(project.list_entries()) == 3
    project.write_tests(MIXED.replace("range(12)", "range(8)"))
    result = project.run("-n2", MIB=8)
    result.assert_outcomes(passed=6, failed=2)
    result.stdout.fnmatch_lines(["*2 compared, 0 new, 1 orphaned"])


def test_a_worker_that_dies_holding_the_lock_loses_only_its_test(project):
    project.write_tests("""
        @pytest.mark.xdist_group("group")
        def test_first(model_bench): model_bench(model)
        def test_dies(model_bench): model_bench(lambda: os._exit(1))
        def test_last(model_bench): model_bench(model)
    """)
    project.run("-n2", "--bench-save").assert_outcomes(passed=2, failed=1)
    assert set(project.list_entries()) == {"test_first", "test_last"}


@pytest.mark.skipif(sys.platform != "linux", reason="tells the two machines apart by their cores")
def test_remote_workers_share_no_directory_and_are_each_keyed_by_their_hardware(project, tmp_path_factory):
    project.write_tests("def test_one(model_bench): model_bench(model)")

    def run_workers(*arguments, size):
        servers, specs = [], []
        for cpu in ("first", "second"):
            directory = tmp_path_factory.mktemp(cpu)
            for name in ("model.py", "test_perf.py", "pytest.ini"):
                (directory / name).write_text((project.path / name).read_text())
            setup = f"import os\nfrom pytest_nvbenjo.system import machine\nmachine._read_cpu_model = lambda: {cpu!r}\n"
            (directory / "conftest.py").write_text(setup + f"os.environ['MIB'] = '{size[cpu]}'\n")
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            command = [sys.executable, "-u", "-m", "execnet.script.socketserver", f"127.0.0.1:{port}"]
            servers.append(subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE))
            servers[-1].stdout.readline()
            specs.append(f"--tx=socket=127.0.0.1:{port}//chdir={directory}")
        try:
            return project.pytester.run(sys.executable, "-m", "pytest", "--dist=each", *specs, *arguments, timeout=120)
        finally:
            for server in servers:
                server.kill()
                server.communicate()

    run_workers("--bench-save", size={"first": 4, "second": 8}).assert_outcomes(passed=2)
    entries = [json.loads(path.read_text()) for path in project.read_stored_files() if path.parent.name != "twins"]
    assert {entry["hardware"]["cpu"]: entry["memory"]["peak_bytes"] >> 20 for entry in entries} == {
        "first": 4,
        "second": 8,
    }
    run_workers(size={"first": 8, "second": 8}).assert_outcomes(passed=1, failed=1)


def test_workers_spread_over_the_gpus():
    assert [choose_gpu(f"gw{number}", 2) for number in (0, 1, 2, 11)] == ["cuda:0", "cuda:1", "cuda:0", "cuda:1"]

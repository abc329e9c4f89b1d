import json
import os
import sys
import textwrap

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("quick")

# A callable whose time, memory and failures a test sets through the environment.
MODEL = """
import os, time

KEPT = []

def model():
    temporary = bytearray(int(os.environ.get("MIB", 4)) << 20)
    KEPT.append(bytearray(int(os.environ.get("LEAK", 0)))) if "LEAK" in os.environ else None
    time.sleep(float(os.environ.get("SLEEP", 0.002)))
    return len(temporary)
"""


@pytest.fixture(autouse=True)
def outside_ci(monkeypatch):
    for name in ("CI", "GITHUB_STEP_SUMMARY"):
        monkeypatch.delenv(name, raising=False)


class Project:
    """A user's project. Runs are short, and only a slowdown of several times fails, so that no test rests on timing."""

    def __init__(self, pytester, monkeypatch):
        self.pytester, self.path, self._monkeypatch = pytester, pytester.path, monkeypatch
        self.baselines = self.path / "bench_baselines"
        self.write(
            "pytest.ini", "[pytest]\nbench_max_time = 0.3s\nbench_latency_tolerance = 400%\nbench_fresh_process = no\n"
        )
        self.write("model.py", MODEL)

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text), encoding="utf-8")

    def write_tests(self, text, name="test_perf.py"):
        self.write(name, "import os, pytest\nfrom model import model\n" + textwrap.dedent(text))

    def run(self, *arguments, **environment):
        with self._monkeypatch.context() as patch:
            for name, value in {
                "PYTHONDONTWRITEBYTECODE": 1,
                "COLUMNS": 250,
                **environment,
            }.items():
                patch.setenv(name, str(value))
            return self.pytester.runpytest_subprocess(*arguments, timeout=240)

    def read_results(self, name="run.json"):
        return {
            result["id"].partition("::")[2]: result for result in json.loads((self.path / name).read_text())["results"]
        }

    def list_entries(self):
        files = [path for path in self.baselines.glob("*/*.json") if path.parent.name != "twins"]
        return {json.loads(path.read_text())["id"].partition("::")[2]: path for path in files}

    def read_stored_files(self):
        return {path: path.read_bytes() for path in self.baselines.rglob("*.json")}


@pytest.fixture
def imported():
    """pytester forgets what a test has imported, and torch's modules cannot be imported twice."""
    modules = {}
    yield modules
    sys.modules.update(modules)


@pytest.fixture
def project(imported, pytester, monkeypatch):
    yield Project(pytester, monkeypatch)
    imported.update(sys.modules)

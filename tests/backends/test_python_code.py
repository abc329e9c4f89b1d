"""The trace of Python code: what counts as a change, what it is estimated to cost, and how it is explained."""

import itertools
import random
import sys
import textwrap

import numpy as np
import pytest
from helpers import check_model, create_baseline, format_details, run_git, save_baseline
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from pytest_nvbenjo.analysis.causes import Cause, format_causes
from pytest_nvbenjo.analysis.diff_python import diff_python
from pytest_nvbenjo.backends.python import locations
from pytest_nvbenjo.baselines.entry import CodeLine, PythonCode

PIPELINE = """
import numpy as np
DATA, COUNT = np.random.default_rng(0).random(40_000, "f"), 4

def prepare(data):
    scaled = np.cbrt(data * 2)
    return scaled

def search(data):
    return np.sort(data)

def run():
    data = prepare(DATA)
    for index in range(COUNT):
        search(data)
"""


def compile_model(source=PIPELINE, *replacements):
    for old, new in zip(replacements[::2], replacements[1::2], strict=True):
        assert old in source
        source = source.replace(old, new)
    exec(compile(textwrap.dedent(source), "service.py", "exec"), namespace := {})
    return namespace["run"]


def save_entry(model):
    return save_baseline(model, measure_memory=False).entry


def diff_models(old, new):
    entry = save_entry(new)
    return diff_python(save_entry(old), entry, entry.latency.median_s)


@pytest.mark.parametrize(
    "replacements",
    [
        ("search", "find", "scaled", "doubled"),
        ("def search(data):", '\n\ndef search(data):\n    """Return the order."""\n    # A comment.'),
    ],
)
def test_names_comments_and_docstrings_are_no_change(replacements):
    assert not diff_models(compile_model(), compile_model(PIPELINE, *replacements)).is_changed


def test_a_line_that_moves_to_another_function_has_no_cost():
    moved = compile_model(PIPELINE, "        search(data)", "        np.sort(data)")
    python = diff_models(compile_model(), moved)
    assert python.is_code_changed
    assert not [change for change in python.changes if "sort" in (change.new or change.old).callees]


@pytest.mark.parametrize(("expression", "has_cost"), [("TEXT.split()", False), ("TEXT.split()[::-1]", True)])
def test_extracting_a_hot_loops_expression_has_no_cost(expression, has_cost):
    source = (
        "TEXT = 'a b ' * 5000\ndef run():\n    total = 0\n    for word in TEXT.split():\n        total += len(word)"
    )
    extracted = source.replace("TEXT.split()", "split_text()") + f"\ndef split_text():\n    return {expression}"
    python = diff_models(compile_model(source), compile_model(extracted))
    assert (python.is_code_changed, python.has_cost) == (True, has_cost)


def test_a_new_sleep_is_a_certain_cost():
    slowed = compile_model(
        PIPELINE, "import numpy", "import time, numpy", "    scaled =", "    time.sleep(0.01)\n    scaled ="
    )
    python = diff_models(compile_model(), slowed)
    assert (python.added_fraction, python.repeated_fraction > 0.2) == (0, True)


@pytest.mark.parametrize(
    "loop", ["for index in range(COUNT):\n        total += index", "[index for index in range(COUNT)]"]
)
def test_iterations_are_counted_without_any_call(loop):
    source = f"COUNT = 20000\ndef run():\n    total = 0\n    {loop}"
    python = diff_models(compile_model(source), compile_model(source, "20000", "22000"))
    assert not python.is_code_changed
    assert [change.new.count / change.old.count for change in python.changes] == pytest.approx(
        [1.1] * len(python.changes), rel=1e-3
    )
    assert 0 < python.repeated_fraction < 0.1


def test_calls_in_worker_threads_are_counted():
    source = PIPELINE.replace(
        "def run():", "POOL = __import__('concurrent.futures').futures.ThreadPoolExecutor(2)\ndef run():"
    )
    source = source.replace("        search(data)", "        POOL.submit(search, data).result()")
    changes = diff_models(compile_model(source), compile_model(source, '"f"), 4', '"f"), 6')).changes
    assert ("search", 4, 6) in [(change.new.function, change.old.count, change.new.count) for change in changes]


@pytest.mark.parametrize("work", ["np.sort(chunk)", "chunk.sum()", "chunk * 2"])
def test_the_same_data_in_more_chunks_is_not_more_work(work):
    source = "import numpy as np\nDATA = np.ones(1 << 20)\nCHUNKS = np.split(DATA, 2)\n"
    source += f"def run():\n    for chunk in CHUNKS:\n        {work}"
    changes = diff_models(compile_model(source), compile_model(source, "DATA, 2", "DATA, 8")).changes
    (change,) = [each for each in changes if each.new.source == "service.py:6"]
    assert abs(change.fraction) < 0.01


def test_a_random_branch_is_no_change():
    generator = random.Random(0)

    def augment_image():
        for _ in range(20):
            if generator.random() < 0.5:
                np.sort(np.ones(5000))

    assert not diff_models(augment_image, augment_image).is_changed


@pytest.mark.parametrize(
    ("replacements", "expected"),
    [
        (('"f"), 4', '"f"), 80'), ("a line of run", "runs 80 times instead of 4  (service.py:15)")),
        (("40_000", "1_600_000"), ("works on 40.0 times the data; 2 lines are affected", "(service.py:")),
        (
            ("    return scaled", "    __import__('time').sleep(0.05)\n    return scaled"),
            ("new code in prepare, which calls", "sleep  (service.py:7)"),
        ),
    ],
)
def test_the_cause_is_the_first_line(replacements, expected):
    result = check_model(
        save_baseline(compile_model(), measure_memory=False),
        compile_model(PIPELINE, *replacements),
        measure_memory=False,
    )
    assert result.verdict == "regressed"
    assert all(part in result.changes[0] for part in expected), format_details(result)


def test_float64_is_named():
    result = check_model(
        save_baseline(compile_model()), compile_model(PIPELINE, "data * 2", "np.tile(data, 20) * np.float64(2)")
    )
    assert "NumPy arrays are float64 instead of float32, first in prepare  (service.py:6)" in result.changes[0]


def test_a_pipeline_shows_its_stages_in_order():
    source = """
        import time
        def tokenise(): time.sleep(0.002)
        def encode(): time.sleep(0.03)
        def search(): time.sleep(0.01)
        def handle(): return tokenise(), encode(), search()
        def run(): return handle()
    """
    result = check_model(save_baseline(model := compile_model(source)), model)
    assert list(result.stages)[-2:] == ["encode", "search"]
    assert sum(result.stages.values()) <= 1.001 * result.latency.median


def test_the_interpreter_is_left_as_it_was():
    interval, tools = sys.getswitchinterval(), list(map(sys.monitoring.get_tool, range(6)))
    save_baseline(compile_model())
    assert (sys.getswitchinterval(), list(map(sys.monitoring.get_tool, range(6)))) == (pytest.approx(interval), tools)


def test_a_package_installed_from_a_local_path_is_the_users_own(tmp_path):
    directory = tmp_path / "site-packages"
    for name, url in (("service", "file:///src/service"), ("library", "https://example.com/library.whl")):
        (metadata := directory / f"{name}-1.dist-info").mkdir(parents=True)
        (directory / name).mkdir()
        (directory / name / "core.py").touch()
        (metadata / "direct_url.json").write_text(f'{{"url": "{url}"}}')
        (metadata / "RECORD").write_text(f"{name}/core.py,,\n")
    assert [locations.is_own_file(str(directory / name / "core.py")) for name in ("service", "library")] == [
        True,
        False,
    ]
    assert locations.format_source(str(directory / "service" / "core.py"), 3) == "service/core.py:3"


LINES = st.lists(
    st.builds(
        CodeLine,
        source=st.just("a.py:1"),
        function=st.sampled_from("fg"),
        function_digest=st.sampled_from("ab"),
        digest=st.sampled_from("xyz"),
        count=st.integers(1, 1000).map(float),
        allocated_bytes=st.sampled_from([0, 1 << 20, 3 << 20]),
        fraction=st.floats(0, 0.1),
    ),
    min_size=1,
    max_size=10,
)


@given(LINES, LINES)
def test_equal_lines_cancel_and_any_others_give_finite_costs(first, second):
    old, new = (create_baseline(python=PythonCode(call_count=1, lines=lines)).entry for lines in (first, second))
    assert not diff_python(old, structs.replace(old), 0.01).is_changed
    python = diff_python(old, new, 0.01)
    assert -1.01 <= python.repeated_fraction <= 1.01
    assert min(python.added_fraction, python.removed_fraction, python.resized_fraction) >= -1e-12


@given(st.lists(st.integers(-1000, 1000).filter(bool), min_size=1, max_size=12), st.integers(1, 5000))
def test_the_lines_add_up_to_the_change(amounts, total):
    causes = [Cause(amount, "cause") for amount in amounts]
    printed = [float(line.split()[0]) for line in format_causes(causes, total, str)]
    assert sum(printed) == pytest.approx(total, abs=0.006 * max(map(abs, amounts)))
    assert all(first >= second for first, second in itertools.pairwise(printed[:-1]))


SERVICE = "import time\ndef run():\n    time.sleep({seconds})\n"


@pytest.fixture
def saved_project(project):
    """The baseline is another machine's, which shows nothing about a rewritten line."""
    project.write("pytest.ini", "[pytest]\npythonpath = src\nbench_max_time = 1s\nbench_latency_tolerance = 30%\n")
    project.write("src/service.py", SERVICE.format(seconds=0.02))
    project.write("tests/test_service.py", "from service import run\ndef test_run(model_bench): model_bench(run)")
    assert project.run("--bench-save").ret == 0
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Save"]):
        run_git(project.path, *command)
    return project


def test_changed_code_is_timed_against_the_commit_of_its_baseline(saved_project):
    saved_project.write("src/service.py", SERVICE.format(seconds=0.0201))
    saved_project.run("--bench-json=run.json")
    result = saved_project.read_results()["test_run"]
    commit = run_git(saved_project.path, "rev-parse", "--short=12", "HEAD").strip()
    assert result["comparison"]["method"] == "revision"
    assert f"timed against commit {commit}" in result["notes"][0]

    saved_project.run("--bench-save")
    saved_project.run("--bench-json=run.json")
    assert saved_project.read_results()["test_run"]["comparison"]["is_work_changed"] is False


def test_a_commit_that_has_the_changed_code_is_not_compared_with_it(saved_project, tmp_path):
    saved_project.write("src/service.py", SERVICE.format(seconds=0.0201))
    run_git(saved_project.path, "commit", "-qa", "--amend", "--no-edit")
    saved_project.run("--bench-json=run.json")
    result = saved_project.read_results()["test_run"]
    assert result["comparison"]["method"] != "revision"
    assert "has other code than it records" in result["notes"][0]

    run_git(tmp_path, "clone", "-q", "--depth=1", saved_project.path.as_uri(), "shallow")
    assert "git fetch --unshallow" in saved_project.run(tmp_path / "shallow").stdout.str()


def test_a_failure_is_printed_once(project):
    project.write_tests("def test_model(model_bench): model_bench(model)")
    project.run("--bench-save")
    output = project.run(SLEEP=0.002, MIB=40, CI="true").stdout.str()
    assert output.count("what changed:") == output.count("if this is intended") == 1
    assert "what changed:" in project.run("--tb=no", MIB=40).stdout.str()

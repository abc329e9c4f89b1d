import csv
import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from helpers import run_git
from markdown_it import MarkdownIt

from pytest_nvbenjo import BenchError
from pytest_nvbenjo.cli.main import main
from pytest_nvbenjo.options import REPORTS
from pytest_nvbenjo.report import files, html, markdown
from pytest_nvbenjo.report.run import Run
from pytest_nvbenjo.results import Comparison, Finding, Latency, Memory, Result

HOSTILE = "=1+1 <script>document.title='ran'</script> | `a` **b** @someone\n::error::%0A"


def create_result(id, verdict="unchanged", change=0.01):
    comparison = Comparison(
        method="twin",
        baseline_machine="one",
        baseline_commit=None,
        baseline_latency=0.01,
        baseline_quantiles=(0.009, 0.0095, 0.01, 0.011, 0.012),
        latency_change=change,
        latency_interval=(change - 0.02, change + 0.02),
        mean_change=change,
        resolution=0.08,
        latency_tolerance=0.05,
        twin_coverage=1.0,
        memory_change=0.0,
    )
    findings = (Finding(verdict, f"latency {verdict} {HOSTILE}"),) * (verdict != "unchanged")
    latency = Latency(median=0.01 * (1 + change), mean=0.01, min=0.009, p90=0.02)
    return Result(
        id=id,
        verdict=verdict,
        machine="one",
        device="cpu",
        latency=latency,
        throughput=100.0,
        memory=Memory(peak=1 << 20),
        comparison=comparison,
        findings=findings,
        samples=(0.01, 0.011, 0.012),
    )


RUN = Run(
    machine={"cpu": HOSTILE},
    results=[
        create_result("test_a.py::test_fine[b1]"),
        create_result("test_a.py::test_fine[b2]"),
        create_result(HOSTILE, "regressed", 0.3),
    ],
)


class ParsedHtml(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_markdown_puts_regressions_first_and_keeps_names_as_text():
    text = markdown.render_run(RUN)
    page = ParsedHtml(MarkdownIt().enable("table").render(text))
    assert text.index("regressed") < text.index("test_fine")
    assert not {"script", "strong"} & set(page.tags)
    assert page.texts.count(" ".join(HOSTILE.split())) == 2
    assert page.tags.count("td") == 3 * page.tags.count("th")


@pytest.mark.parametrize("regressed_count", [3, 1500])
def test_markdown_fits_a_github_comment(regressed_count):
    verdicts = ["unchanged"] * (2000 - regressed_count) + ["regressed"] * regressed_count
    results = [create_result(f"test_größe.py::test_many[{index}]", each) for index, each in enumerate(verdicts)]
    text = markdown.render_run(Run(machine={}, results=results))
    assert 60_000 < len(text.encode()) <= 65_536
    assert f"test_many[{2000 - regressed_count}]" in text.split("###")[1]
    assert text.count("\n|`") + int(text.splitlines()[-1].split()[0]) == 2000


def test_an_annotation_has_a_path_in_the_repository(project):
    run_git(project.path, "init", "-q")
    project.write("service/pytest.ini", "[pytest]")
    project.write("service/test_a.py", "def test_a(model_bench): model_bench(lambda: 1 / 0)")
    result = project.run("service", GITHUB_STEP_SUMMARY=project.path / "summary.md")
    result.stdout.fnmatch_lines(["::error file=service/test_a.py,*"])


def test_an_annotation_is_one_line():
    (line,) = markdown.format_annotations(RUN)
    assert line.startswith("::error file=")
    assert "\n" not in line
    assert line.endswith("@someone%0A::error::%250A")


def test_formats_for_other_programs(tmp_path):
    for kind in ("csv", "bencher", "bencher-v0", "github-benchmark"):
        files.write_report(kind, [RUN], tmp_path / kind)
    with (tmp_path / "csv").open(newline="") as file:
        last = list(csv.DictReader(file))[-1]
    assert (last["id"], last["latency_change"], last["weights_bytes"]) == (f"'{HOSTILE}", "0.3", "")
    measures = json.loads((tmp_path / "bencher-v0").read_text())[HOSTILE]
    assert measures["latency"]["value"] == pytest.approx(13e6)
    assert json.loads((tmp_path / "bencher").read_text())[HOSTILE] == [{"parameters": {}, "measures": measures}]
    assert json.loads((tmp_path / "github-benchmark").read_text())[1] == {
        "name": "test_a.py::test_fine[b1] peak memory",
        "unit": "MiB",
        "value": 1,
    }


def test_html_keeps_names_as_text_and_fetches_nothing():
    page = ParsedHtml(html.render_runs([RUN, RUN]))
    assert HOSTILE in page.texts
    assert not {"script", "link", "img", "iframe"} & set(page.tags)
    assert {"Across batch sizes and precisions", "Each run against its baseline"} <= set(page.texts)


BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium")
def test_html_in_a_browser(tmp_path):
    files.write_report("html", [RUN], tmp_path / "report.html")
    flags = [
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    command = [
        BROWSER,
        "--headless",
        *flags,
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        (tmp_path / "report.html").as_uri(),
    ]
    page = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    table = ParsedHtml(page.partition('id="results"')[2].partition("</table>")[0])
    assert "<title>Model benchmarks</title>" in page
    assert (table.tags.count("tr"), table.tags.count("td"), table.tags.count("circle")) == (4, 21, 3)


def test_every_report_from_pytest_and_again_from_its_json(project):
    project.write_tests("def test_one(model_bench): model_bench(model, max_memory='1MiB')")
    flags = [f"--bench-{kind}=out/run.{kind}" for kind in ("json", "csv", "markdown", "html")]
    project.run(*flags, GITHUB_STEP_SUMMARY="summary.md").stdout.fnmatch_lines(
        ["::error file=test_perf.py,title=*::over budget*"]
    )
    assert (project.path / "out/run.markdown").read_text() in (project.path / "summary.md").read_text()
    assert main(["report", "out/run.json", "--html=again.html", "--csv=again.csv"]) == 0
    for kind in ("html", "csv"):
        assert sorted((project.path / f"again.{kind}").read_text()) == sorted(
            (project.path / f"out/run.{kind}").read_text()
        )


@pytest.mark.parametrize("kind", REPORTS)
@pytest.mark.parametrize("run", [RUN, Run(machine={}, results=[])], ids=["results", "empty"])
def test_a_report_replaces_only_its_own_kind(tmp_path, kind, run):
    files.write_report(kind, [run], path := tmp_path / "report")
    files.write_report(kind, [RUN], path)
    for other in (each for each in REPORTS if each.removesuffix("-v0") != kind.removesuffix("-v0")):
        with pytest.raises(BenchError, match=f"is not a {other} report"):
            files.write_report(other, [RUN], path)
    for content in ("def test_a(): pass", '{"name": "package"}', "id,name\n1,a", "## Notes", "<!doctype html><title>A"):
        path.write_text(content)
        with pytest.raises(BenchError, match="was not replaced"):
            files.write_report(kind, [RUN], path)
        assert path.read_text() == content


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs POSIX files")
def test_a_report_keeps_symlinks_modes_and_fifos(tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to(target)
    files.write_report("csv", [RUN], link)
    assert (link.is_symlink(), target.stat().st_mode & 0o777, target.read_text()[:3]) == (True, 0o600, "id,")
    os.mkfifo(fifo := tmp_path / "fifo")
    with open(os.open(fifo, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        files.write_report("csv", [RUN], fifo)
        assert (fifo.is_fifo(), reader.read()) == (True, target.read_bytes())


def test_pytest_replaces_no_source_file_and_no_report_with_an_empty_one(project):
    project.write_tests("def test_one(model_bench): model_bench(model)")
    source = (project.path / "test_perf.py").read_text()
    assert project.run("--bench-json", "test_perf.py").ret == pytest.ExitCode.USAGE_ERROR
    assert (project.path / "test_perf.py").read_text() == source
    project.run("--bench-json=run.json")
    for argument in ("-knothing", "absent.py"):
        project.run("--bench-json=run.json", argument)
        assert list(project.read_results()) == ["test_one"]


def test_reports_show_crashed_benchmarks_without_the_exceptions_text(project):
    project.write_tests("""
        @pytest.fixture
        def database(): raise ConnectionError("password")
        def test_fixture(model_bench, database): model_bench(model)
        def test_model(model_bench): model_bench(lambda: {}["password"])
        def test_assertion(model_bench): assert model_bench(model).output == "password"
        def test_exit(model_bench): os._exit(1)
        def test_ordinary(): assert False
    """)
    project.write("test_broken.py", "import password")
    flags = [f"--bench-{kind}=run.{kind}" for kind in ("json", "markdown", "html")]
    project.run("-n1", "--continue-on-collection-errors", *flags)
    results = project.read_results()
    assert {name: result["verdict"] for name, result in results.items()} == dict.fromkeys(
        ["", "test_fixture", "test_model", "test_assertion", "test_exit"], "error"
    )
    for kind in ("json", "markdown", "html"):
        report = (project.path / f"run.{kind}").read_text()
        assert "ConnectionError at test_perf.py:5" in report
        assert "password" not in report


def test_a_name_starts_no_workflow_command(project):
    project.write_tests(r"""
        @pytest.mark.parametrize("index", range(3))
        def test_one(model_bench, index):
            name = ["a\n::error::b", "::error::b", "a\r##[error]b"][index]
            model_bench(model, name=name, baseline=False, max_memory="1MiB")
    """)
    result = project.run()
    result.assert_outcomes(failed=3)
    assert not [line for line in result.outlines if line.lstrip().startswith("::") or "##[" in line]

"""The part of the plugin that gathers results. It alone writes baselines and reports."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import pytest

from ..baselines.entry import Entry
from ..baselines.store import Store
from ..errors import BenchError
from ..report import files, markdown, review, text
from ..report.run import Run, build_run
from ..results import create_error_result
from ..runner.case import Outcome
from ..system import machine
from ..system.disk import append_bytes
from ..system.git import get_head_commit, query_git
from ..terminal import escape_line
from . import failure, messages
from .settings import MESSAGE, SETTINGS, WORKER

_MAX_LISTED_COUNT = 20


class Controller:
    def __init__(self, config: pytest.Config, failures: Sequence[pytest.CollectReport | pytest.TestReport]) -> None:
        """`failures` receives the reports of collection errors and crashed workers, which carry no message."""
        self._failures = failures
        self._config, self._settings = config, config.stash[SETTINGS]
        self._store = Store(self._settings.directory)
        self._outcomes: dict[tuple[str, str], Outcome] = {}
        self._machines: dict[str, machine.SystemInfo] = {}
        self._orphans: dict[tuple[str, str], Entry] = {}
        self._annotations: list[str] = []
        self._lines: list[str] = []
        self._errors: list[str] = []
        self._run: Run | None = None
        self._has_results = False
        try:
            for kind, path in self._settings.reports.items():
                files.check_target(kind, path)
        except BenchError as error:
            raise pytest.UsageError(f"--bench-{kind}: {error}") from None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not hasattr(report, MESSAGE):
            return
        message = messages.decode_message(getattr(report, MESSAGE))
        for outcome in message.outcomes:
            result = outcome.result
            # With --dist each, machines of one kind report the same test. A failure must not be lost among them.
            earlier = self._outcomes.get((result.id, result.machine))
            is_each = self._config.getoption("dist", None) == "each"
            if not is_each:  # A rerun replaces the attempt that raised.
                self._outcomes.pop((result.id, ""), None)
            if not (is_each and earlier and self._settings.policy.should_fail(earlier.result)):
                self._outcomes[result.id, result.machine] = outcome
            if result.machine:
                self._machines[result.machine] = message.machine

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        for entry in msgspec.json.decode(getattr(node, "workeroutput", {}).get(MESSAGE, b"[]"), type=list[Entry]):
            self._orphans[entry.id, entry.machine] = entry

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._config.option.collectonly and not self._settings.prune:
            return
        for report in self._failures:
            reason = "the file cannot be collected" if report.when == "collect" else "the worker process crashed"
            self._outcomes[report.nodeid, ""] = Outcome(create_error_result(report.nodeid, reason))
        outcomes = [each for each in self._outcomes.values() if each.result.latency or each.result.verdict == "error"]
        self._has_results = bool(outcomes and session.testscollected)
        run = self._run = build_run(outcomes, self._machines, get_head_commit(self._config.rootpath))
        # Reports come first, so that a run whose save fails can still be accepted from its JSON.
        for step in (self._write_reports, self._save_baselines, self._handle_orphans):
            try:
                step(run)
            except BenchError as error:
                self._errors.append(str(error))
        ran = outcomes or (self._outcomes and not self._settings.policy.is_strict)
        if self._settings.requires_results and not ran and not self._config.option.collectonly:
            self._errors.append("no benchmark was measured")
        if self._errors and session.exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _write_reports(self, run: Run) -> None:
        for kind, path in self._settings.reports.items():
            if self._has_results or not files.has_content(path):
                files.write_report(kind, [run], path)
                self._lines.append(f"wrote {path}")
            else:
                self._lines.append(f"kept {path}, since this run has no benchmark results")
        if (summary := os.environ.get("GITHUB_STEP_SUMMARY")) and run.results:
            append_bytes(Path(summary), f"\n{markdown.render_run(run)}\n".encode())
            self._annotations = markdown.format_annotations(
                run, query_git(self._config.rootpath, "rev-parse", "--show-prefix") or ""
            )

    def _save_baselines(self, run: Run) -> None:
        if not self._settings.save:
            return
        first, updates = not self._settings.directory.exists(), review.plan_updates(run, self._store)
        review.apply_updates(updates, self._store, self._settings.reason)
        self._lines += [*review.describe_updates(updates), *review.describe_totals(updates, self._store)]
        if first and any(update.measured.recipe for update in updates):
            self._lines.append(
                "its twins/ directory shows each model's architecture, but no weights or inputs; twin=False stores none"
            )

    def _handle_orphans(self, run: Run) -> None:
        if self._settings.has_revision:
            return
        try:
            if worker := self._config.pluginmanager.get_plugin(WORKER):
                self._orphans = {(entry.id, entry.machine): entry for entry in worker.find_orphans()}
            else:
                self._store.read_entries()
        except BenchError as error:
            if self._settings.prune:
                raise
            self._lines.append(f"orphans were not looked for: {error}")
        former_ids = {result.comparison.moved_from for result in run.results if result.comparison}
        self._orphans = {key: entry for key, entry in self._orphans.items() if entry.id not in former_ids}
        orphans = list(self._orphans.values())
        if orphans and self._settings.prune:
            self._store.remove_entries(orphans)
        word = "pruned" if self._settings.prune else "orphaned"
        self._lines += [f"{word}: {entry.id} on {entry.machine}" for entry in orphans[:_MAX_LISTED_COUNT]]
        if orphans and not self._settings.prune:
            self._lines.append(f"to remove orphans: {failure.format_pytest_command(self._config, ['--bench-prune'])}")

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if self._run is None:
            return
        results = self._run.results
        terminalreporter.section("model benchmarks")
        failures = [report for name in ("failed", "error") for report in terminalreporter.stats.get(name, ())]
        printed = "".join(
            report.longreprtext for report in failures if self._config.option.tbstyle not in ("no", "line")
        )
        lines = text.format_summary(
            results,
            lambda result: (
                self._settings.policy.should_fail(result)
                and all(escape_line(finding.text) in printed for finding in result.findings)
            ),
        )
        is_outdated = any(
            result.verdict in ("new", "improved") or (result.comparison and result.comparison.moved_from)
            for result in results
        )
        if is_outdated and not (self._settings.has_revision or self._settings.save):
            lines.append(f"to record what is new, improved or moved: {failure.format_save_command(self._config)}")
        if unmeasured := len(self._outcomes) - len(results):
            lines.append(f"{text.format_count(unmeasured, 'model')} called once, unmeasured")
        orphan_state = "pruned" if self._settings.prune else "orphaned"
        totals = f"{text.format_verdict_counts(results)}, {len(self._orphans)} {orphan_state}"
        for line in (*map(escape_line, lines + self._lines), *self._annotations, totals):
            terminalreporter.write_line(line)
        for error in self._errors:
            terminalreporter.write_line(escape_line(f"error: {error}"), red=True)

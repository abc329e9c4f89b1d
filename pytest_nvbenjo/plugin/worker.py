"""The part of the plugin that runs where the tests do: it fails tests, and puts their results on reports."""

from collections import defaultdict
from collections.abc import Generator, Mapping
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from typing import Any

import msgspec
import pytest

from ..backends.load import require_device
from ..baselines.entry import Entry
from ..baselines.store import Store
from ..errors import BenchError, describe_exception
from ..report import text
from ..report.remedies import append_remedies
from ..results import Result
from ..runner.case import make_serializable, replace_result
from ..system import machine
from ..terminal import escape_lines
from . import failure, marker, messages, orphans
from .attempt import Attempt
from .fixture import ModelBench, Request
from .measurement import Measurer
from .moves import MoveDetector
from .settings import CHILD, MESSAGE, SETTINGS

_ATTEMPT = pytest.StashKey[Attempt]()


def get_test_id(item: pytest.Item) -> str:
    """Some releases of xdist append `@group` to the node id."""
    return item.nodeid.rpartition("@")[0] if not item.nodeid.endswith(item.name) and "@" in item.nodeid else item.nodeid


def _has_own_marker(item: pytest.Item) -> bool:
    return any(mark.name == marker.MARKER for mark in item.own_markers)


class Worker:
    def __init__(
        self,
        config: pytest.Config,
        collect_reports: list[pytest.CollectReport],
        visited_reports: list[pytest.CollectReport],
    ) -> None:
        """`visited_reports` also covers the files of which only single tests were selected. Nothing is pruned by it."""
        self._config, self._settings, self._collect_reports = config, config.stash[SETTINGS], collect_reports
        self._xdist: dict[str, Any] = getattr(config, "workerinput", {})
        self._store = Store(self._settings.directory, self._xdist.get(MESSAGE, {}) if self._xdist else None)
        self._moves = MoveDetector(config, self._store, visited_reports)
        self._measurer = Measurer(config, self._store, self._moves)
        self._is_child = config.pluginmanager.has_plugin(CHILD)
        self._measured_tests: set[str] = set()
        self._call_ids: dict[str, set[str]] = {}

    @cached_property
    def _entries_by_test(self) -> dict[str, list[Entry]]:
        entries = defaultdict(list)
        for entry in self._moves.entries:
            entries[entry.test].append(entry)
        return entries

    def is_gated(self, item: pytest.Item) -> bool:
        """Whether the test is a benchmark, or has to be one because it has a baseline."""
        if marker.is_benchmark(item):
            return True
        entries = self._entries_by_test.get(get_test_id(item), []) if self._settings.requires_comparison else []
        return any(map(orphans.has_device, entries))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        benchmarks = list(filter(marker.is_benchmark, session.items))
        self._moves.selected_tests = set(map(get_test_id, benchmarks))
        self._measurer.prepare_session(benchmarks)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(
        self, item: pytest.Item, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        try:
            with self._measurer.lock.hold_shared() if self._measurer.lock else nullcontext():
                return (yield)
        finally:
            if nextitem is None or nextitem.nodeid.partition("[")[0] != item.nodeid.partition("[")[0]:
                self._measurer.cache.clear()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Skip before any fixture has run. Errors are raised again in the call phase, where they fail the test."""
        item.stash[_ATTEMPT] = Attempt(get_test_id(item))
        if not marker.is_benchmark(item):
            return
        if self._settings.skip:
            raise pytest.skip.Exception("--bench-skip", _use_item_location=True)
        try:
            require_device(self.create_fixture(item).device)
        except BenchError as error:
            if self._settings.policy.should_skip(error):
                raise

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if marker.is_benchmark(item):
            require_device(self.create_fixture(item).device)
        elif _has_own_marker(item):
            raise BenchError(
                f"a test with the {marker.MARKER} marker needs the {marker.FIXTURE} fixture, and has to call it"
            )
        yield
        item.stash[_ATTEMPT].has_run_body = True

    def create_fixture(self, item: pytest.Item) -> ModelBench:
        return ModelBench(item, self._settings, partial(self._measure_model, item))

    def _measure_model(self, item: pytest.Item, request: Request) -> list[Result]:
        __tracebackhide__ = True
        if (attempt := item.stash.get(_ATTEMPT, None)) is None:
            raise BenchError(f"the {marker.FIXTURE} fixture of {item.nodeid} was called after that test had ended")
        name = request.options.name or "cold start" * (request.kind == "cold start")
        id = f"{attempt.test}::{name}" if name else attempt.test
        labels = request.model if request.kind == "group" and isinstance(request.model, Mapping) else None
        if ({f"{id}::{label}" for label in labels} if labels else {id}) & {result.id for result in attempt.results}:
            raise BenchError(
                'model_bench is called more than once in this test: give each call a name="..." of its own'
            )
        outcomes = []
        for outcome in self._measurer.measure_model(item, attempt.test, id, request):
            get_command = partial(failure.format_remedy_command, self._config, attempt.test, outcome.result)
            outcomes.append(replace_result(outcome, append_remedies(outcome.result, get_command)))
        attempt.outcomes += map(make_serializable, outcomes)
        item.user_properties[:] = [pair for pair in item.user_properties if not pair[0].startswith("nvbenjo.")]
        item.user_properties += [
            pair for result in attempt.results for pair in text.list_properties(result, attempt.test)
        ]
        return [outcome.result for outcome in outcomes]

    def _describe_missing_calls(self, item: pytest.Item, attempt: Attempt) -> str | None:
        """Return why a test that is about to pass has not compared what it should."""
        ids = {result.id for result in attempt.results}
        entries = self._entries_by_test.get(attempt.test, []) if self._settings.requires_comparison else []
        missing_ids = sorted({entry.id for entry in entries if orphans.has_device(entry)} - ids)
        if missing_ids and (ids or not marker.is_benchmark(item)):
            command = failure.format_pytest_command(self._config, ["--bench-prune"], attempt.test)
            return (
                f"{', '.join(missing_ids)} has a baseline, but the test no longer measures it. Call {marker.FIXTURE} "
                f"again, or remove the baseline: {command}"
            )
        if not ids and marker.is_benchmark(item) and (self._settings.requires_comparison or _has_own_marker(item)):
            return f"the test never called {marker.FIXTURE}(), so nothing was measured"
        return None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Every phase and every subtest ends here, so a verdict fails its test wherever it was reached."""
        attempt = item.stash.setdefault(_ATTEMPT, Attempt(get_test_id(item)))
        if self._is_child:
            return (yield)
        exception = call.excinfo and call.excinfo.value
        if exception and self._settings.policy.should_skip(exception):
            exception = _set_exception(call, pytest.skip.Exception(str(exception), _use_item_location=True))
        is_skip = isinstance(exception, pytest.skip.Exception | pytest.xfail.Exception)
        error = f"the test failed: {describe_exception(exception)}" if exception and not is_skip else None
        if isinstance(exception, BenchError):
            _set_exception(call, pytest.fail.Exception(escape_lines(str(exception)), pytrace=False))

        # A verdict from a fixture's setup waits until the body has run.
        results = attempt.pop_unreported_results() if call.when != "setup" or exception else []
        message = failure.format_failure(self._config, attempt.test, results)
        # A fixture's teardown may still call model_bench, unless the marker says that the body has to.
        is_final = call.when == "teardown" or (attempt.has_run_body and _has_own_marker(item) and not attempt.outcomes)
        if is_final and attempt.has_run_body and attempt.has_passed and not (exception or message):
            message = error = self._describe_missing_calls(item, attempt)
        is_replaced = bool(message) and (exception is None or is_skip)
        if message and is_replaced:
            _set_exception(call, pytest.fail.Exception(escape_lines(message), pytrace=False))
        replacement = call.excinfo

        report = yield
        # unittest's skips, and an xfail marker that matches another exception, must not hide the verdict.
        if message and not report.failed and not (is_replaced and call.excinfo is replacement):
            report.outcome, report.longrepr = "failed", escape_lines(message)
            vars(report).pop("wasxfail", None)
        # In CI, pytest's short summary would repeat the whole message.
        if message and is_replaced and (crash := getattr(report.longrepr, "reprcrash", None)):
            crash.message = "\n".join(crash.message.splitlines()[: 1 + message.partition("\n")[0].endswith(":")])
        attempt.has_passed &= report.passed
        if report.failed and (error or not message):
            attempt.error = attempt.error or error or "the test failed"
        if call.when == "teardown":
            self._finish_attempt(item, report)
        return report

    def _finish_attempt(self, item: pytest.Item, report: pytest.TestReport) -> None:
        attempt = item.stash[_ATTEMPT]
        del item.stash[_ATTEMPT]
        if attempt.outcomes:
            self._measured_tests.add(attempt.test)
        if attempt.has_run_body and attempt.has_passed and (attempt.outcomes or not marker.is_benchmark(item)):
            self._call_ids[attempt.test] = {result.id for result in attempt.results}
        outcomes = attempt.get_final_outcomes(self._settings.save)
        if outcomes and (attempt.outcomes or self.is_gated(item)):
            setattr(report, MESSAGE, messages.encode_message(messages.Message(outcomes, machine.system_info())))

    def find_orphans(self) -> list[Entry]:
        entries = self._store.read_entries()
        return orphans.find_orphans(self._config, entries, self._collect_reports, self._call_ids, self._measured_tests)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        if self._xdist:
            with suppress(BenchError):  # The controller reads the same damaged file, and reports it.
                self._config.workeroutput[MESSAGE] = msgspec.json.encode(self.find_orphans())  # type: ignore[attr-defined]


def _set_exception(call: pytest.CallInfo[None], exception: BaseException) -> BaseException:
    try:
        raise exception
    except BaseException:
        call.excinfo = pytest.ExceptionInfo.from_current()
    return exception

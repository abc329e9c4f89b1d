"""The plugin of a child process: it runs single tests on request, and hands their models to the parent's job."""

import os
import re
from collections.abc import Generator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from ..errors import ChildError
from ..processes.channel import Channel, to_child_error
from ..processes.checkout import Checkout
from ..processes.cold_start import run_cold_start
from ..processes.file_access import FileAccessLog
from ..processes.imports import Redirect
from ..processes.launch import serve_request
from ..results import Result
from ..runner.case import Case, RunConfig
from ..runner.load_model import release_memory
from ..runner.run_case import run_case
from ..system import heap
from .settings import CHILD

_OPTION_OVERRIDES: dict[str, Any] = {
    # The parent chooses the test.
    "keyword": "",
    "markexpr": "",
    "deselect": None,
    "lf": False,
    "stepwise": False,
    "maxfail": 0,
    "reruns": 0,
    "numprocesses": None,
    "dist": "no",
    "distload": False,
    "tx": [],
    "usepdb": False,
    "trace": False,
    # These files belong to the parent.
    **dict.fromkeys(["xmlpath", "report_log", "htmlpath", "allure_report_dir", "json_report", "pastebin"]),
    **dict.fromkeys(["bench_against", "bench_against_python", "bench_against_versions"]),
    **dict.fromkeys(["bench_skip", "bench_once", "bench_prune"]),
}
_LISTED_NAME_COUNT = 5


class Server:
    __name__ = CHILD

    def __init__(
        self,
        channel: Channel,
        files: list[str],
        checkout: Checkout | None,
        redirect: Redirect | None,
        access_log: FileAccessLog | None,
    ) -> None:
        self._channel, self._files = channel, files
        self._checkout, self._redirect, self._access_log = checkout, redirect, access_log
        self._items: dict[str, pytest.Item] = {}
        self._collection_errors: dict[Path, ChildError] = {}
        self._request: dict[str, Any] = {}
        self._is_served = False
        self._error: ChildError | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> None:
        vars(config.option).update(_OPTION_OVERRIDES)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        """Collect once: a second collection would lose the fixtures of conftest files in subdirectories."""
        paths = [str(file) for name in self._files if (file := session.config.rootpath / name).exists()]
        while paths:
            try:
                session.perform_collect(paths)
                break
            except pytest.UsageError as error:  # pytest collects nothing if a path's directory cannot be collected.
                failed = [path for path in paths if self._find_collection_error(Path(path))] or paths
                for name in failed:
                    self._collection_errors.setdefault(Path(name), to_child_error(error, "collection failed"))
                paths = [path for path in paths if path not in failed]
        return True

    def _find_collection_error(self, path: Path) -> ChildError | None:
        return next((error for parent, error in self._collection_errors.items() if path.is_relative_to(parent)), None)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[item.nodeid] = item

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if not report.passed:
            error = report.call.excinfo.value
            self._collection_errors[collector.path] = to_child_error(
                error.__cause__ or error, f"collection {report.outcome}"
            )
        return report

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        report = yield
        if call.excinfo and not self._error:
            self._error = to_child_error(call.excinfo.value, f"the test {report.outcome}")
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        try:
            while True:
                self._run_test(session.config.rootpath, self._channel.receive())
        except (EOFError, BrokenPipeError):
            os._exit(0)  # Other plugins' reports belong to the parent's run.

    def _run_test(self, rootpath: Path, request: dict[str, Any]) -> None:
        self._request, self._is_served, self._error = request, False, None
        if self._access_log:
            self._access_log.start_test()
        if item := self._items.get(request["test"]):
            padding = heap.allocate_padding()
            item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            del padding
        else:
            self._error = self._find_collection_error(rootpath / request["file"])
        release_memory()
        if self._is_served:
            self._channel.send({"done": True})
        elif self._error:
            self._channel.send_error(self._error)
        else:
            self._channel.send({"absent": True})

    def measure_case(self, case: Case) -> Result:
        case = self._redirect_paths(case)
        if case.id != self._request["id"]:
            run = run_cold_start if case.is_cold_start else run_case
            return run(replace(case, options=replace(case.options, baseline=False)), [], RunConfig()).result
        serve_request(case, self._channel, self._request, self._check_isolation)
        self._is_served = True
        pytest.skip("served")

    def _redirect_paths(self, case: Case) -> Case:
        def redirect_path(value: Any) -> Any:
            if self._redirect is None or not isinstance(value, str | os.PathLike):
                return value
            prefix, path = re.findall(r"(?s)^(\w{2,}:)?(.*)", os.fspath(value))[0]
            counterpart = os.path.isabs(path := os.path.expanduser(path)) and self._redirect.map_path(path)
            return f"{prefix}{counterpart}" if counterpart else value

        inputs = redirect_path(case.inputs)
        return replace(
            case,
            model=redirect_path(case.model),
            inputs=Path(inputs) if isinstance(case.inputs, Path) else inputs,
            options=replace(case.options, input_schema=redirect_path(case.options.input_schema)),
        )

    def _check_isolation(self, started_files: Sequence[str] = ()) -> list[str]:
        """Raise if the revision uses the working tree's code or data. Returns the models that both sides share."""
        if not (self._checkout and self._redirect and self._access_log):
            return []
        changed_files, shared_models = self._access_log.classify_files(self._checkout, self._redirect)
        imported = self._redirect.find_unredirected_modules()
        imported += [
            Path(file).name for file in started_files if not Path(file).is_relative_to(self._checkout.directory)
        ]
        for verb, names in (("imported", imported), ("read", changed_files)):
            if names:
                listed = ", ".join(names[:_LISTED_NAME_COUNT])
                raise ChildError(f"it {verb} {listed} from the working tree or its installed copy, not the revision")
        return shared_models

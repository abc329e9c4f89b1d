"""The entry point. Every pytest run in the environment loads it, so all else is imported when a benchmark needs it."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from . import marker, settings
from .settings import MESSAGE, SETTINGS

if TYPE_CHECKING:
    from .fixture import ModelBench


def pytest_addoption(parser: pytest.Parser) -> None:
    settings.add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", f"{marker.MARKER}(model, inputs, **options): the model, matrix and options of model_bench"
    )
    config.stash[SETTINGS] = settings.read_settings(config)
    config.pluginmanager.register(_LazyLoader(config), "nvbenjo-dormant")


class _LazyLoader:
    """Registers the worker when benchmarks are collected, and the controller when one reports or a flag needs it."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._settings = config, config.stash[SETTINGS]
        self._failures: list[pytest.CollectReport | pytest.TestReport] = []
        self._collected: list[pytest.CollectReport] = []
        self._visited: list[pytest.CollectReport] = []
        self._needs_controller = not hasattr(config, "workerinput") and not config.pluginmanager.has_plugin(
            settings.CHILD
        )

    def _register_controller(self) -> Any:
        from .controller import Controller

        self._needs_controller, controller = False, Controller(self._config, self._failures)
        self._config.pluginmanager.register(controller, "nvbenjo-controller")
        return controller

    def pytest_sessionstart(self) -> None:
        if self._needs_controller and (
            self._settings.requires_results or self._settings.reports or self._settings.prune
        ):
            self._register_controller()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when not in ("setup", "call", "teardown"):  # xdist's report of a crashed worker.
            self._failures.append(report)
        if self._needs_controller and hasattr(report, MESSAGE):
            self._register_controller().pytest_runtest_logreport(report)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        """A worker may be on another machine, so it gets the baselines' files and never opens the directory."""
        if self._settings.directory.is_dir() and (self._settings.prune or not self._settings.skip):
            from ..baselines.store import Store

            node.workerinput[MESSAGE] = Store(self._settings.directory).read_files()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """Unlike `pytest_collectreport`, this also sees the file of a test that was selected by its id."""
        self._visited.append(report := (yield))
        return report

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._collected.append(report)
        if report.failed:
            self._failures.append(report)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        config = self._config
        has_baselines = MESSAGE in getattr(config, "workerinput", {}) or self._settings.directory.is_dir()
        is_needed = (
            self._settings.prune
            or (has_baselines and self._settings.requires_comparison)
            or any(marker.is_benchmark(item) or item.get_closest_marker(marker.MARKER) for item in items)
        )
        worker = config.pluginmanager.get_plugin(settings.WORKER)
        if is_needed and worker is None:
            from .worker import Worker

            config.pluginmanager.register(worker := Worker(config, self._collected, self._visited), settings.WORKER)
        if self._settings.only and (others := [item for item in items if not (worker and worker.is_gated(item))]):
            items[:] = filter(worker.is_gated, items) if worker else []
            config.hook.pytest_deselected(items=others)
        yield


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if marker.FIXTURE in metafunc.fixturenames:
        marker.parametrize_matrix(metafunc)


@pytest.fixture
def model_bench(request: pytest.FixtureRequest) -> "ModelBench":
    """Fails the test if the model's latency or memory has regressed: `model_bench(model, inputs, **options)`."""
    worker = request.config.pluginmanager.get_plugin(settings.WORKER)
    if worker is None or not hasattr(request.node, "fixturenames"):
        pytest.fail(f"name {marker.FIXTURE} as an argument of the test, or of one of its fixtures", pytrace=False)
    bench: ModelBench = worker.create_fixture(request.node)
    return bench

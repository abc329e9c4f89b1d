"""Turns a call of the fixture into a case, chooses what to compare it with, and runs it."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from ..backends.load import require_device
from ..backends.sources import SourceCache
from ..baselines.entry import Entry
from ..baselines.store import Store, get_file_stem
from ..processes.checkout import find_last_commit
from ..processes.launch import launch_case
from ..report import profiles
from ..runner.case import Case, Outcome, Revision, RunConfig
from ..runner.compare_models import compare_models, create_group
from ..runner.generation import run_with_first_token
from ..system import gpu
from .fixture import Request
from .moves import MoveDetector
from .paired import PairedGate
from .progress import Progress
from .revision import Revisions
from .settings import CHILD, SETTINGS
from .spawn import Children
from .worker_lock import WorkerLock

_MAX_AUTOMATIC_COPY_BYTES = 1 << 30
"""Of git-ignored files, for a paired run that the user did not ask for."""


class Measurer:
    def __init__(self, config: pytest.Config, store: Store, moves: MoveDetector) -> None:
        self._config, self._settings, self._store = config, config.stash[SETTINGS], store
        self._xdist: dict[str, Any] = getattr(config, "workerinput", {})
        self._children = Children(config)
        self._moves = moves
        self._revisions = Revisions(config, self._children, self._settings.against)
        self._saved_revisions: dict[str, Revisions] = {}
        self.cache = SourceCache()
        self.lock: WorkerLock | None = None

    def prepare_session(self, benchmarks: list[pytest.Item]) -> None:
        self._children.files = list(dict.fromkeys(item.nodeid.partition("::")[0] for item in benchmarks))
        if self._xdist and benchmarks and not (self._settings.skip or self._settings.once):
            # Local workers' base directories have a common parent, which pytest removes in due course.
            basetemp = self._config.option.basetemp
            parent = Path(basetemp).parent if basetemp else Path(tempfile.gettempdir())
            self.lock = WorkerLock(parent / f"nvbenjo-{self._xdist['testrunuid']}", self._xdist["workerid"])

    def measure_model(self, item: pytest.Item, test: str, id: str, request: Request) -> list[Outcome]:
        __tracebackhide__ = True
        kind, model, inputs, options = request
        require_device(options.device or "cpu")
        # Only a source can be placed: a built model is where the test put it.
        if options.device == "cuda" and self._xdist and isinstance(model, str):
            options = replace(options, device=choose_gpu(self._xdist["workerid"], len(gpu.get_visible_gpus())))
        directories = [item.path.parent, self._config.rootpath]
        case = Case(id, model, inputs, options, directories, test, test.partition("::")[0], kind == "cold start")
        if kind == "group":
            with self._reserve_machine(case) as config:
                return compare_models(create_group(case, model), config)
        return run_with_first_token(case, self._measure_case)

    @contextmanager
    def _reserve_machine(self, case: Case) -> Iterator[RunConfig]:
        settings, options = self._settings, case.options
        progress = Progress(self._config)
        config = RunConfig(
            save=settings.save,
            should_rewrite=settings.save_all,
            once=settings.once,
            should_export_baseline="json" in settings.reports and not settings.has_revision,
            machine=settings.machine,
            profile=settings.profile and settings.profile / get_file_stem(case.id),
            find_revision=None if settings.has_revision else partial(self._find_saved_revision, case),
            find_moved=self._moves.find_by_trace,
            cache=self.cache,
            progress=progress,
        )
        with ExitStack() as exit_stack:
            exit_stack.callback(progress.clear)
            if self.lock:
                # With one GPU, the other workers' tests could only use the same one.
                device = "cuda:0" if options.device == "cuda" else options.device or "cpu"
                has_own_gpu = device.startswith("cuda") and len(gpu.get_visible_gpus()) > 1
                exit_stack.enter_context(self.lock.hold_gpu(device) if has_own_gpu else self.lock.hold_exclusive())
            yield config

    def _measure_case(self, case: Case) -> Outcome:
        __tracebackhide__ = True
        settings, options = self._settings, case.options
        if server := self._config.pluginmanager.get_plugin(CHILD):
            return Outcome(server.measure_case(case))
        with self._reserve_machine(case) as config:
            is_gated = options.baseline and not settings.once
            stored = self._store.find_baselines(case.id) if is_gated else []
            if is_gated and options.scenario and not stored:
                stored = self._moves.find_by_name(case.id)
            launch = partial(launch_case, case, spawn=self._children.spawn_child)
            if is_gated and (settings.has_revision or settings.against_versions):
                outcome = PairedGate(case, config, self._revisions, stored, launch).run_gate()
            else:
                outcome = launch(stored, config)
        if config.profile and not (settings.once or case.is_cold_start):
            profiles.write_profile(outcome.events, config.profile)
        return outcome

    def _find_saved_revision(self, case: Case, entry: Entry) -> Revision:
        commit = find_last_commit(self._store.get_entry_path(entry))
        if commit not in self._saved_revisions:
            self._saved_revisions[commit] = Revisions(self._config, self._children, commit, _MAX_AUTOMATIC_COPY_BYTES)
        return self._saved_revisions[commit].create_revision(case)


def choose_gpu(worker_id: str, gpu_count: int) -> str:
    """Return the device for a worker's models. A replacement worker's number can exceed the number of workers."""
    return f"cuda:{int(''.join(filter(str.isdigit, worker_id)) or 0) % gpu_count}"

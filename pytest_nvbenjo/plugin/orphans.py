"""Finds the entries whose tests are proven gone, as opposed to deselected, skipped, broken or not run."""

import platform
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import pytest

from ..baselines.entry import Entry
from ..system import gpu
from .settings import SETTINGS


def has_device(entry: Entry) -> bool:
    """A test may exist, or call `model_bench`, only where its device does."""
    if entry.hardware.device == "cuda":
        return bool(gpu.get_gpus())
    return entry.hardware.device == "cpu" or entry.hardware.os == platform.system()


def _strip_parameters(test: str) -> str:
    return test.partition("[")[0]


def _is_same_rootdir(config: pytest.Config, entries: Sequence[Entry], collected_ids: set[str]) -> bool:
    """Whether the entries' paths are relative to this run's rootdir."""
    if any(entry.file in collected_ids for entry in entries):
        return True
    # A file that was collected under a longer or shorter path shows that the rootdir has moved.
    stored_names = {Path(entry.file).name for entry in entries}
    is_shifted = any(Path(node_id).name in stored_names for node_id in collected_ids if "::" not in node_id)
    is_overridden = any(config.getoption(name) for name in ("rootdir", "inifilename", "bench_baseline"))
    return not (is_shifted or is_overridden) and config.stash[SETTINGS].directory.resolve().is_relative_to(
        config.rootpath.resolve()
    )


def find_orphans(
    config: pytest.Config,
    entries: Sequence[Entry],
    collect_reports: Sequence[pytest.CollectReport],
    call_ids: Mapping[str, set[str]],
    measured_tests: set[str],
) -> list[Entry]:
    """`call_ids` holds the ids of each passed test's calls; the set is empty if it does not request the fixture."""
    # --lf trims what a file reports, so nothing can be concluded from it.
    reports = [] if config.getoption("lf", False) else [report for report in collect_reports if report.passed]
    children = {report.nodeid: {node.nodeid for node in report.result} for report in reports}
    functions = {parent: set(map(_strip_parameters, node_ids)) for parent, node_ids in children.items()}
    is_same_rootdir = _is_same_rootdir(config, entries, {report.nodeid for report in collect_reports})
    # A misspelt marker or an empty list also removes parameters, so one of the remaining cells has to measure.
    stored_tests = {entry.test for entry in entries}
    verified_functions = {
        _strip_parameters(test) for test in measured_tests | call_ids.keys() if "[" in test or test in stored_tests
    }

    def is_gone(entry: Entry) -> bool:
        if not entry.file:  # It was not saved by a test.
            return False
        if not (config.rootpath / entry.file).exists():
            return is_same_rootdir
        if entry.hardware.os != platform.system() or not has_device(entry):
            return False
        if entry.test in call_ids:
            return entry.id not in call_ids[entry.test]
        names = _strip_parameters(entry.test).split("::")
        chain = ["::".join(names[:depth]) for depth in range(1, len(names) + 1)]
        if any(child not in functions.get(parent, [child]) for parent, child in pairwise(chain)):
            return True
        return chain[-1] in verified_functions and entry.test not in children.get(chain[-2], [entry.test])

    return list(filter(is_gone, entries))

"""Finds the baselines that a moved or renamed test has under its former id."""

import re
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

import pytest

from ..analysis.lineage import find_former_id, get_short_name
from ..baselines.entry import Baseline, Entry, Trace
from ..baselines.store import Store
from .orphans import find_orphans


class MoveDetector:
    def __init__(self, config: pytest.Config, store: Store, collect_reports: Sequence[pytest.CollectReport]) -> None:
        self._config, self._store, self._collect_reports = config, store, collect_reports
        self.selected_tests: set[str] = set()
        self._read_source = cache(Path.read_bytes)

    @cached_property
    def entries(self) -> list[Entry]:
        return self._store.read_entries(should_skip_damaged=True)  # A damaged entry fails its own test.

    @cached_property
    def orphans(self) -> list[Entry]:
        """What collection alone proves to be gone, and the tests that an uncollected file no longer names."""
        entries, collected = self.entries, {report.nodeid for report in self._collect_reports}
        unnamed = [entry for entry in entries if entry.file not in collected and self._is_unnamed(entry)]
        return find_orphans(self._config, entries, self._collect_reports, {}, self.selected_tests) + unnamed

    def _is_unnamed(self, entry: Entry) -> bool:
        path = self._config.rootpath / entry.file
        if path.suffix != ".py" or not path.is_file():
            return False
        source, name = self._read_source(path), entry.test.partition("[")[0].split("::")[1:2]
        is_dynamic = b"import *" in source or b"globals()" in source
        return bool(name) and not is_dynamic and not re.search(rb"\b%s\b" % re.escape(name[0].encode()), source)

    def find_by_trace(self, trace: Trace) -> list[Baseline]:
        former_id = find_former_id(self.orphans, trace)
        return self._store.find_baselines(former_id) if former_id else []

    def find_by_name(self, id: str) -> list[Baseline]:
        """For a scenario, whose trace only a child process has."""
        ids = {entry.id for entry in self.orphans if get_short_name(entry.id) == get_short_name(id)}
        return self._store.find_baselines(ids.pop()) if len(ids) == 1 else []

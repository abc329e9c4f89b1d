"""Condenses what several fresh interpreters recorded into the entry of a cold start."""

import linecache
import os
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from msgspec import Struct

from ..analysis.cold_start import hash_text
from ..analysis.summary import round_figure
from ..backends.python.locations import format_source, is_own_file
from ..backends.sources import PACKAGE
from ..baselines.entry import Entry, ImportGroup, Ratio, StartLine, StartProfile, StoredLatency
from ..inputs.examples import describe_value
from ..results import Memory
from ..runner.case import Case
from ..runner.record_trace import describe_options
from ..system import machine


class _Module(NamedTuple):
    name: str
    parent: str | None
    importer: str
    line_number: int
    file: str
    seconds: float


class _Sample(NamedTuple):
    phase: str
    lines: list[tuple[str, int]]
    """Each frame's file and line, from the innermost to the nearest import."""
    is_in_import: bool
    seconds: float


class Start(Struct):
    modules: list[_Module]
    phases: dict[str, tuple[float, float, float]]
    """Each phase's seconds; those of them that used no CPU; and other threads' waits for a core."""
    samples: list[_Sample]
    index_limits: dict[str, int | None]
    calibration: float
    memory_calibration: float
    imported_bytes: int | None
    peak_bytes: int | None

    @property
    def seconds(self) -> float:
        return sum(figures[0] for figures in self.phases.values())


def _group_imports(starts: Sequence[Start]) -> list[ImportGroup]:
    """Group each library module under the import by which the user's own code reached it. Each gets its best time."""
    seconds = defaultdict(list)
    for module in (module for start in starts for module in start.modules):
        seconds[module.name].append(module.seconds)
    modules = {each.name: each for each in starts[-1].modules if not each.name.startswith(__name__.partition(".")[0])}
    groups = defaultdict(list)
    for module in (each for each in modules.values() if not (each.file and is_own_file(each.file))):
        root = module
        while (parent := modules.get(root.parent or "")) and not (parent.file and is_own_file(parent.file)):
            root = parent
        groups[root].append(module)
    return [
        ImportGroup(
            name=root.name,
            source="" if root.importer.startswith((PACKAGE, "<")) else format_source(root.importer, root.line_number),
            is_direct=root.importer.startswith(PACKAGE) or is_own_file(root.importer),
            digests=" ".join(hash_text(each.name) for each in group),
            byte_count=sum(os.path.getsize(each.file) for each in group if os.path.isfile(each.file)),
            seconds=round_figure(max(0.0, sum(min(seconds[each.name]) for each in group)), 3),
        )
        for root, group in groups.items()
    ]


def _group_lines(starts: Sequence[Start], other_seconds: float) -> list[StartLine]:
    """Divide `other_seconds` among the user's innermost lines, by their shares of each start."""
    shares = defaultdict[str, list[float]](lambda: [0.0] * len(starts))
    origins: dict[str, tuple[str, str]] = {}
    for index, start in enumerate(starts):
        seconds = defaultdict[str, float](float)
        for sample in start.samples:
            if line := next((line for line in sample.lines if is_own_file(line[0])), None):
                digest, source = hash_text(linecache.getline(*line).strip()), format_source(*line)
            elif sample.is_in_import:
                continue
            else:
                digest, source = sample.phase, ""
            seconds[digest] += sample.seconds
            origins[digest] = source, sample.phase
        for digest, line_seconds in seconds.items():
            shares[digest][index] = line_seconds / sum(seconds.values())
    return [
        StartLine(
            digest=digest,
            source=source,
            phase=phase,
            min_seconds=round_figure(min(shares[digest]) * other_seconds, 3),
            max_seconds=round_figure(max(shares[digest]) * other_seconds, 3),
            helper_wait=round_figure(min(start.phases[phase][2] for start in starts), 3),
        )
        for digest, (source, phase) in origins.items()
    ]


def build_start_entry(case: Case, starts: Sequence[Start], label: str | None) -> Entry:
    """Disturbances only add time, so each figure is the best of all starts."""
    hardware = machine.detect_hardware((case.options.device or "cpu").partition(":")[0])

    def find_best(name: str, index: int) -> float:
        return round_figure(min(start.phases[name][index] for start in starts))

    def compute_other_seconds(start: Start) -> float:
        libraries = (each for each in start.modules if not (each.file and is_own_file(each.file)))
        return max(0.0, start.seconds - sum(each.seconds for each in libraries))

    names, peaks = starts[0].phases, [start.peak_bytes for start in starts if start.peak_bytes]
    other_seconds = round_figure(min(map(compute_other_seconds, starts)))
    linecache.checkcache()
    profile = StartProfile(
        phases={name: find_best(name, 0) for name in names},
        imports=_group_imports(starts),
        lines=_group_lines(starts, other_seconds),
        other_seconds=other_seconds,
        idle_seconds=sum(find_best(name, 1) for name in names),
        # Earlier phases do not wait for other threads, though a pool may spin in them.
        helper_wait=min(find_best("first_call", index) for index in (0, 2)) if "first_call" in names else 0.0,
        calibration=round_figure(min(start.calibration for start in starts)),
        memory_calibration=round_figure(min(start.memory_calibration for start in starts)),
        imported_bytes=min((start.imported_bytes for start in starts if start.imported_bytes), default=None),
        peak_bytes=min(peaks, default=None) if case.options.measure_memory else None,
    )
    seconds = round_figure(sum(profile.phases.values()))
    packages = {module.name.partition(".")[0] for module in starts[-1].modules}
    target = os.path.basename(os.fspath(case.model))  # type: ignore[call-overload]
    return Entry(
        id=case.id,
        test=case.test,
        file=case.file,
        machine=hardware.get_key(label),
        hardware=hardware,
        declared=describe_options(case.options) | {"cold start": target, "inputs": describe_value(case.inputs)},
        fingerprint="",
        settings={},
        versions={name: each for name, each in machine.get_library_versions().items() if name in {"python", *packages}},
        latency=StoredLatency(
            median_s=seconds,
            calls_per_block=1,
            clock=Ratio(typical=seconds, typical_error=0, mean=seconds, mean_error=0),
            ratios={},
        ),
        memory=Memory(),
        cold_start=profile,
        saved_at=datetime.now(UTC).isoformat(timespec="seconds"),
    )

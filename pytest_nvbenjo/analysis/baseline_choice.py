"""Which of a test's baselines applies."""

from collections.abc import Sequence

from ..baselines.entry import Baseline, Entry, Trace
from .diff_traces import list_upgrades


def list_current_entries(entries: Sequence[Entry], device: str) -> list[Entry]:
    """Return the entries for this type of device that no save of changed work has superseded, the newest first."""
    matching = [entry for entry in entries if entry.hardware.device == device]
    generation = max((entry.generation for entry in matching), default=0)
    current = (entry for entry in matching if entry.generation == generation)
    return sorted(current, key=lambda entry: entry.saved_at, reverse=True)


def choose_entry(entries: Sequence[Entry], trace: Trace) -> Entry | None:
    """Prefer today's releases of the runtimes; then this machine; then its OS and architecture; then the newest."""
    return min(
        list_current_entries(entries, trace.hardware.device),
        key=lambda entry: (
            bool(list_upgrades(entry, trace)),
            entry.machine != trace.machine,
            entry.hardware.family != trace.hardware.family,
        ),
        default=None,
    )


def choose_baseline(baselines: Sequence[Baseline], trace: Trace) -> Baseline | None:
    entry = choose_entry([baseline.entry for baseline in baselines], trace)
    return next((baseline for baseline in baselines if baseline.entry is entry), None)


def compute_generation(old: Entry | None, new: Entry, has_changed: bool) -> int:
    """`has_changed`: the work differs from `old`, or this machine's gate found it slower, faster, larger or smaller."""
    if old is None:
        return 1
    # Another release of a runtime may dispatch other operators for the same code.
    is_comparable = old.schema == new.schema and not list_upgrades(old, new)
    is_other_work = old.declared != new.declared or (is_comparable and old.fingerprint != new.fingerprint)
    return old.generation + (has_changed or is_other_work)

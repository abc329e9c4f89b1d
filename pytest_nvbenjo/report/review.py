"""Writes a run's entries to the store, and says what each of them changes. Every save and `accept` goes through it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec import structs

from ..analysis.baseline_choice import choose_entry, list_current_entries
from ..analysis.memory import compare_growth
from ..baselines.entry import Baseline, Entry
from ..baselines.store import Store
from ..results import Memory
from ..units import format_bytes, format_change, format_seconds
from .run import Run
from .text import format_count

_MEMORY_LABELS = {
    "peak": "peak memory",
    "weights": "weights",
    "retained": "retained memory",
    "growth_per_call": "growth per call",
    "cyclic_garbage": "garbage in reference cycles",
}


@dataclass(frozen=True)
class Update:
    """What a run would do to one test's baseline."""

    measured: Baseline
    should_write: bool
    former_id: str | None
    """The id that the stored entries are moved from."""
    stored: Sequence[Entry]
    """The entries that apply to the test now, the newest first."""
    cause: str

    @property
    def replaced(self) -> Entry | None:
        return choose_entry(self.stored, self.measured.entry)

    @property
    def has_new_leak(self) -> bool:
        findings = compare_growth(self.replaced.memory, self.measured.entry.memory) if self.replaced else []
        return self.should_write and any(finding.verdict == "regressed" for finding in findings)

    def find_newer_entry(self) -> Entry | None:
        """Return a newer entry that this one would replace, or whose work it would revert."""
        entry = self.measured.entry

        def is_newer(stored: Entry) -> bool:
            conflicts = stored.machine == entry.machine or stored.fingerprint != entry.fingerprint
            return stored.generation > entry.generation or (conflicts and stored.saved_at > entry.saved_at)

        return next(filter(is_newer, self.stored), None) if self.should_write else None


def plan_updates(run: Run, store: Store, is_selected: Callable[[Entry], bool] = lambda entry: True) -> list[Update]:
    results = {(result.id, result.machine): result for result in run.results}
    adoptable = {(baseline.entry.id, baseline.entry.machine) for baseline in run.list_adoptable()}
    updates = []
    for baseline in run.list_baselines():
        entry = baseline.entry
        result, should_write = results.get(key := (entry.id, entry.machine)), key in adoptable
        has_passed = bool(result and result.verdict in ("unchanged", "saved"))
        if not (is_selected(entry) and (should_write or has_passed)):
            continue
        former_id = result.comparison.moved_from if result and result.comparison else None
        former_entries = store.find_entries(former_id) if former_id else []
        stored = list_current_entries(store.find_entries(entry.id) or former_entries, entry.hardware.device)
        cause = " ".join(result.changes[0].split()) if result and result.changes else ""
        updates.append(Update(baseline, should_write, former_id if former_entries else None, stored, cause))
    return updates


def apply_updates(updates: Sequence[Update], store: Store, reason: str | None) -> None:
    baselines = []
    for update in updates:
        entry = update.measured.entry
        if update.former_id:
            store.move_entries(update.former_id, entry)
        if update.should_write:
            generation = max(each.generation for each in (entry, *update.stored))
            entry = structs.replace(entry, generation=generation, reason=reason)
            baselines.append(Baseline(entry, update.measured.recipe))
    if baselines:
        store.save_baselines(baselines)


def _describe_latency(old: Entry | None, new: Entry) -> str:
    now = format_seconds(new.latency.median_s)
    if old is None:
        return f"latency {now}"
    if new.change is None or (change := new.change.latency_change) is None:
        return f"latency {format_seconds(old.latency.median_s)} -> {now} (raw times: no change was measured)"
    before = format_seconds(new.latency.median_s / max(1 + change, 1e-9))
    return f"latency {before} -> {now} ({format_change(change)})" if change else f"latency {now} (unchanged)"


def _describe_memory(old: Memory | None, new: Memory) -> list[str]:
    """The peak is always listed, and another figure if it changed."""
    parts = []
    for name, label in _MEMORY_LABELS.items():
        before, now = getattr(old, name, None), getattr(new, name)
        if before is not None and now is not None and format_bytes(before) != format_bytes(now):
            parts.append(f"{label} {format_bytes(before)} -> {format_bytes(now)}")
        elif now is not None and name == "peak":
            parts.append(f"{label} {format_bytes(now)}")
    return parts


def describe_updates(updates: Sequence[Update]) -> list[str]:
    lines = []
    for update in updates:
        old, new = update.replaced, update.measured.entry
        lines += [f"moved: {update.former_id} -> {new.id}"] * bool(update.former_id)
        if not update.should_write:
            continue
        figures = [_describe_latency(old, new), *_describe_memory(old.memory if old else None, new.memory)]
        origin = "new" if old is None else "" if old.machine == new.machine else f"compared with {old.machine}"
        lines += [f"{new.id} on {new.machine}{f' ({origin})' * bool(origin)}:", f"  {', '.join(figures)}"]
        lines += [
            f"  memory leaks: each call keeps {format_bytes(new.memory.growth_per_call or 0)}"
        ] * update.has_new_leak
        lines += [f"  cause: {update.cause}"] * bool(update.cause)
    if kept_count := sum(not update.should_write for update in updates):
        lines.append(f"kept {format_count(kept_count, 'baseline')} within tolerance")
    return lines


def describe_totals(updates: Sequence[Update], store: Store) -> list[str]:
    count = sum(update.should_write or bool(update.former_id) for update in updates)
    return [f"wrote {format_count(count, 'baseline')} to {store.directory}: commit that directory"] * bool(count)

"""The difference between the baseline's work and today's. Common work cancels exactly, on any machine."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..baselines.entry import Trace

_RUNTIMES = ("torch", "onnxruntime")
COMPILE_COUNTERS = ("compiled graphs", "graph breaks", "compiled graphs after warm-up", "graph breaks after warm-up")


class TensorLayout(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    is_on_host: bool
    is_pinned: bool


class OperatorKey(NamedTuple):
    name: str
    digest: str
    """Of the overload, constants, dtypes, shapes, strides and backend flags."""
    is_replayable: bool = True
    is_data_dependent: bool = False
    """Its shapes follow from an operator such as `nonzero`."""
    is_fusible: bool = False
    """A compiler may merge it into a neighbour, where it costs next to nothing."""
    is_view: bool = False
    layouts: tuple[TensorLayout, ...] = ()
    flags: tuple[str, ...] = ()
    """The backend settings that differ for this operator, as `name=value`."""


@dataclass(frozen=True)
class Structure:
    """One runtime's part of a recipe, in the form that can be diffed."""

    digest: str = ""
    """Of the operators in order, and of which of them share weights."""
    keys: Sequence[OperatorKey] | None = ()
    """One for each step; `None` where only this machine's optimiser can tell which operators run."""
    dynamic_shapes: str = ""
    """A hash of the output shapes of data-dependent operators."""
    settings: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class StructureDiff:
    count_changes: Mapping[OperatorKey, int] | None
    """Today's count of each key less the baseline's; `None` if it has to come from the twins' profiles."""
    is_total: bool = False
    """Order, aliasing or settings differ, so that no operator is known to cost the same on both sides."""
    excluded_digests: frozenset[str] = frozenset()


def count_key_changes(old: Sequence[OperatorKey], new: Sequence[OperatorKey]) -> dict[OperatorKey, int]:
    counts = Counter(key.digest for key in new)
    counts.subtract(key.digest for key in old)
    return {key: counts[key.digest] for key in {key.digest: key for key in (*old, *new)}.values() if counts[key.digest]}


def find_varying_keys(structures: Sequence[Structure]) -> set[str]:
    """Return the digests whose counts differ between several traces of one model."""
    first = structures[0].keys or ()
    return {key.digest for other in structures[1:] for key in count_key_changes(first, other.keys or ())}


def diff_structures(
    old: Structure, new: Structure, varying_digests: Collection[str] = (), excluded_names: Collection[str] = ()
) -> StructureDiff | None:
    """Return `None` if the work is the same."""
    are_settings_changed = any(new.settings.get(name, value) != value for name, value in old.settings.items())
    if old.digest == new.digest and not are_settings_changed:
        return None
    if old.keys is None or new.keys is None:
        return StructureDiff(None, are_settings_changed)
    has_other_data = bool(old.dynamic_shapes and new.dynamic_shapes) and old.dynamic_shapes != new.dynamic_shapes
    excluded = frozenset(
        key.digest
        for key in (*old.keys, *new.keys)
        if key.digest in varying_digests or key.name in excluded_names or (has_other_data and key.is_data_dependent)
    )
    changes = count_key_changes(old.keys, new.keys)
    is_total = are_settings_changed or not (changes or excluded)
    changes = {key: count for key, count in changes.items() if key.digest not in excluded}
    return StructureDiff(changes, is_total, excluded) if changes or is_total else None


def find_replaced_releases(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """Return the old version of each runtime that differs. A local label, such as `+cpu`, names only a build."""
    return {
        name: old[name]
        for name in _RUNTIMES
        if name in old and name in new and old[name].partition("+")[0] != new[name].partition("+")[0]
    }


def list_upgrades(old: Trace, new: Trace) -> dict[str, str]:
    releases = find_replaced_releases(old.versions, new.versions)
    return {name: f"{name} {version} -> {new.versions[name]}" for name, version in releases.items()}


def is_same_machine(old: Trace, new: Trace) -> bool:
    instruction_sets = {trace.settings.get("instruction set") for trace in (old, new)} - {None}
    return old.hardware == new.hardware and len(instruction_sets) <= 1


def is_compiled(trace: Trace) -> bool:
    return "compile" in trace.declared or "compiled graphs" in trace.settings


def is_compilation_changed(old: Trace, new: Trace) -> bool:
    return any(old.settings.get(name) != new.settings.get(name) for name in COMPILE_COUNTERS)

"""Groups the operators that differ by their cause, such as one dimension that grew or one line that was added."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from math import prod
from statistics import median
from typing import NamedTuple

from msgspec import structs

from ..baselines.entry import PYTHON, Baseline, Operator
from ..units import format_bytes, format_seconds
from .causes import Cause
from .diff_traces import OperatorKey, TensorLayout, count_key_changes

_OPERATOR_KINDS = {
    "aten._local_scalar_dense": "scalar reads such as .item()",
    "aten._to_copy": "casts or transfers",
    "aten.clone": "copies",
    "aten.copy_": "copies",
    "MemcpyFromHost": "transfers",
    "MemcpyToHost": "transfers",
}
_LISTED_NAME_COUNT = 4
_SHAPE, _DTYPE = "shape", "dtype"


class StepKeys(NamedTuple):
    """The keys of torch's steps on both sides, and today's call site and time for each of `new`."""

    old: Sequence[OperatorKey] = ()
    new: Sequence[OperatorKey] = ()
    sites: Sequence[Operator] = ()
    example_count: int = 1


class _Part(NamedTuple):
    """One kind of operator's part in a cause."""

    operator: Operator
    run_count: float
    seconds: float
    size: float
    text: str = ""


def list_operators(baseline: Baseline) -> list[Operator]:
    """Return a baseline's operators with their times, and with their call sites where its recipe has them."""
    located = baseline.recipe.operators if baseline.recipe else []
    if baseline.entry.schema == 1:
        return [each for each in located if each.variant != PYTHON]
    totals = {(total.name, total.variant): total for total in baseline.entry.profile if total.variant != PYTHON}
    timed = [
        structs.replace(each, seconds=total.seconds * each.count / total.count)
        for each in located
        if (total := totals.get((each.name, each.variant))) and total.count
    ]
    located_kinds = {(each.name, each.variant) for each in timed}
    return timed + [total for kind, total in totals.items() if kind not in located_kinds]


def _group_operators(operators: Iterable[Operator], *fields: str) -> defaultdict[tuple[str, ...], list[Operator]]:
    groups = defaultdict(list)
    for operator in operators:
        groups[tuple(getattr(operator, name) for name in fields)].append(operator)
    return groups


def _sum_field(records: Iterable[Operator | _Part], name: str) -> float:
    return float(sum(getattr(record, name) for record in records))


def _is_channels_last(layout: TensorLayout) -> bool:
    return len(layout.shape) >= 4 and layout.stride[1:2] == (1,) and max(layout.stride[2:]) > 1


def _describe_key_change(old: OperatorKey, new: OperatorKey) -> tuple[str, str, float]:
    """Return the cause's group, its text, and roughly what part of the operator's time it accounts for."""
    pairs = list(zip(old.layouts, new.layouts, strict=False))
    for before, now in (pair for pair in pairs if pair[0].dtype != pair[1].dtype):
        return _DTYPE, f"{now.dtype} instead of {before.dtype}".replace("torch.", ""), 0.5
    for before, now in (pair for pair in pairs if pair[0].shape != pair[1].shape):
        saved_fraction = 1 - max(1, prod(before.shape)) / max(1, prod(now.shape))
        sizes = list(zip(before.shape, now.shape, strict=False))
        if len(before.shape) != len(now.shape):
            return _SHAPE, f"shape {list(before.shape)} became {list(now.shape)}", saved_fraction
        index, (first, second) = next(each for each in enumerate(sizes) if each[1][0] != each[1][1])
        text = f"dimension {index} {'grew' if second > first else 'shrank'} from {first} to {second}"
        return _SHAPE, text, saved_fraction
    for before, now in (pair for pair in pairs if pair[0].stride != pair[1].stride):
        if _is_channels_last(before) != _is_channels_last(now):
            return "layout", f"channels_last was {'lost' if _is_channels_last(before) else 'introduced'}", 0.2
        return "layout", "strides changed", 0.2
    if any(before != now for before, now in pairs):
        return "placement", "a tensor's device or pinned memory changed", 0.5
    if flags := sorted(set(new.flags) - set(old.flags)):
        return "flags", ", ".join(flags), 0.5
    if not pairs:
        return "size", "a new tensor has another size", 1.0
    return "arguments", "arguments changed", 0.02


def _pair_steps(steps: StepKeys) -> dict[str, list[_Part]]:
    """Pair the removed and the added steps of each name, in order. Returns the pairs by cause."""
    changes = Counter({key.digest: count for key, count in count_key_changes(steps.old, steps.new).items()})
    removed = defaultdict[str, list[OperatorKey]](list)
    for key in reversed(steps.old):
        if changes[key.digest] < 0:
            changes[key.digest] += 1
            removed[key.name].append(key)
    groups = defaultdict(list)
    for key, site in zip(steps.new, steps.sites, strict=False):
        if changes[key.digest] > 0 and removed[key.name]:
            changes[key.digest] -= 1
            group, text, fraction = _describe_key_change(removed[key.name].pop(), key)
            scale = fraction / steps.example_count
            groups[group].append(
                _Part(site, 1 / steps.example_count, site.seconds * scale, site.bytes_made * scale, text)
            )
    return groups


def _find_surplus(larger: list[Operator], smaller: list[Operator], sign: int) -> list[_Part]:
    """Return the call sites at which the larger side has more operators."""
    known, surplus = _group_operators(smaller, "module", "function"), []
    for key, group in _group_operators(larger, "module", "function").items():
        excess = _sum_field(group, "count") - _sum_field(known[key], "count")
        for operator in reversed(group):
            if (amount := min(excess, operator.count)) > 0:
                surplus.append((operator, amount / operator.count))
                excess -= amount
    # Renamed modules or nodes make every call site look new.
    claimed = sum(operator.count * fraction for operator, fraction in surplus)
    scale = sign * min(1.0, (_sum_field(larger, "count") - _sum_field(smaller, "count")) / (claimed or 1))
    # Without call sites on one side, the surplus cannot be located.
    is_located = not smaller or any(operator.module or operator.function for operator in smaller)
    return [
        _Part(
            each if is_located else structs.replace(each, module=""),
            each.count * fraction * scale,
            each.seconds * fraction * scale,
            each.bytes_made * fraction * scale,
        )
        for each, fraction in surplus
    ]


def _format_range(first: str, last: str) -> str:
    """The layers of a deep model have long names that differ in one part."""
    pairs = list(zip_longest(first.split("."), last.split(".")))
    if len(pairs) > 2 and all(map(all, pairs)) and sum(one != other for one, other in pairs) == 1:
        return ".".join(one if one == other else f"{{{one}..{other}}}" for one, other in pairs)
    return f"{first} ... {last}"


def _format_modules(operators: Iterable[Operator]) -> str:
    modules = list(dict.fromkeys(each.module for each in operators if each.module))
    names = _format_range(modules[0], modules[-1]) if len(modules) > 2 else ", ".join(modules)
    return f", in {names}" if modules else ""


def _format_counts(parts: Sequence[_Part], adverb: str = "") -> str:
    by_name = defaultdict(list)
    for part in parts:
        by_name[part.operator.name].append(part)
    names = sorted(by_name, key=lambda name: -abs(_sum_field(by_name[name], "seconds")))
    texts = [
        f"{abs(_sum_field(by_name[name], 'run_count')):.4g} {adverb}{name}"
        + f" [{_OPERATOR_KINDS.get(name)}]" * (name in _OPERATOR_KINDS)
        for name in names[:_LISTED_NAME_COUNT]
    ]
    return ", ".join(texts + ["others"] * (len(names) > _LISTED_NAME_COUNT))


def _create_cause(parts: Sequence[_Part], text: str) -> Cause:
    return Cause(_sum_field(parts, "seconds"), text, parts[0].operator.source, _sum_field(parts, "size"))


def _apply_measured_costs(groups: Iterable[list[_Part]], contributions: Mapping[str, float]) -> None:
    """Replace the times of one traced call by the measured cost of each kind of operator."""
    positions = defaultdict(list)
    for group in groups:
        for index, part in enumerate(group):
            positions[part.operator.name].append((group, index))
    for name in positions.keys() & contributions.keys():
        parts = [group[index] for group, index in positions[name]]
        error = contributions[name] - _sum_field(parts, "seconds")
        total = sum(abs(part.seconds) for part in parts)
        for (group, index), part in zip(positions[name], parts, strict=True):
            weight = abs(part.seconds) / total if total else 1 / len(parts)
            group[index] = part._replace(seconds=part.seconds + error * weight)


def find_operator_causes(
    old_operators: Sequence[Operator],
    operators: Sequence[Operator],
    contributions: Mapping[str, float],
    steps: StepKeys,
) -> list[Cause]:
    """`contributions` holds the measured seconds that each kind of operator adds."""
    fields = ("name",) if steps.new else ("name", "variant")
    old, new = _group_operators(old_operators, *fields), _group_operators(operators, *fields)
    changed, removed = _pair_steps(steps), list[_Part]()
    added = defaultdict[str, list[_Part]](list)
    for key in sorted(old | new):
        count, made, read = (
            _sum_field(new[key], name) - _sum_field(old[key], name) for name in ("count", "bytes_made", "bytes_read")
        )
        if count >= 0.01:
            for part in _find_surplus(new[key], old[key], 1):
                is_cast = _DTYPE in changed and key[0] == "aten._to_copy"
                (changed[_DTYPE] if is_cast else added[part.operator.source]).append(part)
        elif count <= -0.01:
            removed += _find_surplus(old[key], new[key], -1)
        elif not steps.new and abs(made + read) > 0.01 * _sum_field(old[key], "bytes_read") + 64:
            total = _sum_field(new[key], "bytes_made") + _sum_field(new[key], "bytes_read")
            seconds = _sum_field(new[key], "seconds") * (made + read) / (total or 1)
            text = f"{format_bytes(abs(read or made))} {'more' if made + read > 0 else 'less'} data for {key[0]}"
            changed[_SHAPE].append(_Part(new[key][0], _sum_field(new[key], "count"), seconds, made, text))
    _apply_measured_costs([*changed.values(), *added.values(), removed], contributions)

    causes = []
    for parts in changed.values():
        first, count = parts[0], _sum_field(parts, "run_count")
        name = first.operator.module if count > 1 and first.operator.module else first.operator.name
        where = f" in {count:.4g} operators, first in {name}" if count > 1 else f" in {name}"
        causes.append(_create_cause(parts, first.text + where))
    for parts in sorted(added.values(), key=lambda parts: -_sum_field(parts, "seconds")):
        text = _format_counts(parts, "more ")
        location = _format_modules(part.operator for part in parts)
        if removed and _sum_field([*parts, *removed], "seconds") > 0:
            text, parts, removed = f"{text} in place of {_format_counts(removed)}", [*parts, *removed], []
        causes.append(_create_cause(parts, text + location))
    if removed:
        text = _format_counts(removed, "fewer ") + _format_modules(part.operator for part in removed)
        causes.append(_create_cause(removed, text)._replace(source=""))
    return causes


def find_slower_operators(
    before: Sequence[Operator], after: Sequence[Operator], call_seconds: float
) -> Iterator[Cause]:
    old, new = _group_operators(before, "name"), _group_operators(after, "name")
    times = {key: (_sum_field(old[key], "seconds"), _sum_field(group, "seconds")) for key, group in new.items()}
    machine_slowdown = min(1.5, median([now / then for then, now in times.values() if then > 0 and now > 0] or [1.0]))
    for key, (then, now) in times.items():
        expected = then * machine_slowdown
        if now > 1.5 * expected and now - expected > 0.05 * call_seconds:
            text = f"{key[0]} is slower on the same shapes: {format_seconds(then)} -> {format_seconds(now)}"
            yield Cause(now - expected, text + _format_modules(new[key]), new[key][0].source)


def compare_profiles(
    before: Sequence[Operator], after: Sequence[Operator], seconds: tuple[float, float]
) -> list[Cause]:
    """For two releases of a runtime on one machine. Each side's profile is scaled to its call's `seconds`."""
    old, new = _group_operators(before, "name"), _group_operators(after, "name")
    old_scale, new_scale = (
        call / (_sum_field(side, "seconds") or 1) for call, side in zip(seconds, (before, after), strict=True)
    )
    causes = []
    for key in sorted(old | new):
        then, now = _sum_field(old[key], "seconds") * old_scale, _sum_field(new[key], "seconds") * new_scale
        old_count, count = (_sum_field(side[key], "count") for side in (old, new))
        text = f"{key[0]} is {'slower' if now > then else 'faster'}: {format_seconds(then)} -> {format_seconds(now)}"
        causes.append(Cause(now - then, text + f", {old_count:.4g} -> {count:.4g} runs" * (old_count != count)))
    return causes

"""The verdict on a cold start. Common imports and lines cancel; the rest is scaled by the machine's speed."""

import hashlib
import math
from statistics import fmean

from ..baselines.entry import Entry, ImportGroup, StartLine, StartProfile
from ..options import Options
from ..results import ColdStart, Comparison, Finding, Remedy, Verdict
from ..units import format_bytes, format_change, format_fraction, format_seconds
from . import noise_model
from .causes import Cause, format_causes
from .noise_model import CRITICAL_VALUES, Z_INTERVAL, Z_POWER, Z_SUSPICIOUS
from .statistics import Estimate
from .verdict import Judgement

_MIN_REFERENCE_SECONDS = 0.03
_MIN_MEMORY_CHANGES = {True: (0.05, 8 << 20), False: (0.5, 64 << 20)}
"""The smallest fraction and bytes that count, by whether the machine and its libraries are the same."""
_MIN_LINE_RATIOS = {True: 3, False: 6}
"""A machine alone changes a line's time by less than this factor, once that is scaled by its speed. Keyed likewise."""


def hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:5]


def _get_profile(entry: Entry) -> StartProfile:
    assert entry.cold_start is not None
    return entry.cold_start


def summarize_start(entry: Entry) -> ColdStart:
    profile = _get_profile(entry)
    return ColdStart(
        import_time=profile.phases["import"],
        load_time=profile.phases.get("load"),
        first_call_time=profile.phases.get("first_call"),
        peak_resident=profile.peak_bytes,
        module_count=sum(len(group.digests.split()) for group in profile.imports),
        module_bytes=sum(group.byte_count for group in profile.imports),
    )


def check_start_budgets(entry: Entry, options: Options) -> list[Finding]:
    budgets = (
        ("cold start", entry.latency.median_s, "max_latency", format_seconds),
        ("peak resident memory", _get_profile(entry).peak_bytes, "max_total_memory", format_bytes),
    )
    return [
        Finding("regressed", f"over budget: {label} {format_value(value)}, {name} {format_value(limit)}", "budget")
        if value
        else Finding("inconclusive", f"{name} was not checked: {label} was not measured")
        for label, value, name, format_value in budgets
        if (limit := getattr(options, name)) is not None and (value is None or value > limit)
    ]


def _find_unmatched(
    groups: list[ImportGroup], others: list[ImportGroup], is_same_setup: bool
) -> dict[ImportGroup, float]:
    """Return the fraction of each group's modules that the other side lacks.

    What a library imports depends on its version and platform, so elsewhere only the user's own imports count.
    """
    known = {digest for group in others for digest in group.digests.split()}
    return {
        group: fraction
        for group in groups
        if is_same_setup or (group.is_direct and hash_text(group.name) not in known)
        if (fraction := fmean([digest not in known for digest in group.digests.split()] or [0]))
    }


def _diff_lines(
    old: StartProfile, new: StartProfile, slowdown: float, is_same_setup: bool
) -> tuple[Estimate, list[Cause]]:
    """Return the net cost of the lines that are new, gone, or changed by more than a machine changes them.

    It is zero unless it is clearly positive.
    """
    if old.lines is None or new.lines is None:
        return Estimate(0.0, 0.0), []
    expected = {line.digest: line.max_seconds * slowdown for line in old.lines}
    ratio, spread = _MIN_LINE_RATIOS[is_same_setup], noise_model.START_LINE_ERRORS[is_same_setup]
    grown = [line for line in new.lines if line.min_seconds > ratio * expected.get(line.digest, 0.0)]
    longest = {line.digest: line.max_seconds for line in new.lines}
    shrunk = [line for line in old.lines if line.min_seconds * slowdown > ratio * longest.get(line.digest, 0.0)]
    digests = {line.digest for line in (*grown, *shrunk)}
    old_seconds = sum(expected.get(digest, 0.0) for digest in digests)
    new_seconds = sum(line.min_seconds for line in new.lines if line.digest in digests)
    change = new_seconds - old_seconds
    error = math.hypot(noise_model.IMPORT_ERROR * change, spread * old_seconds, noise_model.MIN_START_ERROR_SECONDS)
    if change - max((line.helper_wait for line in grown), default=0.0) <= CRITICAL_VALUES["differential"] * error:
        return Estimate(0.0, 0.0), []
    return Estimate(change, error), [
        Cause(line.min_seconds - expected.get(line.digest, 0.0), _describe_line(line), line.source) for line in grown
    ]


def _describe_line(line: StartLine) -> str:
    kind = "a new or slower line" if line.source else "library code"
    return f"the {line.phase.replace('_', ' ')}: {kind}"


def _compare_peaks(old: StartProfile, new: StartProfile, is_same_setup: bool, tolerance: float) -> list[Finding]:
    """Libraries differ in size between platforms, so there only what follows the import is compared."""
    if old.peak_bytes is None or new.peak_bytes is None:
        return []
    change = new.peak_bytes - old.peak_bytes
    if not is_same_setup:
        change -= (new.imported_bytes or 0) - (old.imported_bytes or 0)
    min_fraction, min_bytes = _MIN_MEMORY_CHANGES[is_same_setup]
    if abs(change) <= max(min_bytes, (tolerance := max(tolerance, min_fraction)) * (new.peak_bytes - change)):
        return []
    verdict: Verdict = "regressed" if change > 0 else "improved"
    figures = f"{format_bytes(new.peak_bytes - change)} -> {format_bytes(new.peak_bytes)}"
    figures += f" (tolerance {format_fraction(tolerance)})"
    return [Finding(verdict, f"peak resident memory {verdict}: {figures}", "memory")]


def _describe_import(group: ImportGroup, fraction: float) -> str:
    count = round(len(group.digests.split()) * fraction)
    return f"{group.name}: {count} module{'s' * (count != 1)}, {format_bytes(group.byte_count * fraction)}"


def judge_cold_start(old_entry: Entry, entry: Entry, options: Options) -> tuple[Judgement, tuple[str, ...]]:
    """Return the judgement, and the lines of `what changed`."""
    old, new = _get_profile(old_entry), _get_profile(entry)
    is_same_machine = old_entry.hardware == entry.hardware
    is_same_setup = is_same_machine and old_entry.versions == entry.versions
    added, removed = (_find_unmatched(a.imports, b.imports, is_same_setup) for a, b in ((new, old), (old, new)))
    added_seconds, stored_removed = (
        sum(group.seconds * part for group, part in each.items()) for each in (added, removed)
    )
    common, old_common = (sum(group.seconds for group in each.imports) for each in (new, old))
    common, old_common = common - added_seconds, old_common - stored_removed
    # Missing bytecode caches slow the imports alone. The larger reading is the one that cannot cause a false alarm.
    slowdown = new.calibration / old.calibration
    if is_same_setup and min(common, old_common) > _MIN_REFERENCE_SECONDS:
        slowdown = max(slowdown, min(common / old_common, 1.5 * slowdown))
    min_slowdown, max_slowdown = sorted([slowdown, new.memory_calibration / old.memory_calibration])
    idle = min(old.idle_seconds, old.other_seconds)
    min_expected, expected_other = (idle + (old.other_seconds - idle) * each for each in (min_slowdown, max_slowdown))
    lines, line_causes = _diff_lines(old, new, max_slowdown, is_same_setup)
    other_change, removed_seconds = new.other_seconds - lines.value - expected_other, stored_removed * slowdown
    before = common + removed_seconds + expected_other

    spread = noise_model.START_ERROR if is_same_setup else noise_model.FOREIGN_START_ERROR
    other_error = math.hypot(spread * expected_other, new.helper_wait, noise_model.MIN_START_ERROR_SECONDS)
    direct_error = math.hypot(
        noise_model.IMPORT_ERROR * added_seconds, noise_model.STORED_COST_ERROR * removed_seconds, lines.error
    )
    direct_change, critical = added_seconds - removed_seconds + lines.value, CRITICAL_VALUES["differential"]
    change, error = direct_change + other_change, math.hypot(direct_error, other_error)
    # Added imports and lines decide alone, unless the rest is clearly faster: work may have moved out of it.
    is_rest_faster = new.other_seconds - lines.value - min_expected < -Z_INTERVAL * other_error
    is_differential = direct_change > critical * direct_error and not is_rest_faster
    if is_differential and other_change < Z_SUSPICIOUS * other_error:
        before, change, error, other_change = before + other_change, direct_change, direct_error, 0.0
    threshold = options.latency_tolerance * before
    verdict: Verdict = "unchanged"
    if change > threshold and (is_differential or change > critical * error):
        verdict = "regressed"
    elif change > max(threshold, Z_SUSPICIOUS * error):
        verdict = "inconclusive"
    elif -change > max(threshold, critical * error):
        verdict = "improved"

    low, high = (max(-1.0, (change + z * error) / before) for z in (-Z_INTERVAL, Z_INTERVAL))
    resolution = (max(threshold, critical * error) + Z_POWER * error) / before
    text = (
        f"cold start {'is ' * (verdict == 'inconclusive')}{verdict}: {format_change(change / before)} "
        f"({format_change(low)} to {format_change(high)}, tolerance {format_fraction(options.latency_tolerance)}), "
        f"{format_seconds(before)} -> {format_seconds(before + change)} on this machine"
    ) + f"; only {format_change(resolution)} would have failed" * (verdict == "inconclusive")
    remedy: Remedy = "paired run" if verdict == "inconclusive" else ""
    findings = [Finding(verdict, text, "latency", remedy=remedy)] * (verdict != "unchanged")
    findings += _compare_peaks(old, new, is_same_setup, options.memory_tolerance)
    comparison = Comparison(
        method="differential" if is_differential else "generic",
        is_work_changed=True if added or removed or line_causes else None,
        moved_from=old_entry.id if old_entry.id != entry.id else None,
        baseline_machine=old_entry.machine,
        baseline_commit=old_entry.commit,
        baseline_latency=old_entry.latency.median_s,
        latency_change=change / before,
        latency_interval=(low, high),
        mean_change=change / before,
        resolution=resolution,
        latency_tolerance=options.latency_tolerance,
        twin_coverage=None,
        memory_change=new.peak_bytes / old.peak_bytes - 1 if new.peak_bytes and old.peak_bytes else None,
    )
    causes = [
        Cause(group.seconds * part, f"import of {_describe_import(group, part)}", group.source)
        for group, part in added.items()
    ]
    causes += line_causes + [
        Cause(-group.seconds * part * slowdown, f"no import of {_describe_import(group, part)}")
        for group, part in removed.items()
    ]
    if abs(other_change) > Z_INTERVAL * other_error:
        growth = {name: seconds - old.phases.get(name, 0.0) * slowdown for name, seconds in new.phases.items()}
        phase = max(growth, key=lambda name: growth[name] * other_change)
        times = f"{format_seconds(old.phases.get(phase, 0.0))} -> {format_seconds(new.phases[phase])}"
        causes.append(Cause(other_change, f"the {phase.replace('_', ' ')}: {times}"))
    return Judgement(findings, comparison), tuple(format_causes(causes, change, format_seconds) if findings else ())

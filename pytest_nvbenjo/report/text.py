"""Results as plain text: a failure's message, the terminal's summary, and the cells of every table."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import get_args

from msgspec import structs, to_builtins
from tabulate import tabulate

from ..results import VERDICT_ORDER, Result, Verdict
from ..terminal import escape_line
from ..units import format_bytes, format_change, format_number, format_seconds

HEADERS = (
    "test",
    "verdict",
    "median",
    "change (95% interval)",
    "resolves",
    "method",
    "per second",
    "peak",
    "weights",
    "retained",
)

NOTABLE_VERDICTS = ("regressed", "error", "inconclusive", "accepted", "improved")
_QUERY_FIGURES = ("min", "mean", "median", "p90", "p99", "max")


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def sort_by_severity(results: Sequence[Result]) -> list[Result]:
    return sorted(results, key=lambda result: VERDICT_ORDER.index(result.verdict or "unchanged"))


def format_cells(result: Result) -> list[str]:
    comparison, memory = result.comparison, result.memory
    change = ["-"] * 3
    if comparison:
        low, high = map(format_change, comparison.latency_interval)
        change = [
            f"{format_change(comparison.latency_change)} ({low} to {high})",
            format_change(comparison.resolution),
            comparison.method + ", same work" * (comparison.is_work_changed is False),
        ]
    elif speedup := result.speedup:
        is_reference = speedup.interval[0] == speedup.interval[1]
        factors = "{:.2f}x as fast ({:.2f} to {:.2f})".format(speedup.value, *speedup.interval)
        change = ["reference" if is_reference else factors, "-", "group"]
    return [
        result.id,
        result.verdict or "-",
        format_seconds(result.latency.median) if result.latency else "-",
        *change,
        format_number(result.throughput) if result.throughput else "-",
        *(
            "-" if size is None else format_bytes(size)
            for size in (memory.peak, memory.weights, memory.retained or None)
        ),
    ]


def build_table(results: Sequence[Result]) -> tuple[list[str], list[list[str]]]:
    """Return headers and rows, without the columns that are empty throughout."""
    rows = [format_cells(result) for result in results]
    if len({result.machine for result in results} - {""}) > 1:
        for row, result in zip(rows, results, strict=True):
            row[0] += f" on {result.machine}" * bool(result.machine)
    used = [column for column in range(len(HEADERS)) if any(row[column] != "-" for row in rows)]
    return [HEADERS[column] for column in used], [[row[column] for column in used] for row in rows]


def format_details(result: Result) -> list[str]:
    lines = [
        finding.text for finding in sorted(result.findings, key=lambda finding: VERDICT_ORDER.index(finding.verdict))
    ]
    if result.changes:
        lines += ["what changed:", *(f"  {change}" for change in result.changes)]
    if result.comparison and result.comparison.moved_from:
        lines.append(f"compared with the baseline of its former name, {result.comparison.moved_from}")
    if result.comparison and result.comparison.baseline_machine != result.machine:
        lines.append(f"compared with the baseline of another machine, {result.comparison.baseline_machine}")
    return lines + list(result.notes)


def format_extras(result: Result) -> list[str]:
    parts = [f"{name} {format_number(rate)}" for name, rate in result.metrics.items()]
    if result.compile_time is not None:
        parts.append(f"compiled in {format_seconds(result.compile_time)}")
    if result.stages and result.latency:
        times = (
            f"{name} {format_seconds(seconds)} ({seconds / result.latency.median:.0%})"
            for name, seconds in result.stages.items()
        )
        parts.append(", ".join(times))
    if start := result.cold_start:
        durations = {"import": start.import_time, "load": start.load_time, "first call": start.first_call_time}
        parts.append(", ".join(f"{name} {format_seconds(seconds)}" for name, seconds in durations.items() if seconds))
        parts.append(f"{format_count(start.module_count, 'module')}, {format_bytes(start.module_bytes)}")
        parts += [f"peak resident memory {format_bytes(start.peak_resident or 0)}"] * bool(start.peak_resident)
    if tokens := result.generation:
        parts.append(
            f"first token {format_seconds(tokens.time_to_first_token)}, {format_number(tokens.tokens_per_second)} "
            "tokens/s"
        )
    if phases := result.phases:
        names = {"to device": phases.host_to_device, "inference": phases.inference, "to host": phases.device_to_host}
        names |= {"host": phases.host, "device": phases.device}
        times = (f"{name} {format_seconds(seconds)}" for name, seconds in names.items() if seconds is not None)
        parts.append(", ".join(times) + f" ({phases.bound}-bound)" * bool(phases.bound))
    if load := result.scenario:
        times = (f"{name} {format_seconds(getattr(load, name))}" for name in _QUERY_FIGURES)
        validity = (
            "valid" if load.valid else f"invalid for LoadGen{f' ({load.invalid_reason})' * bool(load.invalid_reason)}"
        )
        parts.append(f"{load.name}: {format_number(load.qps)} QPS, {', '.join(times)}, {validity}")
    if result.instances and result.latency:
        each = ", ".join(format_seconds(instance.mean) for instance in result.instances)
        parts.append(
            f"{format_count(len(result.instances), 'instance')}: {each}, "
            f"{format_seconds(result.latency.mean)} on average"
        )
    if result.memory.gpu_process:
        parts.append(f"{format_bytes(result.memory.gpu_process)} on the GPU by NVML")
    if result.memory.growth_per_call:
        parts.append(f"keeps {format_bytes(result.memory.growth_per_call)} per call")
    if result.gpu and result.gpu.throttled:
        parts.append(f"GPU throttled: {', '.join(result.gpu.throttled)}")
    if result.gpu and result.gpu.other_processes:
        parts.append(f"other processes on the GPU: {result.gpu.other_processes}")
    return ["; ".join(parts)] if parts else []


def format_summary(results: Sequence[Result], is_printed: Callable[[Result], bool] = lambda result: False) -> list[str]:
    """Return the table, then the remarks. `is_printed` says whether a result's details are already on the screen."""
    if not results:
        return []
    headers, rows = build_table(results)
    lines = tabulate(
        [list(map(escape_line, row)) for row in rows],
        headers,
        disable_numparse=True,
        colalign=("left", "left", *["right"] * (len(headers) - 2)),
    ).splitlines()
    remarks: dict[tuple[str, ...], list[str]] = {}
    for result in sort_by_severity(results):
        if result.verdict == "saved":  # The save's own review gives the comparison and its main cause.
            result = structs.replace(result, changes=(), comparison=None)
        remarks.setdefault(
            (*(() if is_printed(result) else format_details(result)), *format_extras(result)), []
        ).append(result.id)
    for remark_lines, ids in remarks.items():
        if remark_lines:
            lines += [
                f"{ids[0]}{f' and {len(ids) - 1} more' * (len(ids) > 1)}:",
                *(f"  {line}" for line in remark_lines),
            ]
    return list(map(escape_line, lines))


def format_verdict_counts(results: Sequence[Result]) -> str:
    counts = Counter(result.verdict for result in results)
    verdicts = ", ".join(
        f"{counts[verdict]} {verdict}" for verdict in get_args(Verdict) if counts[verdict] and verdict != "new"
    )
    compared_count = sum(bool(result.comparison or result.speedup) for result in results)
    return f"{verdicts}{'; ' * bool(verdicts)}{compared_count} compared, {counts['new']} new"


def to_record(result: Result) -> dict[str, str | float | None]:
    """Return one flat record, for CSV and JUnit."""
    latency, comparison, memory = result.latency, result.comparison, result.memory
    return {
        "verdict": result.verdict,
        "machine": result.machine,
        "device": result.device,
        "precision": result.precision,
        "batch_size": result.batch_size,
        **{
            f"latency_{name}_s": latency and getattr(latency, name)
            for name in ("median", "mean", "min", "p90", "p99", "stdev", "first_call")
        },
        "throughput": result.throughput,
        **{f"{name}_bytes": getattr(memory, name) for name in ("peak", "weights", "growth_per_call", "gpu_process")},
        "parameters": result.parameters,
        "compile_time_s": result.compile_time,
        **{
            name: comparison and getattr(comparison, name)
            for name in ("method", "latency_change", "resolution", "memory_change")
        },
        "latency_change_low": comparison and comparison.latency_interval[0],
        "latency_change_high": comparison and comparison.latency_interval[1],
        "retained_bytes": memory.retained,
        **(to_builtins(result.generation or result.cold_start) or {}),
        **({"speedup": result.speedup.value} if result.speedup else {}),
        **_get_load_figures(result),
        **{f"metric_{name}": rate for name, rate in result.metrics.items()},
    }


def _get_load_figures(result: Result) -> dict[str, str | float | None]:
    if load := result.scenario:
        times = {f"query_{name}_s": getattr(load, name) for name in _QUERY_FIGURES}
        return {"scenario": load.name, "qps": load.qps, **times, "valid": load.valid}
    return {"instances": len(result.instances)} if result.instances else {}


def list_properties(result: Result, test: str) -> list[tuple[str, object]]:
    call = result.id.removeprefix(test).removeprefix("::")
    prefix = f"nvbenjo.{call}." if call else "nvbenjo."
    return [(prefix + name, value) for name, value in to_record(result).items() if value is not None and result.latency]

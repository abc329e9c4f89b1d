"""A run for other programs: CSV, Bencher and github-action-benchmark."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..results import Result
from . import text
from .run import Run


def to_csv(records: Iterable[Mapping[str, Any]]) -> str:
    """A spreadsheet would run a cell that starts like a formula, so such text gets a leading apostrophe."""

    def escape_formula(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value

    rows = [{name: escape_formula(value) for name, value in record.items()} for record in records]
    output = io.StringIO()
    writer = csv.DictWriter(output, list(dict.fromkeys(name for row in rows for name in row)) or ["id"])
    writer.writeheader()
    writer.writerows(rows)
    return output.getvalue()


def render_csv(runs: Sequence[Run]) -> str:
    return to_csv(
        {"id": result.id, **text.to_record(result), "commit": run.commit, "created_at": run.created_at}
        for run in runs
        for result in run.results
    )


def _list_named_results(run: Run) -> list[tuple[str, Result]]:
    several = len({result.id for result in run.results}) < len(run.results)
    return [(f"{result.id} on {result.machine}" if several else result.id, result) for result in run.results]


def to_bencher_v0(run: Run) -> dict[str, Any]:
    """Bencher's built-in `latency` is in nanoseconds."""
    report = {}
    for name, result in _list_named_results(run):
        if latency := result.latency:
            times = {"value": latency.median, "lower_value": latency.min, "upper_value": latency.p90}
            measures = {"latency": {name: seconds * 1e9 for name, seconds in times.items() if seconds is not None}}
            others = {"throughput": result.throughput, "peak-memory": result.memory.peak}
            report[name] = measures | {
                measure: {"value": value} for measure, value in others.items() if value is not None
            }
    return report


def to_bencher(run: Run) -> dict[str, Any]:
    """Version 1 of the format lists each benchmark's measures by its parameters."""
    return {name: [{"parameters": {}, "measures": measures}] for name, measures in to_bencher_v0(run).items()}


def to_github_benchmark(run: Run) -> list[dict[str, Any]]:
    report: list[dict[str, Any]] = []
    for name, result in _list_named_results(run):
        if latency := result.latency:
            spread = {} if latency.stdev is None else {"range": f"{latency.stdev * 1e3:.3g}"}
            report.append({"name": f"{name} latency", "unit": "ms", "value": latency.median * 1e3, **spread})
        if result.memory.peak is not None:
            report.append({"name": f"{name} peak memory", "unit": "MiB", "value": result.memory.peak / 2**20})
    return report

"""Self-contained pages: inline SVG and CSS, no scripts, nothing fetched."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from .. import units
from ..analysis import summary
from ..results import Result
from . import history, text
from .charts import Chart, Sample, create_chart
from .run import Run

_MIN_CHANGE_SPAN = 0.1


def render_template(template: str, **values: Any) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "seconds": units.format_seconds,
        "bytes": units.format_bytes,
        "change": units.format_change,
        "number": units.format_number,
    }
    return environment.get_template(template).render(**values)


def _list_quantiles(result: Result) -> list[tuple[str, Sequence[float]]]:
    """Return the 5th, 25th, 50th, 75th and 95th percentiles, before and now."""
    before = result.comparison.baseline_quantiles if result.comparison else ()
    now = summary.compute_quantiles(result.samples) if result.samples else ()
    return [(name, quantiles) for name, quantiles in (("baseline", before), ("this run", now)) if len(quantiles) == 5]


def _group_matrices(results: Sequence[Result]) -> dict[str, list[Result]]:
    """Return the tests that have several cells."""
    tests: dict[str, list[Result]] = {}
    for result in results:
        if result.latency:
            tests.setdefault(result.id.partition("[")[0], []).append(result)
    return {
        test: sorted(cells, key=lambda cell: (cell.device, cell.precision or "", cell.batch_size or 0))
        for test, cells in tests.items()
        if len(cells) > 1
    }


def _create_run_charts(runs: Sequence[Run]) -> dict[str, Chart]:
    series = defaultdict(list)
    for run in runs:
        for result in run.results:
            if comparison := result.comparison:
                label = f"{run.created_at} {run.commit or ''} on {result.machine}, {result.verdict}"
                series[result.id].append(Sample(label, comparison.latency_change, comparison.latency_interval))
    return {
        id: create_chart("measured change, with its 95% interval", samples, units.format_change, _MIN_CHANGE_SPAN)
        for id, samples in series.items()
        if len(runs) > 1
    }


def _create_history_charts(rows: Sequence[history.Row]) -> list[Chart]:
    labels = [f"{row.date} {row.commit} {row.entry.reason or ''}".strip() for row in rows]
    changes = [
        Sample(label, row.factor - 1, is_known=row.is_first or row.change is not None)
        for label, row in zip(labels, rows, strict=True)
    ]
    charts = [create_chart("cumulative change in latency", changes, units.format_change, _MIN_CHANGE_SPAN)]
    for name in ("peak", "retained"):
        sizes = [(label, getattr(row.entry.memory, name)) for label, row in zip(labels, rows, strict=True)]
        if any(size for _, size in sizes):
            samples = [Sample(label, size) for label, size in sizes if size is not None]
            charts.append(create_chart(f"{name} memory", samples, units.format_bytes, 1))
    return charts


def render_history(tests: Mapping[str, Sequence[history.Row]]) -> str:
    sections = [
        (name, _create_history_charts(rows), list(map(history.format_cells, rows))) for name, rows in tests.items()
    ]
    return render_template("history.html", title="Benchmark history", tests=sections, headers=history.HEADERS)


def render_runs(runs: Sequence[Run]) -> str:
    run = runs[-1]
    results = text.sort_by_severity(run.results)
    changes = [
        abs(bound)
        for result in results
        if (c := result.comparison)
        for bound in (c.latency_change, 2 * c.latency_tolerance)
    ]
    return render_template(
        "run.html",
        title="Model benchmarks",
        run=run,
        results=results,
        text=text,
        boxes=_list_quantiles,
        reach=min(1.0, 1.25 * max([0.1, *changes])),
        matrices=_group_matrices(run.results),
        history=_create_run_charts(runs),
    )

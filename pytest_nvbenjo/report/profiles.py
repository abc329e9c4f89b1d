"""Time for each operator type and each node, as tables and a chart."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from ..results import Event
from ..system.disk import write_file
from ..units import format_seconds
from . import html
from .tables import to_csv


class Row(NamedTuple):
    """All per call of the model."""

    name: str
    provider: str
    mean_s: float
    deviation_s: float | None
    share: float
    calls: float


_ORDERS = {"time": "mean_s", "deviation": "deviation_s", "calls": "calls"}


def _compute_deviation(times: Collection[float], calls: int) -> float:
    """The calls that are not among `times` did not run the node."""
    mean = sum(times) / calls
    return math.hypot(mean * math.sqrt(calls - len(times)), *(each - mean for each in times)) / math.sqrt(calls - 1)


def build_rows(events: Sequence[Event], by: str, sort: str) -> list[Row]:
    count, key = max((event.call for event in events), default=0) + 1, attrgetter(by, "provider")
    seconds: defaultdict[tuple[str, str], dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for event in events:
        seconds[key(event)][event.call] += event.seconds
    calls, total = Counter(map(key, events)), sum(event.seconds for event in events) or 1.0
    table = [
        Row(
            name or "(top level)",
            provider,
            sum(times.values()) / count,
            _compute_deviation(times.values(), count) if count > 1 else None,
            sum(times.values()) / total,
            calls[name, provider] / count,
        )
        for (name, provider), times in seconds.items()
    ]
    return sorted(table, key=lambda row: row.name if sort == "name" else -(getattr(row, _ORDERS[sort]) or 0))


def render_tables(events: Sequence[Event], sort: str, top: int) -> str:
    if not events:
        return "the model ran no torch or ONNX operator"
    tables = []
    for by in ("operator", "node"):
        cells = [
            (
                row.name,
                row.provider,
                format_seconds(row.mean_s),
                "-" if row.deviation_s is None else format_seconds(row.deviation_s),
                f"{row.share:.1%}",
                f"{row.calls:.4g}",
            )
            for row in build_rows(events, by, sort)[:top]
        ]
        tables.append(tabulate(cells, (by, "provider", "mean", "deviation", "share", "calls"), disable_numparse=True))
    return "\n\n".join(tables)


def write_profile(events: Sequence[Event], stem: Path, sort: str = "time") -> None:
    tables = {f"{by}s": build_rows(events, by, sort) for by in ("operator", "node")}
    for name, table in tables.items():
        write_file(Path(f"{stem}.{name}.csv"), to_csv(row._asdict() for row in table).encode())
    write_file(Path(f"{stem}.html"), html.render_template("profile.html", title=stem.name, tables=tables).encode())

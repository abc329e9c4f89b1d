"""The geometry of a line chart, for `templates/chart.html`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

_LEFT, _WIDTH, _TOP, _HEIGHT = 72, 400, 22, 80


class Sample(NamedTuple):
    label: str
    value: float
    interval: tuple[float, float] | None = None
    is_known: bool = True


class Point(NamedTuple):
    x: float
    y: float
    interval: tuple[float, ...]
    title: str
    is_known: bool


class Chart(NamedTuple):
    title: str
    points: list[Point]
    ticks: list[tuple[float, str]]
    zero: float
    labels: tuple[str, str]
    """Of the first sample and the last."""


def create_chart(title: str, samples: Sequence[Sample], format_value: Callable[[float], str], min_span: float) -> Chart:
    """The axis includes zero and covers at least `min_span`, so that a negligible change looks negligible."""
    values = [0.0, *(value for sample in samples for value in (sample.value, *(sample.interval or ())))]
    low, high = min(values), max(*values, min(values) + min_span)

    def to_y(value: float) -> float:
        return round(_TOP + _HEIGHT * (high - value) / (high - low), 1)

    points = [
        Point(
            x=round(_LEFT + _WIDTH * index / max(1, len(samples) - 1), 1),
            y=to_y(sample.value),
            interval=tuple(map(to_y, sample.interval or ())),
            title=f"{sample.label}: {format_value(sample.value)}",
            is_known=sample.is_known,
        )
        for index, sample in enumerate(samples)
    ]
    ticks = [(to_y(value), format_value(value)) for value in (low, high)]
    return Chart(title, points, ticks, to_y(0), (samples[0].label[:10], samples[-1].label[:10]))

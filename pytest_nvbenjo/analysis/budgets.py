"""Absolute limits, which need no baseline."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..options import Options
from ..results import Finding, Memory
from ..units import format_bytes, format_number, format_seconds

MIN_P99_CALL_COUNT = 300


class Speed(NamedTuple):
    median: float
    p99: float | None
    """`None` where there were too few calls to compare it with its budget."""
    throughput: float


def summarize_speed(times: Sequence[float], samples_per_call: int, max_p99: float | None) -> Speed:
    median, p99 = map(float, np.percentile(times, [50, 99]))
    # Fewer calls cannot show that a p99 is met, but several over the limit show that it is not.
    over = sum(call > max_p99 for call in times) if max_p99 is not None else 0
    known = len(times) >= MIN_P99_CALL_COUNT or over >= max(3, 0.03 * len(times))
    return Speed(median, p99 if known else None, samples_per_call / median)


def check_time_budgets(measured: Speed, without_cpu_wait: Speed | None, options: Options) -> list[Finding]:
    """A budget that is missed only by the time spent waiting for a core says nothing about the model.

    `without_cpu_wait` leaves that time out, where it is known.
    """
    findings = []

    def check_budget(is_exceeded: Callable[[Speed], bool], figures: str) -> None:
        if not is_exceeded(measured):
            return
        text = f"over budget: {figures}"
        if without_cpu_wait and is_exceeded(without_cpu_wait):
            findings.append(Finding("regressed", text, "budget"))
        else:
            advice = "but the model had to wait for cores. Run it on a quieter machine"
            findings.append(Finding("inconclusive", f"{text}, {advice}"))

    if (latency := options.max_latency) is not None:
        figures = f"median latency {format_seconds(measured.median)}, max_latency {format_seconds(latency)}"
        check_budget(lambda speed: speed.median > latency, figures)
    if rate := options.min_throughput:
        figures = f"throughput {format_number(measured.throughput)}/s, min_throughput {format_number(rate)}/s"
        check_budget(lambda speed: speed.throughput < rate, figures)
    if (tail := options.max_p99) is not None:
        if measured.p99 is None:
            text = (
                f"max_p99 needs {MIN_P99_CALL_COUNT} calls, and fewer were timed. Pass iterations={MIN_P99_CALL_COUNT}"
            )
            findings.append(Finding("inconclusive", text))
        else:
            figures = f"p99 latency {format_seconds(measured.p99)}, max_p99 {format_seconds(tail)}"
            check_budget(lambda speed: (speed.p99 or 0) > tail, figures)
    return findings


def check_memory_budgets(memory: Memory, options: Options) -> list[Finding]:
    total = None if memory.peak is None or memory.retained is None else memory.peak + memory.retained
    findings = []
    for name, label, size in (("max_memory", "peak", memory.peak), ("max_total_memory", "retained plus peak", total)):
        if (limit := getattr(options, name)) is None:
            continue
        if size is None:
            reason = "it cannot be measured here" if options.measure_memory else "measure_memory is off"
            findings.append(Finding("inconclusive", f"{name} was not checked: {reason}"))
        elif size > limit:
            text = f"over budget: {label} memory {format_bytes(size)}, {name} {format_bytes(limit)}"
            findings.append(Finding("regressed", text, "budget"))
    return findings

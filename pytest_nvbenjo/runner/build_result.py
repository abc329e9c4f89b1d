"""The result of a case, with the figures that describe a model and take no part in its verdict."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from ..backends.python.trace import divide_time
from ..baselines.entry import MemorySites
from ..measure import isolation
from ..measure.targets import Step
from ..results import Comparison, Finding, Generation, GpuState, Latency, Memory, Phases, Result, combine_findings
from .driver import ReportedTimes
from .load_model import LoadedModel
from .record_baseline import Figures
from .record_trace import TracedModel, sum_known

_PHASE_SECONDS = 0.03
_GENERATION_SECONDS = 0.2
_ENERGY_SECONDS = 1.0  # NVML's counter advances in steps of up to a tenth of a second.


def _summarize_latency(samples: Sequence[float], first_call_seconds: float) -> Latency:
    times = np.array(samples)
    shortest, median, p90, p99 = map(float, np.percentile(times, [0, 50, 90, 99]))
    return Latency(
        median=median,
        mean=float(times.mean()),
        min=shortest,
        p90=p90,
        p99=p99,
        stdev=float(times.std(ddof=1)) if len(times) > 1 else None,
        first_call=first_call_seconds,
        calls=len(times),
    )


def _count_calls(seconds: float, call_seconds: float) -> int:
    return int(min(max(3, seconds / call_seconds), 100_000))


def _measure_median(model: LoadedModel, step: Step, call_count: int) -> float:
    with isolation.pause_tracers():
        return statistics.median(replace(model.target, steps=[step]).run_block(0, call_count).without_cpu_wait)


def _measure_phases(traced: TracedModel, call_seconds: float) -> Phases | None:
    model, phases = traced.model, None
    if transfers := model.workload.transfers:
        inputs, count = transfers.to_device(), _count_calls(_PHASE_SECONDS, call_seconds)
        output, event_time = transfers.infer(inputs), transfers.event_time
        phases = Phases(
            host_to_device=_measure_median(model, transfers.to_device, count),
            inference=_measure_median(model, lambda: transfers.infer(inputs), count),
            device_to_host=_measure_median(model, lambda: transfers.to_host(output), count),
            cuda_event=statistics.median(event_time() for _ in range(count)) if event_time else None,
        )

    def launch_call() -> object:
        if model.target.restore:
            model.target.restore(0)
        return model.target.steps[0]()

    with isolation.pause_tracers():
        times = next(filter(None, (record.probe.measure_phases(launch_call) for record in traced.records)), None)
    return structs.replace(phases or Phases(), host=times[0], device=times[1]) if times else phases


def _measure_generation(model: LoadedModel, call_seconds: float) -> Generation | None:
    workload = model.workload
    if workload.first_token is None:
        return None
    first = _measure_median(model, workload.first_token, _count_calls(_GENERATION_SECONDS, call_seconds))
    has_later_tokens = workload.tokens > 1 and call_seconds > first
    return Generation(
        tokens=workload.tokens,
        time_to_first_token=first,
        time_per_token=(call_seconds - first) / (workload.tokens - 1) if has_later_tokens else None,
        tokens_per_second=workload.tokens * (workload.batch_size or 1) / call_seconds,
    )


def _measure_gpu_state(traced: TracedModel, call_seconds: float) -> GpuState | None:
    """Energy needs a second of the model alone, which a gate does not spend."""
    if (gpu := traced.gpu) is None:
        return None
    options, energy = traced.model.case.options, None
    if (options.min_time or not options.baseline) and (before := gpu.get_energy()) is not None:
        call_count = _count_calls(_ENERGY_SECONDS, call_seconds)
        traced.model.target.run_block(0, call_count)
        energy = ((gpu.get_energy() or before) - before) / call_count or None
    return GpuState(
        throttled=gpu.list_throttle_reasons(), other_processes=gpu.count_other_processes(), energy_per_inference=energy
    )


def measure_figures(
    traced: TracedModel, reported: ReportedTimes, memory: Memory, sites: MemorySites | None = None
) -> Figures:
    seconds = reported.speed.median
    generation = _measure_generation(traced.model, (reported.speed_without_cpu_wait or reported.speed).median)
    return Figures(reported, memory, _measure_phases(traced, seconds), sites or MemorySites(), generation)


def build_result(
    traced: TracedModel,
    figures: Figures,
    findings: list[Finding],
    comparison: Comparison | None,
    changes: tuple[str, ...],
) -> Result:
    model, reported = traced.model, figures.reported
    options, samples, throughput = model.case.options, tuple(reported.trial.wall), reported.speed.throughput
    latency = _summarize_latency(samples, model.first_call_seconds)
    return Result(
        id=model.case.id,
        verdict=combine_findings(findings),
        machine=traced.trace.machine,
        device=traced.device,
        precision=options.precision,
        batch_size=model.workload.batch_size,
        latency=latency,
        throughput=throughput,
        memory=figures.memory,
        parameters=sum_known(record.trace.parameters for record in traced.records),
        compile_time=model.workload.compile_time,
        phases=figures.phases,
        stages={name: part * latency.median for name, part in divide_time(traced.python).items()},
        generation=figures.generation,
        gpu=_measure_gpu_state(traced, latency.median),
        scenario=reported.scenario,
        instances=reported.instances,
        metrics={name: amount * throughput for name, amount in (options.metrics or {}).items()},
        comparison=comparison,
        findings=tuple(finding for finding in findings if finding.verdict != "saved"),
        changes=changes,
        notes=tuple(dict.fromkeys(model.notes)),
        samples=samples,
        output=model.output,
    )

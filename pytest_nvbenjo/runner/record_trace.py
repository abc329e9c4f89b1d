"""Untimed passes that show what a model does and where it runs."""

import hashlib
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mode

from msgspec import structs

from ..analysis.diff_traces import find_varying_keys
from ..analysis.outputs import summarize_output
from ..backends.base import Probe, ReplayConfig, Runtime, RuntimeTrace, merge_operators
from ..backends.python.trace import PythonTrace
from ..baselines.entry import SCHEMA, Operator, Recipe, Trace
from ..errors import BenchError
from ..inputs.examples import describe_value
from ..measure import isolation
from ..options import OPTIONS, Options
from ..results import Event
from ..system import gpu, machine
from .load_model import LoadedModel, WarmUp, get_counters
from .trace_python import count_lines, repeat_counts, sample_lines

_ACCESS_KEYWORDS = ("token", "use_auth_token", "proxies", "cache_dir", "local_files_only", "force_download")
"""A loader's keywords that say how to reach a model, not which. They differ between machines, and may be secret."""
_ABSOLUTE_PATH = re.compile(r"(?<![^\s\[{,])(~?/|[A-Za-z]:[\\/]|\\\\)[^,\]}]*")
_REPEATED_TRACE_COUNT = 2


@dataclass(frozen=True)
class RuntimeRecord:
    runtime: Runtime
    probe: Probe
    trace: RuntimeTrace


@dataclass(frozen=True)
class TracedModel:
    """A warm model, and all that is known about it before it is timed."""

    model: LoadedModel
    warm_up: WarmUp
    records: Sequence[RuntimeRecord]
    python: PythonTrace
    device: str
    gpu: gpu.GpuDevice | None
    trace: Trace

    @property
    def operators(self) -> list[Operator]:
        return [operator for record in self.records for operator in record.trace.operators]

    @property
    def recipe(self) -> Recipe | None:
        if not self.model.case.options.twin:
            return None
        portable = [
            each for record in self.records if record.trace.has_portable_operators for each in record.trace.operators
        ]
        return Recipe(
            schema=self.trace.schema,
            twins={record.runtime.name: record.trace.recipe for record in self.records if record.trace.recipe},
            operators=merge_operators(structs.replace(each, source="", seconds=0) for each in portable),
        )


def sum_known(figures: Iterable[int | None]) -> int | None:
    known = [figure for figure in figures if figure is not None]
    return sum(known) if known else None


def trace_runtimes(model: LoadedModel, runtimes: Sequence[Runtime], schema: int) -> list[RuntimeRecord]:
    """The torch probe knows this function by name, as the end of the model's own stack."""
    probes = [runtime.create_probe(schema) for runtime in runtimes]
    with isolation.pause_tracers():
        for index, step in enumerate(model.workload.traced_steps or model.target.steps):
            if model.target.restore:
                model.target.restore(index)
            with ExitStack() as exit_stack:
                for probe in probes:
                    exit_stack.enter_context(probe.trace_call())
                step()
    pairs = zip(runtimes, probes, strict=True)
    return [RuntimeRecord(runtime, probe, trace) for runtime, probe in pairs if (trace := probe.build_trace())]


def _find_device(model: LoadedModel, records: Sequence[RuntimeRecord]) -> str:
    used = {device for record in records for device in record.trace.devices} or {model.workload.device or "cpu"}
    expected = model.case.options.device
    matching = [device for device in used if expected in (None, device, device.partition(":")[0])]
    if not matching or (expected == "cpu" and len(used) > 1):
        raise BenchError(f"device={expected!r} was asked for, but the model ran on {', '.join(sorted(used))}")
    return min(matching, key=lambda device: (device == "cpu", device))


def describe_options(options: Options, schema: int = SCHEMA) -> dict[str, str]:
    """Return the options that declare what is measured. Format 1 stored absolute paths among them."""
    changed = options.get_non_defaults()
    if keywords := {
        key: value for key, value in changed.pop("model_kwargs", {}).items() if key not in _ACCESS_KEYWORDS
    }:
        changed["model_kwargs"] = keywords
    declared = {
        name: describe_value(value, is_setting=True)
        for name, value in changed.items()
        if OPTIONS[name].metadata["declares"]
    }
    if schema > 1:
        declared = {name: _ABSOLUTE_PATH.sub("<path>", text) for name, text in declared.items()}
    return declared


def _describe_declaration(model: LoadedModel, schema: int) -> dict[str, str]:
    """Format 1 also stored the keys of nested inputs."""
    declared = describe_options(model.case.options, schema)
    inputs = (example.describe_inputs(has_keys=schema == 1) for example in model.workload.examples)
    return declared | {"inputs": " | ".join(dict.fromkeys(inputs))}


def _summarize_records(records: Sequence[RuntimeRecord], has_twin: bool) -> tuple[str, list[Operator]]:
    """Return the fingerprint and the profile."""
    fingerprint = hashlib.sha256("".join(record.trace.fingerprint for record in records).encode()).hexdigest()[:16]
    unlocated = (
        structs.replace(each, module="", function="", source="")
        for record in records
        for each in record.trace.operators
    )
    return fingerprint, merge_operators(unlocated) if has_twin else []


def record_trace(model: LoadedModel, warm_up: WarmUp, label: str | None = None, schema: int = SCHEMA) -> TracedModel:
    """Also tells the model's target which devices and thread pools to wait for."""
    records = trace_runtimes(model, model.runtimes, schema)
    device = _find_device(model, records)
    own_runtime = model.workload.runtime
    devices = [(record.runtime, record.trace.devices) for record in records]
    devices += [(own_runtime, {model.workload.device})] if own_runtime and model.workload.device else []
    model.target.synchronize = next(filter(None, (each.create_synchronizer(names) for each, names in devices)), None)
    model.target.spin = warm_up.idle_usage.spin if any(record.trace.has_private_pool for record in records) else 0.0
    sources = {operator.source for record in records for operator in record.trace.operators} - {""}
    python = count_lines(model, PythonTrace(runtime_sources=sources))

    is_cuda = device.startswith("cuda")
    gpu_device = next((each.find_gpu(device) for each, names in devices if device in names), None) if is_cuda else None
    hardware = machine.detect_hardware(device, gpu_device.name if gpu_device else None)
    installed = machine.get_library_versions()
    names = ["python", "numpy"]
    if model.workload.device or any(record.runtime.name == "torch" for record in records):
        names += ["torch", "torchvision", "transformers"]
    versions = {name: value for record in records for name, value in record.trace.versions.items()}
    versions |= {name: installed[name] for name in names if name in installed}
    versions |= {"driver": str(gpu.get_driver_version())} if gpu_device else {}
    fingerprint, profile = _summarize_records(records, model.case.options.twin)
    trace = Trace(
        schema=schema,
        id=model.case.id,
        test=model.case.test,
        file=model.case.file,
        machine=hardware.get_key(label),
        hardware=hardware,
        declared=_describe_declaration(model, schema),
        fingerprint=fingerprint,
        settings={name: value for record in records for name, value in record.trace.settings.items()},
        versions=versions,
        profile=profile,
        python=python.code,
        output=summarize_output(model.output, model.case.options.output_tolerance),
    )
    return add_counters(TracedModel(model, warm_up, records, python, device, gpu_device, trace))


def add_counters(traced: TracedModel) -> TracedModel:
    """Add the compilations so far to the trace's settings."""
    before, warm = traced.model.counters_before, traced.warm_up.counters
    counts = {name: count - before.get(name, 0) for name, count in warm.items()}
    counts |= {
        f"{name} after warm-up": count - warm.get(name, 0)
        for name, count in get_counters(traced.model.runtimes).items()
    }
    settings = traced.trace.settings | {name: str(count) for name, count in counts.items() if count}
    return replace(traced, trace=structs.replace(traced.trace, settings=settings))


def repeat_trace(traced: TracedModel) -> TracedModel:
    """Trace more calls. Keeps the most common trace, with each step's shortest time, and notes the keys that vary."""
    records, varying_keys = [], set[str]()
    for record in traced.records:
        if record.trace.recipe and record.trace.step_seconds:
            repeats = (
                trace_runtimes(traced.model, [record.runtime], traced.trace.schema)
                for _ in range(_REPEATED_TRACE_COUNT)
            )
            candidates = [record, *(each for repeat in repeats for each in repeat if each.trace.recipe)]
            config = ReplayConfig(traced.device, settings=traced.trace.settings)
            structures = [record.runtime.load_recipe(each.trace.recipe, config).structure for each in candidates]
            varying_keys |= find_varying_keys(structures)
            digest = mode(structure.digest for structure in structures)
            traces = [
                each.trace for each, structure in zip(candidates, structures, strict=True) if structure.digest == digest
            ]
            seconds = list(map(min, zip(*(trace.step_seconds for trace in traces), strict=True)))
            fastest = min(traces, key=lambda trace: sum(trace.step_seconds))
            record = replace(record, trace=replace(fastest, step_seconds=seconds))
        records.append(record)
    fingerprint, profile = _summarize_records(records, traced.model.case.options.twin)
    trace = structs.replace(traced.trace, fingerprint=fingerprint, profile=profile, varying_keys=sorted(varying_keys))
    return replace(traced, records=records, trace=trace)


def profile_python(traced: TracedModel, seconds: float, *, should_repeat: bool = False) -> TracedModel:
    """Sample for `seconds` more. `should_repeat` first counts more calls, to find the counts that vary."""
    python = repeat_counts(traced.model, traced.python) if should_repeat else traced.python
    python = sample_lines(traced.model, python, seconds, traced.warm_up) if seconds else python
    return replace(traced, python=python, trace=structs.replace(traced.trace, python=python.code))


def profile_model(traced: TracedModel, stem: Path) -> list[Event]:
    calls, options = traced.model.calls, traced.model.case.options
    round_count = math.ceil((options.iterations or min(max(0.5 / traced.warm_up.call_seconds, 3), 20)) / len(calls))
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BenchError(f"cannot write to {stem.parent}: {error.strerror}") from None
    with isolation.pause_tracers():
        return [
            event for each in traced.records for event in each.probe.profile_calls(calls * round_count, stem, options)
        ]

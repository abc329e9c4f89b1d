"""What a benchmark returns. Frozen, and serializable as JSON. What was not measured is `None`."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from msgspec import UNSET, Struct, field, structs

if TYPE_CHECKING:
    import pandas

Verdict = Literal["unchanged", "improved", "regressed", "inconclusive", "new", "saved", "error", "accepted"]
Method = Literal["differential", "twin", "generic", "revision"]
Remedy = Literal["", "save", "paired run", "upgrade", "longer run"]
VERDICT_ORDER: tuple[Verdict, ...] = (
    "regressed",
    "error",
    "new",
    "inconclusive",
    "accepted",
    "improved",
    "saved",
    "unchanged",
)
"""Most severe first."""


class Latency(Struct, frozen=True, kw_only=True, rename=lambda name: name if name == "calls" else f"{name}_s"):
    """Wall time of one call, in seconds."""

    median: float
    mean: float
    min: float | None = None
    p90: float | None = None
    p99: float | None = None
    stdev: float | None = None
    first_call: float | None = None
    calls: int | None = None


class Memory(Struct, frozen=True, kw_only=True, rename=lambda name: f"{name}_bytes"):
    """Bytes. `peak` is what one call needs on top of what was alive before it; `gpu_process` is NVML's figure."""

    peak: int | None = None
    weights: int | None = None
    growth_per_call: int | None = None
    gpu_process: int | None = None
    retained: int | None = None
    """The arrays, tensors and sessions that the model holds between calls, weights included."""
    cyclic_garbage: int | None = None
    """What a call leaves in reference cycles, which only the garbage collector frees."""
    repeated_growth: int | None = None
    """`growth_per_call` on inputs that the model has seen, where no cache grows."""


class Phases(Struct, frozen=True, kw_only=True, rename=lambda name: f"{name}_s"):
    """Median seconds of each phase of a call on an accelerator, from a pass of their own."""

    host_to_device: float | None = None
    inference: float | None = None
    device_to_host: float | None = None
    cuda_event: float | None = None
    host: float | None = None
    """The time to launch a call's kernels."""
    device: float | None = None
    """The time in which they run."""

    @property
    def bound(self) -> Literal["host", "device"] | None:
        if self.host is None:
            return None
        return "device" if (self.device or 0) > self.host else "host"


class Generation(Struct, frozen=True, kw_only=True):
    tokens: int
    time_to_first_token: float = field(name="time_to_first_token_s")
    time_per_token: float | None = field(name="time_per_token_s")
    tokens_per_second: float


class ColdStart(Struct, frozen=True, kw_only=True):
    """Each phase's best time in seconds, and the library modules that all phases import."""

    import_time: float = field(name="import_s")
    load_time: float | None = field(name="load_s")
    first_call_time: float | None = field(name="first_call_s")
    peak_resident: int | None = field(name="peak_resident_bytes")
    module_count: int
    module_bytes: int


class Speedup(Struct, frozen=True, kw_only=True):
    """The time of the model named `reference` over this one's, with its 95% interval."""

    reference: str
    value: float
    interval: tuple[float, float]

    def __str__(self) -> str:
        return f"{self.value:.2f} times as fast as {self.reference} ({self.interval[0]:.2f} to {self.interval[1]:.2f})"


class GpuState(Struct, frozen=True, kw_only=True):
    throttled: list[str] | None = None
    other_processes: int | None = None
    energy_per_inference: float | None = field(default=None, name="energy_per_inference_j")


class Scenario(Struct, frozen=True, kw_only=True):
    """LoadGen's own figures. Latencies are those of a query, waiting included. `qps` counts calls of the model."""

    name: str
    qps: float
    min: float = field(name="min_s")
    mean: float = field(name="mean_s")
    median: float = field(name="median_s")
    p90: float = field(name="p90_s")
    p99: float = field(name="p99_s")
    max: float = field(name="max_s")
    calls: int
    valid: bool
    invalid_reason: str | None = None


class Instance(Struct, frozen=True, kw_only=True):
    cores: tuple[int, ...]
    median: float = field(name="median_s")
    mean: float = field(name="mean_s")
    throughput: float


class Comparison(Struct, frozen=True, kw_only=True):
    """Changes are fractions: 0.18 is 18% slower. `resolution` is the slowdown that would fail 95% of the time."""

    method: Method
    is_work_changed: bool | None = None
    moved_from: str | None = None
    """The id under which the baseline is stored, if the test has been moved or renamed since."""
    baseline_machine: str
    baseline_commit: str | None
    baseline_latency: float = field(name="baseline_latency_s")
    latency_change: float
    latency_interval: tuple[float, float]
    mean_change: float
    resolution: float
    latency_tolerance: float
    twin_coverage: float | None
    memory_change: float | None
    baseline_quantiles: tuple[float, ...] = field(default=(), name="baseline_quantiles_s")


class Event(Struct, frozen=True, gc=False):
    """One run of one operator, in a profile. `node` is a node for ONNX and a module for torch."""

    call: int
    operator: str
    node: str
    provider: str
    seconds: float


class Finding(Struct, frozen=True):
    """One reason for a verdict."""

    verdict: Verdict
    text: str
    kind: Literal["", "latency", "memory", "output", "budget", "absent", "unbounded"] = ""
    """`absent`: the other revision has no such test. `unbounded`: the work changed, and +25% is not ruled out."""
    metric: str = ""
    """For memory, the field of `Memory` that changed."""
    remedy: Remedy = ""
    """What would settle it. Each interface appends its own command for that to `text`."""


class Result(Struct, frozen=True, kw_only=True):
    id: str
    verdict: Verdict | None = None
    machine: str = ""
    device: str
    precision: str | None = None
    batch_size: int | None = None
    latency: Latency | None = None
    throughput: float | None = None
    memory: Memory = Memory()
    parameters: int | None = None
    compile_time: float | None = field(default=None, name="compile_time_s")
    phases: Phases | None = None
    stages: dict[str, float] = field(default_factory=dict, name="stages_s")
    """For a pipeline, the seconds of a call that each of the user's own functions takes."""
    generation: Generation | None = None
    cold_start: ColdStart | None = None
    speedup: Speedup | None = None
    gpu: GpuState | None = None
    scenario: Scenario | None = None
    instances: tuple[Instance, ...] = ()
    metrics: dict[str, float] = field(default_factory=dict)
    comparison: Comparison | None = None
    findings: tuple[Finding, ...] = ()
    changes: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    samples: tuple[float, ...] = field(default=(), name="samples_s")
    output: Any = UNSET

    def __repr__(self) -> str:
        return f"Result({self.id!r}, verdict={self.verdict!r}, latency={self.latency}, memory={self.memory})"

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row per timed call."""
        import pandas

        latency = pandas.Series(self.samples, dtype=float)
        throughput = (self.batch_size or 1) / latency
        columns: dict[str, Any] = {
            "id": self.id,
            "device": self.device,
            "precision": self.precision,
            "batch_size": self.batch_size,
            "latency_s": latency,
            "throughput": throughput,
            "peak_bytes": self.memory.peak,
        }
        if self.throughput:
            columns |= {name: throughput * rate / self.throughput for name, rate in self.metrics.items()}
        return pandas.DataFrame(columns)


def combine_findings(findings: Iterable[Finding]) -> Verdict:
    return min((finding.verdict for finding in findings), key=VERDICT_ORDER.index, default="unchanged")


def replace_findings(result: Result, findings: Sequence[Finding]) -> Result:
    return structs.replace(result, findings=tuple(findings), verdict=combine_findings(findings))


def add_finding(result: Result, finding: Finding) -> Result:
    return replace_findings(result, (*result.findings, finding))


def add_note(result: Result, note: str) -> Result:
    return structs.replace(result, notes=(*result.notes, note))


def create_error_result(id: str, text: str) -> Result:
    return Result(id=id, verdict="error", device="", findings=(Finding("error", text),))

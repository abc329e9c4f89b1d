"""The protocol between the runner and a runtime."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from msgspec import structs

from ..analysis.diff_traces import Structure
from ..analysis.differential import OperatorSamples
from ..baselines.entry import SCHEMA, Operator
from ..inputs.examples import Example
from ..measure.targets import LocalTarget, Step
from ..options import Options
from ..results import Event
from ..system.gpu import GpuDevice


@dataclass(frozen=True)
class Transfers:
    """A call on an accelerator, in its three phases."""

    to_device: Callable[[], Any]
    infer: Callable[[Any], Any]
    to_host: Callable[[Any], object]
    event_time: Callable[[], float] | None = None
    """Runs the inference between two CUDA events and returns the seconds between them."""

    def run_all(self) -> object:
        return self.to_host(self.infer(self.to_device()))


@dataclass
class Workload:
    """A model that is ready to call."""

    examples: Sequence[Example]
    steps: Sequence[Step]
    """One call for each example."""
    runtime: "Runtime | None" = None
    batch_size: int | None = None
    unseen: Callable[[int], Step] | None = None
    """Makes a call with freshly generated inputs."""
    output: Callable[[Any], Any] = lambda value: value
    """Turns what a step returns into what the user gets."""
    device: str | None = None
    """Where the model runs, for one whose operators cannot be traced."""
    transfers: Transfers | None = None
    compile_time: float | None = None
    traced_steps: Sequence[Step] | None = None
    """The same calls before they were compiled or captured, where that hides their operators."""
    uncaptured_steps: Sequence[Step] | None = None
    """The same calls before they were captured in a CUDA graph, whose replay allocates nothing."""
    first_token: Step | None = None
    tokens: int = 0
    expects: str | None = None
    """What the model takes, for the message when it rejects inputs that the user did not make."""
    bind_example: Callable[[Example], Step] | None = None
    """Makes a call with other inputs, unless the calls are bound to their buffers."""
    model: object = None
    """What holds the retained memory."""


@dataclass
class RuntimeTrace:
    """What one runtime did while it was traced."""

    devices: set[str]
    operators: list[Operator]
    fingerprint: str
    recipe: Any = None
    """Plain data for `Runtime.load_recipe`; `None` if the calls cannot be replayed."""
    step_seconds: Sequence[float] = ()
    """The time of each of the recipe's steps in the traced call."""
    step_sites: Sequence[Operator] = ()
    """The call site of each of the recipe's steps."""
    weights: int | None = None
    parameters: int | None = None
    settings: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    has_private_pool: bool = False
    """The model has a thread pool that its twin does not share."""
    has_portable_operators: bool = True
    """`operators` is the same on every machine, so a recipe may hold it."""


class Probe(Protocol):
    """Traces what one runtime does in a model's calls, and then measures that runtime's part."""

    def trace_call(self) -> AbstractContextManager[object]:
        """Wrap one call."""

    def build_trace(self) -> RuntimeTrace | None:
        """Return `None` if the calls did not use this runtime."""

    def profile_calls(self, calls: Sequence[Step], stem: Path, options: Options) -> list[Event]:
        """Run the runtime's own profiler, and leave its raw trace in a file whose name starts with `stem`."""

    def limit_to_one_thread(self) -> AbstractContextManager[Callable[[], AbstractContextManager[object]]]:
        """Yield a function whose context makes the model's calls run on one thread."""

    def expose_allocations(self) -> AbstractContextManager[bool]:
        """Make the runtime's host allocations visible to malloc's counters. Yields whether they are."""

    def release_copies(self) -> None:
        """Free what only the memory passes need."""

    def measure_device_peak(self, step: Step) -> int | None:
        """Return the accelerator memory that a step needs."""

    def get_device_bytes(self) -> int:
        """Return the accelerator memory that is allocated now."""

    def measure_phases(self, step: Step) -> tuple[float, float | None] | None:
        """On a GPU, return the seconds that launching a call's kernels takes, and those in which they run."""


@dataclass(frozen=True)
class ReplayConfig:
    device: str = "cpu"
    schema: int = SCHEMA
    settings: Mapping[str, str] = field(default_factory=dict)
    """Those of the trace that the recipe belongs to."""
    is_same_machine: bool = True
    core_count: int = 0
    """That of the machine that recorded the recipe."""
    is_captured: bool = False
    """The model runs as a CUDA graph, so its twin has to."""


class OperatorProfiler(Protocol):
    def run_round(self) -> None:
        """Replay each example once, and time each operator."""

    def collect_samples(self) -> OperatorSamples: ...


@dataclass(frozen=True)
class Twin:
    target: LocalTarget
    step_count: int
    profiler: OperatorProfiler | None = None
    """`None` where operator times do not add up, as on a GPU."""
    add_host_time: Callable[[float], LocalTarget] | None = None
    """Returns the same replay, with this many more seconds of host time spread over the launches of a call."""


class TwinFactory(Protocol):
    """A parsed recipe. Its methods raise `TwinUnavailable`."""

    @property
    def structure(self) -> Structure: ...

    def build_twin(self, *, is_serial: bool = False, should_profile: bool = False) -> Twin: ...

    def measure_peak(self) -> int | None:
        """Return the peak memory of one replay, as the model's is measured."""


class Runtime(Protocol):
    @property
    def name(self) -> str: ...

    def create_probe(self, schema: int) -> Probe:
        """`schema` is the format of the recipe that the trace has to be comparable with."""

    def load_recipe(self, recipe: Any, config: ReplayConfig) -> TwinFactory:
        """Raises `TwinUnavailable` for a recipe that is not valid."""

    def create_synchronizer(self, devices: Iterable[str] | None, /) -> Step | None:
        """Return a function that waits for these devices, or for all that the runtime has used."""

    def track_live_tensors(self) -> AbstractContextManager[Callable[[], int]]:
        """Yield a counter of the bytes still held in tensors made meanwhile, where tracemalloc cannot see them."""

    def read_buffers(self, value: object, /) -> Iterable[tuple[Hashable, int]] | None:
        """Return the identity and bytes of each buffer of a tensor or session; `None` for any other object."""

    def pause_compiler(self) -> AbstractContextManager[object]:
        """Make compiled code run as it is written."""

    def get_counters(self) -> dict[str, int]:
        """Return running totals, such as compilations, whose rise during a case helps to explain it."""

    def find_gpu(self, device: str) -> GpuDevice | None: ...

    def is_out_of_memory(self, error: BaseException) -> bool: ...

    def release_cache(self) -> None:
        """Return cached accelerator memory to the driver."""


def merge_operators(operators: Iterable[Operator], call_count: int = 1) -> list[Operator]:
    """Sum single runs by operator and call site, per call of the model."""
    groups: dict[tuple[str, ...], list[Operator]] = {}
    for each in operators:
        groups.setdefault((each.name, each.variant, each.module, each.function, each.source), []).append(each)
    return [
        structs.replace(
            runs[0],
            count=round(sum(run.count for run in runs) / call_count, 3),
            bytes_read=sum(run.bytes_read for run in runs) // call_count,
            bytes_made=sum(run.bytes_made for run in runs) // call_count,
            seconds=float(f"{sum(run.seconds for run in runs) / call_count:.2e}"),
        )
        for runs in groups.values()
    ]

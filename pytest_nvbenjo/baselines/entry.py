"""The records that a baseline directory holds."""

from typing import Annotated, Any

from msgspec import Meta, Struct, field

from ..results import Generation, Memory, Phases
from ..system.machine import Hardware

SCHEMA = 2
REPLAY = 1
"""The version of the twins' replay and of the calibration workloads. A ratio holds only for the replay that gave it."""
MEASURED_EXECUTION_COUNT = 500
"""Time and data are measured in this many executions of a line, and extrapolated. Later ones are only counted."""
PYTHON = "python"
"""The variant under which format 1 listed Python functions among the operators."""

Format = Annotated[int, Meta(le=SCHEMA)]
Positive = Annotated[float, Meta(ge=1e-12, le=1e12)]
Spread = Annotated[float, Meta(ge=0, le=1e4)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Amount = Annotated[float, Meta(ge=0, le=1e18)]
ByteCount = Annotated[int, Meta(ge=0, le=1 << 62)]


class Ratio(Struct, frozen=True, kw_only=True):
    """The model's time over another target's: of typical calls and of means, with standard errors on a log scale."""

    typical: Positive
    typical_error: Spread
    mean: Positive
    mean_error: Spread


class Timing(Struct, frozen=True, kw_only=True):
    median_s: Positive
    quantiles_s: tuple[Spread, ...] = ()
    """The 5th, 25th, 50th, 75th and 95th percentiles."""
    replay: int = REPLAY
    calls_per_block: Annotated[int, Meta(ge=1, le=10_000_000)]
    clock: Ratio
    """The model's time in seconds, less its waits for a core."""
    ratios: dict[str, Ratio]
    twin_step_count: int | None = None
    """The operators that the twin replayed. A ratio does not apply to a twin that replays another number."""
    idle_fraction: Fraction = field(default=0.0, name="asleep")
    """The part of a call that uses no CPU, and so does not follow the machine's speed."""
    interpreter_fraction: Fraction = field(default=0.5, name="interpreted")
    """Without a twin, the part of the work that follows the interpreter's speed, not that of vector code."""
    is_threaded: bool = field(default=False, name="threaded")
    is_contended: bool = field(default=False, name="contended")
    """Other processes kept the model's threads waiting for cores."""
    stall_fraction: Annotated[float, Meta(ge=0, lt=1)] = field(default=0.0, name="stalled")
    """If so, the part of a call in which some thread waited for a core, and may have blocked the others."""
    is_gpu_disturbed: bool = False
    """Another process used the GPU, or its clock was throttled throughout."""


class StoredLatency(Timing, frozen=True, kw_only=True):
    background_cores: Spread = 0.0
    device_fraction: Fraction = 0.0
    """On a GPU, the part of a call in which the host only waits for the device."""


class Operator(Struct, frozen=True, array_like=True):
    """All runs of one operator at one call site, per call of the model."""

    name: str
    variant: str
    """The dtype for torch, the provider for ONNX."""
    module: str
    function: str
    source: str
    count: Amount
    bytes_read: ByteCount
    bytes_made: ByteCount
    seconds: Amount


class CodeLine(Struct, frozen=True, array_like=True, kw_only=True):
    """One executed line of the user's own code. Amounts are per call of the model, and include its libraries' work."""

    source: str
    function: str
    function_digest: str
    digest: str
    """Of the line's operations and constants, and of the library functions that it calls."""
    callees: str = ""
    operation_count: int = 0
    count: Annotated[float, Meta(gt=0, le=1e18)]
    count_spread: Spread = 0.0
    """The range of `count` over several calls, relative to its mean."""
    library_call_count: ByteCount = 0
    allocated_bytes: ByteCount = 0
    operand_size: ByteCount = 0
    """The total size of the first arguments of its calls."""
    dtypes: str = ""
    """Those of the float arrays in its function."""
    is_runtime: bool = False
    """It dispatches operators, whose cost the twins measure."""
    fraction: Fraction = 0.0
    """Its sampled part of the call."""
    library_function: str = ""
    """The one that it spends most time in."""
    operation_sum: int = 0
    """The sum of its operations' hashes, calls excluded. Moving an expression to another line preserves the total."""


class PythonCode(Struct, frozen=True, kw_only=True):
    call_count: Amount
    lines: list[CodeLine] = []
    """In the order of their first execution, after one that stands for the call itself."""
    libraries: dict[str, str] = {}
    """The version of each library that the call runs."""
    is_random: bool = False
    """Calls on the same input execute different lines, or the same ones more or less often."""


class MemorySites(Struct, frozen=True):
    """The largest parts of two figures, in bytes."""

    peak: dict[str, ByteCount] = {}
    """By the source line that allocated them."""
    retained: dict[str, ByteCount] = {}
    """By the attribute or variable that holds them."""


class OutputSummary(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The lists have an item for each array of the first call's output, if `output_tolerance` was given."""

    is_finite: bool
    is_nan: bool
    """Some array is NaN throughout."""
    tolerance: Amount | None = None
    sizes: list[int] = []
    norms: list[float] = []
    projections: list[Annotated[list[float], Meta(min_length=32, max_length=32)]] = []


class ImportGroup(Struct, frozen=True, array_like=True, kw_only=True):
    """A library's module that a start imports, with all that it imports in turn."""

    name: str
    source: str
    is_direct: bool
    """The user's own code imports it."""
    digests: str
    """A hash of each module's name, separated by spaces."""
    byte_count: ByteCount
    seconds: Amount


class StartLine(Struct, frozen=True, array_like=True, kw_only=True):
    """A line of the user's code in a start, with the library calls that it makes. Or the rest of one phase."""

    digest: str
    """A hash of the line's text, or the phase's name."""
    source: str
    phase: str
    min_seconds: Amount
    max_seconds: Amount
    """Over the starts. A late sample gives one line's time to the next."""
    helper_wait: Amount
    """How long other threads waited for a core in its phase. The line may have waited as long for them."""


class StartProfile(Struct, frozen=True, kw_only=True):
    phases: dict[str, Amount]
    imports: list[ImportGroup]
    other_seconds: Amount
    """The time of all phases outside `imports`."""
    idle_seconds: Amount
    helper_wait: Amount
    calibration: Positive
    memory_calibration: Positive
    imported_bytes: ByteCount | None
    peak_bytes: ByteCount | None
    lines: list[StartLine] | None = None
    """How `other_seconds` divides."""


class AcceptedChange(Struct, frozen=True, kw_only=True):
    """How an entry differed from the baseline that it replaced."""

    latency_change: Annotated[float, Meta(ge=-1, le=1e30)] | None
    """`None` if the comparison could not tell."""
    latency_interval: tuple[float, float]
    cause: str = ""


class Trace(Struct, frozen=True, kw_only=True):
    """What one test's model does and where it runs: all that is known before it is timed."""

    schema: Format = SCHEMA
    id: str
    test: str
    file: str
    machine: Annotated[str, Meta(pattern=r"\w")]
    """Its letters and digits name the entry's directory."""
    hardware: Hardware
    declared: dict[str, str]
    """Input shapes and the options that say what is measured."""
    fingerprint: str
    """A hash of the operators and shapes, the same on any hardware."""
    settings: dict[str, str]
    versions: dict[str, str]
    profile: list[Operator] = []
    """The total of each kind of operator. A recipe holds no times."""
    python: PythonCode | None = None
    output: OutputSummary | None = None
    varying_keys: list[str] = []
    """The operators whose count differs from call to call."""


class Entry(Trace, frozen=True, kw_only=True):
    """One test's baseline on one kind of machine."""

    generation: int = 1
    """Rises when the work changes, which supersedes other machines' older entries."""
    latency: StoredLatency
    serial_latency: Timing | None = None
    """For a model with several threads, the same on one thread, which other processes cannot distort."""
    memory: Memory
    memory_sites: MemorySites = MemorySites()
    phases: Phases | None = None
    token_times: Generation | None = None
    cold_start: StartProfile | None = None
    twin_peak_bytes: ByteCount | None = None
    recipe: Annotated[str, Meta(pattern="^[0-9a-f]{24}$")] | None = None
    commit: str | None = None
    saved_at: str
    change: AcceptedChange | None = None
    reason: str | None = None
    first_entry: str | None = None
    """The `lineage` of the baseline that this entry was compared with."""
    latency_factor: Positive = 1.0
    """The product of all measured changes since the first entry of the lineage."""

    @property
    def lineage(self) -> str:
        return get_lineage(self.first_entry, self.id, self.saved_at)


def get_lineage(first_entry: str | None, id: str, saved_at: str) -> str:
    """Identifies the entries that measured changes connect, across machines and renames."""
    return first_entry or f"{id} {saved_at}"


class Recipe(Struct, frozen=True, kw_only=True):
    """The work that a model did: for each runtime what rebuilds its twin, and the call sites of torch's operators."""

    schema: Format = SCHEMA
    twins: dict[str, Any] = field(default_factory=dict)
    operators: list[Operator] = field(default_factory=list)


class Baseline(Struct, frozen=True):
    entry: Entry
    recipe: Recipe | None = None

"""Every option, defined once. Keywords, flags, ini keys and the reference table all come from these records."""

import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from . import units
from .errors import BenchError, create_unknown_name_error

Parser = Callable[[Any], Any]

PRECISIONS = ("fp32", "fp16", "bfloat16", "amp", "amp_fp16", "amp_bfloat16", "fp8_e4m3fn", "fp8_e5m2")
SCENARIOS = ("single_stream", "multi_stream", "server", "offline")
MATRIX_AXES = {"devices": "device", "precisions": "precision", "batch_sizes": "batch_size"}
REPORTS = {
    "json": "the whole run as JSON",
    "csv": "a row for each result as CSV",
    "markdown": "a summary for a pull request",
    "html": "one self-contained page with charts",
    "bencher": "JSON in version 1 of the Bencher Metric Format",
    "bencher-v0": "JSON in its version 0, for older Bencher projects",
    "github-benchmark": "JSON for github-action-benchmark's customSmallerIsBetter",
}


def _create_integer_parser(minimum: int) -> Parser:
    def parse_value(value: Any) -> int:
        try:
            number = int(value) if isinstance(value, str) else operator.index(value)
        except (TypeError, ValueError):
            number = minimum - 1
        if isinstance(value, bool) or number < minimum:
            raise ValueError(f"expected an integer of at least {minimum}")
        return number

    return parse_value


def _parse_boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError("expected true or false")
    return word in ("true", "yes", "on", "1")


def _create_choice_parser(*names: str, **aliases: str | None) -> Parser:
    def parse_value(value: Any) -> str | None:
        word = str(value).strip().lower().removeprefix("torch.")
        if word in aliases:
            return aliases[word]
        if word not in names:
            raise ValueError(create_unknown_name_error("value", value, names))
        return word

    return parse_value


def _create_type_parser(kind: Any, expected: str) -> Parser:
    def parse_value(value: Any) -> Any:
        if not isinstance(value, kind):
            raise ValueError(f"expected {expected}")
        return value

    return parse_value


_parse_mapping = _create_type_parser(Mapping, "a mapping")


def _create_mapping_parser(parse: Parser) -> Parser:
    return lambda value: {str(key): parse(item) for key, item in _parse_mapping(value).items()}


def _parse_device(value: Any) -> str:
    name = str(value).strip().lower()
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise ValueError('expected "cpu", "cuda", "cuda:N" or "mps"')
    return name


def _parse_generate(value: Any) -> Mapping[str, Any] | None:
    if isinstance(value, bool):
        return {} if value else None
    return value if isinstance(value, Mapping) else {"max_new_tokens": _create_integer_parser(1)(value)}


def _parse_instances(value: Any) -> int:
    number: int = _create_integer_parser(-1)(value)
    if number == 0:
        raise ValueError("expected at least 1, or -1 for as many as fit")
    return number


def _parse_factor(value: Any) -> float:
    try:
        factor = float(str(value).strip().removesuffix("x"))
    except ValueError:
        factor = 0.0
    if not 0 < factor < float("inf"):
        raise ValueError("expected a factor above 0, such as 1.5")
    return factor


def _parse_optimization_level(value: Any) -> str | None:
    name = str(getattr(value, "name", value)).lower().removeprefix("ort_").removeprefix("enable_")
    return str(_create_choice_parser("disable", "basic", "extended", "layout", "all", disable_all="disable")(name))


def _define_option(
    group: str, parse: Parser, help: str, default: Any = None, *, flag: bool = False, declares: bool = False
) -> Any:
    """`flag`: also a flag and an ini key. `declares`: part of what is measured, so another value is `new`."""
    metadata = {"group": group, "parse": parse, "help": help, "flag": flag, "declares": declares, "shown": default}
    return field(default=None if default is None else parse(default), metadata=metadata)


@dataclass(frozen=True, repr=False, eq=False)
class Options:
    name: str | None = _define_option(
        "Identity", _create_type_parser(str, "a string"), "tells several calls in one test apart"
    )
    baseline: bool = _define_option("Identity", _parse_boolean, "false checks budgets only and stores nothing", True)
    twin: bool = _define_option(
        "Identity", _parse_boolean, "false stores no architecture; the comparison is coarser", True, flag=True
    )

    shape: Any = _define_option(
        "Inputs",
        _create_type_parser(tuple | list | Mapping, 'a shape such as ("B", 3, 224, 224)'),
        "shapes of the inputs to generate",
    )
    dims: Mapping[str, int] | None = _define_option(
        "Inputs", _create_mapping_parser(_create_integer_parser(0)), "sizes of named dimensions"
    )
    batch_size: int | None = _define_option(
        "Inputs",
        _create_integer_parser(1),
        "size of the batch dimension; repeats a single given example",
        declares=True,
    )
    input_schema: str | os.PathLike[str] | None = _define_option(
        "Inputs", _create_type_parser(str | os.PathLike, "a path"), "YAML file that describes the inputs"
    )
    input_cycle: Iterable[Any] | None = _define_option(
        "Inputs", _create_type_parser(Iterable, "a list or a DataLoader"), "inputs to call the model with in turn"
    )
    setup: Callable[[], Any] | None = _define_option(
        "Inputs",
        _create_type_parser(Callable, "a function"),
        "runs before every call, untimed; what it returns is that call's inputs",
    )
    kwargs: Mapping[str, Any] | None = _define_option("Inputs", _parse_mapping, "keyword arguments added to every call")
    distribution: str = _define_option(
        "Inputs",
        _create_choice_parser("normal", "uniform"),
        "`normal` or `uniform`, for generated floats",
        "normal",
        flag=True,
    )
    seed: int = _define_option(
        "Inputs", _create_integer_parser(0), "seed of generated inputs and weights", 0, flag=True
    )

    device: str | None = _define_option(
        "Both runtimes", _parse_device, "`cpu`, `cuda`, `cuda:N` or `mps`; by default, where the model is", flag=True
    )
    threads: int | None = _define_option(
        "Both runtimes",
        _create_integer_parser(1),
        "CPU threads; by default, the runtime's own choice",
        flag=True,
        declares=True,
    )
    model_kwargs: Mapping[str, Any] | None = _define_option(
        "Both runtimes", _parse_mapping, "keyword arguments of the source's loader", declares=True
    )

    precision: str | None = _define_option(
        "torch",
        _create_choice_parser(*PRECISIONS, float32="fp32", float16="fp16", bf16="bfloat16"),
        ", ".join(f"`{name}`" for name in PRECISIONS),
        declares=True,
    )
    matmul_precision: str | None = _define_option(
        "torch", _create_choice_parser("highest", "high", "medium"), "`highest`, `high` or `medium`", declares=True
    )
    compile: str | None = _define_option(
        "torch",
        _create_choice_parser(
            "torch_compile", "aot_compile", "torchscript", true="torch_compile", false=None, none=None
        ),
        "`torch_compile` (or true), `aot_compile`, or `torchscript` where torch has it",
        declares=True,
    )
    compile_kwargs: Mapping[str, Any] | None = _define_option(
        "torch", _parse_mapping, "keyword arguments of the compiler", declares=True
    )
    cuda_graphs: bool = _define_option(
        "Both runtimes", _parse_boolean, "captures the call in a CUDA graph and times its replay", False, declares=True
    )
    cuda_graph_kwargs: Mapping[str, Any] | None = _define_option(
        "torch", _parse_mapping, "keyword arguments of `torch.cuda.graph`", declares=True
    )
    generate: Mapping[str, Any] | None = _define_option(
        "torch", _parse_generate, "times `model.generate`: true, a token count, or its keyword arguments", declares=True
    )
    transfer: Callable[[Any, Any], Any] | None = _define_option(
        "torch",
        _create_type_parser(Callable, "a function"),
        "`transfer(value, device)` moves inputs and outputs of unusual types",
    )

    profiler_kwargs: Mapping[str, Any] | None = _define_option(
        "torch", _parse_mapping, "keyword arguments of `torch.profiler.profile`, for profiles"
    )

    providers: Any = _define_option(
        "ONNX",
        _create_type_parser(str | list | tuple, "a name or a list of names"),
        "execution providers, by full or short name; by default `device` decides",
        declares=True,
    )
    provider_options: Any = _define_option(
        "ONNX",
        _create_type_parser(Mapping | list | tuple, "a mapping or a list of them"),
        "options of the first provider, or of each by name or position",
        declares=True,
    )
    graph_optimization_level: str | None = _define_option(
        "ONNX", _parse_optimization_level, "`disable`, `basic`, `extended`, `layout` or `all`", declares=True
    )
    inter_op_threads: int | None = _define_option(
        "ONNX", _create_integer_parser(1), "threads that run independent nodes in parallel", declares=True
    )
    log_severity_level: int | None = _define_option(
        "ONNX", lambda value: int(_create_choice_parser(*"01234")(value)), "0 (verbose) to 4 (fatal)"
    )

    warmup: int | None = _define_option(
        "Loop", _create_integer_parser(0), "warm-up calls; by default, until the time is stable", flag=True
    )
    iterations: int | None = _define_option(
        "Loop",
        _create_integer_parser(1),
        "timed calls to report; by default, 0.1 s of them, or 1 s without a baseline",
        flag=True,
    )
    min_time: float | None = _define_option(
        "Loop", units.parse_duration, "least time spent on the calls that are reported", flag=True
    )
    max_time: float | None = _define_option(
        "Loop",
        units.parse_duration,
        "limit on warming up and timing; by default 12 s to 30 s for each comparison, and for a save",
        flag=True,
    )
    measure_memory: bool = _define_option("Loop", _parse_boolean, "false skips the memory passes", True, flag=True)
    timing_basis: str = _define_option(
        "Loop",
        _create_choice_parser("inference", "total"),
        "`inference`, or `total` to include transfers to and from the device",
        "inference",
        flag=True,
        declares=True,
    )

    latency_tolerance: float = _define_option(
        "Gate", units.parse_fraction, "slowdown that still passes", "5%", flag=True
    )
    memory_tolerance: float = _define_option(
        "Gate", units.parse_fraction, "rise in peak, weights or retained memory that still passes", "2%", flag=True
    )
    output_tolerance: float | None = _define_option(
        "Gate", units.parse_fraction, "relative error of the output that still passes", flag=True
    )
    fresh_process: bool = _define_option(
        "Gate",
        _parse_boolean,
        "false never repeats a test in a child process: to confirm a regression, or to time changed code",
        True,
        flag=True,
    )

    max_latency: float | None = _define_option("Budgets", units.parse_latency, "limit on the median latency", flag=True)
    max_p99: float | None = _define_option(
        "Budgets", units.parse_latency, "limit on the 99th percentile of latency", flag=True
    )
    max_memory: float | None = _define_option(
        "Budgets", units.parse_bytes, "limit on the peak memory of a call, weights not included", flag=True
    )
    max_total_memory: float | None = _define_option(
        "Budgets", units.parse_bytes, "limit on the retained memory plus the peak of a call", flag=True
    )
    max_time_to_first_token: float | None = _define_option(
        "Budgets", units.parse_latency, "limit on the time to the first token, for `generate`"
    )
    max_time_per_token: float | None = _define_option(
        "Budgets", units.parse_latency, "limit on the time of each later token, for `generate`"
    )
    min_speedup: float | None = _define_option(
        "Budgets", _parse_factor, "least speed-up over the first model, in `compare_models`"
    )
    min_throughput: float | None = _define_option("Budgets", units.parse_rate, "least samples per second", flag=True)

    metrics: Mapping[str, float] | None = _define_option(
        "Extra figures",
        _create_mapping_parser(units.parse_rate),
        'amounts per sample, reported per second: `{"fps": 1}`',
    )

    scenario: str | None = _define_option(
        "Load",
        _create_choice_parser(*SCENARIOS, singlestream="single_stream", multistream="multi_stream"),
        f"MLPerf LoadGen's {', '.join(f'`{name}`' for name in SCENARIOS)}",
        declares=True,
    )
    target_qps: float | None = _define_option(
        "Load", units.parse_rate, "queries per second that arrive in the `server` scenario", declares=True
    )
    hang_timeout: float = _define_option(
        "Load",
        units.parse_duration,
        "how long to wait for any answer from a child process",
        "300s",
        flag=True,
    )
    instances: int | None = _define_option(
        "Load", _parse_instances, "processes that run the model at once; -1 for as many as fit", declares=True
    )
    cores_per_instance: int | None = _define_option(
        "Load", _create_integer_parser(1), "physical cores of each instance; by default `threads`, or 1", declares=True
    )

    def get_non_defaults(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        values = {name: getattr(self, name) for name in OPTIONS}
        return {name: value for name, value in values.items() if value is not None and value != OPTIONS[name].default}


OPTIONS = {option.name: option for option in fields(Options)}


def parse_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """Validate one layer of options. `None` selects the default."""
    parsed = {}
    for name, value in values.items():
        if name in MATRIX_AXES or name == "runtime_options":
            raise BenchError(f"{name} makes several tests, so it belongs in @pytest.mark.benchmark_model({name}=...)")
        if name not in OPTIONS:
            raise create_unknown_name_error("option", name, [*OPTIONS, *MATRIX_AXES, "runtime_options"])
        try:
            parsed[name] = OPTIONS[name].default if value is None else OPTIONS[name].metadata["parse"](value)
        except ValueError as error:
            raise BenchError(f"{name}={value!r}: {error}") from None
    return parsed


def resolve_options(*layers: Mapping[str, Any]) -> Options:
    """Merge parsed layers, which are in descending precedence."""
    options = Options(**{name: value for layer in reversed(layers) for name, value in layer.items()})
    if options.min_time and options.max_time is not None and options.min_time > options.max_time:
        raise BenchError(f"min_time ({options.min_time:g} s) is above max_time ({options.max_time:g} s)")
    if (options.scenario == "server") != bool(options.target_qps):
        raise BenchError('scenario="server" and a target_qps above 0 go together: give both or neither')
    if options.cores_per_instance and not options.instances:
        raise BenchError("cores_per_instance needs instances: a number, or -1 for as many as fit")
    for name in ("max_time_to_first_token", "max_time_per_token"):
        if options.generate is None and (limit := getattr(options, name)) is not None:
            raise BenchError(f"{name}={units.format_seconds(limit)} needs generate")
    if options.setup and (options.scenario or options.cuda_graphs):
        name = "scenario" if options.scenario else "cuda_graphs"
        raise BenchError(f"setup cannot run between the calls of {name}={getattr(options, name)!r}")
    if options.scenario and options.instances:
        raise BenchError("give scenario or instances, not both")
    return options


def reject_option_group(options: Options, group: str, reason: str) -> None:
    """Raise if an option of `group` is set: it would be ignored, and yet label the result."""
    for name, value in options.get_non_defaults().items():
        if OPTIONS[name].metadata["group"] == group and (name, value) != ("precision", "fp32"):
            raise BenchError(f"{name}={value!r} does not apply: {reason}")

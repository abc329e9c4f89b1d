"""Creates sessions on the requested providers. Every use of onnxruntime's private attributes is here."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import onnxruntime as ort
from onnxruntime.capi._pybind_state import InferenceSession as _NativeSession

from ...errors import BenchError, DeviceUnavailable, create_unknown_name_error
from ...options import Options
from ...system import gpu, heap

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
ON_GPU = (CUDA, "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")
COREML = "CoreMLExecutionProvider"
SPIN_SECONDS = 1.5e-3
"""Long enough to bridge the gap between two calls. The default would run into the next target's block."""
WITHOUT_ARENA = {"enable_cpu_mem_arena": False, "enable_mem_pattern": False}

_TENSORRT_BOOLEAN_OPTION = re.compile(r"trt_(.*_enable|force_.*|dump_.*|int8_use_.*|detailed_.*|.*_hw_compatible)")

Providers = list[tuple[str, dict[str, str]]]

LEVELS = {
    "disable": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "layout": ort.GraphOptimizationLevel.ORT_ENABLE_LAYOUT,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


def has_cuda() -> bool:
    return CUDA in ort.get_available_providers()


def get_short_name(provider: str) -> str:
    return provider.removesuffix("ExecutionProvider")


def _get_full_name(name: object) -> str:
    known = {get_short_name(provider).lower(): provider for provider in (*ort.get_all_providers(), *ON_GPU)}
    word = str(name).strip().lower().removesuffix("executionprovider")
    if word not in known:
        raise create_unknown_name_error("provider", word, known)
    return str(known[word])


def choose_providers(options: Options) -> Providers:
    device = options.device or "cpu"
    listed = options.providers or {"cpu": CPU, "cuda": CUDA, "mps": "CoreML"}[device.partition(":")[0]]
    pairs: list[Any] = [
        (item, {}) if isinstance(item, str) else item
        for item in (listed.split(",") if isinstance(listed, str) else listed)
    ]
    try:
        chosen = {_get_full_name(name): dict(settings) for name, settings in pairs}
        extra = options.provider_options or {}
        if not isinstance(extra, Mapping):
            extra = dict(zip(chosen, extra, strict=True))
        elif not all(isinstance(value, Mapping) for value in extra.values()):
            extra = {next(iter(chosen)): extra}
        for name, settings in extra.items():
            chosen[_get_full_name(name)].update(settings)
    except (TypeError, ValueError, KeyError):
        raise BenchError(f"provider_options={options.provider_options!r} does not match providers={listed!r}") from None
    first = next(iter(chosen))
    if options.device and (first in ON_GPU) != device.startswith("cuda"):
        raise BenchError(f"device={device!r} contradicts providers, which begins with {first}")
    for name, settings in chosen.items():
        if name in ON_GPU and ":" in device:
            settings["device_id"] = device.partition(":")[2]
    if options.cuda_graphs:
        if first not in ON_GPU:
            raise BenchError(f"cuda_graphs needs a CUDA device, but the provider is {first}")
        chosen[first]["trt_cuda_graph_enable" if first == ON_GPU[1] else "enable_cuda_graph"] = "1"
    return [(name, {key: str(value) for key, value in settings.items()}) for name, settings in chosen.items()]


def create_session_options(threads: int | None, inter_op_threads: int | None, level: Any, log_level: int | None) -> Any:
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = threads or 0
    settings.inter_op_num_threads = inter_op_threads or 0
    if inter_op_threads and inter_op_threads > 1:
        settings.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    settings.graph_optimization_level = level
    settings.log_severity_level = 2 if log_level is None else log_level
    for pool in ("intra_op", "inter_op"):
        settings.add_session_config_entry(f"session.{pool}.spin_duration_us", str(round(SPIN_SECONDS * 1e6)))
    return settings


def normalize_options(options: Mapping[str, str]) -> dict[str, str]:
    """TensorRT reports booleans as digits and unset paths as empty strings, but accepts neither."""
    return {
        key: {"0": "False", "1": "True"}.get(value, value) if _TENSORRT_BOOLEAN_OPTION.fullmatch(key) else value
        for key, value in options.items()
        if value != "" or not key.startswith(("trt_", "nv_"))
    }


def has_cuda_graph(session: Any) -> bool:
    options = [item for _, options in get_providers(session) for item in options.items()]
    return any("cuda_graph" in key and value.lower() in ("1", "true") for key, value in options)


def create_session(model: str | bytes, settings: Any, providers: Providers) -> Any:
    """Raise if the first provider does not load: onnxruntime would silently fall back to the CPU."""
    first = providers[0][0]
    label = f"cuda:{providers[0][1].get('device_id', 0)}" if first in ON_GPU else get_short_name(first).lower()
    present = first in ON_GPU and int(label.partition(":")[2]) < len(gpu.get_visible_gpus())
    if first in ON_GPU and not present:
        raise DeviceUnavailable(label, "no such NVIDIA GPU is visible")
    available = ort.get_available_providers()
    if first not in available:
        raise DeviceUnavailable(label, f"this onnxruntime has no {first}, only {', '.join(available)}", present=present)
    if first in ON_GPU and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()
    heap.trim_heap()  # The pages of earlier sessions' weights would otherwise stay resident beside the new ones.
    try:
        session = ort.InferenceSession(
            model,
            settings,
            [(name, normalize_options(options)) for name, options in providers if name in available],
            enable_fallback=0,
        )
    except Exception as error:  # onnxruntime's errors share no base class.
        raise BenchError(
            f"onnxruntime cannot load {model if isinstance(model, str) else 'the model'}: {error}"
        ) from None
    session.disable_fallback()
    if first not in session.get_providers():
        raise BenchError(
            f"{first} was asked for, but it did not load and the session would run on {session.get_providers()[0]}"
        )
    return session


def get_providers(session: Any) -> Providers:
    settings = session.get_provider_options()
    return [(name, dict(settings.get(name, {}))) for name in session.get_providers()]


def get_device(session: Any) -> str:
    name, settings = get_providers(session)[0]
    if name in ON_GPU:
        return f"cuda:{settings.get('device_id', 0)}"
    return {CPU: "cpu", "AzureExecutionProvider": "cpu", COREML: "mps"}.get(name, get_short_name(name).lower())


def get_origin(session: Any) -> str | bytes:
    """Return the path or the bytes that the session was created from."""
    model: str | bytes = session._model_path or session._model_bytes
    return model


def clone_session(session: Any, **changes: object) -> Any:
    """Return a copy with `changes`. Options cannot be copied, so the session's own are changed and restored."""
    settings = session._sess_options or ort.SessionOptions()
    changes |= {"optimized_model_filepath": "", "log_severity_level": 4}
    before = {name: getattr(settings, name) for name in changes}
    providers = [
        (name, {key: value for key, value in options.items() if "cuda_graph" not in key})
        for name, options in get_providers(session)
    ]
    try:
        for name, value in changes.items():
            setattr(settings, name, value)
        return create_session(get_origin(session), settings, providers)
    finally:
        for name, value in before.items():
            setattr(settings, name, value)


def get_engine(session: Any) -> Any:
    """Return the native object that executes the session's runs."""
    return vars(session)["_sess"]


def get_bound_feed(binding: Any) -> dict[str, Any] | None:
    """Return host copies of the binding's inputs, or `None` if an input is bound to a raw pointer."""
    arrays = binding._numpy_obj_references
    feed = {
        name: arrays.get(name) if value is None or name in arrays else value.numpy()
        for name, value in getattr(binding, "_bound_inputs", arrays).items()
    }
    return feed if feed and all(array is not None for array in feed.values()) else None


def set_bound_array(binding: Any, name: str, array: Any) -> None:
    """Make `get_bound_feed` return `array` for the input `name`."""
    binding._numpy_obj_references[name] = array


@dataclass(frozen=True)
class NativeRun:
    """One call of a run method of a session's native object."""

    session: Any
    method: Any
    method_name: str
    arguments: tuple[Any, ...]
    binding: Any
    """The `IOBinding` of a bound run, otherwise `None`."""

    def run_on(self, session: Any) -> Any:
        return self.method(get_engine(session), *self.arguments)


@contextmanager
def intercept_runs(handle_run: Callable[[NativeRun], Any]) -> Iterator[None]:
    """Route every session's runs through `handle_run`: in any thread, and through methods bound earlier.

    The native class is patched, not the session, because a binding checks the identity of its session's `_sess`.
    """
    wrappers: WeakValueDictionary[int, Any] = WeakValueDictionary()  # A call may create a session of its own.

    def track_wrapper(attribute: str) -> property:
        def get_native(wrapper: Any) -> Any:
            wrappers[id(native := vars(wrapper)[attribute])] = wrapper
            return native

        return property(get_native, lambda wrapper, value: vars(wrapper).__setitem__(attribute, value))

    def wrap_method(name: str) -> Callable[..., Any]:
        method = getattr(_NativeSession, name)

        def run_intercepted(engine: Any, *arguments: Any) -> Any:
            if id(engine) not in wrappers:
                return method(engine, *arguments)
            if name == "run":  # The caller may refill its dict for the next run.
                arguments = (arguments[0], dict(arguments[1]), *arguments[2:])
            binding = wrappers.get(id(arguments[0])) if name == "run_with_iobinding" else None
            return handle_run(NativeRun(wrappers[id(engine)], method, name, arguments, binding))

        return run_intercepted

    with ExitStack() as exit_stack:
        for owner, attribute in ((ort.InferenceSession, "_sess"), (ort.IOBinding, "_iobinding")):
            setattr(owner, attribute, track_wrapper(attribute))
            exit_stack.callback(delattr, owner, attribute)
        for name in ("run", "run_with_ort_values", "run_with_iobinding"):
            exit_stack.callback(setattr, _NativeSession, name, vars(_NativeSession)[name])
            setattr(_NativeSession, name, wrap_method(name))
        yield

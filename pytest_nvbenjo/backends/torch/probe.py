"""Traces the operators that a call dispatches: what they are, where they run and which line asked for them."""

import hashlib
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch._subclasses.fake_tensor import is_fake
from torch.multiprocessing.reductions import StorageWeakRef

from ...baselines.entry import Operator
from ...measure.targets import Step
from ...options import Options
from ...results import Event
from ...system import heap
from ..base import RuntimeTrace, merge_operators
from ..python.locations import format_source, is_own_file, iter_frames
from ..sources import PACKAGE
from . import cuda, devices, operators, settings
from .dispatch import intercept_operators
from .profiler import profile_calls
from .recorder import Recorder, is_plain, list_tensors

_TORCH_DIRECTORY = os.path.dirname(torch.__file__) + os.sep
_LAUNCH_SECONDS = 200e-6
"""Enough for one launch of a graph or a Triton kernel."""


def _get_storages(tensors: list[torch.Tensor]) -> dict[StorageWeakRef, int]:
    storages = (tensor.untyped_storage() for tensor in tensors if is_plain(tensor))
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}


def list_buffers(tensor: Any) -> list[tuple[Hashable, int]]:
    """Return the address and bytes of a tensor's storage, and of its gradient's."""
    if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or is_fake(tensor):
        return []
    if hasattr(tensor, "__tensor_flatten__"):
        return [each for name in tensor.__tensor_flatten__()[0] for each in list_buffers(getattr(tensor, name))]
    if tensor.layout != torch.strided:
        names = (
            ("_values", "_indices") if tensor.is_sparse else ("values", "col_indices") if tensor.is_sparse_csr else ()
        )
        return [each for name in names for each in list_buffers(getattr(tensor.detach(), name)())]
    storage = tensor.untyped_storage()
    return [(storage.data_ptr(), storage.nbytes()), *list_buffers(tensor.grad if tensor.is_leaf else None)]


@contextmanager
def track_live_tensors() -> Iterator[Callable[[], int]]:
    sizes: dict[StorageWeakRef, int] = {}

    def handle_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        result = operator(*args, **kwargs)
        inputs = _get_storages(list_tensors(args))
        sizes.update({key: size for key, size in _get_storages(list_tensors(result)).items() if key not in inputs})
        return result

    def count_bytes() -> int:
        for storage in [storage for storage in sizes if storage.expired()]:
            del sizes[storage]
        return sum(sizes.values())

    with intercept_operators(handle_operator):
        yield count_bytes


class TorchProbe:
    def __init__(self, schema: int) -> None:
        self._is_normalized = schema > 1
        self._recorder = Recorder()
        self._call_count = 0
        self._operators: list[Operator] = []
        self._devices: set[str] = set()
        self._fingerprint = hashlib.sha256()
        self._module_names: dict[int, str] = {}
        self._roots: list[torch.nn.Module] = []
        self._parameters: dict[int, torch.Tensor] = {}
        self._uses_autograd = False
        self._uses_cache: bool | None = None
        self._settings: dict[str, settings.Value] = {}
        self._streams: dict[object, int] = {}
        self._events: dict[object, int] = {}
        self._is_timing = False

    @contextmanager
    def trace_call(self) -> Iterator[None]:
        self._call_count += 1
        self._recorder.start_example()
        with ExitStack() as exit_stack:
            if torch.cuda.is_initialized() and self._is_normalized:
                self._get_stream_index()
                exit_stack.enter_context(cuda.intercept_synchronization(self._record_synchronization))
                exit_stack.enter_context(cuda.intercept_triton_launches(self._handle_launch))
                exit_stack.enter_context(
                    cuda.intercept_graph_replays(lambda _, replay: self._handle_launch("cuda.graph", [], [], replay))
                )
            exit_stack.enter_context(intercept_operators(self._handle_operator, should_normalize=self._is_normalized))
            yield
        self._recorder.finish_example()

    def register_module(self, module: torch.nn.Module) -> None:
        """Count a module's weights and name its parts."""
        if id(module) not in self._module_names:
            self._roots.append(module)
            for name, part in module.named_modules():
                self._module_names.setdefault(id(part), name.removeprefix("_orig_mod").lstrip("."))

    def _get_stream_index(self, stream: Any = None) -> int:
        if not self._streams and not (torch.cuda.is_initialized() and self._is_normalized):
            return 0
        return self._streams.setdefault(stream or torch.cuda.current_stream(), len(self._streams))

    def _record_synchronization(self, name: str, event: Any, stream: Any) -> None:
        if not self._is_timing:
            index = self._events.setdefault(event, len(self._events)) if event else 0
            step = self._recorder.describe_synchronization(name, index, self._get_stream_index(stream))
            self._recorder.add_step(step, 0.0)
            self._operators.append(Operator(name, "", *self._find_call_site(), 1, 0, 0, 0.0))

    @contextmanager
    def _hide_synchronization(self) -> Iterator[None]:
        was_timing, self._is_timing = self._is_timing, True
        try:
            yield
        finally:
            self._is_timing = was_timing

    def _handle_launch(self, name: str, configuration: list[Any], arguments: list[Any], launch: Step) -> object:
        if self._is_timing:  # It is part of a custom operator, which is being timed as a whole.
            return launch()
        step = self._recorder.describe_unreplayable(name, configuration, list_tensors(arguments))
        with self._hide_synchronization():
            seconds, result = cuda.measure_device_seconds(launch, _LAUNCH_SECONDS)
        self._recorder.add_step(step, seconds)
        self._devices.add(f"cuda:{torch.cuda.current_device()}")
        self._fingerprint.update(repr((name, configuration)).encode())
        self._operators.append(Operator(name, "", *self._find_call_site(), 1, 0, 0, seconds))
        return result

    def _handle_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        inputs = list_tensors([*args, *kwargs.values()])
        if not self._settings and inputs:  # Read in here, where the callable's own `with` blocks apply.
            self._settings = settings.read_settings(has_cuda=True)
        is_overload = isinstance(operator, torch._ops.OpOverload)
        info = operators.get_operator_info(operator) if is_overload else None
        name = str(operator.overloadpacket) if is_overload else f"higher_order.{operator.name()}"
        if info is None:
            step = self._recorder.describe_unreplayable(name, [], inputs)
        else:
            flags = {}
            if info.is_compute_bound and self._is_normalized:
                current = settings.read_settings(any(tensor.is_cuda for tensor in inputs), is_per_operator=True)
                flags = {key: value for key, value in current.items() if value != self._settings.get(key)}
            step = self._recorder.describe_call(operator, args, kwargs, flags, self._get_stream_index())
        with self._hide_synchronization():
            start = time.perf_counter()
            result = operator(*args, **kwargs)
            outputs = list_tensors(result)
            used_devices = {devices.get_name(tensor.device) for tensor in inputs + outputs} - {"meta"}
            if synchronize := devices.create_synchronizer(used_devices):
                synchronize()
            seconds = time.perf_counter() - start

        input_storages = _get_storages(inputs)
        has_dynamic_shape = bool(info and info.has_dynamic_shape) and operators.has_dynamic_shape(
            operator, dict(zip(info.argument_names if info else (), args, strict=False)) | kwargs
        )
        self._recorder.add_step(step, seconds, outputs, list(input_storages), has_dynamic_shape)
        self._devices |= used_devices
        self._parameters |= {id(tensor): tensor for tensor in inputs if isinstance(tensor, torch.nn.Parameter)}
        self._uses_autograd |= torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        dtype = next((str(tensor.dtype).removeprefix("torch.") for tensor in outputs + inputs), "")
        dense = [tensor for tensor in inputs if is_plain(tensor)]
        self._fingerprint.update(repr((name, dtype, [tuple(tensor.shape) for tensor in dense])).encode())
        bytes_read = 0 if is_overload and operator.is_view else sum(tensor.nbytes for tensor in dense)
        bytes_made = sum(size for key, size in _get_storages(outputs).items() if key not in input_storages)
        self._operators.append(Operator(name, dtype, *self._find_call_site(), 1, bytes_read, bytes_made, seconds))
        return result

    def _find_call_site(self) -> tuple[str, str, str]:
        """Return the innermost module, the innermost function outside torch, and the user's own innermost line.

        torch's ModuleTracker would add global hooks, which change how modules are called and add autograd nodes.
        """
        modules, frames = [], []
        for frame in iter_frames(sys._getframe(1)):
            if (code := frame.f_code).co_name == "trace_runtimes":
                break
            if code.co_name == "_call_impl" and isinstance(owner := frame.f_locals.get("self"), torch.nn.Module):
                modules.append(owner)
                keywords = frame.f_locals.get("kwargs", {})
            elif not code.co_filename.startswith((_TORCH_DIRECTORY, PACKAGE, "<")):
                frames.append(frame)
        if modules and isinstance(keywords.get("use_cache"), bool):
            self._uses_cache = keywords["use_cache"]
        site = next((each for each in frames if is_own_file(each.f_code.co_filename)), frames[0] if frames else None)
        function = frames[0].f_code.co_name if frames else ""
        source = format_source(site.f_code.co_filename, site.f_lineno) if site else ""
        for module in reversed(modules):
            self.register_module(module)
        return self._module_names[id(modules[0])] if modules else "", function, source

    @property
    def _accelerators(self) -> list[str]:
        return sorted(self._devices - {"cpu"})

    @property
    def _cuda_devices(self) -> list[str]:
        return [device for device in self._accelerators if device.startswith("cuda")]

    def _count_weights(self) -> tuple[int | None, int | None]:
        """Return the bytes of parameters and buffers, and the number of parameters."""
        parameters = self._parameters | {id(each): each for root in self._roots for each in root.parameters()}
        buffers = [buffer for root in self._roots for buffer in root.buffers()]
        # A lazy layer that was never called has no weights yet.
        parameters = {key: each for key, each in parameters.items() if not torch.nn.parameter.is_lazy(each)}
        tensors = [*parameters.values(), *(each for each in buffers if not torch.nn.parameter.is_lazy(each))]
        # Quantised layers keep their weights packed, and show them in the state alone.
        states = (value for root in self._roots for value in root.state_dict(keep_vars=True).values())
        packed = [tensor for tensor in list_tensors(list(states)) if tensor.is_quantized]
        if not (tensors or packed or self._roots):
            return None, None
        size = sum({(each.data_ptr(), each.nbytes): each.nbytes for each in tensors if is_plain(each)}.values())
        size += sum(dict(buffer for each in tensors if not is_plain(each) for buffer in list_buffers(each)).values())
        size += sum(tensor.numel() * tensor.element_size() for tensor in packed)
        return size, sum(tensor.numel() for tensor in [*parameters.values(), *packed])

    def build_trace(self) -> RuntimeTrace | None:
        if not (self._operators or self._roots):
            return None
        current = settings.read_settings(bool(self._cuda_devices), schema=2 if self._is_normalized else 1)
        switches = {name: self._settings.get(name, value) for name, value in current.items()}
        facts = {f"torch {name}": str(value) for name, value in switches.items()}
        facts["autograd"] = "on" if self._uses_autograd else "off"
        facts["instruction set"] = torch.backends.cpu.get_cpu_capability()
        facts |= {"autograd anomaly detection": "on"} if torch.is_anomaly_enabled() else {}
        facts |= {} if self._uses_cache is None else {"use_cache": str(self._uses_cache)}
        del switches[settings.THREADS]  # It belongs to the machine, and a recipe is the same on all.
        has_recipe = bool(self._recorder.step_seconds) and len(self._accelerators) <= 1
        weights, parameters = self._count_weights()
        return RuntimeTrace(
            devices=self._devices,
            operators=merge_operators(self._operators, self._call_count),
            fingerprint=self._fingerprint.hexdigest(),
            recipe=msgspec.to_builtins(self._recorder.build_recipe(switches)) if has_recipe else None,
            step_seconds=self._recorder.step_seconds,
            step_sites=self._operators,
            weights=weights,
            parameters=parameters,
            settings=facts,
            versions={"torch": str(torch.__version__)} | (devices.get_cuda_versions() if self._cuda_devices else {}),
        )

    def profile_calls(self, calls: Sequence[Step], stem: Path, options: Options) -> list[Event]:
        device, trace_path = next(iter(self._accelerators), "cpu"), Path(f"{stem}.torch-trace.json")
        return profile_calls(calls, self._module_names, device, trace_path, options.profiler_kwargs or {})

    @contextmanager
    def limit_to_one_thread(self) -> Iterator[Callable[[], AbstractContextManager[object]]]:
        yield partial(settings.apply_settings, {settings.THREADS: 1})

    @contextmanager
    def expose_allocations(self) -> Iterator[bool]:
        """Some builds of torch bring their own allocator, which malloc's counters do not see."""
        before, tensor = heap.get_used_bytes(), torch.empty(1 << 22, dtype=torch.uint8, device="cpu")
        after = heap.get_used_bytes()
        del tensor
        yield before is None or after is None or after - before > 1 << 21

    def release_copies(self) -> None:
        """The probe copies nothing."""

    def measure_device_peak(self, step: Step) -> int | None:
        return cuda.measure_peak(step, self._cuda_devices) if self._cuda_devices else None

    def get_device_bytes(self) -> int:
        return sum(map(cuda.get_allocated_bytes, self._cuda_devices))

    def measure_phases(self, step: Step) -> tuple[float, float | None] | None:
        return cuda.measure_phases(step, self._cuda_devices[0]) if self._cuda_devices else None

"""CUDA work that no dispatch mode sees: synchronisation, graph replays and Triton launches. Also a call's phases."""

import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ...measure.targets import LocalTarget, Step

SYNCHRONIZATIONS: dict[str, Callable[[Any], object]] = {
    "cuda.synchronize": lambda event: torch.cuda.synchronize(),
    "cuda.stream_synchronize": lambda event: torch.cuda.current_stream().synchronize(),
    "cuda.event_record": lambda event: event.record(),
    "cuda.event_wait": lambda event: event.wait(),
    "cuda.event_synchronize": lambda event: event.synchronize(),
}
"""How a twin replays each kind, on its current stream."""

_MAX_CLOCK_HZ = 2.5e9


@contextmanager
def _wrap_method(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` gets the original as its first argument."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextmanager
def intercept_synchronization(record: Callable[[str, Any, Any], None]) -> Iterator[None]:
    """Call `record(name, event, stream)` for each wait and each recorded event. `None` is the current stream."""

    def create_wrapper(name: str) -> Callable[..., Any]:
        def run_recorded(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            values = [*args, *kwargs.values()]
            event = next((value for value in values if isinstance(value, torch.cuda.Event)), None)
            record(name, event, next((value for value in values if isinstance(value, torch.cuda.Stream)), None))
            return original(*args, **kwargs)

        return run_recorded

    with ExitStack() as exit_stack:
        for owner, attribute, name in (
            (torch._C, "_cuda_synchronize", "cuda.synchronize"),
            (torch.cuda.Stream, "synchronize", "cuda.stream_synchronize"),
            (torch.cuda.Event, "record", "cuda.event_record"),
            (torch.cuda.Event, "wait", "cuda.event_wait"),
            (torch.cuda.Event, "synchronize", "cuda.event_synchronize"),
        ):
            exit_stack.enter_context(_wrap_method(owner, attribute, create_wrapper(name)))
        yield


@contextmanager
def intercept_graph_replays(handle_replay: Callable[[Any, Step], object]) -> Iterator[None]:
    def replay_graph(original: Callable[..., Any], graph: Any) -> object:
        return handle_replay(graph, lambda: original(graph))

    with _wrap_method(torch.cuda.CUDAGraph, "replay", replay_graph):
        yield


@contextmanager
def intercept_triton_launches(handle_launch: Callable[[str, list[Any], list[Any], Step], object]) -> Iterator[None]:
    """Call `handle_launch(name, configuration, arguments, launch)` in place of each launch."""
    if "triton.runtime.jit" not in sys.modules:
        yield
        return

    def launch_kernel(original: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> object:
        if kwargs.get("warmup"):
            return original(kernel, *args, **kwargs)
        arguments, grid = dict(zip(kernel.arg_names, args, strict=False)) | kwargs, kwargs["grid"]
        defaults = {each.name: each.default for each in kernel.params if each.has_default}
        sizes = list(map(int, grid(defaults | arguments) if callable(grid) else grid))
        configuration = [sizes, kwargs.get("num_warps"), kwargs.get("num_stages"), kernel.cache_key[:16]]
        name = f"triton.{kernel.fn.__name__}"
        return handle_launch(name, configuration, list(arguments.values()), lambda: original(kernel, *args, **kwargs))

    with _wrap_method(sys.modules["triton.runtime.jit"].JITFunction, "run", launch_kernel):
        yield


def measure_device_seconds(step: Step, host_seconds: float) -> tuple[float, object]:
    """Return the time in which the step's kernels run, and its result.

    A spinning kernel holds the stream until all are launched, so that gaps between launches do not count.
    """
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(int(1.2 * host_seconds * _MAX_CLOCK_HZ))
    start.record()
    result = step()
    end.record()
    torch.cuda.synchronize()
    return float(start.elapsed_time(end)) / 1000, result


def measure_phases(step: Step, device: str) -> tuple[float, float]:
    with torch.cuda.device(device):
        host, _ = LocalTarget([step], torch.cuda.synchronize).measure_launch()
        return host, statistics.median(measure_device_seconds(step, host)[0] for _ in range(3))


def get_allocated_bytes(device: str, statistic: str = "current") -> int:
    """Requested bytes do not depend on the allocator's rounding and history, but only the native one counts them."""
    counter = "requested_bytes" if torch.cuda.get_allocator_backend() == "native" else "allocated_bytes"
    return int(torch.cuda.memory_stats(device)[f"{counter}.all.{statistic}"])


def measure_peak(step: Step, devices: list[str]) -> int:
    """A graph's replay allocates nothing, so the private pool of each replayed graph is added."""
    pools = set()

    def record_pool(graph: Any, replay: Step) -> object:
        pools.add(tuple(graph.pool()))
        return replay()

    before = sum(map(get_allocated_bytes, devices))
    for device in devices:
        torch.cuda.reset_peak_memory_stats(device)
    with intercept_graph_replays(record_pool):
        step()
    segments = torch.cuda.memory_snapshot() if pools and torch.cuda.get_allocator_backend() == "native" else []
    pool_bytes = sum(int(each["total_size"]) for each in segments if tuple(each["segment_pool_id"]) in pools)
    return sum(get_allocated_bytes(device, "peak") for device in devices) - before + pool_bytes

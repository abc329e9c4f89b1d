"""Reads the profile files that ONNX Runtime writes, old and current. It needs no onnxruntime."""

from bisect import bisect_right
from codecs import BOM_UTF8
from pathlib import Path

import msgspec
from msgspec import Struct

from ...errors import BenchError
from ...results import Event
from ...system.disk import read_bytes

MAX_BYTES = 2 << 30
"""ONNX Runtime stops recording at a million events, which take less than half of this."""

_KERNEL = "_kernel_time"
_GPU_PROVIDERS = ("CUDA", "Tensorrt", "NvTensorRTRTX")


class Arguments(Struct, gc=False):
    """Numbers come as strings. The memory figures are there from 1.28 on."""

    op_name: str = ""
    provider: str = ""
    activation_size: int = 0
    parameter_size: int = 0
    output_size: int = 0
    mem_bytes_requested_in_use: int | None = None
    mem_requested_in_use_delta: int = 0
    input_type_shape: msgspec.Raw = msgspec.Raw()
    output_type_shape: msgspec.Raw = msgspec.Raw()


class Node(Struct, gc=False):
    name: str
    cat: str = ""
    ts: float = 0
    dur: float = 0
    args: Arguments = msgspec.field(default_factory=Arguments)
    device_dur: float | None = None
    """The time of the node's GPU kernels, which only builds with CUDA profiling record."""

    @property
    def label(self) -> str:
        return self.name.removesuffix(_KERNEL)

    @property
    def provider(self) -> str:
        return self.args.provider.removesuffix("ExecutionProvider")


def read_runs(path: Path) -> list[list[Node]]:
    """Return the nodes of each finished run. Fence events, which old releases write, are left out."""
    try:
        records = msgspec.json.decode(read_bytes(path, MAX_BYTES).removeprefix(BOM_UTF8), type=list[Node], strict=False)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise BenchError(f"{path} is not a whole ONNX Runtime profile; was end_profiling() called? ({error})") from None
    spans = sorted((record.ts, record.ts + record.dur) for record in records if record.name == "model_run")
    starts = [start for start, _ in spans]
    runs: list[list[Node]] = [[] for _ in spans]
    node = None
    for record in records:
        if record.cat == "Kernel" and node:  # A kernel follows the node that launched it.
            node.device_dur = (node.device_dur or 0) + record.dur
        elif (
            record.name.endswith(_KERNEL)
            and (run := bisect_right(starts, record.ts) - 1) >= 0
            and record.ts <= spans[run][1]
        ):
            runs[run].append(node := record)
    return runs


def to_events(nodes: list[Node], call: int) -> list[Event]:
    """On a GPU a node's own duration is that of its launches, and the provider then says so."""
    has_device_times = any(node.device_dur is not None for node in nodes)
    events = []
    for node in nodes:
        provider, microseconds = node.provider, node.dur
        if provider in _GPU_PROVIDERS and has_device_times:
            microseconds = node.device_dur or 0
        elif provider in _GPU_PROVIDERS:
            provider += " (host time)"
        events.append(Event(call, node.args.op_name, node.label, provider, microseconds * 1e-6))
    return events


def read_events(path: Path, warm_up: int) -> list[Event]:
    runs = read_runs(path)
    if not any(runs[warm_up:]):
        hint = f", which are all warm-up: pass --warmup {len(runs) - 1}" if any(runs) else " with nodes"
        raise BenchError(f"{path} holds {len(runs) * any(runs)} runs{hint}")
    return [event for call, nodes in enumerate(runs[warm_up:]) for event in to_events(nodes, call)]

"""The ONNX twin: the same graph with random weights, which optimises to the same nodes.

Stored ratios rest on this: any change to how it runs needs a new `baselines.entry.REPLAY`.
"""

import math
import os
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import onnx
import onnxruntime as ort
from google.protobuf import json_format
from msgspec import structs
from onnx import TensorProto, helper

from ...analysis.diff_traces import OperatorKey, Structure
from ...analysis.differential import OperatorSamples
from ...errors import TwinUnavailable
from ...measure.targets import LocalTarget, Step
from ...system import heap, machine
from ...system.temporary import GuardedDirectory
from ..base import ReplayConfig, Twin
from ..twins import LARGE_WEIGHT, ValueRange, WeightBufferPool, guard_replay, hash_data
from . import graph, running, sessions, skeleton
from .events import Node, read_runs
from .recipe import CUDA_OPTIONS, OnnxRecipe, Run, Session

MAX_INLINE_BYTES = {1: 1536 << 20, 2: 32 << 20}
"""By format. More weights than this go into a file, since building holds inline ones four times over."""

_ALIGNMENT = 1 << 16  # So that the runtime can map each weight.
_FIRST_RUN_TIMEOUT = 120
_DOMAINS = {"", "ai.onnx", "com.microsoft", "com.microsoft.nchwc"}


class _RandomArrays:
    """The nth array of a shape is the same in every twin, so that data-dependent nodes do equal work in two twins."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[int, ...]] = Counter()

    def create_array(self, element_type: int, shape: Sequence[int], values: ValueRange) -> np.ndarray:
        self._counts[key := (element_type, *shape)] += 1
        dtype = helper.tensor_dtype_to_np_dtype(element_type)
        tile = values.draw_tile(dtype.kind, math.prod(shape), np.random.default_rng([self._counts[key], *key]))
        with np.errstate(over="ignore", invalid="ignore"):  # The range of a float16 mask reaches beyond the type.
            return np.resize(tile.astype(dtype), shape)

    def create_weight(self, tensor: TensorProto) -> bytes:
        if (size := graph.count_bytes(tensor)) < math.prod(tensor.dims):  # Several values are packed in a byte.
            return self.create_array(TensorProto.UINT8, [size], ValueRange(0, 255)).tobytes()
        values = ValueRange(*map(float, tensor.doc_string.split()))
        return self.create_array(tensor.data_type, tuple(tensor.dims), values).tobytes()


def _write_weights(tensors: list[TensorProto], path: Path, arrays: _RandomArrays) -> None:
    pool: WeightBufferPool[int] = WeightBufferPool()
    with path.open("wb") as file:

        def append_weight(tensor: TensorProto) -> int:
            offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            file.write(arrays.create_weight(tensor))
            return offset

        for tensor in tensors:
            if (size := graph.count_bytes(tensor)) < LARGE_WEIGHT:
                tensor.raw_data = arrays.create_weight(tensor)
                continue
            offset = pool.get_buffer((tensor.data_type, *tensor.dims), size, partial(append_weight, tensor))
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in (("location", path.name), ("offset", offset), ("length", size)):
                tensor.external_data.add(key=key, value=str(value))


def _parse_skeleton(data: dict[str, Any]) -> onnx.ModelProto:
    model: onnx.ModelProto = json_format.ParseDict(data, onnx.ModelProto())
    domains, nodes = _DOMAINS | {function.domain for function in model.functions}, graph.list_nodes(model)
    if any(node.domain not in domains or node.op_type in ("EPContext", "Snpe") for node in nodes):
        raise TwinUnavailable("the graph has custom operators")
    is_sparse = any(getattr(body, "sparse_initializer", None) for body in graph.list_bodies(model))
    is_sparse |= any(each.HasField("sparse_tensor") or each.sparse_tensors for node in nodes for each in node.attribute)
    tensors = [tensor for _, tensor in graph.list_constants(model)]
    if is_sparse or any(each.external_data or each.data_location or min(each.dims, default=0) < 0 for each in tensors):
        raise TwinUnavailable("the graph refers to data outside itself")
    return model


def _create_session(described: Session, config: ReplayConfig, arrays: _RandomArrays, changes: dict[str, Any]) -> Any:
    model = _parse_skeleton(described.model)
    options = {name: value for name, value in described.provider_options.items() if name in CUDA_OPTIONS}
    if described.provider == sessions.CUDA:
        options["device_id"] = config.device.partition(":")[2] or "0"
    level = ort.GraphOptimizationLevel(described.level)
    settings = sessions.create_session_options(described.threads, described.inter_op_threads, level, 4)
    if described.is_parallel:
        settings.execution_mode = ort.ExecutionMode.ORT_PARALLEL
    for name, value in changes.items():
        setattr(settings, name, value)
    tensors = [tensor for _, tensor in graph.list_constants(model)]
    size = sum(map(graph.count_bytes, tensors))
    is_inline = size <= MAX_INLINE_BYTES[max(1, config.schema)]
    if size > (limit := machine.get_available_memory() // (5 if is_inline else 2)):
        raise TwinUnavailable(f"twin weights need {size} bytes; the limit is {limit}")
    weights = [tensor for tensor in tensors if tensor.doc_string]
    if is_inline:
        for tensor in weights:
            tensor.raw_data = arrays.create_weight(tensor)
        return sessions.create_session(model.SerializeToString(), settings, [(described.provider, options)])
    with GuardedDirectory() as directory:
        _write_weights(weights, directory.path / "weights", arrays)
        (path := directory.path / "twin.onnx").write_bytes(model.SerializeToString())
        return sessions.create_session(str(path), settings, [(described.provider, options)])


def _create_step(run: Run, session: Any, is_captured: bool, arrays: _RandomArrays) -> Step:
    """Return the step, after running it once."""
    if (size := 8 * sum(math.prod(each.shape) for each in run.inputs.values())) > machine.get_available_memory():
        raise TwinUnavailable(f"twin inputs need {size} bytes; {machine.get_available_memory()} are free")
    feed = {name: arrays.create_array(*structs.astuple(each)) for name, each in run.inputs.items()}
    step: Any = running.create_unbound_step(session, feed, run.outputs)
    if run.is_bound:
        step = running.BoundCall(session, feed, sessions.get_device(session), fixed_outputs=is_captured)
    # A graph can loop for ever.
    run_options = ort.RunOptions()
    timer = threading.Timer(_FIRST_RUN_TIMEOUT, setattr, (run_options, "terminate", True))
    timer.start()
    try:
        step(run_options)
    finally:
        timer.cancel()
    return step  # type: ignore[no-any-return]


def _get_key(node: Node) -> OperatorKey:
    shapes = b"".join(bytes(node.args.input_type_shape).split() + bytes(node.args.output_type_shape).split())
    return OperatorKey(node.args.op_name, f"{node.args.op_name} {node.provider} {shapes.decode()}")


@dataclass
class _Profiler:
    target: LocalTarget
    run_counts: list[tuple[Any, int]]
    """Each session, and its runs in one round."""
    exit_stack: ExitStack

    def run_round(self) -> None:
        self.target.run_block(0, len(self.target.steps))

    def collect_samples(self) -> OperatorSamples:
        columns: list[list[list[Node]]] = []
        with self.exit_stack:
            for session, count in self.run_counts:
                runs = read_runs(Path(session.end_profiling()))[count:]
                columns += [runs[index::count] for index in range(count)]
        rows = [[node for run in runs for node in run] for runs in zip(*columns, strict=False)]
        # Parallel execution changes the order, and control flow the length.
        rows = [sorted(row, key=lambda node: node.name) for row in rows if len(row) == len(rows[0])]
        if not rows:
            return OperatorSamples()
        # Durations are truncated to whole microseconds.
        seconds = np.array([[node.dur + 0.5 for node in row] for row in rows]) * 1e-6
        return OperatorSamples(list(map(_get_key, rows[0])), seconds)


class OnnxTwinFactory:
    def __init__(self, data: Any, config: ReplayConfig) -> None:
        self._config = config
        with guard_replay(config.device):
            recipe = msgspec.convert(data, OnnxRecipe)
            self._recipe = structs.replace(recipe, sessions=list(map(self._translate_threads, recipe.sessions)))
            self.structure = self._build_structure()

    def _translate_threads(self, session: Session) -> Session:
        """A count that was the baseline machine's number of cores is taken to follow the machine."""
        if session.threads > 1 and session.threads == self._config.core_count:
            return structs.replace(session, threads=machine.detect_hardware("cpu").cores)
        return session

    def _build_structure(self) -> Structure:
        graphs, settings = [], {}
        for index, session in enumerate(self._recipe.sessions):
            data = session.model
            if self._config.schema == 1:
                skeleton.redact_constants(model := _parse_skeleton(data))
                skeleton.anonymize_graph(model)
                data = json_format.MessageToDict(model)
            graphs.append([data, session.level])
            settings[str(index)] = session.threads, session.inter_op_threads, session.provider, session.provider_options
        runs = [
            [
                (run.session, {name: (each.element_type, each.shape) for name, each in run.inputs.items()}, run.outputs)
                for run in example
            ]
            for example in self._recipe.examples
        ]
        return Structure(digest=hash_data([graphs, runs]), keys=None, settings=settings)

    def _build_target(self, changes: dict[str, Any], prefix: Path | None = None) -> tuple[LocalTarget, list[Any]]:
        arrays, described = _RandomArrays(), self._recipe.sessions
        with guard_replay(self._config.device):
            created = [
                _create_session(
                    session,
                    self._config,
                    arrays,
                    changes | ({"profile_file_prefix": f"{prefix}{index}"} if prefix else {}),
                )
                for index, session in enumerate(described)
            ]
            is_captured = [session.provider_options.get("enable_cuda_graph") == "1" for session in described]
            examples = [
                [_create_step(run, created[run.session], is_captured[run.session], arrays) for run in runs]
                for runs in self._recipe.examples
            ]
        has_pool = changes.get("intra_op_num_threads") != 1 and any(session.threads != 1 for session in described)
        steps: list[Step] = [partial(_run_steps, steps) for steps in examples]
        return LocalTarget(steps, spin=1.5 * sessions.SPIN_SECONDS * has_pool), created

    def build_twin(self, *, is_serial: bool = False, should_profile: bool = False) -> Twin:
        changes: dict[str, Any] = {"intra_op_num_threads": 1} if is_serial else {}
        step_count = sum(map(len, self._recipe.examples))
        if not should_profile or self._config.device != "cpu":
            return Twin(self._build_target(changes)[0], step_count)
        with ExitStack() as exit_stack:
            directory = exit_stack.enter_context(GuardedDirectory())
            target, created = self._build_target(changes | {"enable_profiling": True}, directory.path / "session")
            counts = Counter(run.session for runs in self._recipe.examples for run in runs)
            run_counts = [(session, counts[index]) for index, session in enumerate(created)]
            return Twin(target, step_count, _Profiler(target, run_counts, exit_stack.pop_all()))

    def measure_peak(self) -> int | None:
        if self._config.device != "cpu":
            return None
        target, _ = self._build_target(sessions.WITHOUT_ARENA)
        return heap.measure_peak(partial(_call_each, target.steps))


def _run_steps(steps: list[Step]) -> list[object]:
    return [step() for step in steps]


def _call_each(steps: Sequence[Step]) -> None:
    for step in steps:
        step()

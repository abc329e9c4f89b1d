"""Finds the sessions that a call runs, and studies copies of them.

A session's arena hides its memory and its profiler cannot be started later, so both are read from a copy.
"""

import hashlib
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import onnxruntime as ort

from ...baselines.entry import Operator
from ...errors import BenchError, TwinUnavailable
from ...inputs.examples import describe_value
from ...inputs.files import MODEL_FILE_EVENT
from ...measure.targets import Step
from ...options import Options
from ...results import Event
from ...system import machine
from ...system.temporary import GuardedDirectory
from ..base import RuntimeTrace, merge_operators
from ..python.locations import find_own_source
from . import graph, recipe, sessions, skeleton
from .events import Node, read_runs, to_events
from .feeds import Feed

_PHASE_SAMPLE_COUNT = 5


class _Run(NamedTuple):
    native: sessions.NativeRun
    feed: Feed | None
    source: str


class _Graph(NamedTuple):
    weights: int
    parameters: int
    fingerprint: str
    index_limits: dict[str, int]
    skeleton: dict[str, Any] | None


def _read_graph(session: Any) -> _Graph | None:
    if isinstance(origin := sessions.get_origin(session), str):
        sys.audit(MODEL_FILE_EVENT, origin)
    if (model := graph.read_model(origin)) is None:
        return None
    figures = *graph.count_weights(model), graph.compute_fingerprint(model), graph.find_index_limits(model)
    return _Graph(*figures, skeleton.build_skeleton(model, origin))


def compute_device_peak(nodes: list[Node]) -> int | None:
    """Return the rise in an arena's requested bytes over one run's nodes."""
    levels = [
        (level, node.args.mem_requested_in_use_delta)
        for node in nodes
        if (level := node.args.mem_bytes_requested_in_use) is not None
    ]
    return max(level for level, _ in levels) - (levels[0][0] - levels[0][1]) if levels else None


def _redirect_runs(copies: Mapping[int, Any]) -> AbstractContextManager[None]:
    return sessions.intercept_runs(lambda run: run.run_on(copies.get(id(run.session), run.session)))


class OnnxProbe:
    def __init__(self) -> None:
        self._examples: list[list[_Run]] = []
        self._copies: dict[int, Any] = {}
        self._device_peak: int | None = None

    @contextmanager
    def trace_call(self) -> Iterator[None]:
        runs: list[_Run] = []
        self._examples.append(runs)

        def record_run(run: sessions.NativeRun) -> Any:
            feed = run.arguments[1] if run.method_name == "run" else None
            runs.append(_Run(run, sessions.get_bound_feed(run.binding) if run.binding else feed, find_own_source()))
            return run.run_on(run.session)

        with sessions.intercept_runs(record_run):
            yield

    @property
    def _runs(self) -> list[_Run]:
        return [run for runs in self._examples for run in runs]

    @property
    def _sessions(self) -> list[Any]:
        return list({id(run.native.session): run.native.session for run in self._runs}.values())

    def _profile_copy(
        self, session: Any, runs: list[_Run], path: Path, **changes: object
    ) -> tuple[Any, list[list[Node]]]:
        """Return a copy of the session, and the nodes of each run as that copy ran them once it was warm."""
        copy = sessions.clone_session(session, enable_profiling=True, profile_file_prefix=str(path), **changes)
        for run in runs[:1] + runs:
            run.native.run_on(copy)
        return copy, read_runs(Path(copy.end_profiling()).replace(path))[1:]

    def _profile_nodes(self, session: Any, weight_bytes: int) -> list[list[Node]] | None:
        if weight_bytes > machine.get_available_memory() // 3:
            return None
        runs = [run for run in self._runs if run.native.session is session]
        # A BenchError means that its file is gone, or that a second copy does not fit on the GPU.
        with GuardedDirectory() as directory, suppress(BenchError):
            path = directory.path / "trace"
            self._copies[id(session)], nodes = self._profile_copy(session, runs, path, **sessions.WITHOUT_ARENA)
            return nodes
        return None

    def profile_calls(self, calls: Sequence[Step], stem: Path, options: Options) -> list[Event]:
        events = []
        for index, session in enumerate(self._sessions):
            runs = [
                (call, run)
                for call in range(len(calls))
                for run in self._examples[call % len(self._examples)]
                if run.native.session is session
            ]
            path = Path(f"{stem}.onnx-trace{index or ''}.json")
            _, nodes = self._profile_copy(session, [run for _, run in runs], path)
            events += [event for (call, _), run in zip(runs, nodes, strict=False) for event in to_events(run, call)]
        return events

    def build_trace(self) -> RuntimeTrace | None:
        if not self._runs:
            return None
        trace = RuntimeTrace(set(), [], "", versions={"onnxruntime": ort.__version__}, has_portable_operators=False)
        identity = [describe_value(run.feed, has_keys=True) for run in self._runs]
        nodes: list[Node] = []
        operators: list[Operator] = []
        graphs = list(map(_read_graph, self._sessions))
        for session, model in zip(self._sessions, graphs, strict=True):
            if model:
                trace.weights = (trace.weights or 0) + model.weights
                trace.parameters = (trace.parameters or 0) + model.parameters
                identity.append(model.fingerprint)
            runs = self._profile_nodes(session, model.weights if model else 0)
            provider, device = session.get_providers()[0], sessions.get_device(session)
            placed_runs = [[node for node in run if node.args.provider == provider] for run in runs or ()]
            trace.devices.add(device if runs is None or any(placed_runs) else "cpu")
            if device != "cpu" and (
                peaks := [peak for run in placed_runs if (peak := compute_device_peak(run)) is not None]
            ):
                self._device_peak = max(self._device_peak or 0, *peaks)
            nodes += [node for run in runs or () for node in run]
            source = next(run.source for run in self._runs if run.native.session is session)
            operators += [_to_operator(node, source) for run in runs or () for node in run]
            settings = session.get_session_options()
            trace.has_private_pool |= settings.intra_op_num_threads != 1
            trace.settings |= {
                "onnx threads": str(settings.intra_op_num_threads or "default"),
                "onnx optimisation level": settings.graph_optimization_level.name,
                "onnx execution mode": settings.execution_mode.name,
            }
        call_count = len(self._examples)
        trace.fingerprint = hashlib.sha256(repr(identity).encode()).hexdigest()
        trace.operators = merge_operators(operators, call_count)
        trace.recipe = self._build_recipe(graphs)
        if counts := sorted(Counter(node.provider for node in nodes).items()):
            trace.settings["onnx nodes per provider"] = ", ".join(f"{name} {n // call_count}" for name, n in counts)
        return trace

    def _build_recipe(self, graphs: list[_Graph | None]) -> Any:
        used_sessions, described = self._sessions, []
        for session, model in zip(used_sessions, graphs, strict=True):
            if (description := recipe.describe_session(session, model.skeleton if model else None)) is None:
                return None
            described.append(description)
        examples: list[list[recipe.Run]] = []
        for runs in self._examples:
            examples.append([])
            for native, feed, _ in runs:
                model = graphs[index := used_sessions.index(native.session)]
                if feed is None or model is None or (inputs := recipe.describe_feed(feed, model.index_limits)) is None:
                    return None
                outputs = list(native.arguments[0]) if native.method_name == "run" else None
                examples[-1].append(recipe.Run(index, inputs, outputs, native.binding is not None))
        return msgspec.to_builtins(recipe.OnnxRecipe(sessions=described, examples=examples))

    @contextmanager
    def limit_to_one_thread(self) -> Iterator[Callable[[], AbstractContextManager[object]]]:
        try:
            copies = {
                id(session): sessions.clone_session(session, intra_op_num_threads=1) for session in self._sessions
            }
        except BenchError as error:
            raise TwinUnavailable(str(error)) from None
        try:
            yield partial(_redirect_runs, copies)
        finally:
            copies.clear()

    @contextmanager
    def expose_allocations(self) -> Iterator[bool]:
        is_captured = any(map(sessions.has_cuda_graph, self._sessions))
        with _redirect_runs({} if is_captured else self._copies):
            yield len(self._copies) == len(self._sessions)

    def release_copies(self) -> None:
        self._copies.clear()

    def measure_device_peak(self, step: Step) -> int | None:
        return self._device_peak

    def get_device_bytes(self) -> int:
        return 0  # onnxruntime has no Python call for its arena's statistics.

    def measure_phases(self, step: Step) -> tuple[float, float | None] | None:
        """Runs that are queued back to back show the device's time only where it exceeds the host's."""
        runs = [run.native for run in self._examples[0]]
        if not all(run.binding and sessions.get_device(run.session).startswith("cuda") for run in runs):
            return None
        run_options = ort.RunOptions()
        run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")

        def time_launches(count: int) -> tuple[float, float]:
            start = time.perf_counter()
            for run in runs * count:
                run.session.run_with_iobinding(run.binding, run_options)
            launched = time.perf_counter()
            step()  # It waits for the same stream.
            return (launched - start) / count, (time.perf_counter() - start) / (count + 1)

        host = statistics.median(time_launches(1)[0] for _ in range(_PHASE_SAMPLE_COUNT))
        queued = time_launches(_PHASE_SAMPLE_COUNT)[1]
        return host, queued if queued > 1.2 * host else None


def _to_operator(node: Node, source: str) -> Operator:
    arguments = node.args
    bytes_read = arguments.activation_size + arguments.parameter_size
    return Operator(
        arguments.op_name, node.provider, node.label, "", source, 1, bytes_read, arguments.output_size, node.dur * 1e-6
    )

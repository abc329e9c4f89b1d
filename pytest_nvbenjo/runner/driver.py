"""How a model is called while it is timed. Scenarios and instances have drivers of their own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace

from ..analysis.budgets import Speed, summarize_speed
from ..analysis.diff_traces import is_compiled
from ..analysis.noise_model import get_noise_model
from ..analysis.summary import summarize_trials
from ..backends.base import Twin
from ..baselines.entry import Timing
from ..measure.loop import MODEL, TWIN, Trial, choose_block_size
from ..measure.targets import CompositeTarget, LocalTarget, TimingTarget
from ..results import Instance, Scenario
from .record_trace import TracedModel
from .run_trial import Timer
from .twins import TwinSet


@dataclass(frozen=True)
class ReportedTimes:
    """The figures that are shown, and checked against the budgets."""

    trial: Trial
    timing: Timing
    speed: Speed
    speed_without_cpu_wait: Speed | None
    headline_seconds: float
    """The time that a verdict refers to."""
    scenario: Scenario | None = None
    instances: tuple[Instance, ...] = ()


class Driver:
    """One call after another, in this process."""

    def __init__(self, traced: TracedModel) -> None:
        self.traced, self.model, self.options = traced, traced.model, traced.model.case.options
        self.block_size = choose_block_size(traced.warm_up.period_seconds)
        self.noise = get_noise_model(traced.trace.declared)

    @property
    def is_plain(self) -> bool:
        return not (self.options.scenario or self.options.instances)

    @property
    def supports_serial(self) -> bool:
        """A compiled model is specialised to its thread count, and a load is defined by its concurrency."""
        is_eligible = self.is_plain and self.traced.device == "cpu" and not is_compiled(self.traced.trace)
        settings = self.traced.trace.settings
        return is_eligible and any(settings.get(name, "1") != "1" for name in ("torch threads", "onnx threads"))

    def create_timer(self, progress: Callable[[str], None]) -> Timer:
        warm_up = self.traced.warm_up
        return Timer(
            options=self.options,
            example_count=len(self.model.target.steps),
            call_seconds=warm_up.call_seconds,
            block_size=self.block_size,
            progress=progress,
            gpu=self.traced.gpu,
            elapsed_seconds=warm_up.elapsed_seconds,
        )

    def wrap_target(self, target: LocalTarget) -> TimingTarget:
        return target

    def get_targets(self, twin_set: TwinSet, twins: Mapping[str, Twin]) -> dict[str, TimingTarget]:
        """Return the model, and the twins that were built from `twin_set` as one target."""
        targets = {MODEL: self.wrap_target(self.model.target)}
        if any(twin.step_count for twin in twins.values()):
            targets[TWIN] = CompositeTarget([self.wrap_target(twin.target) for twin in twins.values()])
        return targets

    @contextmanager
    def open_serial_target(self) -> Iterator[LocalTarget]:
        """Yield the model with its runtimes limited to one thread."""
        with ExitStack() as exit_stack:
            factories = [exit_stack.enter_context(each.probe.limit_to_one_thread()) for each in self.traced.records]
            yield replace(self.model.target, context=lambda: _enter_contexts(factories), spin=0.0)

    def report_times(self, timer: Timer, seconds: float) -> ReportedTimes:
        return self.summarize_calls(timer.time_alone(replace(self.model.target, spin=0.0), seconds))

    def summarize_calls(self, trial: Trial) -> ReportedTimes:
        batch_size = self.model.workload.batch_size or 1
        speed, without_cpu_wait = (
            summarize_speed(times, batch_size, self.options.max_p99) for times in (trial.wall, trial.without_cpu_wait)
        )
        timing = summarize_trials([trial], self.block_size, self.noise)
        return ReportedTimes(trial, timing, speed, None if timing.is_contended else without_cpu_wait, speed.median)


@contextmanager
def _enter_contexts(factories: Sequence[Callable[[], AbstractContextManager[object]]]) -> Iterator[None]:
    with ExitStack() as exit_stack:
        for create_context in factories:
            exit_stack.enter_context(create_context())
        yield

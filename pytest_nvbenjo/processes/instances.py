"""Several processes that run one model at once, each on cores of its own."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean, harmonic_mean

from ..backends.base import ReplayConfig, Twin
from ..backends.sources import SourceCache
from ..errors import TwinUnavailable
from ..measure import isolation
from ..measure.loop import Trial
from ..measure.targets import Block, TimingTarget
from ..results import Instance
from ..runner.case import Case
from ..runner.driver import Driver, ReportedTimes
from ..runner.load_model import load_model, warm_up_model
from ..runner.record_trace import TracedModel, record_trace
from ..runner.run_trial import Timer
from ..runner.twins import TwinSet
from ..system import cores
from .channel import Channel, Child

_BARRIER_SECONDS = 0.002
"""Enough to tell every instance when to start."""
_ALONE = "alone"


@dataclass
class _InstanceGroup:
    """The same block in every instance. Their harmonic mean moves as the summed throughput does."""

    children: Sequence[Child]
    name: str
    history: list[list[Block]] = field(default_factory=list)

    def run_block(self, first: int, calls: int) -> Block:
        start = time.monotonic() + _BARRIER_SECONDS
        for child in self.children:
            child.send({"target": self.name, "first": first, "calls": calls, "start": start})
        self.history.append([Block(*child.receive()) for child in self.children])
        wall, without_cpu_wait, total, *others = zip(*self.history[-1], strict=True)
        return Block(
            list(map(harmonic_mean, zip(*wall, strict=True))),
            list(map(harmonic_mean, zip(*without_cpu_wait, strict=True))),
            harmonic_mean(total),
            *map(fmean, others),
        )


class InstancesDriver(Driver):
    """For the verdict, all instances run the model and then all run its twin."""

    def __init__(self, traced: TracedModel, children: Sequence[Child], placement: Sequence[Sequence[int]]) -> None:
        super().__init__(traced)
        self._children, self._placement = children, placement

    def get_targets(self, twin_set: TwinSet, twins: Mapping[str, Twin]) -> dict[str, TimingTarget]:
        for child in self._children:
            child.send({"recipes": twin_set.recipes, "config": asdict(twin_set.config)})
        replies = [child.receive() for child in self._children]
        for reply in replies:
            if "no_twin" in reply:
                raise TwinUnavailable(reply["no_twin"])
        return {name: _InstanceGroup(self._children, name) for name in replies[0]["targets"]}

    def report_times(self, timer: Timer, seconds: float) -> ReportedTimes:
        group, batch_size = _InstanceGroup(self._children, _ALONE), self.model.workload.batch_size or 1
        rounds = timer.time_alone(group, seconds).rounds

        def summarize_blocks(blocks: Sequence[Block]) -> ReportedTimes:
            wall = [seconds for block in blocks for seconds in block.wall]
            return self.summarize_calls(
                Trial(rounds, wall, [each for block in blocks for each in block.without_cpu_wait])
            )

        parts = list(map(summarize_blocks, zip(*group.history, strict=True)))
        pooled = summarize_blocks([block for blocks in group.history for block in blocks])
        instances = tuple(
            Instance(
                cores=tuple(cpus),
                median=part.speed.median,
                mean=fmean(part.trial.wall),
                throughput=part.speed.throughput,
            )
            for cpus, part in zip(self._placement, parts, strict=True)
        )
        throughput = sum(instance.throughput for instance in instances)
        without_cpu_wait = sum(part.speed_without_cpu_wait.throughput for part in parts if part.speed_without_cpu_wait)
        return replace(
            pooled,
            speed=pooled.speed._replace(throughput=throughput),
            speed_without_cpu_wait=pooled.speed_without_cpu_wait
            and pooled.speed_without_cpu_wait._replace(throughput=without_cpu_wait),
            headline_seconds=len(instances) * batch_size / throughput,
            instances=instances,
        )


def serve_instance(case: Case, channel: Channel, cpus: Sequence[int]) -> None:
    """Build twins and run blocks until told to stop."""
    cores.pin_process(cpus)
    with load_model(case, SourceCache()) as model, isolation.pause_tracers():
        driver = Driver(record_trace(model, warm_up_model(model)))
        cores.pin_process(cpus)  # ONNX Runtime's pools choose cores for themselves.
        alone, paired = replace(model.target, spin=0.0), dict[str, TimingTarget]()
        channel.send({"ready": True})
        while request := channel.receive():
            if "target" in request:
                time.sleep(max(0, request["start"] - time.monotonic()))
                channel.send(paired.get(request["target"], alone).run_block(request["first"], request["calls"]))
                continue
            paired.clear()
            try:
                twin_set = TwinSet(request["recipes"], ReplayConfig(**request["config"]))
                paired = driver.get_targets(twin_set, twin_set.build_twins())
            except TwinUnavailable as error:
                channel.send({"no_twin": str(error)})
            else:
                channel.send({"targets": list(paired)})

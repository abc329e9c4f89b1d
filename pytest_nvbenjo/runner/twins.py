"""The twins of one recipe: one for each runtime that the model used."""

from collections.abc import Mapping
from typing import Any

from ..analysis.diff_traces import is_same_machine
from ..backends.base import ReplayConfig, Twin
from ..backends.load import get_runtime
from ..baselines.entry import Trace
from ..measure import isolation
from .record_trace import TracedModel


class TwinSet:
    """Every method raises `TwinUnavailable` if a twin cannot run here."""

    def __init__(self, recipes: Mapping[str, Any], config: ReplayConfig) -> None:
        self.recipes, self.config = recipes, config
        self.factories = {name: get_runtime(name).load_recipe(recipes[name], config) for name in sorted(recipes)}

    @classmethod
    def from_trace(cls, recipes: Mapping[str, Any], origin: Trace, traced: TracedModel) -> "TwinSet":
        """`origin` is the trace that the recipes belong to, and `traced` is today's model."""
        is_today = origin is traced.trace
        config = ReplayConfig(
            device=traced.device,
            schema=2 if is_today else origin.schema,  # Today's steps have not been validated, whatever their format.
            settings=origin.settings,
            is_same_machine=is_same_machine(origin, traced.trace),
            core_count=origin.hardware.cores,
            is_captured="cuda_graphs" in origin.declared
            or "reduce-overhead" in origin.declared.get("compile_kwargs", ""),
        )
        return cls(recipes, config)

    def build_twins(self, *, is_serial: bool = False, should_profile: bool = False) -> dict[str, Twin]:
        return {
            name: factory.build_twin(is_serial=is_serial, should_profile=should_profile)
            for name, factory in self.factories.items()
        }

    def measure_peak(self) -> int | None:
        with isolation.pause_tracers():
            peaks = [factory.measure_peak() for factory in self.factories.values()]
        return max(filter(None, peaks), default=0) if peaks and None not in peaks else None


def count_steps(twins: Mapping[str, Twin]) -> int | None:
    return sum(twin.step_count for twin in twins.values()) or None

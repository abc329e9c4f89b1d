"""Times each kind of operator in a warm twin. In a traced call, page faults can outweigh an operator's own time."""

from collections import defaultdict
from contextlib import suppress

import numpy as np
from msgspec import structs

from ..baselines.entry import Operator
from ..errors import TwinUnavailable
from .record_trace import TracedModel
from .run_trial import Timer
from .twins import TwinSet


def refine_profile(traced: TracedModel, timer: Timer) -> list[Operator]:
    """Return the trace's profile with those times. An operator that no twin replays keeps its traced time."""
    times = defaultdict[str, list[float]](list)
    with suppress(TwinUnavailable):
        twin_set = TwinSet.from_trace(traced.recipe.twins if traced.recipe else {}, traced.trace, traced)
        profilers = [twin.profiler for twin in twin_set.build_twins(should_profile=True).values() if twin.profiler]
        for samples in timer.profile_operators(profilers, is_contended=False) if profilers else ():
            for key, seconds in zip(samples.keys, np.median(samples.seconds, axis=0).tolist(), strict=True):
                times[key.name].append(seconds)
    mean_seconds = {name: float(np.mean(values)) for name, values in times.items()}
    return [
        structs.replace(total, seconds=total.count * mean_seconds[total.name]) if total.name in mean_seconds else total
        for total in traced.trace.profile
    ]

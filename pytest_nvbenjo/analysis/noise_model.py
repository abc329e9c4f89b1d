"""The constants of the latency verdict. docs/statistics.md derives them.

A spread is a standard deviation of a log ratio, so 0.01 is about 1%. "Tuned" means set on the tuning workloads of
benchmarks/workloads.py, which no published figure uses.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from statistics import NormalDist

from .statistics import DEFAULT_PRIOR_SPREAD

FALSE_ALARM_PROBABILITY = 1e-4
"""For one test, so that an unchanged suite of 100 tests fails less than 1% of the time."""
FAILING_TRIAL_COUNTS = (2, 4, 8)
"""The interim analyses at which a test may fail. A test may also pass after its first trial."""
_PROBABILITY_SHARES = {"differential": 0.4, "typical": 0.4, "mean": 0.2}

CRITICAL_VALUES = {
    statistic: NormalDist().inv_cdf(1 - FALSE_ALARM_PROBABILITY * share / len(FAILING_TRIAL_COUNTS))
    for statistic, share in _PROBABILITY_SHARES.items()
}
"""The standard errors that make a change clear: one-sided z tests, with a Bonferroni correction."""
Z_INTERVAL = NormalDist().inv_cdf(0.975)
Z_POWER = NormalDist().inv_cdf(0.95)
Z_SUSPICIOUS = 2.5
"""Beyond this a result is not `unchanged`. Unchanged code exceeds it 0.6% of the time; the target is 1%."""

LARGE_CHANGE = math.log(1.25)
"""In CI, changed work has to be shown to cost less than this."""
EXTREME_CHANGE = math.log(1.75)
"""A process can run Python or compiled code 30% slower for its whole life (measured), but not this much."""
MACHINE_SLOWDOWN = 1.5
"""What a machine alone can add to work that no twin covers. Memory-bound NumPy code has read +86%."""
MIN_COVERAGE = 0.15
"""A twin that takes a smaller part of the model's time says too little about it. Tuned."""


@dataclass(frozen=True)
class NoiseModel:
    """The spreads of a stored ratio. All are tuned, except where another source is given."""

    round: float = DEFAULT_PRIOR_SPREAD
    """The prior for the spread between rounds."""
    build: float = 0.006
    """Between builds of one twin in one process."""
    process: float = 0.011
    """Between processes, which no number of samples in one of them narrows."""
    threads: float = 0.05
    """Added on several threads, whose speed against each other varies. Fitted to a run of benchmarks/gate.py."""
    uncovered: float = 0.037
    """Added when calibration workloads are the reference for the whole model."""
    mismatch: float = 0.02
    """Added for a twin that takes twice the model's time or more, as that of a compiled model may."""
    drift: float = 0.04
    """For each unit of change in the machine's speed, under a twin."""
    uncovered_drift: float = 0.15
    foreign: float = 0.08
    """Between CPU models, under a twin. Readings of 14% were seen between generations, and 22% without AVX."""
    uncovered_foreign: float = 0.15
    other_platform: float = 0.1
    """Added between operating systems or architectures. Not measured: chosen to be larger than the spread above."""
    native: float = 0.05
    """Added when calibration workloads are the reference for a runtime's kernels."""
    native_threads: float = 0.11
    """The same on several threads, since the calibration workloads use one."""
    contended: float = 0.35
    """When threads have to share their cores."""
    gpu_disturbed: float = 0.05
    """When the GPU is shared or throttled. Not measured."""
    other_gpu: float = 1.0
    """For device time without a twin on another GPU model. Models differ severalfold, so it shows next to nothing."""
    is_cpu_wait_known: bool = True
    """A single thread's waits for a core can be subtracted."""


DEFAULT_NOISE = NoiseModel()
REVISION_NOISE = NoiseModel(build=0.011, process=0.0)
"""Against a git revision each pair of processes is a sample, so more trials narrow all of the error."""
GPU_REPLAY_NOISE = NoiseModel(round=0.01, build=0.003)
"""For two twins on a GPU, whose kernels no scheduler preempts. Not tuned."""
_SCENARIO_NOISE = NoiseModel(build=0.015, process=0.025, drift=0.1, is_cpu_wait_known=False)
"""A tail varies more than a typical call."""
_SERVER_NOISE = replace(_SCENARIO_NOISE, process=0.05, drift=1.0)
"""A queue grows out of proportion when the machine slows down."""


def get_noise_model(declared: Collection[str]) -> NoiseModel:
    return _SERVER_NOISE if "target_qps" in declared else _SCENARIO_NOISE if "scenario" in declared else DEFAULT_NOISE


# The spreads of the differential estimate. Each is relative to the cost that it applies to.
OPERATOR_ERROR = 0.14
"""An operator's net cost in a replay, against its cost in the model. Tuned."""
SIDE_EFFECT_ERROR = 0.001
"""What any edit does to the caches and addresses of the common work, as a part of the call. Not tuned."""
BUILD_ERROR = 0.02
"""One operator's cost between builds of a twin, mostly from buffer addresses. Tuned."""
REPLACEMENT_ERROR = 0.008
"""Between two twins, for work that one has in place of the other's. Tuned."""
CONTENDED_REPLACEMENT_ERROR = 0.025
"""The same when costs are minima, because other processes delay the threads. Tuned."""
SERIAL_ERROR = 0.1
"""An edit's cost on one thread, against its cost on the model's threads, where the two are similar. Chosen."""
HOST_SECONDS_ERROR = 1.5e-6
"""The Python or profiler time around each added operator, which is between none and a module call's 3 us."""
UNREPLAYABLE_ERROR = 0.18
"""An operator that is timed in single calls of today's model. Not tuned: the most that still lets it fail a test."""
STORED_COST_ERROR = 0.4
"""Removed work that is known only from the baseline's profile. Not tuned."""
WHOLE_REPLAY_ERROR = {"cpu": 0.007, "cuda": 0.0025}
"""Between two whole twins, beyond what building them again samples. Tuned for the CPU only."""
EXCHANGE_ERROR = 0.05
"""For one kind of operator that replaces another. Tuned."""
PYTHON_LINE_ERROR = 0.1
"""One more execution of a line, against its average one, which may find colder caches. Tuned."""
NEW_CODE_ERROR = 0.06
"""What new lines may save or cost the others, as a part of the call: a cast or a sort speeds later lines up. Chosen."""
COST_VARIATION = 0.25
"""An edit's cost between states of one machine, relative to that cost. Fitted to a run of benchmarks/gate.py."""
PLACEMENT_VARIATION = 0.005
"""Between two instances of a model, whose buffers have other addresses. Fitted likewise."""
MAX_REMOVED_FRACTION = 0.9
"""Removed work is scaled by what remains, so a larger part of the baseline's call cannot be estimated."""

MODEL_PAIR_ERROR = 0.03
"""Between two different models, which follow the machine's changing speed differently. From benchmarks/features.py."""

# The spreads of a cold start.
IMPORT_ERROR = 0.1
"""The time of an added import or line, against the rest of the same starts. Chosen."""
START_LINE_ERRORS = {True: 0.3, False: 1.0}
"""A replaced line's stored time, by whether the machine and its libraries are the same. Chosen."""
START_ERROR = 0.1
"""The time outside the imports, once it is scaled by the machine's speed. From benchmarks/features.py."""
FOREIGN_START_ERROR = 0.3
"""The same on another machine, or after an upgrade. Not measured."""
MIN_START_ERROR_SECONDS = 0.003
"""File caches and page faults vary by about this much, however short the start. Chosen."""

"""What the runner is given, and what it returns."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from msgspec import UNSET, Struct, structs

from ..analysis.baseline_choice import choose_baseline
from ..analysis.evidence import Assessment
from ..backends.sources import SourceCache
from ..baselines.entry import Baseline, Entry, Trace
from ..measure.targets import TimingTarget
from ..options import Options
from ..results import Event, Result

MAX_SAMPLE_COUNT = 1000


@dataclass(frozen=True)
class Case:
    id: str
    model: object
    inputs: object
    options: Options
    directories: Sequence[Path]
    """Where relative paths are looked for."""
    test: str = ""
    file: str = ""
    is_cold_start: bool = False


class Revision(Protocol):
    """The same case in another tree or environment."""

    name: str

    def load_baseline(self) -> Baseline | None:
        """Return what the other side declares, does and holds in memory; `None` if it has no such case."""

    def open_pair(self, index: int, is_exclusive: bool) -> AbstractContextManager[tuple[TimingTarget, TimingTarget]]:
        """Yield this side and the other, each warm in a process of its own. `is_exclusive` ends all other pairs."""


@dataclass(frozen=True)
class RunConfig:
    save: bool = False
    should_rewrite: bool = False
    """A save also replaces an entry that still holds."""
    once: bool = False
    should_export_baseline: bool = False
    """A result that someone may want to accept later gets all that a save would store."""
    machine: str | None = None
    profile: Path | None = None
    """Raw traces go to files whose names start with this."""
    revision: Revision | None = None
    repeat: Callable[[Baseline, bool], Assessment | str] | None = None
    """Assesses the case in another process, or says why it cannot. The flag allows a process that was used before."""
    measure_retained: Callable[[], int | str | None] | None = None
    """Returns the retained bytes in a process that has run no other test, or says why it cannot."""
    find_revision: Callable[[Entry], Revision] | None = None
    """Returns the commit that last changed an entry. Raises `BenchError` if git does not have it."""
    find_moved: Callable[[Trace], list[Baseline]] = lambda trace: []
    """Returns the baselines that a test without any has under its former id."""
    cache: SourceCache = field(default_factory=SourceCache)
    progress: Callable[[str], None] = lambda text: None


class Outcome(Struct, frozen=True):
    result: Result
    measured: Baseline | None = None
    """Today's figures, in the form of a baseline."""
    should_save: bool = False
    """`measured` is as precise as a save's, and differs from what is stored."""
    events: list[Event] = []
    assessment: Assessment | None = None
    baseline_digest: str | None = None
    """The address of the entry that `assessment` refers to."""
    is_first_token_optional: bool = False
    """The baseline was saved by a release that did not gate the first token."""


def load_reference(stored: Sequence[Baseline], trace: Trace, config: RunConfig) -> Baseline | None:
    """Return the baseline that `trace` is compared with."""
    if config.revision:
        return config.revision.load_baseline()
    return choose_baseline(stored or config.find_moved(trace), trace)


def replace_result(outcome: Outcome, result: Result) -> Outcome:
    return structs.replace(outcome, result=result)


def make_serializable(outcome: Outcome) -> Outcome:
    """Return plain data of a bounded size."""
    samples = outcome.result.samples
    count = min(len(samples), MAX_SAMPLE_COUNT)
    thinned = tuple(round(samples[index * len(samples) // count], 9) for index in range(count))
    return structs.replace(outcome, result=structs.replace(outcome.result, output=UNSET, samples=thinned), events=[])

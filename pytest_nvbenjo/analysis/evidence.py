"""The records that connect measurements to a decision. They are stored in a run, so that it can be judged again."""

from typing import Literal

from msgspec import Struct

from ..results import Memory, Method


class Evidence(Struct, frozen=True, kw_only=True):
    """One estimate of the change in latency. All figures are log ratios."""

    method: Method
    statistic: Literal["differential", "typical", "mean"]
    change: float
    standard_error: float
    systematic_error: float
    """The part of `standard_error` that more trials would not remove."""
    machine_bound: float = 0.0
    """The largest change that the machine alone could have caused."""
    host_change: float = 0.0
    """On a GPU, the most that module code around the added or removed launches adds. `change` excludes it."""

    @property
    def sampling_error(self) -> float:
        return float(max(0.0, self.standard_error**2 - self.systematic_error**2) ** 0.5)


class Assessment(Struct, frozen=True, kw_only=True):
    """All that was measured about one model against one baseline."""

    typical: Evidence
    mean: Evidence
    differential: Evidence | None = None
    is_work_changed: bool = False
    unmeasured_fraction: float = 0.0
    """The part of today's call that has changed, and that `differential` does not measure."""
    resized_fraction: float = 0.0
    """The part of `unmeasured_fraction` that more data adds to Python code, if time is proportional to it."""
    has_python_cost: bool = False
    """Python code outside the runtimes differs by enough to matter."""
    upgrade_resolution: float | None = None
    """After an upgrade of a runtime, the smallest slowdown of the runtime itself that would fail."""
    twin_coverage: float | None = None
    is_contended: bool = False
    contributions: dict[str, float] = {}
    """The part of today's call that each kind of operator adds."""
    expected_memory: Memory | None = None
    """The baseline's memory, with its peak translated to this machine."""

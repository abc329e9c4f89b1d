"""A whole run: what `--bench-json` writes, and what every other report is made from."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

from msgspec import Struct, field, structs

from ..analysis.evidence import Assessment
from ..baselines import codec
from ..baselines.entry import SCHEMA, Baseline, Entry, Recipe
from ..errors import BenchError
from ..results import Result
from ..runner.case import Outcome
from ..system.machine import SystemInfo, system_info


class Measured(Struct, frozen=True):
    entry: Entry
    adoptable: bool
    assessment: Assessment | None = None
    baseline_digest: str | None = None
    """The address of the entry that `assessment` refers to."""


class Run(Struct, frozen=True, kw_only=True):
    schema: int = SCHEMA
    created_at: str = ""
    commit: str | None = None
    machine: SystemInfo
    machines: dict[str, SystemInfo] = field(default_factory=dict)
    """By each result's `machine`, since remote workers may differ."""
    results: list[Result]
    measured: list[Measured] = field(default_factory=list)
    recipes: dict[str, Recipe] = field(default_factory=dict)

    def list_baselines(self) -> list[Baseline]:
        return [Baseline(each.entry, self.recipes.get(each.entry.recipe or "")) for each in self.measured]

    def list_adoptable(self) -> list[Baseline]:
        baselines = [
            baseline for baseline, each in zip(self.list_baselines(), self.measured, strict=True) if each.adoptable
        ]
        digests = {name: codec.compute_digest(recipe) for name, recipe in self.recipes.items()}
        for entry in (baseline.entry for baseline in baselines):
            if entry.recipe != digests.get(entry.recipe or ""):
                raise BenchError(f"the recipe of {entry.id} is missing from the run, or was changed")
        return baselines


def build_run(outcomes: Sequence[Outcome], machines: Mapping[str, SystemInfo], commit: str | None) -> Run:
    measured = [(each.measured, each) for each in outcomes if each.measured]
    return Run(
        created_at=datetime.now(UTC).isoformat(timespec="seconds"),
        commit=commit,
        machine=next(iter(machines.values())) if machines else system_info(),
        machines=dict(machines),
        results=[outcome.result for outcome in outcomes],
        measured=[
            Measured(
                structs.replace(baseline.entry, commit=commit), each.should_save, each.assessment, each.baseline_digest
            )
            for baseline, each in measured
        ],
        recipes={each.entry.recipe: each.recipe for each, _ in measured if each.recipe and each.entry.recipe},
    )


def read_run(path: Path) -> Run:
    return codec.decode_document(codec.read_file(path), Run, path)

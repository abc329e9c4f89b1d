"""`nvbenjo-bench compare`."""

from argparse import Namespace
from pathlib import Path

from msgspec import structs

from ..analysis.assessment import WorkDiff, assess_latency, choose_timings
from ..analysis.baseline_choice import choose_baseline
from ..analysis.cold_start import judge_cold_start
from ..analysis.diff_python import diff_python
from ..analysis.diff_traces import is_compilation_changed, list_upgrades
from ..analysis.evidence import Assessment
from ..analysis.explanation import WorkDetails, explain_change
from ..analysis.operator_causes import list_operators
from ..analysis.verdict import find_redeclaration, judge_entry
from ..baselines import codec
from ..baselines.entry import Baseline, Entry
from ..baselines.store import Store
from ..errors import BenchError
from ..options import parse_options, resolve_options
from ..report import run as runs
from ..results import Finding, Latency, Result, combine_findings
from ..terminal import escape_line
from . import flags, output


def _read_run(path: Path) -> runs.Run:
    if path.is_dir():
        store = Store(path)
        entries = store.read_entries()
        recipes = {entry.recipe: recipe for entry in entries if entry.recipe and (recipe := store.read_recipe(entry))}
        run = runs.Run(
            machine={}, results=[], measured=[runs.Measured(each, False) for each in entries], recipes=recipes
        )
    else:
        run = runs.read_run(path)
    if not run.measured:
        raise BenchError(f"{path} holds nothing to compare")
    return run


def _assess_stored_figures(old: Entry, new: Entry) -> Assessment:
    """Nothing is replayed, so only the stored ratios are evidence."""
    has_other_operators = (
        old.schema == new.schema and old.fingerprint != new.fingerprint and not list_upgrades(old, new)
    )
    work = WorkDiff(
        python=diff_python(old, new, new.latency.median_s),
        has_unmeasurable_change=has_other_operators or is_compilation_changed(old, new),
    )
    is_same_twin = old.recipe is not None and old.recipe == new.recipe
    return assess_latency(old, new, choose_timings(old, new), work, is_same_twin=is_same_twin)


def _judge_measured(
    measured: runs.Measured,
    new: Baseline,
    candidates: list[Baseline],
    result: Result | None,
    tolerances: dict[str, object],
) -> Result:
    entry = new.entry
    latency = Latency(median=entry.latency.median_s, mean=entry.latency.clock.mean)
    result = result or Result(
        id=entry.id, machine=entry.machine, device=entry.hardware.device, latency=latency, memory=entry.memory
    )
    old = next((each for each in candidates if codec.compute_digest(each.entry) == measured.baseline_digest), None)
    assessment = measured.assessment if old else None
    if assessment and not tolerances:  # The run was judged against this very baseline.
        return result
    old = old or next((each for each in candidates if each.entry.machine == entry.machine), None)
    old = old or choose_baseline(candidates, entry)
    budgets = [finding for finding in result.findings if finding.kind == "budget" or finding.verdict == "error"]
    missing = find_redeclaration(old.entry, entry) if old else Finding("new", "only the new side has it")
    findings, comparison, changes, notes = [missing] if missing else [], None, tuple[str, ...](), tuple[str, ...]()
    if old and not missing and entry.cold_start:
        (findings, comparison), changes = judge_cold_start(old.entry, entry, resolve_options(tolerances))
    elif old and not missing:
        assessment = assessment or _assess_stored_figures(old.entry, entry)
        findings, comparison = judgement = judge_entry(old.entry, entry, assessment, resolve_options(tolerances))
        if combine_findings(findings) in ("regressed", "improved"):
            details = WorkDetails(list_operators(new), diff_python(old.entry, entry, entry.latency.median_s))
            changes = explain_change(old, entry, judgement, details)
        if comparison and comparison.method == "generic":
            notes = ("the two sides share no twin, so the comparison is coarser",)
    findings += budgets
    return structs.replace(
        result,
        verdict=combine_findings(findings),
        findings=tuple(findings),
        comparison=comparison,
        changes=changes,
        notes=notes,
    )


def run_command(arguments: Namespace) -> int:
    tolerances = parse_options(flags.parse_flags(arguments))
    old_run, run = _read_run(arguments.old), _read_run(arguments.new)
    candidates: dict[str, list[Baseline]] = {}
    for baseline in old_run.list_baselines():
        candidates.setdefault(baseline.entry.id, []).append(baseline)
    reported = {(result.id, result.machine): result for result in run.results}
    results = [
        _judge_measured(
            measured,
            new,
            candidates.get(new.entry.id, []),
            reported.pop((new.entry.id, new.entry.machine), None),
            tolerances,
        )
        for measured, new in zip(run.measured, run.list_baselines(), strict=True)
    ]
    results += reported.values()  # These have no entry: they crashed, or have budgets only.
    code = output.report_runs([structs.replace(run, results=results)], arguments)
    for id in sorted(candidates.keys() - {result.id for result in results}):
        print(escape_line(f"only in {arguments.old}: {id}"))
    if not any(result.comparison for result in results):
        raise BenchError("the two sides have no test in common")
    return code

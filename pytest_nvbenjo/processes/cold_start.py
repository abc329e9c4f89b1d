"""Gates a start in fresh interpreters: import, load and first call."""

import os
import pickle
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec import convert, structs

from ..analysis.baseline_choice import compute_generation
from ..analysis.cold_start import check_start_budgets, judge_cold_start, summarize_start
from ..analysis.lineage import link_entry
from ..analysis.verdict import Judgement, find_missing_baseline, find_redeclaration
from ..backends.python.locations import is_own_file
from ..backends.sources import is_source, parse_source
from ..baselines.entry import Baseline, Entry
from ..errors import BenchError
from ..results import Finding, Latency, Result, combine_findings
from ..runner.case import Case, Outcome, RunConfig, load_reference
from .channel import Child
from .start_profile import Start, build_start_entry

_TARGET = re.compile(r"([^\W\d][\w.]*)(?::([^\W\d]\w*))?")
_RUNTIME_MODULES = {
    "onnx": ["onnxruntime"],
    "torchvision": ["torch", "torchvision"],
    "huggingface": ["torch", "transformers"],
}
_PASS_START_COUNT, _SAVE_START_COUNT, _MAX_START_COUNT = 2, 4, 6
_UNSUPPORTED_OPTIONS = ("scenario", "instances", "setup", "output_tolerance", "max_p99", "min_throughput", "max_memory")


def _describe_target(case: Case) -> dict[str, Any]:
    for name in _UNSUPPORTED_OPTIONS:
        if (value := getattr(case.options, name)) is not None:
            raise BenchError(f"{name}={value!r} does not apply to a cold start")
    target = case.model
    if isinstance(target, str | os.PathLike) and is_source(target, case.directories):
        modules = _RUNTIME_MODULES.get(parse_source(target, case.directories).kind, ["torch"])
        return {"modules": modules, "function": None, "is_source": True, "path": sys.path}
    if not (isinstance(target, str) and (match := _TARGET.fullmatch(target.strip()))):
        shown = repr(target) if isinstance(target, str) else f"a {type(target).__name__}"
        raise BenchError(f'target: expected a source, "package.module" or "package.module:function"; got {shown}')
    path = [*sys.path, *map(str, case.directories)]
    with suppress(ImportError, ValueError):  # An import hook of this process may have redirected the package.
        if (
            (spec := find_spec(match[1].partition(".")[0]))
            and spec.origin
            and is_own_file(spec.origin)
            and spec.has_location
        ):
            path.insert(0, str(Path(spec.origin).parents[bool(spec.submodule_search_locations)]))
    return {"modules": [match[1]], "function": match[2], "is_source": False, "path": path}


def _run_start(case: Case, request: dict[str, Any]) -> Start:
    """Adds to `request` what later starts need not find again. A start that had to find it is not counted."""
    options = replace(
        case.options, input_cycle=None if case.options.input_cycle is None else [next(iter(case.options.input_cycle))]
    )
    try:
        pickled = pickle.dumps((case.model, case.inputs, options, case.directories))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise BenchError(f"the inputs and options of a cold start have to be picklable: {error}") from None
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("COV_CORE", "COVERAGE_"))}
    child = Child(f"{__package__}.start_child", environment=environment)
    try:
        (path := child.directory.path / "case").write_bytes(pickled)
        child.timeout = case.options.hang_timeout
        child.send(request | {"case": str(path), "index_limits": (index_limits := request.get("index_limits", {}))})
        start = convert(child.receive(), Start)
    finally:
        child.kill()
    request["index_limits"] = start.index_limits
    return start if start.index_limits == index_limits else _run_start(case, request)


def record_cold_start(case: Case) -> tuple[Entry, list[str]]:
    """Return an entry, and the files of the user's own modules that the start imported."""
    request = _describe_target(case)
    starts = [_run_start(case, request) for _ in range(_SAVE_START_COUNT)]
    return build_start_entry(case, starts, None), [
        each.file for each in starts[0].modules if each.file and is_own_file(each.file)
    ]


def _find_missing(old: Baseline | None, stored: Sequence[Baseline], entry: Entry, config: RunConfig) -> Finding | None:
    if old is None:
        return find_missing_baseline(stored, config.revision.name if config.revision else None)
    return None if config.revision else find_redeclaration(old.entry, entry)


def run_cold_start(case: Case, stored: Sequence[Baseline], config: RunConfig) -> Outcome:
    options, request, starts = case.options, _describe_target(case), list[Start]()
    if config.once:
        _run_start(case, request)
        return Outcome(Result(id=case.id, device=options.device or "cpu"))
    old, missing = None, None
    while True:
        config.progress(f"start {len(starts) + 1}")
        starts.append(_run_start(case, request))
        entry = build_start_entry(case, starts, config.machine)
        if len(starts) == 1 and options.baseline:
            old = load_reference(stored, entry, config)
            missing = _find_missing(old, stored, entry, config)
        judgement, changes = Judgement([missing] if missing else []), tuple[str, ...]()
        if old and not missing:
            judgement, changes = judge_cold_start(old.entry, entry, options)
        over_budget, verdict = check_start_budgets(entry, options), combine_findings(judgement.findings)
        should_save = config.save or (config.should_export_baseline and verdict != "inconclusive")
        is_outdated = old is None or old.entry.machine != entry.machine or config.should_rewrite
        should_save &= options.baseline and (verdict != "unchanged" or is_outdated)
        required_count = _SAVE_START_COUNT if should_save else _PASS_START_COUNT
        # Further starts lower the best times, and the waits that keep a slower line from counting.
        is_slower = judgement.comparison and judgement.comparison.latency_change > 2 * options.latency_tolerance
        if over_budget or is_slower or verdict in ("regressed", "inconclusive", "improved"):
            required_count = _MAX_START_COUNT
        if len(starts) >= (options.iterations or required_count):
            break
    findings = [*([] if config.save and options.baseline else judgement.findings), *over_budget]
    times = sorted(start.seconds for start in starts)
    result = Result(
        id=case.id,
        verdict=combine_findings([*findings, *[Finding("saved", "")] * (config.save and options.baseline)]),
        machine=entry.machine,
        device=options.device or "cpu",
        latency=Latency(
            median=times[(len(times) - 1) // 2], mean=sum(times) / len(times), min=times[0], calls=len(times)
        ),
        cold_start=summarize_start(entry),
        comparison=judgement.comparison,
        findings=tuple(findings),
        changes=changes,
        samples=tuple(start.seconds for start in starts),
    )
    entry = link_entry(old.entry, entry, judgement, changes[0] if changes else "") if old else entry
    generation = compute_generation(old.entry if old else None, entry, verdict in ("regressed", "improved"))
    measured = Baseline(structs.replace(entry, generation=generation)) if options.baseline else None
    return Outcome(result, measured, should_save)

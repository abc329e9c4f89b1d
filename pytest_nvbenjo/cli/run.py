"""`nvbenjo-bench run`."""

import hashlib
import os
import re
import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from ..api import iter_cases, measure_case
from ..baselines.store import Store
from ..errors import BenchError, describe_exception
from ..inputs.examples import describe_value
from ..processes.pickled import Children
from ..report import review
from ..report.remedies import append_remedies, describe_acceptance, join_command
from ..report.run import build_run
from ..results import Finding, create_error_result
from ..runner.case import Case, Outcome, RunConfig, make_serializable, replace_result
from ..runner.compare_models import compare_models, create_group
from ..runner.generation import run_with_first_token
from ..system.git import get_head_commit
from ..terminal import escape_line, escape_lines
from . import flags, output
from .suite import read_suite


def normalize_source(source: str) -> str:
    """Return the id of a source: the same for every spelling of its path, and never an absolute path."""
    prefix, name = re.findall(r"(?s)^(\w{2,}:)?(.*)", source)[0]
    if not os.path.exists(path := Path(os.path.abspath(os.path.expanduser(name)))):
        return source
    prefix = "" if prefix == "onnx:" else prefix
    for base in (Path.cwd(), Path(os.environ.get("PWD", "."))):  # They differ behind a symlink.
        if path.is_relative_to(base) and base.resolve() == Path.cwd():
            return f"{prefix}{path.relative_to(base).as_posix()}"
    if not os.path.isabs(os.path.expanduser(name)):
        return f"{prefix}{Path(os.path.relpath(path)).as_posix()}"
    return f"{prefix}{hashlib.sha256(os.fsencode(path.parent)).hexdigest()[:8]}/{path.name}"


def _list_cases(arguments: Namespace, store: Store | None) -> list[Case]:
    options, path = flags.parse_flags(arguments), Path(arguments.model).expanduser()
    if path.suffix.lower() in (".yaml", ".yml"):
        models = read_suite(path).items()
        return [
            case for name, layers in models for case in iter_cases(name, [options, *layers], [Path.cwd(), path.parent])
        ]
    normalized, verbatim = (
        list(iter_cases(options.get("name", name), [options, {"model": arguments.model}], [Path.cwd()]))
        for name in (normalize_source(arguments.model), arguments.model)
    )
    if store is None or arguments.save:
        return normalized
    # Format 1 keyed an entry by the source as it was typed.
    return [
        old if store.find_entries(old.id) and not store.find_entries(new.id) else new
        for new, old in zip(normalized, verbatim, strict=True)
    ]


def _measure_case(
    case: Case, arguments: Namespace, config: RunConfig, children: Children, store: Store | None
) -> list[Outcome]:
    if arguments.others:
        models = {normalize_source(source): source for source in (arguments.model, *arguments.others)}
        return compare_models(
            create_group(replace(case, id=case.id.replace(next(iter(models)), "compared", 1)), models), config
        )
    if arguments.cold_start:
        case = replace(case, id=f"{case.id}::cold start", is_cold_start=True)
    return (
        run_with_first_token(case, lambda each: measure_case(each, config, children, store))
        if store
        else [measure_case(case, config, children)]
    )


def _format_save_command(arguments: Namespace) -> str:
    return join_command(["nvbenjo-bench", "run", "--save", *arguments.command_line[1:]])


def _get_remedy_command(finding: Finding) -> str | None:
    """Paired runs need pytest. The command line is not repeated: it would reach the reports, and may hold a token."""
    return "repeat this command with --save" if finding.remedy == "save" else None


def run_command(arguments: Namespace) -> int:
    output.get_report_paths(arguments)
    arguments.save |= arguments.save_all
    if arguments.reason is not None and not arguments.save:
        raise BenchError(f"--reason={arguments.reason!r} needs --save")
    if arguments.others and (arguments.save or arguments.directory or arguments.cold_start):
        raise BenchError(f"{arguments.others[0]}: a comparison of sources takes no --save, --baseline or --cold-start")
    if arguments.directory and not arguments.save and not arguments.directory.is_dir():
        raise BenchError(f"--baseline={arguments.directory}: there is no such directory. Create it with --save")
    store = Store(arguments.directory or Path("bench_baselines")) if arguments.directory or arguments.save else None
    cases, policy = _list_cases(arguments, store), output.get_policy(arguments)
    config = RunConfig(
        save=arguments.save, should_rewrite=arguments.save_all, should_export_baseline=bool(store and arguments.json)
    )
    outcomes: list[Outcome] = []
    children = Children()
    try:
        for case in cases:
            try:
                measured = _measure_case(case, arguments, config, children, store)
            except Exception as error:
                is_skipped = policy.should_skip(error) and len(cases) > 1
                if not is_skipped:
                    outcomes.append(
                        Outcome(create_error_result(case.id, f"the run failed: {describe_exception(error)}"))
                    )
                if len(cases) == 1:
                    raise
                reason = error if isinstance(error, BenchError) else repr(error)
                print(escape_lines(f"{'skipped' if is_skipped else 'error'}: {case.id}: {reason}"), file=sys.stderr)
                continue
            for outcome in measured:
                if outcome.measured and not arguments.cold_start:
                    inputs, outputs = outcome.measured.entry.declared["inputs"], describe_value(outcome.result.output)
                    lines = outcome.result.id, f"  inputs: {inputs or 'none'}", f"  outputs: {outputs}"
                    print(*map(escape_line, lines), sep="\n", flush=True)
                if arguments.save and policy.should_fail(outcome.result):
                    outcome = structs.replace(outcome, should_save=False)
                result = append_remedies(outcome.result, _get_remedy_command)
                outcomes.append(make_serializable(replace_result(outcome, result)))
    finally:  # What has finished is kept, also after Ctrl-C.
        children.close()
        run = build_run(outcomes, {}, get_head_commit(Path.cwd()))
        code = output.report_runs([run], arguments) if outcomes else 2
        if store and arguments.save:
            review.apply_updates(updates := review.plan_updates(run, store), store, arguments.reason)
            for line in (*review.describe_updates(updates), *review.describe_totals(updates, store)):
                print(escape_line(line))
        elif store and (label := describe_acceptance(run.results)):
            print(escape_line(f"{label}: {_format_save_command(arguments)}"))
    return 2 if any(result.verdict == "error" for result in run.results) else code

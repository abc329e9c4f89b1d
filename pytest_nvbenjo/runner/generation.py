"""Gates a language model's first token as a case of its own, so that decoding cannot hide a slower prefill."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from msgspec import structs

from ..analysis.generation import judge_time_per_token
from ..options import OPTIONS
from ..results import add_finding, combine_findings
from .case import Case, Outcome

FIRST_TOKEN_SUFFIX = "::first token"
_NO_BUDGETS: dict[str, Any] = {name: None for name, option in OPTIONS.items() if option.metadata["group"] == "Budgets"}


def run_with_first_token(case: Case, run: Callable[[Case], Outcome]) -> list[Outcome]:
    """Return the case's outcome, and for `generate` that of its first token."""
    options, whole = case.options, run(case)
    if whole.result.generation is None or whole.result.generation.tokens == 1 or not options.baseline:
        return [whole]
    first_options = replace(
        options,
        generate={**(options.generate or {}), "max_new_tokens": 1},
        measure_memory=False,
        output_tolerance=None,
        **_NO_BUDGETS,
    )
    first = run(replace(case, id=case.id + FIRST_TOKEN_SUFFIX, options=first_options))
    result = whole.result
    for finding in judge_time_per_token(result, first.result):
        result = add_finding(result, finding)
    if first.result.verdict == "new" and whole.is_first_token_optional:
        findings = tuple(structs.replace(finding, kind="absent") for finding in first.result.findings)
        first = structs.replace(
            first, result=structs.replace(first.result, findings=findings, verdict=combine_findings(findings))
        )
    return [structs.replace(whole, result=result), first]

"""Appends to a finding the command that settles it, in the syntax of the interface that reports it."""

import re
import shlex
from collections.abc import Callable, Iterable

from msgspec import structs

from ..results import Finding, Result

_PURPOSES = {
    "save": "To save it again",
    "paired run": "To measure both revisions on this machine",
    "upgrade": "To measure the upgrade",
    "longer run": "To measure for longer",
}


def join_command(arguments: Iterable[str]) -> str:
    """Double quotes work in every shell, so they are preferred where their content needs no escapes."""

    def quote_argument(argument: str) -> str:
        needs_quotes = shlex.quote(argument) != argument
        return (
            f'"{argument}"' if needs_quotes and re.fullmatch(r"[\w./:\[\] ,=+@-]+", argument) else shlex.quote(argument)
        )

    return " ".join(map(quote_argument, arguments))


def append_remedies(result: Result, get_command: Callable[[Finding], str | None]) -> Result:
    """`get_command` returns `None` for a remedy that the interface does not have."""
    findings = tuple(
        structs.replace(finding, text=f"{finding.text}. {_PURPOSES[finding.remedy]}: {command}")
        if finding.remedy and (command := get_command(finding))
        else finding
        for finding in result.findings
    )
    return structs.replace(result, findings=findings)


def describe_acceptance(results: Iterable[Result]) -> str | None:
    """Return the text that precedes the command which accepts these results; `None` if no save would pass them."""
    verdicts = {finding.verdict for result in results for finding in result.findings if finding.kind != "budget"}
    return "if this is intended" if "regressed" in verdicts else "to record it" if "new" in verdicts else None

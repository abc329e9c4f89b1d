"""Keeps users' text inert in a terminal and in a CI log."""

import re

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")
# GitHub Actions and Azure Pipelines read `::` at the start of a line, and `##[` or `##vso[` anywhere, as a command.
_COMMAND_START = re.compile(r"(^\s*:(?=:)|#(?=#(?:vso)?\[))")


def escape_line(line: str) -> str:
    """Return one line, without control characters or workflow commands."""
    return _COMMAND_START.sub(r"\1\\", _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], line))


def escape_lines(text: str) -> str:
    return "\n".join(map(escape_line, text.split("\n")))

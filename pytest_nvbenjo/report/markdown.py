"""A run as a pull request's comment, and as GitHub's annotations."""

import re
from collections.abc import Iterable
from itertools import accumulate

from ..results import Result
from . import text
from .run import Run

_MAX_LENGTH = 65_000
"""GitHub's limit for a comment is 65,536 characters. The difference is for the last line."""
_MAX_DETAIL_LENGTH = 4000
_MAX_ID_LENGTH = 500


def _format_code(line: str) -> str:
    """In a code span nothing is markup, a mention or a link."""
    line = " ".join(line.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"


def _count_characters(line: str) -> int:
    """Bytes are an upper bound on however GitHub counts a line and its end."""
    return len(line.encode(errors="replace")) + 1


def _truncate_blocks(blocks: Iterable[str], limit: int) -> list[str]:
    sizes = accumulate(map(_count_characters, blocks := list(blocks)))
    return blocks[: sum(size <= limit for size in sizes)]


def _format_details(result: Result) -> str:
    # An indented block is code whatever it holds, and has no fence to break out of.
    body = "".join(f"    {part}\n" for line in text.format_details(result) for part in line.splitlines())
    return f"### {result.verdict}: {_format_code(result.id[:_MAX_ID_LENGTH])}\n\n{body[:_MAX_DETAIL_LENGTH].rstrip()}\n"


def render_run(run: Run) -> str:
    """The most severe results come first, and the rest is left out where the comment would be too long."""
    results = text.sort_by_severity(run.results)
    notable = [result for result in results if result.verdict in text.NOTABLE_VERDICTS]
    lines = ["## Model benchmarks", "", text.format_verdict_counts(results), ""]
    lines += _truncate_blocks(map(_format_details, notable), _MAX_LENGTH // 2)
    if results:
        headers, rows = text.build_table(results)
        rows = [[_format_code(row[0][:_MAX_ID_LENGTH]).replace("|", "\\|"), *row[1:]] for row in rows]
        table = (f"|{'|'.join(row)}|" for row in (headers, ["-"] * len(headers), *rows))
        shown = _truncate_blocks(table, _MAX_LENGTH - sum(map(_count_characters, lines)))
        omitted = results[len(shown) - 2 :]
        lines += [
            *shown,
            "",
            *[f"{len(omitted)} more results do not fit: {text.format_verdict_counts(omitted)}\n"] * bool(omitted),
        ]
    return "\n".join(lines)


def format_annotations(run: Run, prefix: str = "") -> list[str]:
    """`prefix` is the path of pytest's rootdir within the repository."""

    def escape_value(value: str, characters: str) -> str:
        return re.sub(f"[%\r\n{characters}]", lambda match: f"%{ord(match[0]):02X}", value)

    levels = {"regressed": "error", "error": "error", "inconclusive": "warning"}
    return [
        f"::{level} file={escape_value(prefix + result.id.partition('::')[0], ':,')},"
        f"title={escape_value(result.id, ':,')}::" + escape_value("\n".join(text.format_details(result)), "")
        for result in text.sort_by_severity(run.results)
        if (level := levels.get(result.verdict or ""))
    ]

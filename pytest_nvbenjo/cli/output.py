"""What the commands that produce results print and write."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from ..options import REPORTS
from ..policy import Policy, is_ci
from ..report import files, text
from ..report.run import Run


def get_policy(arguments: Namespace) -> Policy:
    return Policy(is_ci(), getattr(arguments, "strict", False))


def get_report_paths(arguments: Namespace) -> dict[str, Path]:
    """Raises if a report would replace a file of another kind."""
    paths = {kind: path for kind in REPORTS if (path := getattr(arguments, kind.replace("-", "_")))}
    for kind, path in paths.items():
        files.check_target(kind, path)
    return paths


def report_runs(runs: Sequence[Run], arguments: Namespace) -> int:
    """Print the last run, write the reports, and return the exit code."""
    print(*text.format_summary(runs[-1].results), sep="\n")
    for kind, path in get_report_paths(arguments).items():
        files.write_report(kind, runs, path)
    return int(any(map(get_policy(arguments).should_fail, runs[-1].results)))

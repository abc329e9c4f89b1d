"""`nvbenjo-bench history`."""

import sys
from argparse import Namespace

from ..baselines.log import read_commits
from ..errors import BenchError
from ..report import files, html
from ..report.history import build_history, render_text
from ..system.git import is_shallow
from ..terminal import escape_line
from .selection import compile_matcher


def run_command(arguments: Namespace) -> int:
    matches = compile_matcher(arguments.k)
    if arguments.html:
        files.check_target("history", arguments.html)
    commits = read_commits(arguments.directory)
    history = {name: rows for name, rows in build_history(commits).items() if matches(name)}
    if not history:
        selection = f" that matches {arguments.k!r}" * bool(arguments.k)
        raise BenchError(f"{arguments.directory} has no committed baseline{selection}")
    print(render_text(history))
    warnings = [
        f"{path} is damaged in commit {each.hash}, and was left out" for each in commits for path in each.damaged_paths
    ]
    warnings += ["this clone is shallow. For the earlier commits: git fetch --unshallow"] * is_shallow(
        arguments.directory
    )
    for warning in warnings:
        print(escape_line(f"warning: {warning}"), file=sys.stderr)
    if arguments.html:
        files.write_content("history", html.render_history(history).encode(), arguments.html)
    return 0

"""`nvbenjo-bench report`."""

from argparse import Namespace

from ..report import run as runs
from . import output


def run_command(arguments: Namespace) -> int:
    output.report_runs(sorted(map(runs.read_run, arguments.runs), key=lambda run: run.created_at), arguments)
    return 0

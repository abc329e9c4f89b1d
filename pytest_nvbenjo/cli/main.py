"""`nvbenjo-bench`. Exit codes: 0 passed, 1 a failed gate, 2 an error in the command or its input."""

import argparse
import io
import sys
import traceback
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from ..errors import BenchError
from ..options import MATRIX_AXES, OPTIONS, REPORTS
from ..terminal import escape_lines

_NEEDS_PYTHON = ("transfer", "input_cycle", "baseline", "setup")


def _add_reports(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reports")
    for name, text in REPORTS.items():
        group.add_argument(f"--{name}", metavar="PATH", type=Path, help=f"write {text}")


def _add_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("options", "Lists are comma-separated. Mappings are key=value,key=value or YAML.")
    group.add_argument("--inputs", metavar="PATH", help=".npy or .npz file of inputs")
    for axis, single in MATRIX_AXES.items():
        group.add_argument(
            f"--{axis.replace('_', '-')}", metavar="LIST", help=f"one case for each {single.replace('_', ' ')}"
        )
    group.add_argument("--runtime-options", metavar="YAML", help="one case for each label: {label: {option: value}}")
    for name, option in OPTIONS.items():
        if name not in _NEEDS_PYTHON:
            text = option.metadata["help"].replace("`", "")
            group.add_argument(f"--{name.replace('_', '-')}", metavar="VALUE", nargs="?", const="true", help=text)


def create_parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="nvbenjo-bench",
        description="Latency and memory of PyTorch and ONNX models.",
        epilog="Exit codes: 0 passed, 1 a failed gate, 2 an error.",
    )
    commands = top.add_subparsers(dest="command", required=True)

    def add_command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    run = add_command("run", "measure a model, or the models of an nvbenjo YAML file")
    run.add_argument("model", help="a model's file or source, such as torchvision:resnet18, or a .yaml file")
    run.add_argument("others", nargs="*", metavar="other", help="more sources, each compared with the first")
    run.add_argument(
        "--cold-start", action="store_true", help="gate import, load and first call, in fresh interpreters"
    )
    run.add_argument(
        "--baseline", dest="directory", metavar="DIR", type=Path, help="compare with the baselines in this directory"
    )
    run.add_argument("--save", action="store_true", help="record baselines, in --baseline or ./bench_baselines")
    run.add_argument("--save-all", action="store_true", help="as --save, and rewrite entries within tolerance too")
    run.add_argument("--strict", action="store_true", help="fail whatever was not compared to a conclusion")
    _add_reports(run)
    _add_options(run)

    profile = add_command("profile", "time for each operator type and each node or module")
    profile.add_argument("model", help="a model's file or source, or a .json profile written by ONNX Runtime")
    profile.add_argument(
        "--output", metavar="DIR", type=Path, help="write the tables as CSV, a chart and the raw trace"
    )
    profile.add_argument("--sort", choices=("time", "deviation", "calls", "name"), default="time")
    profile.add_argument("--top", metavar="N", type=int, default=20, help="rows to print of each table")
    _add_options(profile)

    compare = add_command("compare", "compare two saved runs or baseline directories")
    compare.add_argument("old", type=Path)
    compare.add_argument("new", type=Path)
    for name in ("latency_tolerance", "memory_tolerance"):
        compare.add_argument(f"--{name.replace('_', '-')}", metavar="VALUE", help=OPTIONS[name].metadata["help"])
    _add_reports(compare)

    accept = add_command("accept", "adopt a run, such as CI's, as the baseline")
    accept.add_argument("run", type=Path, help="a file written by --bench-json")
    accept.add_argument("tests", nargs="*", metavar="test", help="only these tests or files, by their full ids")
    accept.add_argument("--dry-run", action="store_true", help="show the old and new figures, and write nothing")
    accept.add_argument("--force", action="store_true", help="also adopt a leak, or a run older than the baseline")

    history = add_command("history", "each test's accepted changes, from the git log of the baselines")
    history.add_argument("--html", metavar="PATH", type=Path, help="write a page with charts")

    for each in (run, accept):
        each.add_argument("--reason", metavar="TEXT", help="store why the changes were accepted")
    for each in (accept, history):
        each.add_argument("-k", metavar="EXPR", default="", help="only tests that match, as with pytest -k")
        each.add_argument("--baseline", dest="directory", metavar="DIR", type=Path, default=Path("bench_baselines"))

    report = add_command("report", "render saved runs; several give a chart of the measured changes")
    report.add_argument("runs", nargs="+", type=Path)
    _add_reports(report)

    add_command("doctor", "describe the machine, what is installed, and the smallest change that it can resolve")
    return top


def main(command_line: Sequence[str] | None = None) -> int:
    arguments = create_parser().parse_args(command_line)
    arguments.command_line = list(sys.argv[1:] if command_line is None else command_line)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name that the terminal cannot show must not stop a save.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code: int = import_module(f"{__package__}.{arguments.command}").run_command(arguments)
    except BenchError as error:
        print(escape_lines(f"error: {error}"), file=sys.stderr)
        return 2
    except Exception:  # Python's own exit code, 1, would read as a regression.
        traceback.print_exc()
        return 2
    return code

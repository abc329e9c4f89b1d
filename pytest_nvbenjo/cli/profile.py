"""`nvbenjo-bench profile`."""

from argparse import Namespace
from pathlib import Path

from ..api import iter_cases
from ..backends.onnx import events as onnx_events
from ..baselines.store import get_file_stem
from ..options import parse_options
from ..report import profiles
from ..results import Event
from ..runner.case import RunConfig
from ..runner.run_case import profile_case
from ..system.temporary import GuardedDirectory
from . import flags


def run_command(arguments: Namespace) -> int:
    options = flags.parse_flags(arguments)

    def report_profile(name: str, events: list[Event]) -> None:
        print(name, profiles.render_tables(events, arguments.sort, arguments.top), sep="\n")
        if arguments.output:
            profiles.write_profile(events, arguments.output / get_file_stem(name), arguments.sort)

    if arguments.model.lower().endswith(".json"):
        report_profile(
            arguments.model,
            onnx_events.read_events(Path(arguments.model).expanduser(), parse_options(options).get("warmup", 1)),
        )
        return 0
    with GuardedDirectory() as directory:
        for case in iter_cases(arguments.model, [options], [Path.cwd()]):
            report_profile(
                case.id,
                profile_case(case, RunConfig(profile=(arguments.output or directory.path) / get_file_stem(case.id))),
            )
    return 0

"""Writes options.md from the records that define the options and flags."""

from itertools import groupby
from pathlib import Path

from pytest_nvbenjo.options import OPTIONS
from pytest_nvbenjo.plugin import settings

INTRODUCTION = """\
<!-- Written by make_options.py. -->
# Options

An option is taken from the call, the marker (function, class, module), pytest's command line, the ini file or its
default, in that order. One that is marked *global* is also a flag and an ini key: `latency_tolerance` is
`--bench-latency-tolerance` and `bench_latency_tolerance`. A change to one that is marked *declares* makes the test
`new`.

Quantities carry units: `"5%"`, `"20ms"`, `"1.5 GiB"`, `"100/s"`. A marker also takes
[the matrix](models.md#the-matrix): `devices`, `precisions`, `batch_sizes` and `runtime_options`.
"""


class Flags:
    """Stands in for pytest's parser."""

    def __init__(self):
        self.flags, self.keys = {}, set()

    def getgroup(self, *names):
        return self

    def addoption(self, flag, help, metavar=None, action=None):
        self.flags[flag] = (f"{flag}={metavar}" if metavar else flag), help

    def addini(self, key, *details):
        self.keys.add(key)


def render_reference():
    lines = [INTRODUCTION]
    groups = list(dict.fromkeys(option.metadata["group"] for option in OPTIONS.values()))
    ordered = sorted(OPTIONS.values(), key=lambda option: groups.index(option.metadata["group"]))
    for group, options in groupby(ordered, lambda option: option.metadata["group"]):
        lines += [f"## {group}", "", "| Option | Default | Meaning | |", "|---|---|---|---|"]
        for option in options:
            metadata = option.metadata
            default = "" if metadata["shown"] is None else f"`{metadata['shown']}`"
            marks = ", ".join(["global"] * metadata["flag"] + ["declares"] * metadata["declares"])
            lines.append(f"| `{option.name}` | {default} | {metadata['help']} | {marks} |")
        lines.append("")
    settings.add_options(parser := Flags())
    lines += ["## Other flags of pytest", "", "| Flag | Ini key | Does |", "|---|---|---|"]
    for flag, (written, text) in parser.flags.items():
        key = flag.removeprefix("--").replace("-", "_")
        option = OPTIONS.get(key.removeprefix("bench_"))
        if not (option and option.metadata["flag"]):
            lines.append(f"| `{written}` | {f'`{key}`' * (key in parser.keys)} | {text} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("options.md").write_text(render_reference(), encoding="utf-8")

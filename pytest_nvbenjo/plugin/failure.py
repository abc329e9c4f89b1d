"""The message of a failed test, and the commands that it suggests. Each works when pasted where pytest was started."""

import os
from pathlib import Path

import pytest

from ..report import text
from ..report.remedies import describe_acceptance, join_command
from ..results import Finding, Result
from ..terminal import escape_line
from .settings import GLOBAL_OPTIONS, SETTINGS

_CONTEXT_FLAGS = {
    "rootdir": "--rootdir",
    "inifilename": "--config-file",
    **{f"bench_{name}": f"--bench-{name.replace('_', '-')}" for name in ("baseline", "machine", *GLOBAL_OPTIONS)},
}
"""They decide what is measured and where it is stored, so a suggested command repeats them."""


def _get_relative_path(config: pytest.Config, path: Path) -> str:
    return os.path.relpath(path, config.invocation_params.dir).replace(os.sep, "/")


def format_pytest_command(config: pytest.Config, flags: list[str], test: str | None = None) -> str:
    """Without `test`, the command selects the paths and the `-k` expression of this run."""
    context = [f"{flag}={value}" for name, flag in _CONTEXT_FLAGS.items() if (value := config.getoption(name, None))]
    if test:
        file, _, name = test.partition("::")
        selection = [f"{_get_relative_path(config, config.rootpath / file)}::{name}"]
    else:
        selection = [*config.option.file_or_dir, *["-k", config.option.keyword] * bool(config.option.keyword)]
    return join_command(["pytest", *context, *flags, *selection])


def format_save_command(config: pytest.Config, test: str | None = None) -> str:
    """A save on a laptop would not replace a CI runner's own entry, so there the run itself is adopted."""
    settings = config.stash[SETTINGS]
    if settings.has_revision:  # The stored baseline may be too coarse to show what the paired run does.
        return format_pytest_command(config, ["--bench-save-all"], test)
    if not (settings.policy.is_ci and (run := settings.reports.get("json"))) or settings.against_versions:
        return format_pytest_command(config, ["--bench-save"], test)
    directory = _get_relative_path(config, settings.directory)
    flags = [f"--baseline={directory}"] * (directory != "bench_baselines")
    return join_command(["nvbenjo-bench", "accept", _get_relative_path(config, run), *filter(None, [test]), *flags])


def format_remedy_command(config: pytest.Config, test: str, result: Result, finding: Finding) -> str:
    settings = config.stash[SETTINGS]
    commit = (result.comparison and result.comparison.baseline_commit) or "HEAD"
    against = f"--bench-against={settings.against or commit}"
    other_side = [f"--bench-against-python={settings.against_python}"] * bool(settings.against_python)
    other_side += ["--bench-against-versions"] * settings.against_versions
    flags = {
        "save": ["--bench-save-all"],
        "paired run": [against, *other_side],
        "upgrade": ["--bench-against-versions", *[against] * bool(settings.against)],
        "longer run": ["--bench-max-time=60s", *other_side, *[against] * bool(settings.against or not other_side)],
    }
    return format_pytest_command(config, flags[finding.remedy], test)


def format_failure(config: pytest.Config, test: str, results: list[Result]) -> str | None:
    failed = list(filter(config.stash[SETTINGS].policy.should_fail, results))
    if not failed:
        return None
    lines = []
    for result in failed:
        lines += [f"{result.id.removeprefix(f'{test}::')}:"] * (result.id != test) + text.format_details(result)
    if label := describe_acceptance(failed):
        command = format_save_command(config, test)
        has_leak = any(finding.metric == "growth_per_call" for result in failed for finding in result.findings)
        lines.append(f"{label}: {command}" + " --force" * (has_leak and command.startswith("nvbenjo-bench")))
    return "\n".join(map(escape_line, lines))

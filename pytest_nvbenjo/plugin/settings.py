"""pytest's flags and ini keys, read into one frozen value."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from ..errors import BenchError
from ..options import OPTIONS, REPORTS, parse_options
from ..policy import Policy, is_ci

MESSAGE = "nvbenjo"
"""The key of the data that the controller and the workers exchange."""
WORKER = "nvbenjo-worker"
CHILD = "nvbenjo-child"


@dataclass(frozen=True)
class Settings:
    save: bool
    save_all: bool
    reason: str | None
    prune: bool
    directory: Path
    machine: str | None
    against: str | None
    against_python: str | None
    against_versions: bool
    policy: Policy
    only: bool
    skip: bool
    once: bool
    reports: dict[str, Path]
    profile: Path | None
    layers: tuple[dict[str, Any], dict[str, Any]]
    """Options from the command line, and from the ini file."""

    @property
    def has_revision(self) -> bool:
        return bool(self.against or self.against_python)

    @property
    def requires_results(self) -> bool:
        """Whether a run that measures nothing fails."""
        return self.save or self.has_revision or self.against_versions or self.only or self.policy.is_strict

    @property
    def requires_comparison(self) -> bool:
        """Whether a selected benchmark that was not compared fails."""
        return self.policy.requires_comparison and not (self.save or self.prune or self.once or self.skip)


SETTINGS = pytest.StashKey[Settings]()
GLOBAL_OPTIONS = [name for name, option in OPTIONS.items() if option.metadata["flag"]]
# TOML has numbers and booleans of its own, which earlier releases of pytest cannot take beside strings.
_SCALAR: Any = str | bool | int | float if pytest.version_tuple >= (9, 2) else "string"


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("nvbenjo", "model benchmarks (pytest-nvbenjo)").addoption
    add("--bench-save", action="store_true", help="record the selected tests as baselines")
    add("--bench-save-all", action="store_true", help="the same, and rewrite entries that are within tolerance too")
    add("--bench-reason", metavar="TEXT", help="store why the saved changes were accepted")
    add("--bench-prune", action="store_true", help="remove baselines whose tests no longer exist")
    add("--bench-against", metavar="REF", help="compare with this git revision, measured now")
    add("--bench-against-python", metavar="PATH", help="run the other side in this interpreter")
    add(
        "--bench-against-versions",
        action="store_true",
        help="measure an upgrade of torch or onnxruntime against the baseline's release, which uv installs",
    )
    add("--bench-only", action="store_true", help="run benchmarks only")
    add("--bench-skip", action="store_true", help="skip benchmarks")
    add("--bench-once", action="store_true", help="call each model once, unmeasured")
    add("--bench-profile", metavar="DIR", help="write per-operator tables and traces")
    for name, kind, keywords, text in (
        ("baseline", "string", {"metavar": "DIR"}, "where baselines live; default: bench_baselines under rootdir"),
        ("machine", "string", {"metavar": "LABEL"}, "name the kind of machine instead of detecting it"),
        (
            "require",
            "args",
            {"metavar": "DEVICE", "action": "append"},
            "fail this device's tests instead of skipping them",
        ),
        ("strict", "bool", {"action": "store_true"}, "fail whatever was not compared to a conclusion"),
    ):
        add(f"--bench-{name}", help=text, **keywords)
        parser.addini(f"bench_{name}", text, kind)  # type: ignore[arg-type]
    for name, text in REPORTS.items():
        add(f"--bench-{name}", metavar="PATH", help=f"write {text}")
    for name in GLOBAL_OPTIONS:
        text = OPTIONS[name].metadata["help"].replace("`", "")
        add(f"--bench-{name.replace('_', '-')}", metavar="VALUE", help=text)
        parser.addini(f"bench_{name}", text, _SCALAR, "")


def read_settings(config: pytest.Config) -> Settings:
    def get_flag(name: str) -> Any:
        return config.getoption(f"bench_{name.replace('-', '_')}")

    def get_setting(name: str) -> Any:
        return get_flag(name) or config.getini(f"bench_{name}")

    def get_path(name: str) -> Path | None:
        return config.invocation_params.dir / Path(get_flag(name)).expanduser() if get_flag(name) else None

    try:
        command_line = parse_options({name: get_flag(name) for name in GLOBAL_OPTIONS if get_flag(name) is not None})
        ini = parse_options({name: value for name in GLOBAL_OPTIONS if (value := config.getini(f"bench_{name}")) != ""})
        require = [
            parse_options({"device": name})["device"]
            for names in get_setting("require")
            for name in names.split(",")
            if name
        ]
    except (BenchError, TypeError) as error:
        raise pytest.UsageError(f"pytest-nvbenjo: {error}") from None
    compares = any(map(get_flag, ("against", "against_python", "against_versions")))
    is_saving = get_flag("save") or get_flag("save_all")
    if compares and is_saving:
        raise pytest.UsageError("--bench-save stores a baseline and --bench-against uses none: give one of them")
    if get_flag("against_python") and get_flag("against_versions"):
        raise pytest.UsageError("give --bench-against-python or --bench-against-versions, not both")
    if get_flag("reason") is not None and not is_saving:
        raise pytest.UsageError(f"--bench-reason={get_flag('reason')!r} needs --bench-save")
    if get_setting("machine") and not any(character.isalnum() for character in get_setting("machine")):
        raise pytest.UsageError(f"--bench-machine={get_setting('machine')!r} needs a letter or a digit")
    measures = is_saving or compares
    return Settings(
        save=is_saving,
        save_all=get_flag("save_all"),
        reason=get_flag("reason"),
        against_versions=get_flag("against_versions"),
        prune=get_flag("prune"),
        directory=get_path("baseline")
        or config.rootpath / Path(config.getini("bench_baseline") or "bench_baselines").expanduser(),
        machine=get_setting("machine") or None,
        against=get_flag("against"),
        against_python=get_flag("against_python"),
        policy=Policy(is_ci(), get_setting("strict"), tuple(require)),
        only=get_flag("only"),
        skip=get_flag("skip") and not (measures or get_flag("only")),
        # From addopts, --bench-once is a default for everyday runs, as --bench-skip is.
        once=get_flag("once")
        and not measures
        and (not get_flag("only") or "--bench-once" in config.invocation_params.args),
        reports={name: file for name in REPORTS if (file := get_path(name))},
        profile=get_path("profile"),
        layers=(command_line, ini),
    )

"""Starts pytest again, with this run's arguments, as children that repeat single tests."""

import os
import shutil
import sys
from pathlib import Path

import msgspec
import pytest

from ..processes.channel import Child
from ..processes.checkout import Checkout
from ..processes.pool import Pool
from .settings import SETTINGS

_NOT_INHERITED = ("PYTEST_XDIST", "COV_CORE", "COVERAGE_")


class Children(Pool):
    def __init__(self, config: pytest.Config) -> None:
        super().__init__()
        self._config = config
        # Read before any test runs, so that one test's changes do not reach another through a cached child.
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        self.files: list[str] = []
        """The files that a child collects, relative to rootdir."""
        self.other_side: object = None
        """Identifies the revision and the environment of the cached pairs."""
        config.add_cleanup(self.close)

    def start_child(
        self, checkout: Checkout | None = None, python: str | None = None, overlay: Path | None = None
    ) -> Child:
        """With a checkout, every path in the working tree stands for its counterpart there.

        The packages in `overlay` take the place of the installed ones.
        """
        config, invocation_directory = self._config, self._config.invocation_params.dir

        def map_paths(value: object) -> str:
            if checkout is None:
                return str(value)
            return f"{value}{os.sep}".replace(checkout.working_tree + os.sep, checkout.directory + os.sep)[:-1]

        start, root = (Path(map_paths(path.resolve())) for path in (invocation_directory, config.rootpath))
        for directory in (start, root):
            directory.mkdir(parents=True, exist_ok=True)
        python, environment = python or sys.executable, dict(self._environment)
        if overlay:
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(overlay), environment.get("PYTHONPATH")]))
        child = Child(
            f"{__package__}.child",
            python=os.path.join(invocation_directory, shutil.which(python) or os.path.expanduser(python)),
            working_directory=start,
            environment=environment,
        )
        arguments = list(map(map_paths, config.invocation_params.args))
        index = arguments.index("--") if "--" in arguments else len(arguments)
        arguments[index:index] = [f"--rootdir={root}", *self._get_overrides(child.directory.path)]
        is_importable = str(invocation_directory) in sys.path or "" in sys.path  # As under python -m pytest.
        child.send(
            {
                "arguments": arguments,
                "files": self.files,
                "checkout": msgspec.to_builtins(checkout),
                "should_log_access": checkout is not None or config.stash[SETTINGS].has_revision,
                "path": [str(start)] * is_importable,
            }
        )
        return child

    def _get_overrides(self, directory: Path) -> list[str]:
        """Return the flags that keep a child from writing to the parent's files."""
        options = vars(self._config.option)
        flags = [f"--basetemp={directory / 'temp'}", "-o", f"cache_dir={directory / 'cache'}"]
        flags += [f"--log-file={directory / 'log-file'}"] * ("log_file" in options)
        flags += [f"--debug={directory / 'debug'}"] * bool(options.get("debug"))
        flags += ["--no-cov"] * bool(options.get("cov_source"))
        return [*flags, "-W", "ignore::pytest.PytestAssertRewriteWarning"]  # The child imports us before pytest does.

"""Errors in the user's input or environment. They are shown without a traceback."""

import os
import sysconfig
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec

_DISTRIBUTION_NAMES = {"mlperf_loadgen": "mlcommons-loadgen"}


class BenchError(Exception):
    """Names the input, what was expected and the next step."""


class DeviceUnavailable(BenchError):
    """The device cannot be used here. `present` is true if the hardware exists."""

    def __init__(self, device: str, reason: str, *, present: bool = False) -> None:
        super().__init__(f"{device} is not available: {reason}")
        self.device = device
        self.present = present


class ChildError(BenchError):
    """A child process failed. Only `summary` may appear in a report: `detail` is the child's own output."""

    def __init__(self, summary: str, detail: str = "") -> None:
        super().__init__(f"{summary}\n{detail}".strip())
        self.summary = summary
        self.detail = detail


class ChildTimeout(ChildError):
    pass


class TwinUnavailable(Exception):
    """A recipe cannot be replayed in full here, so the ratio stored with it does not apply."""


def create_unknown_name_error(kind: str, name: object, known_names: Iterable[str]) -> BenchError:
    """Return the error for a misspelt `name`, with the closest of `known_names`."""
    names = sorted(known_names)
    nearest = get_close_matches(str(name), names, n=3)
    if nearest:
        return BenchError(f"unknown {kind} {name!r}; did you mean {' or '.join(map(repr, nearest))}?")
    return BenchError(f"unknown {kind} {name!r}; expected one of {', '.join(names[:50])}{' ...' * (len(names) > 50)}")


def require_modules(*modules: str) -> None:
    """Raise one error that lists all missing modules."""
    if missing := [_DISTRIBUTION_NAMES.get(module, module) for module in modules if find_spec(module) is None]:
        raise BenchError(f"this benchmark needs {' and '.join(missing)}: pip install {' '.join(missing)}")


def describe_exception(error: BaseException) -> str:
    """Return the type and the innermost location in the user's code. The text is omitted: it may hold secrets."""
    if isinstance(error, ChildError):
        return error.summary
    library_directories = (os.path.dirname(__file__), sysconfig.get_path("stdlib"), "<")
    locations = [
        f" at {os.path.basename(frame.f_code.co_filename)}:{line_number}"
        for frame, line_number in traceback.walk_tb(error.__traceback__)
        if not frame.f_code.co_filename.startswith(library_directories) and "-packages" not in frame.f_code.co_filename
    ]
    return type(error).__name__ + "".join(locations[-1:])

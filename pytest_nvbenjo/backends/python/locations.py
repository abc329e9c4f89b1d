"""Tells the user's own code from libraries, and names its lines without revealing an absolute path."""

import json
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from importlib.metadata import Distribution
from pathlib import Path
from types import FrameType

from ..sources import PACKAGE

STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALLED_FILE = re.compile(r"(.*[\\/](?:site|dist)-packages)[\\/](([^\\/]+).*)")
_ALWAYS_LIBRARIES = {"torch", "torchvision", "onnxruntime", "numpy", "pytest", "_pytest", "pluggy"}
"""Container images install these from local wheels."""


@cache
def _list_local_packages(directory: str) -> set[str]:
    """Return the top-level names that were installed from a local path or a repository, not from an index."""
    names = set()
    for path in Path(directory).glob("*.dist-info/direct_url.json"):
        distribution, origin = Distribution.at(path.parent), json.loads(path.read_bytes())
        is_local = "vcs_info" in origin or origin["url"].startswith("file:")
        if is_local and (distribution.read_text("INSTALLER") or "").strip() != "conda":
            names |= {file.parts[0] for file in distribution.files or ()}
    return names - _ALWAYS_LIBRARIES


@cache
def is_own_file(filename: str) -> bool:
    if filename.startswith((PACKAGE, "<")) or "torchinductor" in filename:
        return False
    if installed := _INSTALLED_FILE.match(filename):
        return installed[3] in _list_local_packages(installed[1])
    return not filename.startswith(STANDARD_LIBRARY)


@cache
def _shorten_path(filename: str, working_directory: str) -> str:
    if installed := _INSTALLED_FILE.match(filename):
        return installed[2].replace(os.sep, "/")
    path = Path(filename)
    roots = [Path(working_directory), *sorted(map(Path, sys.path), key=lambda root: -len(root.parts))]
    root = next((root for root in roots if len(root.parts) > 1 and path.is_relative_to(root)), path.parent)
    return path.relative_to(root).as_posix()


def format_source(filename: str, line_number: int | None) -> str:
    return f"{_shorten_path(filename, os.getcwd())}:{line_number}"


def iter_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield `frame` and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def find_own_source() -> str:
    """Return the user's innermost line that is running, within the traced call."""
    for frame in iter_frames(sys._getframe(1)):
        if frame.f_code.co_name == "trace_runtimes":
            break
        if is_own_file(frame.f_code.co_filename):
            return format_source(frame.f_code.co_filename, frame.f_lineno)
    return ""

"""Installs other releases of the runtimes with uv, in a cached directory that goes ahead of this environment's."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from ..errors import BenchError

_COMPANIONS = {"torch": ("torchvision", "torchaudio")}
"""Packages that are built against one release of a runtime."""
_PACKAGES = "site-packages"
"""Code under this name is a library's, not the user's own."""
_ERROR_LINE_COUNT = 6


def _run_uv(*arguments: str) -> str:
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    if (uv := shutil.which("uv", path=search_path)) is None:
        raise BenchError("--bench-against-versions needs uv: pip install uv")
    completed = subprocess.run(
        [uv, "--color=never", *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if completed.returncode:
        raise BenchError("\n".join(completed.stderr.strip().splitlines()[-_ERROR_LINE_COUNT:]))
    return completed.stdout.strip()


def _list_requirements(versions: Mapping[str, str], installed: Mapping[str, str]) -> list[str]:
    requirements = []
    for name, version in sorted(versions.items()):
        if not re.fullmatch(r"\d[\w.]*", release := version.partition("+")[0]):
            raise BenchError(f"the baseline's version of {name} is {version!r}; expected a release such as 1.30.0")
        distribution = f"{name}-gpu" if f"{name}-gpu" in installed else name
        requirements += [
            f"{distribution}=={release}",
            *(each for each in _COMPANIONS.get(name, ()) if each in installed),
        ]
    return requirements


def _install_requirements(requirements: list[str], installed: Mapping[str, str], directory: Path) -> None:
    """The resolver prefers the versions that are installed here, so that only the runtimes differ."""
    staging = directory.with_suffix(".tmp")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir()
    source, pins = staging / "requirements.in", staging / "requirements.txt"
    source.write_text("\n".join(requirements))
    pins.write_text("\n".join(f"{name}=={version}" for name, version in installed.items()))
    flags = ["--quiet", f"--python={sys.executable}"]
    if build := installed.get("torch", "").partition("+")[2]:
        flags.append(f"--torch-backend={build}")
    _run_uv("pip", "compile", *flags, str(source), f"--output-file={pins}")
    _run_uv(
        "pip",
        "install",
        *flags,
        "--no-deps",
        "--compile-bytecode",
        f"--target={staging / _PACKAGES}",
        f"--requirement={pins}",
    )
    staging.rename(directory)


def get_overlay(versions: Mapping[str, str]) -> Path:
    """Return a directory for `PYTHONPATH` that holds these releases and their dependencies."""
    installed = {
        re.sub(r"[-_.]+", "-", each.name).lower(): each.version
        for each in reversed(list(metadata.distributions()))
        if each.name
    }
    requirements = _list_requirements(versions, installed)
    key = (
        requirements,
        sys.version,
        sysconfig.get_platform(),
        installed.get("numpy"),
        installed.get("torch", "").partition("+")[2],
    )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pytest-nvbenjo")
    directory = cache / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_suffix(".lock")):
            if not directory.is_dir():
                _install_requirements(requirements, installed, directory)
    except OSError as error:
        raise BenchError(f"cannot write to {cache}: {error.strerror}. Set XDG_CACHE_HOME") from None
    except BenchError as error:
        is_offline = re.search(r"Failed to fetch|[Nn]etwork|dns error|[Cc]onnect", str(error))
        cause = "no package index can be reached (see UV_DEFAULT_INDEX)" if is_offline else "the installation failed"
        raise BenchError(f"cannot install {', '.join(requirements)}: {cause}\n{error}") from None
    return directory / _PACKAGES

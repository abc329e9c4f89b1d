"""Runs git."""

import os
import subprocess
from pathlib import Path

from ..errors import BenchError


def read_git_output(directory: Path, *arguments: str, input: bytes | None = None, **environment: str) -> bytes:
    try:
        return subprocess.run(
            ["git", *arguments],
            cwd=directory,
            env=os.environ | {"GIT_OPTIONAL_LOCKS": "0", **environment},
            input=input,
            capture_output=True,
            check=True,
        ).stdout
    except OSError as error:
        raise BenchError(f"cannot run git in {directory}: {error.strerror}") from None
    except subprocess.CalledProcessError as error:
        raise BenchError(f"git {arguments[0]} failed in {directory}: {os.fsdecode(error.stderr).strip()}") from None


def run_git(directory: Path, *arguments: str, **environment: str) -> str:
    return os.fsdecode(read_git_output(directory, *arguments, input=None, **environment)).removesuffix("\n")


def query_git(directory: Path, *arguments: str) -> str | None:
    """Return `None` without git, or outside a repository."""
    try:
        return run_git(directory, *arguments)
    except BenchError:
        return None


def get_head_commit(directory: Path) -> str | None:
    return query_git(directory, "rev-parse", "--short=12", "HEAD")


def is_shallow(directory: Path) -> bool:
    return query_git(directory, "rev-parse", "--is-shallow-repository") == "true"

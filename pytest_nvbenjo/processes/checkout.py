"""A git revision's files in a directory of their own. The user's tree, index and branches are only read."""

import os
import shutil
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from msgspec import Struct

from ..errors import BenchError
from ..system.git import is_shallow, query_git, run_git

MAX_COPIED_BYTES = 20 << 30
MAX_COPIED_FILE_COUNT = 100_000

_LOCK_FILES = ("*.lock", "*requirements*.txt", "*constraints*.txt", "*pylock*.toml")
_RUNTIME_PATTERN = "(^|[^a-z_-])(torch|onnxruntime([_-]gpu)?)( ?[=<>~]|-[0-9])"
_CACHE_NAMES = {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".tox", ".nox", "node_modules"}


class Checkout(Struct, frozen=True):
    working_tree: str
    directory: str
    commit: str
    created_at: float
    """A file in `directory` with an earlier modification time has not been written by the revision's tests."""
    tracked_modules: list[str]
    """The Python files that either side tracks, relative to its root."""
    ignored_paths: list[str]
    """What git ignores in the working tree. `directory` has a copy of each, unless it is in one of the next lists."""
    environments: list[str]
    oversized_paths: list[str]
    changed_lock_files: list[str]
    has_runtime_upgrade: bool
    """A changed line of those files names torch or onnxruntime."""


def _resolve_revision(directory: Path, ref: str) -> tuple[Path, str]:
    """Return the working tree's root, and the commit that `ref` names."""
    root = Path(run_git(directory, "rev-parse", "--show-toplevel")).resolve()
    if commit := query_git(root, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}"):
        return root, commit
    fetch = f"git fetch {'--unshallow ' * is_shallow(root)}origin '+refs/heads/*:refs/remotes/origin/*'"
    raise BenchError(
        f"--bench-against={ref}: {'this shallow clone' if is_shallow(root) else 'git'} has no such revision. Check the "
        f"name, or run {fetch}"
    )


def find_last_commit(path: Path) -> str:
    if not (commit := query_git(path.parent, "log", "-1", "--format=%H", "--", path.name)):
        raise BenchError("the baseline is not committed to git")
    if is_shallow(path.parent) and not run_git(path.parent, "log", "-1", "--format=%P", commit):
        raise BenchError(
            "this shallow clone lacks its commit. Run git fetch --unshallow, or check out with fetch-depth: 0"
        )
    return commit[:12]


def _export_commit(root: Path, commit: str, target: Path, index_path: Path) -> Iterator[Path]:
    """Write the commit and its submodules to `target`. Yields each repository's working tree."""
    yield root
    target.mkdir(parents=True, exist_ok=True)
    settings = ("-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false")
    for command in (["read-tree", commit], ["checkout-index", "--all", f"--prefix={target}{os.sep}"]):
        run_git(root, *settings, *command, GIT_INDEX_FILE=str(index_path))
    index_path.unlink()
    for line in run_git(root, "ls-tree", "-r", "-z", commit).split("\0"):
        metadata, _, path = line.partition("\t")
        if metadata.startswith("160000") and (root / path / ".git").exists():
            yield from _export_commit(root / path, metadata.split()[2], target / path, index_path)


def _list_files(repository: Path, *arguments: str) -> list[Path]:
    return [repository / name for name in run_git(repository, "ls-files", "-z", *arguments).split("\0") if name]


def _iter_files(path: Path, environments: list[Path]) -> Iterator[Path]:
    """Yield regular files and symlinks. Caches are skipped, and environments are appended to `environments`."""
    if path.is_symlink() or path.is_file():
        yield path
    elif (path / "pyvenv.cfg").exists() or (path / "conda-meta").exists():
        environments.append(path)
    elif path.is_dir() and path.name not in _CACHE_NAMES and os.access(path, os.R_OK | os.X_OK):
        for child in path.iterdir():
            yield from _iter_files(child, environments)


def _copy_ignored(paths: list[Path], root: Path, target: Path, max_bytes: int) -> tuple[list[Path], list[Path]]:
    """Copy the smallest paths first, within the limits. Returns the environments, and the paths beyond the limits.

    A symlink would let the revision's tests overwrite the user's files.
    """
    environments: list[Path] = []
    oversized: list[Path] = []
    groups = []
    for path in paths:
        files = list(islice(_iter_files(path, environments), MAX_COPIED_FILE_COUNT + 1))
        groups.append((sum(file.lstat().st_size for file in files), path, files))
    remaining_bytes = min(max_bytes, shutil.disk_usage(target).free // 2)
    remaining_file_count = MAX_COPIED_FILE_COUNT
    for size, path, files in sorted(groups):
        if size > remaining_bytes or len(files) > remaining_file_count:
            oversized.append(path)
            continue
        remaining_bytes, remaining_file_count = remaining_bytes - size, remaining_file_count - len(files)
        if path.is_dir() and not path.is_symlink() and path not in environments:
            (target / path.relative_to(root)).mkdir(parents=True, exist_ok=True)
        for file in files:
            if os.path.lexists(copy := target / file.relative_to(root)):
                continue
            copy.parent.mkdir(parents=True, exist_ok=True)
            if file.is_symlink():
                link = Path(os.path.realpath(file))
                copy.symlink_to(target / link.relative_to(root) if link.is_relative_to(root) else link)
            elif os.access(file, os.R_OK):
                shutil.copy2(file, copy)
    return environments, oversized


def create_checkout(directory: Path, ref: str, temporary_directory: Path, max_bytes: int | None = None) -> Checkout:
    root, commit = _resolve_revision(directory, ref)
    target = temporary_directory / "tree" / root.name
    repositories = list(_export_commit(root, commit, target, temporary_directory / "index"))
    modules = {path.relative_to(target) for path in target.rglob("*.py")}
    ignored_paths = []
    for repository in repositories:
        tracked = _list_files(repository, "--cached", "--others", "--exclude-standard", "*.py")
        modules |= {path.relative_to(root) for path in tracked}
        ignored_paths += _list_files(repository, "--others", "--ignored", "--exclude-standard", "--directory")
    ignored_paths = [
        path
        for path in ignored_paths
        if _CACHE_NAMES.isdisjoint(path.relative_to(root).parts) and not target.is_relative_to(path)
    ]
    try:
        environments, oversized_paths = _copy_ignored(ignored_paths, root, target, max_bytes or MAX_COPIED_BYTES)
    except OSError as error:
        raise BenchError(f"--bench-against cannot copy {error.filename}: {error.strerror}") from None
    locks, runtime_locks = (
        run_git(root, "-c", "diff.autoRefreshIndex=false", "diff", "--numstat", *filters, commit, "--", *_LOCK_FILES)
        for filters in ([], [f"-G{_RUNTIME_PATTERN}"])
    )

    def to_names(paths: list[Path]) -> list[str]:
        return [path.relative_to(root).as_posix() for path in paths]

    return Checkout(
        working_tree=str(root),
        directory=str(target),
        commit=commit[:12],
        created_at=time.time(),
        tracked_modules=sorted(path.as_posix() for path in modules),
        ignored_paths=to_names(ignored_paths),
        environments=to_names(environments),
        oversized_paths=to_names(oversized_paths),
        changed_lock_files=[line.split("\t")[-1] for line in locks.splitlines()],
        has_runtime_upgrade=bool(runtime_locks),
    )

"""Reads every committed version of a baseline directory's entries from git."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

import msgspec
from msgspec import Struct

from ..errors import BenchError
from ..results import Memory
from ..system.git import read_git_output, run_git
from .entry import SCHEMA, AcceptedChange, Positive, get_lineage
from .store import is_entry_name

_BLOB_BATCH_SIZE = 2000


class _Hardware(Struct):
    device: str


class LoggedEntry(Struct, frozen=True, kw_only=True, gc=False):
    """The keys of an `Entry` that a history needs. The others take most of the time to decode."""

    schema: int
    id: str
    machine: str
    hardware: _Hardware
    generation: int = 1
    memory: Memory
    saved_at: str
    change: AcceptedChange | None = None
    reason: str | None = None
    first_entry: str | None = None
    latency_factor: Positive = 1.0

    @property
    def lineage(self) -> str:
        return get_lineage(self.first_entry, self.id, self.saved_at)


@dataclass
class Commit:
    hash: str
    date: str
    entries: dict[str, LoggedEntry | None] = field(default_factory=dict)
    """By path; `None` for a deleted file."""
    damaged_paths: list[str] = field(default_factory=list)


def _read_blobs(directory: Path, hashes: list[str]) -> Iterator[bytes]:
    for batch in batched(hashes, _BLOB_BATCH_SIZE):
        output, offset = read_git_output(directory, "cat-file", "--batch", input="\n".join(batch).encode()), 0
        for hash in batch:
            start = output.index(b"\n", offset) + 1
            if not (size := output[offset:start].split()[-1]).isdigit():
                raise BenchError(f"git does not have the object {hash}: fetch the whole history")
            yield output[start : start + int(size)]
            offset = start + int(size) + 1


def read_commits(directory: Path) -> list[Commit]:
    """Return the commits that changed entries, oldest first. A merged branch counts as its merge commit."""
    if not directory.is_dir():
        raise BenchError(f"{directory}: there is no such directory. Give the baselines' directory with --baseline")
    options = ["--first-parent", "--reverse", "--raw", "--root", "--no-abbrev", "--no-renames", "--relative", "-z"]
    log = run_git(directory, "log", *options, "--no-show-signature", "--format=commit %H %cs", "--", ".")
    commits, files = list[Commit](), []
    for hash, date, blob, path in re.findall(r"commit (\w+) (\S+)\0|:\d+ \d+ \w+ (\w+) \w+\0([^\0]*)\0", log):
        if hash:
            commits.append(Commit(hash[:12], date))
        elif is_entry_name(path):
            commits[-1].entries[path] = None
            files += [(commits[-1], path, blob)] * bool(blob.strip("0"))
    blobs = _read_blobs(directory, [blob for _, _, blob in files])
    for (commit, path, _), data in zip(files, blobs, strict=True):
        try:
            commit.entries[path] = entry = msgspec.json.decode(
                data.decode(json.detect_encoding(data)), type=LoggedEntry
            )
        except (ValueError, RecursionError, msgspec.DecodeError):
            del commit.entries[path]
            commit.damaged_paths.append(path)
            continue
        if entry.schema > SCHEMA:
            raise BenchError(f"{path} has format {entry.schema} in commit {commit.hash}: upgrade pytest-nvbenjo")
    return commits

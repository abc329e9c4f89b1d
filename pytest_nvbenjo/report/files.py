"""Writes reports."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from ..baselines import codec
from ..errors import BenchError
from ..system.disk import append_bytes, is_stream, read_prefix, write_file
from . import html, markdown, tables
from .run import Run

_SIGNATURE_BYTES = 1 << 16


_RENDERERS: dict[str, Callable[[Sequence[Run]], bytes]] = {
    "json": lambda runs: codec.encode_document(runs[-1]),
    "csv": lambda runs: tables.render_csv(runs).encode(),
    "markdown": lambda runs: markdown.render_run(runs[-1]).encode(),
    "html": lambda runs: html.render_runs(runs).encode(),
    "bencher": lambda runs: codec.encode_document(tables.to_bencher(runs[-1])),
    "bencher-v0": lambda runs: codec.encode_document(tables.to_bencher_v0(runs[-1])),
    "github-benchmark": lambda runs: codec.encode_document(tables.to_github_benchmark(runs[-1])),
}
_SIGNATURES = {
    "json": r'\{(?=.*?"created_at":)(?=.*?"machine":\s*\{)',
    "csv": r"id(,verdict,machine,|\s*$)",
    "markdown": r"## Model benchmarks\s",
    "html": r"(?i)<!doctype html>.*?<title>Model benchmarks</title>",
    "history": r"(?i)<!doctype html>.*?<title>Benchmark history</title>",
    **dict.fromkeys(("bencher", "bencher-v0"), r'\{\s*(\}\s*$|"[^\n]*":.{0,80}?"latency":\s*\{)'),
    "github-benchmark": r'\[\s*(\]\s*$|\{\s*"name": "[^\n]* latency")',
}
"""Each matches the start of a report of its kind, from any release."""


def has_content(path: Path) -> bool:
    return not is_stream(path) and path.is_file() and path.stat().st_size > 0


def check_target(kind: str, path: Path) -> None:
    """Raise unless a report of this kind may be written to `path`."""
    if path.is_dir():
        raise BenchError(f"{path} is a directory; expected a path for the {kind} report")
    if has_content(path):
        prefix = read_prefix(path, _SIGNATURE_BYTES).decode("utf-8-sig", "replace").lstrip()
        if prefix and not re.match(_SIGNATURES[kind], prefix, re.DOTALL):
            raise BenchError(
                f"{path} exists and is not a {kind} report, so it was not replaced: give another path, or delete it"
            )


def write_content(kind: str, content: bytes, path: Path) -> None:
    check_target(kind, path)
    (append_bytes if is_stream(path) else write_file)(path, content)


def write_report(kind: str, runs: Sequence[Run], path: Path) -> None:
    """`runs` are ordered oldest first. A format that holds one run shows the last."""
    write_content(kind, _RENDERERS[kind](runs), path)

"""Each test's accepted changes, as rows and as text."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tabulate import tabulate

from ..baselines.log import Commit, LoggedEntry
from ..terminal import escape_line
from ..units import format_bytes, format_change

HEADERS = ("commit", "date", "change", "cumulative", "peak", "retained", "reason")


class Row(NamedTuple):
    commit: str
    date: str
    entry: LoggedEntry
    change: float | None
    """Against the previous row; `None` if no measurement connects the two."""
    factor: float
    """The product of all measured changes so far."""
    former_id: str | None = None
    is_first: bool = False


def _create_row(commit: Commit, entry: LoggedEntry, previous: Row | None) -> Row:
    if previous is None:
        return Row(commit.hash, commit.date, entry, None, 1.0, is_first=True)
    old = previous.entry
    change = entry.latency_factor / old.latency_factor - 1 if entry.lineage == old.lineage else None
    if change == 0 and entry.saved_at != old.saved_at and entry.change and entry.change.latency_change is None:
        change = None
    former_id = old.id if old.id != entry.id else None
    return Row(commit.hash, commit.date, entry, change, previous.factor * (1 + (change or 0)), former_id)


def build_history(commits: Sequence[Commit]) -> dict[str, list[Row]]:
    """Return the rows of each test that has a baseline in the last commit. They continue those of its former ids."""
    files: dict[str, LoggedEntry] = {}
    by_test = defaultdict[tuple[str, str], dict[str, LoggedEntry]](dict)
    rows_by_test: dict[tuple[str, str], list[Row]] = {}
    rows_by_lineage: dict[str, list[Row]] = {}
    for commit in commits:
        changed_tests = set()
        for path, entry in commit.entries.items():
            if old := files.pop(path, None):
                changed_tests.add(test := (old.id, old.hardware.device))
                del by_test[test][path]
            if entry:
                changed_tests.add(test := (entry.id, entry.hardware.device))
                files[path] = by_test[test][path] = entry
        updated_lineages = {}
        for test in (test for test in changed_tests if by_test[test]):
            current = max(by_test[test].values(), key=lambda each: (each.generation, each.saved_at))
            if test not in rows_by_test:
                rows_by_test[test] = list(rows_by_lineage.get(current.lineage, ()))
            if not (rows := rows_by_test[test]) or rows[-1].entry != current:
                rows.append(_create_row(commit, current, rows[-1] if rows else None))
            updated_lineages[current.lineage] = rows
        rows_by_lineage |= updated_lineages
    return {
        id + f" on {device}" * (device != "cpu"): rows
        for (id, device), rows in sorted(rows_by_test.items())
        if by_test[id, device]
    }


def format_cells(row: Row) -> list[str]:
    entry = row.entry
    is_only_moved = row.former_id is not None and row.change == 0
    reason = entry.reason or (entry.change.cause if entry.change else "") or f"saved on {entry.machine}"
    remarks = [f"moved from {row.former_id}"] * bool(row.former_id) + [reason] * (not is_only_moved)
    return [
        row.commit,
        row.date,
        "first" if row.is_first else "not measured" if row.change is None else format_change(row.change),
        format_change(row.factor - 1),
        *(format_bytes(size) if size else "-" for size in (entry.memory.peak, entry.memory.retained)),
        "; ".join(remarks),
    ]


def render_text(history: Mapping[str, Sequence[Row]]) -> str:
    alignment = ("left", "left", *["right"] * 4, "left")
    return "\n\n".join(
        f"{escape_line(name)}\n"
        + tabulate(
            [list(map(escape_line, format_cells(row))) for row in rows],
            HEADERS,
            disable_numparse=True,
            colalign=alignment,
        )
        for name, rows in history.items()
    )

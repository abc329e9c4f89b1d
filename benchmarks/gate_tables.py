"""Turns the runs of `benchmarks.gate` into tables. `inconclusive` counts as a miss."""

import re

import numpy as np
import pandas as pd
from scipy.stats import binomtest
from tabulate import tabulate

from .edits import CAUSES
from .workloads import ADDED_OPERATORS


def format_rate(flags, has_bounds=True):
    """Return a count, with the exact 95% bounds of its rate."""
    count, total = int(np.sum(flags)), len(flags)
    if not total:
        return "not run"
    low, high = binomtest(count, total).proportion_ci()
    return f"{count} of {total}" + f" ({low:.1%} to {high:.1%})" * has_bounds


def build_frame(jobs):
    rows = pd.DataFrame(
        [
            {**job, **job["tests"][record["name"]], **record, "job": index, "threads": job["threads"] or 0}
            for index, job in enumerate(jobs)
            for record in job["records"]
        ]
    )
    rows["is_caught"] = [
        isinstance(findings, list)
        and any(each["kind"] == "latency" and each["verdict"] == "regressed" for each in findings)
        for findings in rows.findings
    ]
    return rows


def _list_criteria(rows):
    """Return the flags behind each row of the main table."""
    clean, edited = rows[rows.kind == "clean"], rows[rows.kind == "edits"]
    added, real = edited[edited.edit == ADDED_OPERATORS], edited[edited.edit != ADDED_OPERATORS]
    is_large = [true >= 1.8 * float(text[:-1]) / 100 for true, text in zip(real.true, real.tolerance, strict=True)]
    real, small = real.loc[is_large], real.drop(real.loc[is_large].index)
    unchanged = clean[clean.edit.isna()]

    def is_covered(tests):
        return [low <= true <= high for (low, high), true in zip(tests.latency_interval, tests.true, strict=True)]

    return {
        "Suites that failed, unchanged or after harmless edits": clean.groupby("job").exit_code.first() != 0,
        "`inconclusive` on unchanged code": unchanged.verdict == "inconclusive",
        "`inconclusive` after a harmless edit": clean[clean.edit.notna()].verdict == "inconclusive",
        "`improved` on unchanged code": unchanged.verdict == "improved",
        "Added operators of +2% caught, at a tolerance of 1%": added.is_caught,
        "Real edits sized for +6% caught, at 3%": real[real.tolerance == "3%"].is_caught,
        "Real edits sized for +10% caught, at 5%": real[real.tolerance == "5%"].is_caught,
        "Real edits that cost less than 1.8 times the tolerance, caught": small.is_caught,
        "Same operators, but slower, caught": rows[rows.kind == "same-operators"].is_caught,
        "The first line of `what changed` names the edit": [
            bool(re.search(CAUSES[edit], changes[0]))
            for edit, changes in zip(real.edit[real.is_caught], real.changes[real.is_caught], strict=True)
        ],
        "The 95% interval holds the paired run's change: real edits and added operators": is_covered(edited),
        "The same: harmless edits": is_covered(clean[clean.edit.notna()]),
        "The same: unchanged code": is_covered(unchanged),
    }


def _render_conditions(rows):
    selections = {
        "idle": rows.load == "idle",
        "loaded": rows.load != "idle",
        "one thread": rows.threads == 1,
        "default threads": rows.threads == 0,
        **{f"{name} baseline": rows.baseline == name for name in ("own", "capped", "other-platform", "overloaded")},
    }
    columns = [_list_criteria(rows[selection]) for selection in selections.values()]
    table = [
        [name, format_rate(flags), *(format_rate(column[name], False) for column in columns)]
        for name, flags in _list_criteria(rows).items()
    ]
    return tabulate(table, ["", "all", *selections], "github")


def _render_peer(rows):
    """The peer's baseline comes from this machine, idle. `best` is its lowest threshold without a false alarm."""
    peer = rows[rows.tool == "pytest-benchmark"]
    stored = peer[peer.kind == "save"].set_index(["workload", "threads"])
    table = []
    for statistic in ("min", "median"):
        tests = peer[(peer.kind != "save") & peer.threads.isin(stored.index.get_level_values("threads"))]
        changes = (
            tests[statistic] / stored[statistic].loc[list(zip(tests.workload, tests.threads, strict=True))].values - 1
        )
        is_clean, is_added = tests.kind == "clean", tests.edit == ADDED_OPERATORS
        # It is excused the threads that have no cores.
        best = changes[is_clean & ((tests.threads == 1) | (tests.load == "idle"))].max()
        for label, threshold in (("10%", 0.1), (f"{best:.0%} (best)", best)):
            failed = changes > threshold
            rates = failed[is_clean].groupby(tests.job).any(), failed[is_added], failed[~is_clean & ~is_added]
            table.append([f"pytest-benchmark, {statistic} {label}", *(format_rate(each, False) for each in rates)])
    return tabulate(table, ["", "clean suites failed", "+2% caught", "real edits caught"], "github")


def _render_times(rows):
    keys = ["job", "name"]
    pairs = rows[rows.tool == "nvbenjo"].merge(rows[rows.tool == "pytest-benchmark"][[*keys, "seconds"]], on=keys)
    table = []
    for label, tests in (
        ("pass, unchanged", pairs[(pairs.kind == "clean") & pairs.edit.isna()]),
        ("pass, harmless edit", pairs[(pairs.kind == "clean") & pairs.edit.notna()]),
        ("save", pairs[pairs.kind == "save"]),
        ("failure", pairs[(pairs.kind == "edits") & pairs.is_caught]),
    ):
        ratios = tests.seconds_x / tests.seconds_y
        medians = f"{tests.seconds_x.median():.1f} s", f"{tests.seconds_y.median():.1f} s"
        table.append([label, len(tests), *medians, f"{ratios.median():.1f}", f"{ratios.quantile(0.9):.1f}"])
    return tabulate(
        table, ["", "tests", "pytest-nvbenjo", "pytest-benchmark", "ratio: median", "90th percentile"], "github"
    )


def _render_edits(rows):
    table = [
        [
            workload,
            edit,
            f"{tests.true.min():+.1%} to {tests.true.max():+.1%}",
            f"{((tests.latency_change - tests.true) ** 2).mean() ** 0.5 * 100:.1f}",
            format_rate(tests.is_caught, False),
        ]
        for (workload, edit), tests in rows[rows.kind == "edits"].groupby(["workload", "edit"])
    ]
    return tabulate(table, ["model", "edit", "paired run", "rms error, points", "caught"], "github")


def render_tables(jobs):
    rows = build_frame(jobs)
    ours = rows[rows.tool == "nvbenjo"]
    return "\n\n".join([_render_conditions(ours), _render_peer(rows), _render_times(rows), _render_edits(ours)])

"""Renames, and the history of accepted changes."""

import msgspec
import pytest
from helpers import create_baseline, run_git
from msgspec import structs

from pytest_nvbenjo.analysis.baseline_choice import choose_entry
from pytest_nvbenjo.analysis.lineage import find_former_id
from pytest_nvbenjo.analysis.operator_causes import compare_profiles
from pytest_nvbenjo.baselines.entry import AcceptedChange, Operator
from pytest_nvbenjo.baselines.log import read_commits
from pytest_nvbenjo.baselines.store import Store
from pytest_nvbenjo.report.history import build_history
from pytest_nvbenjo.report.review import Update


def create_entry(id, count=2, size=8, **changes):
    profile = [Operator(name, "", "", "", "", count, count * size, 8, 0.01) for name in ("aten.mm", "aten.relu")]
    return create_baseline(id, profile=profile, fingerprint=f"{count} {size}", **changes).entry


@pytest.mark.parametrize(
    ("orphans", "today", "expected_index"),
    [
        ([create_entry("a.py::test_a")], create_entry("a.py::test_b"), 0),
        ([create_entry("a.py::test_a")], create_entry("a.py::test_b", count=3), 0),
        ([create_entry("a.py::test_a")], create_entry("a.py::test_b", count=3, size=9), None),
        ([create_entry("a.py::test_a")], create_entry("a.py::test_b", declared={"inputs": "other"}), None),
        ([create_entry("a.py::test_a"), create_entry("a.py::test_c")], create_entry("a.py::test_b"), None),
        ([create_entry("a.py::test_a"), create_entry("a.py::test_c")], create_entry("b.py::TestX::test_c"), 1),
        ([create_entry("a.py::test_a", count=3), create_entry("a.py::test_c")], create_entry("a.py::test_b"), 1),
        ([create_entry("a.py::test_a[x]"), create_entry("a.py::test_a[y]")], create_entry("a.py::test_b[y]"), 1),
        ([create_entry("a.py::test_a[x]")], create_entry("a.py::test_a[y]", count=3), None),
    ],
)
def test_only_an_unambiguous_match_is_a_rename(orphans, today, expected_index):
    assert find_former_id(orphans, today) == (None if expected_index is None else orphans[expected_index].id)


def test_the_history_multiplies_measured_changes(tmp_path):
    run_git(tmp_path, "init", "-q")
    store, first = Store(tmp_path / "nested" / "baselines"), create_baseline()

    def commit_entry(**changes):
        store.save_baselines([structs.replace(first, entry=structs.replace(first.entry, **changes))])
        run_git(tmp_path, "add", ".")
        run_git(tmp_path, "commit", "-qm", "Save")

    linked = {"first_entry": first.entry.lineage, "change": AcceptedChange(latency_change=0.1, latency_interval=(0, 1))}
    commit_entry()
    commit_entry(**linked, latency_factor=1.21, generation=2, machine="two")  # Two saves in one commit.
    run_git(tmp_path, "revert", "--no-edit", "HEAD")
    commit_entry(**linked, latency_factor=1.1, saved_at="2027-02")
    store.get_entry_path(first.entry).write_text("<<<<<<<")
    run_git(tmp_path, "commit", "-qam", "Damage")
    store.get_entry_path(first.entry).write_bytes(msgspec.json.encode(first.entry))
    commit_entry(saved_at="2027-03")
    commits = read_commits(store.directory)
    (rows,) = build_history(commits).values()
    assert [row.change and round(row.change, 2) for row in rows] == [None, 0.21, -0.17, 0.1, None]
    assert (rows[-1].factor, sum(len(commit.damaged_paths) for commit in commits)) == (pytest.approx(1.1), 1)


def test_an_upgrade_names_the_operator_that_became_slower():
    def create_profile(*seconds):
        return [
            Operator(name, "", "", "", "", 1, 8, 8, each) for name, each in zip(("Conv", "Relu"), seconds, strict=True)
        ]

    # The second profile ran while the machine was twice as slow.
    causes = compare_profiles(create_profile(0.008, 0.002), create_profile(0.016, 0.008), (0.010, 0.012))
    assert max(causes).text == "Relu is slower: 2.00 ms -> 4.00 ms"


def test_a_save_after_an_upgrade_applies_to_machines_with_older_entries():
    own, upgraded = create_entry("a"), create_entry("a", machine="laptop", versions={"torch": "2.16.0"})
    assert choose_entry([own, upgraded], own) is own
    assert choose_entry([own, upgraded], create_entry("a", versions={"torch": "2.16.0+cpu"})) is upgraded


def test_a_passing_run_does_not_revert_work_that_was_saved_since():
    update = Update(create_baseline(machine="runner"), True, None, [stored := create_baseline(generation=2).entry], "")
    assert update.find_newer_entry() is stored

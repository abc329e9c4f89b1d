import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import REPOSITORY, create_baseline
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_nvbenjo import BenchError
from pytest_nvbenjo.baselines import codec
from pytest_nvbenjo.baselines.entry import Entry
from pytest_nvbenjo.baselines.store import Store

ID = "test_a.py::test_a"


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "baselines")
    store.save_baselines([create_baseline()])
    return store


def get_entry_path(store):
    (path,) = (store.directory / "one").iterdir()
    return path


@settings(max_examples=25)
@given(st.lists(st.tuples(st.text(max_size=300), st.sampled_from(["one", "two"]), st.integers(1, 3)), max_size=6))
def test_the_last_save_of_each_test_and_machine_stands(saves):
    with tempfile.TemporaryDirectory() as directory:
        store = Store(Path(directory))
        for save in saves:
            store.save_baselines([create_baseline(*save)])
        expected = {(id, machine): create_baseline(id, machine, work) for id, machine, work in saves}
        for reader in (store, Store(Path("elsewhere"), store.read_files())):
            assert {
                (b.entry.id, b.entry.machine): b for id, _ in expected for b in reader.find_baselines(id)
            } == expected
        assert {path.stem for path in store.directory.glob("twins/*")} == {
            each.entry.recipe for each in expected.values()
        }


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "is damaged"),
        (lambda text: "", "is damaged"),
        (lambda text: "[" * 100_000, "is damaged"),
        (lambda text: text.replace('"median_s": 0.01', '"median_s": NaN'), "is damaged"),
        (lambda text: text.replace('"median_s": 0.01', '"median_s": -1'), "median_s"),
        (lambda text: f"<<<<<<< HEAD\n{text}=======\n{text}>>>>>>> other\n", "merge conflict"),
        (lambda text: text.replace('"schema": 2', '"schema": 3'), "upgrade pytest-nvbenjo"),
    ],
)
def test_a_bad_file_is_named_and_never_overwritten(store, damage, message):
    path = get_entry_path(store)
    path.write_text(damaged := damage(path.read_text()))
    for action in (lambda: store.find_baselines(ID), lambda: store.save_baselines([create_baseline(work=2)])):
        with pytest.raises(BenchError, match=message) as error:
            action()
        assert str(path) in str(error.value)
    assert path.read_text() == damaged


def test_files_reformatted_by_an_editor_or_git_read_the_same(store):
    for path in store.directory.rglob("*.json"):
        path.write_bytes(json.dumps(json.loads(path.read_text()), indent=4).replace("\n", "\r\n").encode("utf-8-sig"))
    assert store.find_baselines(ID) == [create_baseline()]


def test_a_missing_or_edited_recipe_is_named(store):
    (path,) = store.directory.glob("twins/*")
    path.write_text(path.read_text().replace("aten.mm", "aten.add"))
    with pytest.raises(BenchError, match="was changed"):
        store.find_baselines(ID)
    path.unlink()
    with pytest.raises(BenchError, match="is missing"):
        store.find_baselines(ID)


@given(st.data())
def test_any_damage_gives_an_entry_or_an_error_of_ours(data):
    text = bytearray(codec.encode_document(create_baseline().entry))
    start = data.draw(st.integers(0, len(text)))
    text[start : start + data.draw(st.integers(0, 20))] = data.draw(st.binary(max_size=8))
    with suppress(BenchError):
        assert codec.decode_document(bytes(text), Entry, "file").latency.median_s > 0


def test_a_full_disk_loses_nothing(store, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(BenchError, match="No space left"):
        store.save_baselines([create_baseline(work=2)])
    assert store.find_baselines(ID) == [create_baseline()]
    assert not list(store.directory.rglob("*.tmp"))


SAVER = """
import itertools, os, sys
from pathlib import Path
from helpers import create_baseline
from pytest_nvbenjo.baselines.store import Store
for _ in sys.stdin:
    if not os.fork():
        print(os.getpid(), flush=True)
        for work in itertools.count():
            Store(Path(sys.argv[1])).save_baselines(
                [create_baseline(work=work % 5), create_baseline(sys.argv[2], work=work % 3)]
            )
    os.wait()
    print(flush=True)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_two_savers_killed_at_random_points_leave_a_whole_store(store):
    store.save_baselines([create_baseline("a"), create_baseline("b")])
    options = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "text": True,
        "bufsize": 1,
        "cwd": REPOSITORY / "tests",
    }
    savers = [subprocess.Popen([sys.executable, "-c", SAVER, store.directory, name], **options) for name in "ab"]
    delays = random.Random(0)
    for _ in range(50):
        for saver in savers:
            saver.stdin.write("\n")
        for pid in [int(saver.stdout.readline()) for saver in savers]:
            time.sleep(delays.uniform(0, 0.02))
            os.kill(pid, 9)
        for saver in savers:
            saver.stdout.readline()
        assert [len(store.find_baselines(id)) for id in (ID, "a", "b")] == [1, 1, 1]
    for saver in savers:
        saver.communicate()


def test_branches_that_save_different_tests_touch_different_files(tmp_path):
    sides = [Store(tmp_path / name) for name in "ab"]
    sides[0].save_baselines([create_baseline("test_a.py::test_x[A]", work=1)])
    sides[1].save_baselines([create_baseline("test_a.py::test_x[a]", work=2)])
    assert {name.lower() for name in sides[0].read_files()}.isdisjoint(name.lower() for name in sides[1].read_files())

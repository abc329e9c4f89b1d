"""Containers, and platforms whose clocks or schedulers report less than Linux does."""

import math

import psutil
import pytest

from pytest_nvbenjo.analysis.summary import summarize_trials
from pytest_nvbenjo.measure.loop import MODEL, RoundSample, Trial
from pytest_nvbenjo.system import contention, machine

GIB = 1 << 30
VERSION_1 = {"cpu/cpu.cfs_quota_us": 150000, "cpu/cpu.cfs_period_us": 100000, "memory/memory.limit_in_bytes": 2 * GIB}
NESTED = {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000", "a/memory.max": 2 * GIB, "a/b/memory.max": 9 * GIB}


@pytest.mark.parametrize(
    ("membership", "files"), [("3:cpu,cpuacct:/docker/1\n2:memory:/docker/1", VERSION_1), ("0::/a/b", NESTED)]
)
def test_a_containers_limits_apply(tmp_path, monkeypatch, membership, files):
    for name, value in (files | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(machine, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "_CGROUP_MEMBERSHIP", tmp_path / "cgroup")
    assert machine.get_cpu_quota() == 1.5
    assert machine.get_available_memory() <= 2 * GIB - psutil.Process().memory_info().rss // 2


def create_trial(busy_fraction, tick_seconds=1e-9, **platform):
    """Forty rounds of 6 ms, on a CPU clock that advances in ticks."""
    readings = [math.floor(index * 0.006 * busy_fraction / tick_seconds) * tick_seconds for index in range(41)]
    rounds = [{MODEL: RoundSample(0.006, 0.006, readings[index + 1] - readings[index], 0, 0)} for index in range(40)]
    return Trial(rounds, **platform)


def test_a_coarse_cpu_clock_does_not_make_a_busy_model_idle():
    def get_idle_fraction(busy_fraction):
        trial = create_trial(busy_fraction, 0.0156, has_precise_cpu_clock=False)
        return summarize_trials([trial], 3).idle_fraction

    assert get_idle_fraction(1.0) == 0
    assert get_idle_fraction(0.05) > 0.7


@pytest.mark.parametrize("has_free_cores", [True, False])
def test_unknown_waits_are_not_taken_for_none(has_free_cores):
    timing = summarize_trials([create_trial(0.5, is_cpu_wait_known=False, has_free_cores=has_free_cores)], 3)
    assert (timing.is_contended, timing.idle_fraction) == ((False, 0.5) if has_free_cores else (True, 0))


@pytest.mark.parametrize(("idle", "own", "expected"), [(0, 0.5, False), (1, 0.5, True), (0, 4, True)])
def test_the_load_meter(monkeypatch, idle, own, expected):
    readings = iter([(0, 0, 0), (1, idle, own)])
    monkeypatch.setattr(contention.LoadMeter, "_read_clocks", lambda self: next(readings))
    monkeypatch.setattr(contention.os, "cpu_count", lambda: 4)
    assert contention.LoadMeter().has_free_cores() == expected

"""Sizes an edit, and measures its true cost in a long paired run that uses no code of the gate."""

import json
import os
import statistics
import time

from .workloads import ADDED_OPERATORS, BY_NAME

_MAX_AMOUNT = 64


def measure_paired(plain, edited, seconds, synchronize=lambda: None):
    """Return the median slowdown over alternating blocks, and its standard error."""

    def time_block(call, count):
        start = time.perf_counter()
        for _ in range(count):
            call()
            synchronize()
        return (time.perf_counter() - start) / count

    time_block(edited, 2)
    count, ratios = max(1, round(0.02 / min(time_block(plain, 1) for _ in range(3)))), []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(ratios) < 6:
        ratios.append(time_block(edited, count) / time_block(plain, count))
    quartiles = statistics.quantiles(ratios, n=4)
    return quartiles[1] - 1, 0.93 * (quartiles[2] - quartiles[0]) / len(ratios) ** 0.5


def find_smallest_amount(measure_amount, target, max_amount=_MAX_AMOUNT):
    low, high = 0, 1
    while high < max_amount and measure_amount(high) < target:
        low, high = high, 2 * high
    while high - low > max(1, high // 8):
        middle = (low + high) // 2
        low, high = (low, middle) if measure_amount(middle) >= target else (middle, high)
    return high


def create_callable(workload, directory, edit, amount, threads):
    return workload.to_callable(workload.create_model(directory, edit, amount), threads, spin=False)


def calibrate_edit(workload, directory, edit, target, threads):
    """Return the smallest amount that slows the workload by `target`, and what it really costs."""
    import torch

    torch.set_num_threads(threads or len(os.sched_getaffinity(0)))
    plain = create_callable(workload, directory, None, 0, threads)

    def measure_amount(amount, seconds):
        if edit == ADDED_OPERATORS and workload.runtime == "torch":  # Both sides can share one instance.
            return measure_paired(plain, workload.add_extra_work(plain, amount), seconds)
        return measure_paired(plain, create_callable(workload, directory, edit, amount, threads), seconds)

    amount = 1
    if edit == ADDED_OPERATORS:
        plain()
        start = time.perf_counter()
        plain()
        amount = max(8, round((time.perf_counter() - start) * 1e6))
        for _ in range(2):
            amount = max(1, round(amount * min(4, target / max(measure_amount(amount, 1)[0], 0.005))))
    elif target:
        amount = find_smallest_amount(lambda amount: measure_amount(amount, 0.6)[0], target)
    # Each instance of a model has buffers at other addresses, which is worth up to 2%, so several are built.
    # One noisy reading can end the search early, so an edit that falls short of its target is made larger.
    for attempt in range(4):
        amount += max(1, amount // 3) * bool(attempt)
        changes = []
        for _ in range(3):
            plain = create_callable(workload, directory, None, 0, threads)
            changes.append(measure_amount(amount, 0.8)[0])
        if edit == ADDED_OPERATORS or not target or statistics.fmean(changes) >= target:
            break
    for path in directory.glob(f"{workload.name}+*.onnx"):
        path.unlink()
    return {"amount": amount, "true": statistics.fmean(changes), "true_error": statistics.stdev(changes) / 3**0.5}


def load_calibration(directory, name, edit, target, threads):
    if not (path := directory / f"{name}-{edit}-{target}-{threads}.json").exists():
        directory.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(calibrate_edit(BY_NAME[name], directory, edit, target, threads)))
    return json.loads(path.read_text())

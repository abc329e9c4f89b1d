"""Fixed workloads that use neither torch nor onnxruntime. They calibrate for the machine where no twin does.

Stored ratios rest on these: any change here needs a new `baselines.entry.REPLAY`.
"""

from collections.abc import Callable

import numpy as np

from .targets import LocalTarget, Step

INTERPRETER = "interpreter"
NUMERIC = "numeric"

_CALLS_PER_STEP = 400
"""About as many functions as the interpreter's workload calls in one step."""


def estimate_interpreter_fraction(calls: float, steps: float) -> float:
    """Return a model's interpreted fraction, from its function `calls` in the time of `steps` of that workload.

    Few calls may also be a long loop, so they say nothing, and the two workloads then count alike.
    """
    return round(min(1, max(0.5, calls / steps / _CALLS_PER_STEP)), 2)


class _Node:
    def __init__(self, name: str, children: list["_Node"]) -> None:
        self.name = name
        self.children = children
        self.settings = {"scale": 2, "shift": 1}

    def __getattr__(self, name: str) -> int:
        return self.settings[name]

    def __call__(self, *values: np.ndarray, **flags: object) -> np.ndarray:
        value = values[0]
        for child in self.children:
            value = child(value, **{**flags, child.name: True})
        if not self.children and isinstance(value, np.ndarray):
            value = np.maximum(value.reshape(4, -1).T * self.scale, self.shift).ravel() / self.scale
        return value


def _create_interpreter_workload() -> Step:
    """Calls, attributes, strings, containers and small arrays, as in the Python code around a model."""
    tree = _Node("root", [_Node(f"block{i}", [_Node(f"leaf{j}", []) for j in range(3)]) for i in range(4)])
    value = np.arange(16, dtype=np.float32)
    text = " ".join(f"Word{number * 7919 % 97}" for number in range(150))

    def run_workload() -> object:
        counts: dict[str, int] = {}
        for word in text.lower().split():
            counts[word] = counts.get(word, 0) + len(word)
        return tree(value, training=False), sorted(counts.items(), key=lambda item: (item[1], item[0]))

    return run_workload


def _create_numeric_workload() -> Step:
    """Matrix products too small for BLAS to start threads, and passes over arrays beyond the first caches."""
    random = np.random.default_rng(0)
    matrices = random.random((16, 56, 56), dtype=np.float32)
    product = np.empty_like(matrices)
    vector = random.random(1 << 17, dtype=np.float32)
    scratch = np.empty_like(vector)

    def run_workload() -> object:
        np.matmul(matrices, matrices, out=product)
        np.multiply(vector, vector, out=scratch)
        np.tanh(scratch[:16384], out=scratch[:16384])
        return np.add(scratch, vector, out=scratch)

    return run_workload


_BUILDERS: dict[str, Callable[[], Step]] = {
    INTERPRETER: _create_interpreter_workload,
    NUMERIC: _create_numeric_workload,
}


def create_calibration_targets() -> dict[str, LocalTarget]:
    sides = {name: LocalTarget([build()]) for name, build in _BUILDERS.items()}
    for target in sides.values():
        target.run_block(0, 20)
    return sides

"""Whether a model still gives the same answer."""

import hashlib
import math
from typing import Any

import numpy as np

from ..baselines.entry import OutputSummary
from ..inputs.examples import is_array, iter_values
from ..results import Finding
from ..units import format_fraction

_PROJECTION_COUNT = 32
"""The relative error that they give is within a quarter of the true one, 95% of the time."""
_MAX_ARRAY_COUNT = 8


def _to_numpy(array: Any) -> np.ndarray | None:
    if not isinstance(array, np.ndarray):
        if array.is_meta or type(array).__name__ == "FakeTensor":
            return None
        dense = array.dequantize() if array.is_quantized else array.detach().to_dense()
        array = (dense.abs() if dense.is_complex() else dense).cpu()
        array = (array.float() if array.is_floating_point() and array.itemsize < 4 else array).numpy()
    if array.dtype.kind in "OUS":
        return _hash_strings(list(map(str, array.flat)))
    return np.abs(array) if array.dtype.kind == "c" else array.astype("f") if array.dtype.kind == "V" else array  # type: ignore[no-any-return]


def _hash_strings(strings: list[str]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.sha256(each.encode(errors="replace")).digest() for each in strings), "i1")


def list_arrays(output: object) -> list[np.ndarray]:
    """Return an output's arrays, then its plain numbers as one more, then its strings."""
    values = list(iter_values(output))
    arrays = [_to_numpy(value) for value in values if is_array(value) and not _is_structured(value)]
    numbers = [
        float(value)
        for value in values
        if isinstance(value, float | np.floating | np.integer) or _is_small_integer(value)
    ]
    arrays += [np.array(numbers), _hash_strings([value for value in values if isinstance(value, str)])]
    return [array.ravel() for array in arrays if array is not None and array.size]


def _is_structured(array: Any) -> bool:
    return isinstance(array, np.ndarray) and (array.dtype.names is not None or array.dtype.kind in "mM")


def _is_small_integer(value: object) -> bool:
    return isinstance(value, int) and value.bit_length() < 1000


def project_array(array: np.ndarray) -> list[float]:
    """Return a count sketch, which preserves distances. Its signs come from SplitMix64, so they never change."""
    state = np.arange(1, len(array) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(multiplier)
    # Infinities, such as masked logits, have to keep their positions.
    values = np.nan_to_num(array.astype(float), nan=1e12, posinf=2e12, neginf=-2e12)
    values[state >> np.uint64(63) == 1] *= -1
    buckets = ((state >> np.uint64(32)) % np.uint64(_PROJECTION_COUNT)).astype(np.intp)
    if len(array) <= _PROJECTION_COUNT:  # Two values in one bucket could cancel.
        buckets = np.arange(len(array))
    return [float(f"{each:.9g}") for each in np.bincount(buckets, np.clip(values, -1e100, 1e100), _PROJECTION_COUNT)]


def summarize_output(output: object, tolerance: float | None) -> OutputSummary:
    arrays = list_arrays(output)
    floats = [array for array in arrays if array.dtype.kind == "f"]
    summary = OutputSummary(
        is_finite=all(np.isfinite(array).all() for array in floats),
        is_nan=any(np.isnan(array[0]) and np.isnan(array).all() for array in floats),
    )
    if tolerance is None:
        return summary
    if len(arrays) > _MAX_ARRAY_COUNT:
        arrays[_MAX_ARRAY_COUNT - 1 :] = [np.concatenate(arrays[_MAX_ARRAY_COUNT - 1 :])]
    finite_arrays = [np.where(np.isfinite(array), array, 0).astype(float) for array in arrays]
    return OutputSummary(
        is_finite=summary.is_finite,
        is_nan=summary.is_nan,
        tolerance=tolerance,
        sizes=[len(array) for array in arrays],
        norms=[float(f"{min(np.linalg.norm(array), 1e100):.6g}") for array in finite_arrays],
        projections=list(map(project_array, arrays)),
    )


def _describe_error(error: float, tolerance: float, subject: str) -> list[Finding]:
    if error <= tolerance:
        return []
    amount = f"by {format_fraction(float(f'{error:.2g}'))}" if error < 100 else "entirely"
    return [Finding("regressed", f"{subject} {amount} (output_tolerance {format_fraction(tolerance)})", "output")]


def compare_summaries(old: OutputSummary | None, new: OutputSummary | None, is_revision: bool) -> list[Finding]:
    if new is None:
        return []
    if old and old.is_finite and new.is_nan:
        return [Finding("regressed", "the output regressed: it was finite, and is now NaN throughout", "output")]
    if new.tolerance is None:
        return []
    if not new.sizes:
        return [Finding("error", "output_tolerance is given, but the output holds no array, number or string")]
    if old is None or old.tolerance is None:
        text = "the output was not compared: the baseline has no output_tolerance"
        return [Finding("new", text, "absent" if is_revision else "output")]
    if old.sizes != new.sizes:
        return [Finding("regressed", f"the output's sizes changed: {old.sizes} -> {new.sizes}", "output")]
    errors = [
        math.dist(before, now) / (norm or 1e-30)
        for before, now, norm in zip(old.projections, new.projections, old.norms, strict=False)
    ]
    return _describe_error(max(errors, default=0.0), new.tolerance, "the output differs from the baseline's")


def compare_outputs(reference: object, output: object, tolerance: float, reference_name: str) -> list[Finding]:
    """An export may leave out later outputs, so only the arrays that both have are compared."""
    pairs = list(zip(list_arrays(reference), list_arrays(output), strict=False))
    if not pairs:
        return [Finding("error", "output_tolerance is given, but an output holds no array, number or string")]
    if mismatch := next(((len(a), len(b)) for a, b in pairs if len(a) != len(b)), None):
        return [
            Finding("regressed", f"the output has {mismatch[1]} values, and {reference_name}'s {mismatch[0]}", "output")
        ]
    errors = []
    for expected, actual in ((a.astype(float), b.astype(float)) for a, b in pairs):
        is_finite = np.isfinite(expected)
        error = np.linalg.norm(actual[is_finite] - expected[is_finite]) / (np.linalg.norm(expected[is_finite]) or 1e-30)
        is_alike = np.array_equal(expected[~is_finite], actual[~is_finite], equal_nan=True) and not np.isnan(error)
        errors.append(float(error) if is_alike else math.inf)
    return _describe_error(max(errors), tolerance, f"the output differs from {reference_name}'s")

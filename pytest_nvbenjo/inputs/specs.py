"""Descriptions of inputs, and seeded arrays that fit them."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import BenchError, create_unknown_name_error
from ..options import Options
from ..system import machine
from ..units import format_bytes
from .examples import Example
from .files import load_arrays

BATCH = ("B", "batch_size", "batch")
MAX_RANK = 32

_DTYPES = {name: name for name in ("bool", "bfloat16", "string", "complex64", "complex128")}
_DTYPES |= {f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_DTYPES |= {f"{kind}{bits}": f"float{bits}" for kind in ("float", "fp") for bits in (16, 32, 64)}
_DTYPES |= {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "bf16": "bfloat16",
    "long": "int64",
    "int": "int32",
}
_KEYS = ("name", "shape", "type", "dtype", "min_max", "value")


@dataclass(frozen=True)
class Spec:
    shape: tuple[int | str, ...] | None = None
    name: str | None = None
    dtype: str | None = None
    low: float | None = None
    high: float | None = None
    """Exclusive, as in `range`."""
    value: Any = None
    file: Path | None = None

    def __str__(self) -> str:
        shape = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.name + ': ' if self.name else ''}{self.dtype or ''}{shape}"

    @property
    def is_mask(self) -> bool:
        return "mask" in (self.name or "").lower()

    @property
    def has_data(self) -> bool:
        return not (self.low is None and self.high is None and self.value is None and self.file is None)


def parse_dtype(name: object) -> str:
    word = str(getattr(name, "__name__", name)).lower().removeprefix("torch.")
    if word not in _DTYPES:
        raise create_unknown_name_error("input type", name, _DTYPES)
    return _DTYPES[word]


def parse_shape(shape: Any) -> list[Spec]:
    """Parse one flat shape, several shapes, mappings with `name` and `shape`, or a mapping from names to shapes."""
    if isinstance(shape, Mapping):
        if "shape" in shape or "value" in shape:
            return [_parse_mapping(shape)]
        return [replace(_parse_spec(item), name=str(name)) for name, item in shape.items()]
    if not any(isinstance(item, tuple | list | Mapping) for item in shape):
        return [_parse_spec(shape)]
    specs = [_parse_spec(item) for item in shape]
    names = [spec.name for spec in specs if spec.name]
    if len(set(names)) < len(names):
        raise BenchError(f"shape names an input twice: {', '.join(names)}")
    return specs


def _parse_spec(item: object) -> Spec:
    return _parse_mapping(item) if isinstance(item, Mapping) else Spec(_parse_dimensions(item))


def _parse_dimensions(shape: object) -> tuple[int | str, ...]:
    try:
        if isinstance(shape, tuple | list) and len(shape) <= MAX_RANK and not any(isinstance(s, bool) for s in shape):
            sizes = [
                (int(s) if s.strip().isdecimal() else s.strip()) if isinstance(s, str) else operator.index(s)
                for s in shape
            ]
            if all(size != "" if isinstance(size, str) else size >= 0 for size in sizes):
                return tuple(sizes)
    except (TypeError, ValueError):
        pass
    raise BenchError(f'shape {shape!r}: expected at most {MAX_RANK} sizes or names, such as ("B", 3, 224, 224)')


def _parse_mapping(item: Mapping[Any, Any]) -> Spec:
    for key in item:
        if key not in _KEYS:
            raise create_unknown_name_error("key in shape", key, _KEYS)
    dtype = item.get("type", item.get("dtype"))
    try:
        low, high = map(float, item["min_max"]) if "min_max" in item else (None, None)
    except (TypeError, ValueError):
        raise BenchError(f"min_max={item['min_max']!r}: expected two numbers, such as (0, 1)") from None
    return Spec(
        _parse_dimensions(item["shape"]) if "shape" in item else None,
        str(item["name"]) if "name" in item else None,
        None if dtype is None else parse_dtype(dtype),
        low,
        high,
        item.get("value"),
    )


def resolve_dimensions(
    specs: Sequence[Spec], options: Options, defaults: Mapping[str, int] | None = None, batch: Iterable[str] = BATCH
) -> list[Spec]:
    """Replace named dimensions by their sizes."""
    dims = dict(options.dims or {})
    names = list(dict.fromkeys(size for spec in specs for size in spec.shape or () if isinstance(size, str)))
    signature = f"the model takes {', '.join(map(str, specs))}"
    for name in dims:
        if name not in names:
            error = create_unknown_name_error("dimension", name, names) if names else f"no dimension is named {name!r}"
            raise BenchError(f"{error}; {signature}")
    batched = [name for name in names if name in batch]
    for name in batched:
        if dims.setdefault(name, options.batch_size or 1) != (options.batch_size or dims[name]):
            raise BenchError(f"batch_size={options.batch_size} contradicts dims={{{name!r}: {dims[name]}}}")
    leading = {(spec.shape or (1,))[0] for spec in specs if not spec.file}
    if options.batch_size not in (None, 1) and leading and not batched and options.batch_size not in leading:
        raise BenchError(
            f'batch_size={options.batch_size}, but no input has a batch dimension ("B" in a shape): {signature}'
        )
    if (
        options.batch_size == 1
        and not batched
        and all(len(s.shape or ()) > 1 for s in specs)
        and leading
        and 1 not in leading
    ):
        raise BenchError(f"batch_size=1, but the batch dimension is fixed: {signature}")
    dims = {**(defaults or {}), **dims}
    if missing := [name for name in names if name not in dims]:
        written = {**(options.dims or {}), **dict.fromkeys(missing, 128)}
        example = ", ".join(f'"{name}": {size}' for name, size in written.items())
        raise BenchError(f"no size for {', '.join(missing)}: write dims={{{example}}}, with your sizes; {signature}")
    return [
        replace(spec, shape=tuple(dims[s] if isinstance(s, str) else s for s in spec.shape or ()))
        if spec.shape
        else spec
        for spec in specs
    ]


def generate_arrays(specs: Sequence[Spec], distribution: str, seed: int) -> list[np.ndarray]:
    """NumPy has no bfloat16, so such an input is generated as float32, and the backend converts it."""
    dtypes = [
        np.dtype({None: "float32", "bfloat16": "float32", "string": "object"}.get(s.dtype, s.dtype)) for s in specs
    ]
    needed = sum(
        math.prod(map(int, spec.shape or ())) * dtype.itemsize for spec, dtype in zip(specs, dtypes, strict=True)
    )
    if needed > (available := machine.get_available_memory()):
        raise BenchError(
            f"the inputs ({', '.join(map(str, specs))}) need {format_bytes(needed)}, but {format_bytes(available)} of "
            "memory is free"
        )
    random = np.random.default_rng(seed)
    arrays = []
    for spec, dtype in zip(specs, dtypes, strict=True):
        try:
            arrays.append(np.asarray(_generate_values(spec, dtype, distribution, random)))
        except (TypeError, ValueError, OverflowError) as error:
            raise BenchError(f"cannot generate the input {spec}: {error}") from None
    return arrays


def _generate_values(spec: Spec, dtype: np.dtype[Any], distribution: str, random: np.random.Generator) -> Any:
    shape = tuple(map(int, spec.shape or ()))
    if spec.file:
        return _load_array(spec, spec.file, dtype)
    if spec.value is not None:
        value = np.asarray(spec.value, dtype)
        if dtype.kind in "iu" and not np.array_equal(value, spec.value):
            raise ValueError(f"{spec.value!r} is not an integer")
        return value if spec.shape is None else np.full(shape, value, dtype)
    if dtype.kind == "O":
        return np.asarray(np.char.add("word", random.integers(1000, size=shape).astype(str)), dtype=object)
    if spec.is_mask and not spec.has_data:
        return np.ones(shape, dtype)
    low = spec.low or 0
    high = spec.high if spec.high is not None else low + (2 if dtype.kind in "iub" else 1)
    if not (low <= high and math.isfinite(high - low)):
        raise ValueError(f"the range {low:g} to {high:g} is empty or infinite")
    if dtype.kind in "iub":
        return random.integers(math.ceil(low), max(math.ceil(high), math.ceil(low) + 1), shape, dtype=dtype)
    if spec.has_data or distribution == "uniform":
        values = np.asarray(random.random(shape, dtype=np.float32))
        values *= high - low
        values += low
    else:
        values = np.asarray(random.standard_normal(shape, dtype=np.float32))
    return values.astype(dtype, copy=False)


def _load_array(spec: Spec, path: Path, dtype: np.dtype[Any]) -> np.ndarray:
    array = load_arrays(path)
    if not isinstance(array, np.ndarray):
        raise ValueError(f"{path} holds several arrays; expected a .npy file")
    if (spec.dtype and array.dtype != dtype) or spec.shape not in (None, array.shape):
        raise ValueError(f"{path} holds {array.dtype}{list(array.shape)}")
    return array


def build_example(sized: list[Spec], values: list[Any]) -> Example:
    """Named inputs are keyword arguments; a name that is a number is a position."""
    pairs = list(zip(sized, values, strict=True))
    positional = [(int(spec.name or 0), value) for spec, value in pairs if not spec.name or spec.name.isdecimal()]
    named = {spec.name: value for spec, value in pairs if spec.name and not spec.name.isdecimal()}
    return Example(tuple(value for _, value in sorted(positional, key=lambda pair: pair[0])), named)

"""Input schemas in the YAML format of Modular's `max benchmark`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ..errors import BenchError, create_unknown_name_error
from .files import locate_file, read_yaml
from .specs import MAX_RANK, Spec

_TYPES = {"bool": "bool", "i1": "bool", "bf16": "bfloat16", "complex<f32>": "complex64", "complex<f64>": "complex128"}
_TYPES |= {f"f{bits}": f"float{bits}" for bits in (16, 32, 64)}
_TYPES |= {
    f"{mark}{bits}": f"{kind}{bits}"
    for mark, kind in (("si", "int"), ("i", "int"), ("ui", "uint"))
    for bits in (8, 16, 32, 64)
}


def read_schema(path: Path) -> list[Spec]:
    # Every scalar stays text, so that YAML cannot read the shape 0x4xf32 or the name `on` as something else.
    document = read_yaml(path, yaml.BaseLoader)
    try:
        items = _parse_section(document, "the file", None).get("inputs")
        if not isinstance(items, list) or not items:
            raise BenchError("expected a list under `inputs:`")
        specs = [_parse_input(item, path.parent) for item in items]
        if len({spec.name for spec in specs}) < len(specs):
            raise BenchError(f"duplicate input_name among {[spec.name for spec in specs]}")
        return specs
    except BenchError as error:
        raise BenchError(f"{path}: {error}") from None


def _parse_section(value: object, section_name: str, keys: tuple[str, ...] | None) -> Mapping[str, Any]:
    if value in ("", "null", "~") and keys:
        return {}
    if not isinstance(value, Mapping):
        raise BenchError(f"{section_name} must be a mapping")
    for key in value:
        if keys and key not in keys:
            raise create_unknown_name_error(f"key in {section_name}", key, keys)
    return value


def _get_text(section: Mapping[str, Any], key: str) -> str:
    value = section.get(key)
    if not isinstance(value, str) or not value:
        raise BenchError(f"expected one value for `{key}`")
    return value


def _get_number(section: Mapping[str, Any], key: str) -> float | None:
    if key not in section:
        return None
    text = _get_text(section, key)
    try:
        return {"true": 1.0, "false": 0.0}[text.lower()] if text.lower() in ("true", "false") else float(text)
    except ValueError:
        raise BenchError(f"{key}: {text} is not a number") from None


def _parse_input(item: object, directory: Path) -> Spec:
    entry = _parse_section(item, "an input", ("input_name", "shape", "compile_shape", "data"))
    name = _get_text(entry, "input_name")
    key = next((key for key in ("shape", "compile_shape") if key in entry), None)
    shape, dtype = parse_tensor(_get_text(entry, key), name) if key else (None, None)
    data = _parse_section(entry.get("data", {}), "data", ("constant", "random", "file"))
    if len(data) > 1:
        raise BenchError(f"the data of {name} is both {' and '.join(data)}")
    if "file" in data:
        file = locate_file(_get_text(_parse_section(data["file"], "file", ("path",)), "path"), [directory])
        return Spec(None if any(isinstance(size, str) for size in shape or ()) else shape, name, dtype, file=file)
    random = _parse_section(data.get("random", {}), "random", ("uniform",))
    uniform = _parse_section(random.get("uniform", {}), "uniform", ("min", "max"))
    low = _get_number(uniform, "min") or (0 if "uniform" in random else None)
    return Spec(shape, name, dtype, low, _get_number(uniform, "max"), _get_number(data, "constant"))


def parse_tensor(text: str, name: str) -> tuple[tuple[int | str, ...], str]:
    """Parse a type such as `?x3x224xf32`. A leading `?` is the batch; another is the dimension `name:axis`."""
    match = re.fullmatch(
        rf"((?:(?:[0-9]{{1,18}}|\?)x){{0,{MAX_RANK}}})(.*)", "".join(text.lower().split()).replace("\u00d7", "x")
    )
    if match is None or match[2] not in _TYPES:
        raise BenchError(
            f"shape {text}: expected sizes and then a type, as in 1x3x224x224xf32; the types are {', '.join(_TYPES)}"
        )
    sizes = match[1].split("x")[:-1]
    return tuple(
        int(size) if size != "?" else f"{name}:{axis}" if axis else "B" for axis, size in enumerate(sizes)
    ), _TYPES[match[2]]

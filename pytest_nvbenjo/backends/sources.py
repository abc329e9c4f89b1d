"""Determines what kind of model a source names, without importing a runtime."""

import os
import re
import sys
import zipfile
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..errors import BenchError, create_unknown_name_error
from ..inputs.files import MODEL_FILE_EVENT, locate_file

T = TypeVar("T")

PACKAGE = str(Path(__file__).parents[1]) + os.sep

_NAMED = ("torchvision", "huggingface")
_EXECUTABLE = {
    "pickle": "a pickled object",
    "jit": "a TorchScript archive",
    "torchexport": "an exported program",
    "aot": "an AOTInductor package",
}
"""The kinds of file whose loader runs code from the file, and which therefore need their prefix."""
_FILES = (*_EXECUTABLE, "onnx")


@dataclass(frozen=True)
class Source:
    kind: str
    location: str


class SourceCache:
    """Holds the source loaded last, so that the cells of a matrix load it once."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Any] = {}

    def get_or_load(self, key: Hashable, load: Callable[[], T]) -> T:
        if key not in self._entries:
            self.clear()
            self._entries[key] = load()
        loaded: T = self._entries[key]
        return loaded

    def clear(self) -> None:
        self._entries.clear()


def is_instance(value: object, module: str, name: str) -> bool:
    """A value cannot be of a library's type unless the library is imported already."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def create_weights_only_error(path: object) -> BenchError:
    return BenchError(
        f"{path} holds weights (a state_dict), not a model. Build the model in the test, "
        "call load_state_dict, and pass the model to model_bench"
    )


def create_untrusted_error(path: str, kind: str) -> BenchError:
    return BenchError(
        f'{path} is {_EXECUTABLE[kind]}, and loading it runs code from the file. If you trust it, write "{kind}:{path}"'
    )


def is_source(target: str | os.PathLike[str], directories: Sequence[Path]) -> bool:
    """Tell a source from a module's name. A directory is a package, unless it holds a model's config."""
    if not isinstance(target, str) or re.search(r"[/\\]|\.(onnx|ort|pt2?|pth)$", target):
        return True
    prefix, colon, _ = target.partition(":")
    paths = [directory / target for directory in directories]
    return (
        prefix in _NAMED + _FILES if colon else any(path.is_file() or (path / "config.json").exists() for path in paths)
    )


def parse_source(source: str | os.PathLike[str], directories: Sequence[Path]) -> Source:
    match = re.fullmatch(r"(\w{2,}):(.+)", source) if isinstance(source, str) else None
    if match is None:
        path = locate_file(source, directories)
        sys.audit(MODEL_FILE_EVENT, path)
        kind = _detect_kind(path)
        if kind in _EXECUTABLE and kind != "pickle":
            raise create_untrusted_error(os.fspath(source), kind)
        return Source("untrusted" if kind == "pickle" else kind, str(path))
    kind, name = match[1].lower(), match[2].strip()
    if kind in _FILES:
        sys.audit(MODEL_FILE_EVENT, path := locate_file(name, directories))
        return Source(kind, str(path))
    if kind not in _NAMED:
        raise create_unknown_name_error("kind of source", kind, _NAMED + _FILES)
    local = [path for directory in directories if (path := directory / Path(name).expanduser()).is_dir()]
    return Source(kind, str(local[0]) if local and kind == "huggingface" else name)


def _detect_kind(path: Path) -> str:
    if (path / "config.json").is_file():
        return "huggingface"
    if path.is_dir():
        raise BenchError(f"{path} is a directory without a config.json; expected a model file or a Hugging Face model")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise BenchError(f"{path} is a Git LFS pointer, not the model: run git lfs pull")
    if start.startswith(b"PK") and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = "\n".join(archive.namelist())
        marks = {
            "/aotinductor/": "aot",
            "models/model.json": "torchexport",
            "serialized_exported_program": "torchexport",
            "/code/": "jit",
            "/data.pkl": "pickle",
        }
        for mark, kind in marks.items():
            if mark in names:
                return kind
    elif start[8:10] == b'{"':
        raise create_weights_only_error(path)
    elif start.startswith(b"\x80"):
        return "pickle"
    elif start.startswith(b"\x08") or path.suffix.lower() in (".onnx", ".ort"):
        return "onnx"
    raise BenchError(
        f"{path} is not an ONNX, TorchScript, torch.export, AOTInductor or torch.save file, or it is truncated"
    )

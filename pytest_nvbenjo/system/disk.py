"""Reads files up to a limit, and writes them atomically."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import BenchError


@contextmanager
def _translate_errors(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BenchError(f"cannot {verb} {path}: {error.strerror}") from None


def read_bytes(path: Path, limit: int) -> bytes:
    with _translate_errors("read", path):
        if path.stat().st_size > limit:
            raise BenchError(f"{path} is larger than the limit of {limit >> 20} MiB")
        return path.read_bytes()


def read_prefix(path: Path, size: int) -> bytes:
    with _translate_errors("read", path), path.open("rb") as file:
        return file.read(size)


def is_stream(path: Path) -> bool:
    """Whether `path` is a FIFO, a device or an open descriptor, none of which may be replaced."""
    is_descriptor = path.absolute().as_posix().startswith(("/dev/fd/", "/dev/stdout", "/dev/stderr", "/proc/"))
    return is_descriptor or (path.exists() and not path.is_file())


def append_bytes(path: Path, data: bytes) -> None:
    with _translate_errors("write", path), path.open("ab") as file:
        file.write(data)


def write_file(path: Path, data: bytes) -> None:
    """A reader, or a kill at any moment, finds the old content or the new. Symlinks and the mode are preserved."""
    with _translate_errors("write", path):
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = target.with_name(f".{target.name}.{os.getpid()}.tmp")
        try:
            with temporary_path.open("wb") as file:
                if target.exists():
                    shutil.copymode(target, temporary_path)
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)

"""Finds the buffers that a model holds between calls: through attributes, closures and the globals that it reads."""

import array
import dis
import gc
import mmap
import sys
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from .locations import format_source, is_own_file

Buffers = Iterable[tuple[Hashable, int]]
BufferReader = Callable[[object], Buffers | None]
"""Returns the identity and bytes of each buffer of a runtime's object; `None` for any other object."""

_MAX_OBJECT_COUNT = 3_000_000
_MIN_BYTES_LENGTH = 1024
_ATOMS = {str, int, float, bool, complex, type(None), CodeType, FrameType}
_OPAQUE_MODULES = (
    *("_pytest", "pytest", "pluggy", "logging", "threading", "asyncio", "weakref"),
    *("torch._dynamo", "torch._inductor", "torch._functorch", "torch._ops", "torch._guards", "torch._subclasses"),
)
"""Their objects lead to the whole process."""
_CONTAINERS = (list, dict, set, deque)


@dataclass
class Retention:
    """Keyed by holder: the innermost attribute, variable or global of the user's code on the path to an object."""

    byte_counts: Counter[str] = field(default_factory=Counter)
    item_counts: Counter[str] = field(default_factory=Counter)
    codes: list[CodeType] = field(default_factory=list)
    """The user's functions that were reached."""

    def find_source(self, holder: str, is_growing: bool) -> str:
        """Return a line that assigns the holder; for one that grows, a line that uses it."""
        name = holder.rpartition(".")[2]
        matches = [
            (each.opname.startswith("STORE") == is_growing, format_source(code.co_filename, each.positions.lineno))
            for code in self.codes
            if name in code.co_names or name in code.co_freevars
            for each in dis.get_instructions(code)
            if each.argval == name and each.opcode not in dis.hasconst and each.positions and each.positions.lineno
        ]
        return min(matches, key=lambda match: match[0], default=(False, ""))[1]


def _is_own_module(module: object) -> bool:
    return isinstance(module, ModuleType) and is_own_file(vars(module).get("__file__") or "<built-in>")


@cache
def _is_own_class(kind: type) -> bool:
    return _is_own_module(sys.modules.get(kind.__module__)) or any(
        type(member) is FunctionType and is_own_file(member.__code__.co_filename) for member in vars(kind).values()
    )


def _list_codes(code: CodeType) -> list[CodeType]:
    return [code, *(each for nested in code.co_consts if isinstance(nested, CodeType) for each in _list_codes(nested))]


def _read_plain_buffers(value: Any) -> Buffers | None:
    """A view stands for the whole of its base. A mapped file is the page cache's, so it counts as nothing."""
    kind = type(value)
    if issubclass(kind, np.ndarray) and not value.dtype.hasobject:
        while isinstance(value.base, np.ndarray):
            value = value.base
        return [] if isinstance(value.base, mmap.mmap) else [(value.__array_interface__["data"][0], value.nbytes)]
    if kind in (bytes, bytearray, array.array):
        size = len(value) * getattr(value, "itemsize", 1)
        return [(id(value), size)] * (size >= _MIN_BYTES_LENGTH)
    if str(kind.__module__).startswith("pyarrow") and hasattr(kind, "get_total_buffer_size"):
        return [(id(value), value.get_total_buffer_size())]
    return None


def _iter_function_references(function: FunctionType, holder: str, codes: list[CodeType]) -> Iterator[tuple[str, Any]]:
    is_own = is_own_file(function.__code__.co_filename)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield from ((name if is_own else holder, content) for content in gc.get_referents(cell))
    yield holder, (function.__defaults__, function.__kwdefaults__, vars(function))
    if not is_own:
        return
    codes += (nested := _list_codes(function.__code__))
    names = sorted({name for code in nested for name in code.co_names})
    namespaces, visited = [function.__globals__], set()
    while namespaces:
        namespace = namespaces.pop()
        for name in (name for name in names if name in namespace):
            yield name, (value := namespace[name])
            if _is_own_module(value) and id(value) not in visited:
                visited.add(id(value))
                namespaces.append(vars(value))


def _iter_references(value: Any, holder: str, codes: list[CodeType]) -> Iterator[tuple[str, Any]]:
    kind: Any = type(value)
    if kind is FunctionType:
        yield from _iter_function_references(value, holder, codes)
    elif issubclass(kind, type):
        if _is_own_class(value):
            yield from ((f"{value.__name__}.{name}", member) for name, member in vars(value).items())
            yield holder, value.__bases__
    elif issubclass(kind, np.ndarray):
        yield from ((holder, item) for item in value.flat if type(item) not in _ATOMS)
    elif issubclass(kind, ModuleType):
        return
    elif not str(kind.__module__).startswith(_OPAQUE_MODULES) or kind.__name__ == "OptimizedModule":
        if _is_own_class(kind) and kind.__dictoffset__:
            yield from ((f"{kind.__name__}.{name}", member) for name, member in list(vars(value).items()))
        yield from ((holder, each) for each in gc.get_referents(value) if type(each) not in _ATOMS)


def find_retention(model: object, inputs: Sequence[object], readers: Sequence[BufferReader]) -> Retention | None:
    """Return `None` if the model holds too many objects to visit. The buffers of `inputs` are not the model's."""

    def read_buffers(value: object) -> Buffers | None:
        return next((found for read in (_read_plain_buffers, *readers) if (found := read(value)) is not None), None)

    retention, pending = Retention(), deque([("the model", model)])
    visited = {id(model): model}  # It keeps temporary objects alive, so that no id is used twice.
    identities = {identity for value in inputs for identity, _ in read_buffers(value) or ()}
    while pending:
        holder, value = pending.popleft()
        if type(value) in _CONTAINERS:
            retention.item_counts[holder] += len(value)  # type: ignore[arg-type]
        elif (buffers := read_buffers(value)) is not None:
            for identity, size in buffers:
                retention.byte_counts[holder] += size * (identity not in identities)
                identities.add(identity)
            continue
        for name, member in _iter_references(value, holder, retention.codes):
            if type(member) not in _ATOMS and id(member) not in visited:
                visited[id(member)] = member
                pending.append((name, member))
        if len(visited) > _MAX_OBJECT_COUNT:
            return None
    return retention

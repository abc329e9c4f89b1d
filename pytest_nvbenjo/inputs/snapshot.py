"""Puts an input back as it was given: its arrays, its containers, and the state of its caches and iterators."""

import copy
import io
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from .examples import Example, is_array

_MAX_DEPTH = 8
_CONTAINERS = (list, dict, set, deque)
_ATOMS = (str, bytes, int, float, bool, type(None))


class RewindableIterator(Iterator[Any]):
    """Remembers the items that it has taken from an iterator, which may be infinite."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator, self._items, self.position = iterator, list[Any](), 0

    def __next__(self) -> Any:
        if self.position == len(self._items):
            self._items.append(next(self._iterator))
        self.position += 1
        return self._items[self.position - 1]


def make_rewindable(example: Example) -> Example:
    def wrap_value(value: Any) -> Any:
        return RewindableIterator(value) if isinstance(value, Iterator) and not isinstance(value, io.IOBase) else value

    return Example(
        tuple(map(wrap_value, example.args)), {key: wrap_value(each) for key, each in example.kwargs.items()}
    )


def copy_array(array: Any) -> Any:
    return array.copy() if isinstance(array, np.ndarray) else array.detach().clone()


def _read_state(value: Any) -> dict[Any, Any]:
    """Return what a value holds directly, by key or position."""
    if isinstance(value, RewindableIterator):
        return {"position": value.position}
    if isinstance(value, io.IOBase):
        return {"position": value.tell()} if not value.closed and value.seekable() else {}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple | set | deque):
        return dict(enumerate(value))
    # A module or an optimizer is a part of the model, and its training is meant to last.
    if isinstance(value, type | ModuleType | FunctionType) or hasattr(type(value), "state_dict"):
        return {}
    if is_dataclass(value) and not hasattr(value, "__dict__"):
        return {each.name: getattr(value, each.name, None) for each in fields(value)}
    return dict(getattr(value, "__dict__", {}))


def _write_state(value: Any, state: dict[Any, Any]) -> None:
    if isinstance(value, io.IOBase):
        value.seek(state["position"])
    elif isinstance(value, _CONTAINERS):
        value.clear()
        if isinstance(value, dict):
            value.update(state)
        else:
            (value.update if isinstance(value, set) else value.extend)(state.values())
    else:
        for name in _read_state(value).keys() - state.keys():
            object.__delattr__(value, name)
        for name, item in state.items():
            object.__setattr__(value, name, item)


def _is_same_state(value: Any, saved: dict[Any, Any]) -> bool:
    state = _read_state(value)
    return state.keys() == saved.keys() and all(
        item is saved[key] or (type(item) is type(saved[key]) is int and item == saved[key])
        for key, item in state.items()
    )


def _is_same_array(array: Any, saved: Any) -> bool:
    if not isinstance(array, np.ndarray) and (str(array.layout) != "torch.strided" or array.is_meta):
        return True
    return bool(array.shape == saved.shape and ((array == saved) | ((array != array) & (saved != saved))).all())


@dataclass
class Snapshot:
    """An example as it was. Other objects than containers and dataclasses are restored only if they hold arrays."""

    arrays: list[tuple[Any, Any]] = field(default_factory=list)
    states: list[tuple[Any, dict[Any, Any]]] = field(default_factory=list)
    is_checked: bool = False

    @classmethod
    def from_example(cls, example: Example) -> "Snapshot":
        snapshot = cls()
        snapshot._add_value((example.args, tuple(example.kwargs.values())), 0, {})
        return snapshot

    def _add_value(self, value: Any, depth: int, visited: dict[int, bool]) -> bool:
        """Return whether the value holds an array."""
        if type(value) in _ATOMS or depth > _MAX_DEPTH or id(value) in visited:
            return visited.get(id(value), False)
        visited[id(value)] = is_array(value)
        if is_array(value):
            self.arrays.append((value, copy_array(value)))
            return True
        state, state_count = _read_state(value), len(self.states)
        has_array = visited[id(value)] = True in [self._add_value(item, depth + 1, visited) for item in state.values()]
        is_plain = isinstance(value, (*_CONTAINERS, RewindableIterator, io.IOBase)) or is_dataclass(value)
        if is_plain or (has_array and not isinstance(value, tuple | Mapping)):
            self.states.append((value, state))
        elif not isinstance(value, tuple | Mapping):  # Such as an image that loads itself on first use.
            del self.states[state_count:]
        return has_array

    def keep_changed(self) -> bool:
        """Forget what is as it was, and return whether anything is left."""
        self.is_checked = True
        self.arrays = [(array, saved) for array, saved in self.arrays if not _is_same_array(array, saved)]
        self.states = [(value, saved) for value, saved in self.states if not _is_same_state(value, saved)]
        return bool(self)

    def __bool__(self) -> bool:
        return bool(self.arrays or self.states)

    def restore(self) -> None:
        for value, saved in self.states:
            if not (isinstance(value, io.IOBase) and value.closed) and not _is_same_state(value, saved):
                _write_state(value, copy.copy(saved))
        for array, saved in self.arrays:
            if not self.is_checked and _is_same_array(array, saved):  # It may be read-only.
                continue
            if isinstance(array, np.ndarray):
                np.copyto(array, saved.reshape(array.shape))
            elif array.shape == saved.shape:
                array.data.copy_(saved)
            else:
                array.data = saved.clone()

"""Keeps the test run's own machinery out of a measurement."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_FROZEN_AT_START = 1000  # Python 3.12 keeps a few hundred of its own objects there.


@contextmanager
def pause_tracers() -> Iterator[None]:
    """Coverage and debuggers slow Python code severalfold. Those built on sys.monitoring switch themselves off."""
    trace = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(trace)


@contextmanager
def freeze_old_objects() -> Iterator[None]:
    """Make full collections quick. Never used while timing, where it would hide the cost of a model's own."""
    if gc.get_freeze_count() > _FROZEN_AT_START:  # The user's own freeze; unfreezing would undo it.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def pause_collector() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()

"""What the twins of all runtimes have in common."""

import hashlib
import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import msgspec
import numpy as np
from msgspec import Struct

from ..errors import TwinUnavailable
from ..system import heap, machine

WEIGHTS_CAP = 256 << 20
"""More bytes than any cache holds."""
LARGE_WEIGHT = 1 << 20
TILE_SIZE = 1 << 16
"""Random values repeat after this many elements, which makes large buffers quick to fill."""
_MIN_BUFFER_COUNT = 2


@contextmanager
def guard_replay(device: str) -> Iterator[None]:
    """Wrap the building and the first run of a twin, whose recipe may be another release's, or a larger machine's."""
    try:
        # A GPU's driver maps far more than it uses.
        with heap.limit_allocations(machine.get_available_memory() * 3 // 4) if device == "cpu" else nullcontext():
            yield
    except TwinUnavailable:
        raise
    except Exception as error:  # The runtimes' errors share no base class.
        raise TwinUnavailable(f"{type(error).__name__}: {error}".splitlines()[0]) from None


def hash_data(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()[:16]


class WeightBufferPool[T]:
    """Keeps a large model's twin small: beyond a cap, its weights reuse the buffers of earlier ones in rotation.

    With one buffer for all of a layout, the twin would find in the cache what the model fetches from memory.
    """

    def __init__(self) -> None:
        self._byte_count = 0
        self._buffers: defaultdict[Hashable, deque[T]] = defaultdict(deque)

    def get_buffer(self, layout: Hashable, size: int, create_buffer: Callable[[], T]) -> T:
        buffers = self._buffers[layout]
        if self._byte_count > WEIGHTS_CAP and size >= LARGE_WEIGHT and len(buffers) >= _MIN_BUFFER_COUNT:
            buffers.rotate(-1)
        else:
            self._byte_count += size
            buffers.append(create_buffer())
        return buffers[-1]


class ValueRange(Struct, frozen=True, array_like=True):
    """The range of a twin's random values. It follows from a tensor's shape and use, never from its contents.

    For booleans, `high` is the probability of true.
    """

    low: float
    high: float

    def draw_tile(self, kind: str, element_count: int, generator: np.random.Generator) -> np.ndarray:
        """`kind` is NumPy's letter for the dtype."""
        tile = generator.random(min(element_count, TILE_SIZE))
        if kind == "b":
            return tile < self.high
        is_integer = kind in "iu"
        tile = self.low + tile * (self.high - self.low + is_integer)
        return np.floor(tile) if is_integer else tile


POSITIVE = ValueRange(0.5, 1.5)
"""Valid for a variance, a divisor or a logarithm."""
ONES = ValueRange(1, 1)


def choose_weight_range(shape: Sequence[int], fan_in: int) -> ValueRange:
    """Matrices preserve their input's variance, so that activations reach neither denormals nor infinity."""
    if sum(size > 1 for size in shape) < 2:
        return POSITIVE
    bound = float(f"{math.sqrt(3 / max(1, fan_in)):.1e}")
    return ValueRange(-bound, bound)


def to_magnitude[Number: (int, float)](value: Number) -> Number:
    """Return a number of the same sign and order of magnitude. Integers round towards zero: an index stays valid."""
    if value in (0, 1, -1) or not math.isfinite(value):
        return value
    if isinstance(value, int):
        return (1 if value > 0 else -1) * int("1".ljust(len(str(abs(value))), "0"))
    # Not a power of ten: a factor of 1 would be optimised away.
    return math.copysign(min(float(f"3.3e{math.floor(math.log10(abs(value)))}"), 1e308), value)

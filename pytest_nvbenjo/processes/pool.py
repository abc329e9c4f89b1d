"""Children that are cached from case to case, because starting one costs seconds of imports."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager

from ..errors import ChildError, ChildTimeout
from ..runner.case import Case
from .channel import Child


class Pool(ABC):
    def __init__(self) -> None:
        self._cached: dict[Hashable, Child] = {}
        self._has_timed_out = False

    @abstractmethod
    def start_child(self) -> Child:
        """Start a child that reaches a case on request and calls `serve_request`."""

    def close(self, kept_keys: Collection[Hashable] = ()) -> None:
        for key in self._cached.keys() - kept_keys:
            self._cached.pop(key).kill()

    def get_cached_child(self, key: Hashable, start_child: Callable[[], Child], timeout: float) -> Child:
        if key in self._cached and not self._cached[key].is_alive:
            self._cached.pop(key).kill()
        if key not in self._cached:
            self._cached[key] = start_child()
        self._cached[key].timeout = timeout
        return self._cached[key]

    @contextmanager
    def spawn_child(self, case: Case, should_reuse: bool) -> Iterator[Child]:
        if should_reuse and self._has_timed_out:
            raise ChildError("an earlier child process did not answer within hang_timeout")
        key = "reused" if should_reuse else object()
        child = self.get_cached_child(key, self.start_child, case.options.hang_timeout)
        try:
            yield child
        except BaseException as error:
            self._has_timed_out |= should_reuse and isinstance(error, ChildTimeout)
            should_reuse = False
            raise
        finally:
            if not should_reuse:
                self._cached.pop(key).kill()

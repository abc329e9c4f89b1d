"""Completes the work that a call deferred: lazy iterators, futures and awaitables, also inside containers."""

import asyncio
import io
import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cached_property
from typing import Any

from ..errors import BenchError
from ..inputs.examples import iter_values, map_values

MAX_ITEM_COUNT = 10_000_000


def is_deferred(value: object) -> bool:
    return isinstance(value, Iterator | AsyncIterator | Awaitable | Future) and not isinstance(value, io.IOBase)


def contains_deferred(output: object) -> bool:
    return any(map(is_deferred, iter_values(output)))


class Completer:
    def __init__(self, exit_stack: ExitStack, timeout: float) -> None:
        self._exit_stack, self._timeout = exit_stack, timeout
        self._is_known_finite = False

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        # An async test has a loop running in this thread. It is blocked on this call, so it can be suspended.
        if outer_loop := asyncio._get_running_loop():
            if task := asyncio.current_task():
                asyncio._leave_task(outer_loop, task)
                self._exit_stack.callback(asyncio._enter_task, outer_loop, task)
            asyncio._set_running_loop(None)
            self._exit_stack.callback(asyncio._set_running_loop, outer_loop)
        # Runner.run would install a signal handler inside each timed call.
        return self._exit_stack.enter_context(asyncio.Runner(loop_factory=asyncio.new_event_loop)).get_loop()

    def complete_output(self, output: Any) -> Any:
        completed = map_values(output, is_deferred, self._complete_value)
        self._is_known_finite = True
        return completed

    def _complete_value(self, value: Any) -> Any:
        if isinstance(value, Future):
            return value.result(self._timeout)
        if isinstance(value, Iterator):
            return list(value if self._is_known_finite else self._limit_items(value))

        async def wait_for_value() -> Any:
            return await value if isinstance(value, Awaitable) else [item async for item in value]

        return self._loop.run_until_complete(wait_for_value())

    def _limit_items(self, iterator: Iterator[Any]) -> Iterator[Any]:
        deadline = time.monotonic() + self._timeout
        for index, item in enumerate(iterator):
            if index >= MAX_ITEM_COUNT or time.monotonic() > deadline:
                raise BenchError(
                    f"the model returned a {type(iterator).__name__} that does not end within {MAX_ITEM_COUNT} items "
                    f"and hang_timeout ({self._timeout:g} s): return a finite part, such as itertools.islice(...)"
                )
            yield item

"""A line of progress for long measurements, on a terminal only. The runner calls it between timed blocks."""

import time
from contextlib import nullcontext

import pytest

_DELAY_SECONDS = 2.0
_INTERVAL_SECONDS = 0.5


class Progress:
    def __init__(self, config: pytest.Config) -> None:
        self._reporter = config.pluginmanager.get_plugin("terminalreporter")
        self._capture = config.pluginmanager.get_plugin("capturemanager")
        self._is_enabled = self._reporter is not None and not hasattr(config, "workerinput") and self._reporter.isatty
        self._start = time.monotonic()
        self._next_update = self._start + _DELAY_SECONDS

    def __call__(self, text: str) -> None:
        if self._is_enabled and (now := time.monotonic()) >= self._next_update:
            self._next_update = now + _INTERVAL_SECONDS
            self._draw_line(f" {text} ({now - self._start:.0f} s)")

    def clear(self) -> None:
        if self._next_update > self._start + _DELAY_SECONDS:
            self._draw_line("")

    def _draw_line(self, text: str) -> None:
        """Leaves the cursor where pytest had it, and never wraps."""
        with self._capture.global_and_fixture_disabled() if self._capture else nullcontext():
            print(f"\x1b7\x1b[?7l{text}\x1b[K\x1b[?7h\x1b8", end="", flush=True)

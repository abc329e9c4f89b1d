"""A child process and its parent, which exchange lines of JSON over the child's standard streams."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ..errors import BenchError, ChildError, ChildTimeout, describe_exception
from ..system.temporary import ROOT_VARIABLE, GuardedDirectory

_LOG_TAIL_LINE_COUNT = 8


class Channel:
    """The child's end. It takes over the standard streams, so that a model's own I/O cannot corrupt a message."""

    def __init__(self) -> None:
        self._incoming, self._outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def send(self, message: Any) -> None:
        self._outgoing.write(json.dumps(message).encode() + b"\n")
        self._outgoing.flush()

    def receive(self) -> Any:
        if not (line := self._incoming.readline()):
            raise EOFError
        return json.loads(line)

    def send_error(self, error: ChildError) -> None:
        """The parent's `receive` raises the error."""
        self.send({"error": error.summary, "detail": error.detail})


def to_child_error(error: BaseException, context: str) -> ChildError:
    if isinstance(error, ChildError):
        return error
    detail = str(error) if isinstance(error, BenchError) else "".join(traceback.format_exception(error, limit=-5))
    return ChildError(f"{context}: {describe_exception(error)}", detail.strip())


class Child:
    """The parent's end. `send` never blocks, and `receive` waits for at most `timeout` seconds."""

    def __init__(
        self,
        module: str,
        *,
        python: str = sys.executable,
        working_directory: Path | None = None,
        environment: Mapping[str, str] = os.environ,
    ) -> None:
        self.timeout = 0.0
        self.directory = GuardedDirectory()
        self._python, self._log_path = python, self.directory.path / "log"
        # Unlike -m, this leaves the working directory off sys.path until the child decides.
        script = f"import sys; sys.path[:] = filter(None, sys.path); from {module} import main; main()"
        try:
            with self._log_path.open("wb") as log:
                self._process = subprocess.Popen(
                    [python, "-c", script],
                    cwd=working_directory,
                    env={**environment, ROOT_VARIABLE: str(self.directory.path)},
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    start_new_session=True,
                )
        except OSError as error:
            self.directory.close()
            raise BenchError(f"cannot start {python}: {error.strerror}") from None
        self.directory.register_process_group(self._process.pid)
        self._is_killed = False
        self._incoming: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._outgoing: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        for target in (self._read_lines, self._write_lines, self._wait_for_exit):
            threading.Thread(target=target, daemon=True).start()

    def _read_lines(self) -> None:
        assert self._process.stdout
        with self._process.stdout as stream:
            for line in stream:
                if line.endswith(b"\n"):
                    self._incoming.put(line)

    def _write_lines(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as stream:
            while line := self._outgoing.get():
                stream.write(line)
                stream.flush()

    def _wait_for_exit(self) -> None:
        """End of file does not signal the exit: a process that the child forked keeps the pipe open."""
        self._process.wait()
        threading.Event().wait(0.2)  # The reader may still hold the child's last message.
        self._incoming.put(b"")

    @property
    def is_alive(self) -> bool:
        return self._process.returncode is None

    def send(self, message: Any) -> None:
        self._outgoing.put(json.dumps(message).encode() + b"\n")

    def receive(self) -> Any:
        try:
            line = self._incoming.get(timeout=self.timeout)
        except queue.Empty:
            self.kill()
            raise ChildTimeout(f"a child process did not answer within hang_timeout ({self.timeout:g} s)") from None
        if not line:
            error = self._describe_exit()
            self.kill()
            raise error
        message = json.loads(line)
        if isinstance(message, dict) and "error" in message:
            raise ChildError(message["error"], message["detail"])
        return message

    def _describe_exit(self) -> BenchError:
        code = self._process.returncode
        tail = self._log_path.read_text(errors="replace").strip().splitlines()[-_LOG_TAIL_LINE_COUNT:]
        if tail and "No module named 'pytest_nvbenjo" in tail[-1]:
            return BenchError(f"{self._python} does not have this release of pytest-nvbenjo: install it there too")
        names = {member.value: member.name for member in signal.Signals}
        cause = f"was killed by {names.get(-code, f'signal {-code}')}" if code < 0 else f"ended with code {code}"
        return ChildError(f"a child process {cause}", "\n".join(tail))

    def kill(self) -> None:
        """Kill the child with its descendants, and remove its directory."""
        if self._is_killed:
            return
        self._is_killed = True
        with suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self._process.pid).children(recursive=True) if self.is_alive else ():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        if sys.platform != "win32":
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        self._outgoing.put(b"")
        self.directory.close()

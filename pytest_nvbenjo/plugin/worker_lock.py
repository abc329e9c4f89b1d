"""Under xdist, ordinary tests share a machine, and a measurement has the machine or its GPU to itself.

Each worker holds a lock of its own while it runs a test. A measurement takes the gate lock, which stops new tests from
starting, and then waits for every worker's lock. The operating system frees the locks of a worker that is killed.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from filelock import FileLock


class WorkerLock:
    def __init__(self, directory: Path, worker_id: str) -> None:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._directory = directory
        self._gate = FileLock(directory / "gate", thread_local=False)
        self._own = FileLock(directory / f"worker-{worker_id}", thread_local=False)

    @contextmanager
    def hold_shared(self) -> Iterator[None]:
        with self._gate:
            self._own.acquire()
        try:
            yield
        finally:
            self._own.release()

    @contextmanager
    def hold_exclusive(self) -> Iterator[None]:
        """Call it inside `hold_shared`. The worker's lock is released first, or two measurements would deadlock."""
        self._own.release()
        with self._gate:
            try:
                for path in self._directory.glob("worker-*"):
                    with FileLock(path):
                        pass
                yield
            finally:
                self._own.acquire()

    def hold_gpu(self, device: str) -> AbstractContextManager[object]:
        """Call it inside `hold_shared`. The worker's own core launches the kernels."""
        return FileLock(self._directory / device.replace(":", "-"))

"""Temporary directories and process groups that are removed even if this process is killed."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Self

ROOT_VARIABLE = "NVBENJO_TEMPORARY_ROOT"
"""Set for child processes: a directory of the parent's, which the parent's guard removes."""

# Reads process group ids until its standard input closes, which the kernel guarantees when this process ends.
# It is a shell because a Python interpreter takes ten times as long to start.
_GUARD_SCRIPT = """
while read -r group; do groups="$groups -$group"; done
[ -z "$groups" ] || kill -9 $groups
sleep 1
rm -rf -- "$0"
"""


class GuardedDirectory:
    def __init__(self) -> None:
        root = os.environ.get(ROOT_VARIABLE)
        self._directory = tempfile.TemporaryDirectory(prefix="nvbenjo-", dir=root, ignore_cleanup_errors=True)
        self.path = Path(self._directory.name).resolve()
        self._guard = None
        if root is None and sys.platform != "win32":
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD_SCRIPT, self.path],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def register_process_group(self, group_id: int) -> None:
        """Kill the group if this process ends before `close`."""
        if self._guard and self._guard.stdin:
            self._guard.stdin.write(b"%d\n" % group_id)

    def close(self) -> None:
        self._directory.cleanup()
        if guard := self._guard:
            self._guard = None
            with guard:
                guard.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

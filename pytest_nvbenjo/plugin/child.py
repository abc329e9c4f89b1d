"""pytest as a child process. Closures and sessions do not pickle, so it gets a model by running the test itself."""

import os
import sys

import msgspec

from ..processes.channel import Channel
from ..processes.checkout import Checkout
from ..processes.file_access import FileAccessLog
from ..processes.imports import Redirect


def main() -> None:
    channel = Channel()
    start = channel.receive()
    sys.path[:0] = start["path"]
    checkout = msgspec.convert(start["checkout"], Checkout | None)
    redirect = Redirect(checkout) if checkout else None
    if redirect:
        redirect.install_finder()
    access_log = FileAccessLog() if start["should_log_access"] else None

    import pytest

    from .server import Server

    server = Server(channel, start["files"], checkout, redirect, access_log)
    try:
        sys.exit(pytest.main(start["arguments"], [server]))
    except (EOFError, BrokenPipeError):
        os._exit(0)

"""A child outside pytest. There is no test to repeat, so the case is pickled."""

import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import ChildError
from ..runner.case import Case
from .channel import Channel, Child
from .launch import serve_request
from .pool import Pool

_NOT_PICKLABLE = "to run in another process outside pytest, the model has to be a source or an importable object"


class Children(Pool):
    def start_child(self) -> Child:
        return Child(__name__)

    @contextmanager
    def spawn_child(self, case: Case, should_reuse: bool) -> Iterator[Child]:
        try:
            pickled_case = pickle.dumps(case)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ChildError(_NOT_PICKLABLE, str(error)) from None
        with super().spawn_child(case, should_reuse) as child:
            (path := child.directory.path / "case").write_bytes(pickled_case)
            del pickled_case
            child.send({"path": sys.path, "case": str(path)})
            yield child


def main() -> None:
    channel = Channel()
    while True:
        start, request = channel.receive(), channel.receive()
        sys.path[:] = start["path"]
        try:
            case = pickle.loads(Path(start["case"]).read_bytes())
        except (AttributeError, ImportError) as error:
            channel.send_error(ChildError(_NOT_PICKLABLE, str(error)))
        else:
            serve_request(case, channel, request)
            channel.send({"done": True})

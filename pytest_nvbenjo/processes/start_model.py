"""The part of a cold start that needs this package, which is imported between the timed phases."""

import pickle
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from ..backends.base import Workload
from ..backends.deferred import Completer, contains_deferred
from ..backends.load import get_runtimes, load_workload
from ..backends.sources import SourceCache
from ..inputs.request import read_request

_DEFERRED_TIMEOUT = 1e6
"""The parent enforces hang_timeout."""


def prepare_loader(
    case_path: str, model: object, index_limits: dict[str, int | None], exit_stack: ExitStack
) -> Callable[[], Workload]:
    source, inputs, options, directories = pickle.loads(Path(case_path).read_bytes())
    request = replace(read_request(inputs, options, directories), index_limits=index_limits)
    get_runtimes(None)  # This imports their backends, which is no part of a user's start.
    return lambda: load_workload(
        source if model is None else model, request, options, directories, SourceCache(), exit_stack
    )


def call_once(workload: Workload, exit_stack: ExitStack) -> Callable[[], None]:
    def call_model() -> None:
        if contains_deferred(output := workload.steps[0]()):
            Completer(exit_stack, _DEFERRED_TIMEOUT).complete_output(output)
        for runtime in get_runtimes(workload):
            if synchronize := runtime.create_synchronizer(None):
                synchronize()

    return call_model

"""torch's own profiler, with each operator put down to its call and its module."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.profiler import profile, record_function

from ...errors import BenchError
from ...measure.targets import Step
from ...results import Event

_CALL, _MODULE = "call: ", "module: "


def profile_calls(
    calls: Sequence[Step], names: Mapping[int, str], device: str, trace: Path, keywords: Mapping[str, Any]
) -> list[Event]:
    scopes: list[Any] = []

    def enter_module(module: torch.nn.Module, inputs: object) -> None:
        scopes.append(record_function(_MODULE + (names.get(id(module)) or type(module).__name__)).__enter__())

    def exit_module(module: torch.nn.Module, inputs: object, output: object) -> None:
        scopes.pop().__exit__(None, None, None)

    try:
        profiler = profile(**keywords)
    except TypeError as error:
        raise BenchError(f"profiler_kwargs: {error}") from None
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore", UserWarning)
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("eager_on_recompile"))
        stack.enter_context(register_module_forward_pre_hook(enter_module))
        stack.enter_context(register_module_forward_hook(exit_module, always_call=True))
        with profiler:
            for number, call in enumerate(calls):
                with record_function(f"{_CALL}{number}"):
                    call()
        profiler.export_chrome_trace(str(trace))
        roots = [event for event in profiler.events() or () if event.name.startswith(_CALL) and event.cpu_children]

    def collect_events(parent: Any, call: int, module: str) -> list[Event]:
        found = []
        for event in parent.cpu_children:
            if event.name.startswith(_MODULE):
                found += collect_events(event, call, event.name.removeprefix(_MODULE))
            elif event.name.startswith("Torch-Compiled Region") and event.cpu_children:
                found += collect_events(event, call, module)
                found.append(Event(call, "compiled kernels", module, device, _get_seconds(event, device, "self_")))
            else:
                found.append(Event(call, event.name, module, device, _get_seconds(event, device, "")))
        return found

    return [event for number, root in enumerate(roots) for event in collect_events(root, number, "")]


def _get_seconds(event: Any, device: str, prefix: str) -> float:
    return float(getattr(event, f"{prefix}{'device' if device.startswith('cuda') else 'cpu'}_time_total")) * 1e-6

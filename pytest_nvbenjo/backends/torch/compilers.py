"""The values of `compile`, and CUDA graphs."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch

from ...errors import BenchError
from ...inputs.examples import Example
from ...measure.targets import Step
from ...options import Options
from ...system.temporary import GuardedDirectory
from .loaders import ignore_deprecations, require_torchscript


def compile_module(module: Any, example: Example, options: Options, exit_stack: ExitStack) -> Callable[..., Any]:
    keywords = dict(options.compile_kwargs or {})
    with ignore_deprecations():
        compiled: Callable[..., Any] = _COMPILERS[str(options.compile)](module, example, keywords, exit_stack)
    return compiled


def _compile_with_dynamo(module: Any, example: Example, keywords: dict[str, Any], exit_stack: ExitStack) -> Any:
    # Shapes seen by other tests would otherwise make this one's code dynamic, or eager.
    torch.compiler.reset()
    exit_stack.callback(torch.compiler.reset)
    return torch.compile(module, **keywords)


def _compile_ahead_of_time(module: Any, example: Example, keywords: dict[str, Any], exit_stack: ExitStack) -> Any:
    from torch._inductor import aoti_compile_and_package, aoti_load_package

    exit_stack.callback(torch.compiler.reset)
    directory = exit_stack.enter_context(GuardedDirectory()).path
    program = torch.export.export(
        module, example.args, example.kwargs, dynamic_shapes=keywords.pop("dynamic_shapes", None)
    )
    path = aoti_compile_and_package(program, package_path=str(directory / "model.pt2"), **keywords)
    return aoti_load_package(path, run_single_threaded=True)


def _trace_torchscript(module: Any, example: Example, keywords: dict[str, Any], exit_stack: ExitStack) -> Any:
    jit = require_torchscript()
    if isinstance(module, torch.jit.ScriptModule):
        return module
    inputs: dict[str, Any] = (
        {"example_kwarg_inputs": example.kwargs} if example.kwargs else {"example_inputs": example.args}
    )
    return jit.trace(module, **{"strict": False, "check_trace": False, **inputs, **keywords})


_COMPILERS = {
    "torch_compile": _compile_with_dynamo,
    "aot_compile": _compile_ahead_of_time,
    "torchscript": _trace_torchscript,
}


def capture_graph(step: Step, device: str, keywords: Mapping[str, Any] | None = None) -> Step:
    """The step's inputs must stay alive and in place, since the graph holds their addresses."""
    if not device.startswith("cuda"):
        raise BenchError(f"cuda_graphs needs a CUDA device, but the model is on {device}")
    stream, graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):  # Also puts the previous stream back if the capture fails.
        for _ in range(3):
            step()
        try:
            with torch.cuda.graph(graph, **{"stream": stream, **(keywords or {})}):
                output = step()
        except RuntimeError as error:
            raise BenchError(
                f"the model cannot be captured in a CUDA graph (it may call .item() or branch on data): {error}"
            ) from None
    torch.cuda.current_stream(device).wait_stream(stream)

    def replay_graph() -> object:
        graph.replay()
        return output

    return replay_graph

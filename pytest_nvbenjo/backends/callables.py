"""Any callable, run as it is written."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from threadpoolctl import threadpool_limits

from ..errors import BenchError
from ..inputs import specs
from ..inputs.examples import Example, ExampleFactory, infer_batch_size
from ..inputs.request import InputRequest
from ..measure.targets import Step
from ..options import Options, reject_option_group
from .base import Workload


def load_callable(
    function: Callable[..., Any], request: InputRequest, options: Options, exit_stack: ExitStack
) -> Workload:
    reject_option_group(options, "ONNX", "the model is a callable, which builds its own sessions")
    for name in ("compile", "generate", "cuda_graphs", "model_kwargs"):
        if name in options.get_non_defaults():
            raise BenchError(
                f"{name} does not apply to a callable, which runs as it is written; pass the module itself"
            )
    wants_tensors = bool(request.specs or request.from_file) and _needs_tensors(function)
    if options.threads:
        exit_stack.enter_context(threadpool_limits(options.threads, "blas"))
    make: ExampleFactory | None = None
    examples = request.examples or [Example()]
    if request.specs and not wants_tensors:
        make = partial(_generate_numpy_example, specs.resolve_dimensions(request.specs, options), options.distribution)
    if wants_tensors or sys.modules.get("torch"):
        from .torch import precision, tensors

        function = precision.prepare_process(function, options, exit_stack)
        if request.specs and wants_tensors:
            make = tensors.create_example_factory(None, request.specs, options, options.device or "cpu")
        elif wants_tensors:
            examples = [tensors.prepare_example(example, options, options.device or "cpu") for example in examples]
    else:
        reject_option_group(options, "torch", "the model does not use torch")
    if request.from_loader:
        examples = [
            example if can_accept(function, example) else Example((list(example.args),)) for example in examples
        ]
    workload = build_workload(function, [make(options.seed)] if make else examples, make, options)
    if not make and not any(hasattr(array, "is_cuda") for array in examples[0].list_arrays()):
        workload.batch_size = options.batch_size  # A pipeline's raw input, such as a photo, has no batch dimension.
    return workload


def build_workload(
    function: Callable[..., Any], examples: list[Example], make: ExampleFactory | None, options: Options
) -> Workload:
    def add_kwargs(example: Example) -> Example:
        return Example(example.args, {**example.kwargs, **(options.kwargs or {})})

    complete = [add_kwargs(example) for example in examples]
    return Workload(
        examples=complete,
        steps=[bind_arguments(function, example) for example in complete],
        model=function,
        bind_example=lambda example: bind_arguments(function, add_kwargs(example)),
        batch_size=options.batch_size or infer_batch_size(examples),
        unseen=(lambda seed: bind_arguments(function, add_kwargs(make(seed)))) if make else None,
    )


def bind_arguments(function: Callable[..., Any], example: Example) -> Step:
    return partial(function, *example.args, **example.kwargs)


def can_accept(function: Callable[..., Any], example: Example) -> bool:
    try:
        inspect.signature(function).bind(*example.args, **example.kwargs)
    except TypeError:
        return False
    except ValueError:  # It has no signature to check.
        pass
    return True


def _generate_numpy_example(sized: list[specs.Spec], distribution: str, seed: int) -> Example:
    return specs.build_example(sized, specs.generate_arrays(sized, distribution, seed))


def _needs_tensors(function: Any) -> bool:
    """Generated inputs are tensors if the function's own code references torch, whatever other tests have imported."""
    holders = [*getattr(function, "args", ()), *getattr(function, "__dict__", {}).values()]
    function = inspect.unwrap(getattr(function, "func", function))
    owner = getattr(function, "__self__", None)
    holders += [function, owner, *getattr(owner, "__dict__", {}).values()]
    code = function if inspect.isroutine(function) else function.__call__
    if inspect.isfunction(code) or inspect.ismethod(code):
        seen = inspect.getclosurevars(code)
        if "from_numpy" in code.__code__.co_names:
            return False
        holders += [*seen.nonlocals.values(), *seen.globals.values()]
    package_names = {
        str(module_name).partition(".")[0]
        for holder in holders
        for module_name in (
            [holder.__name__]
            if isinstance(holder, ModuleType)
            else [getattr(holder, "__module__", ""), *(kind.__module__ for kind in type(holder).__mro__)]
        )
    }
    return "onnxruntime" not in package_names and (
        "torch" in package_names or ("numpy" not in package_names and find_spec("torch") is not None)
    )

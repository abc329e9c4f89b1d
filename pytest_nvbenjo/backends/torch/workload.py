"""Builds the workload of a torch module: on its device, in its precision, compiled, with inputs."""

import copy
import inspect
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch

from ...errors import BenchError
from ...inputs.examples import Example, ExampleFactory, repeat_to_batch
from ...inputs.request import InputRequest
from ...options import Options, reject_option_group
from ..base import Transfers, Workload
from ..callables import bind_arguments, build_workload, can_accept
from ..sources import Source, SourceCache
from . import compilers, devices, loaders, precision, tensors
from .runtime import TorchRuntime

_DEFAULT_TOKEN_COUNT = 32


def load_workload(
    model: Any, request: InputRequest, options: Options, cache: SourceCache, exit_stack: ExitStack
) -> Workload:
    reject_option_group(options, "ONNX", "this is a torch model")
    device = devices.require_device(options.device or _find_device(model))
    if device.startswith("cuda"):
        exit_stack.enter_context(torch.cuda.device(device))
    exit_stack.enter_context(torch.no_grad())
    from_source = isinstance(model, Source)
    if from_source:
        key = model, repr(options.model_kwargs), options.seed, model.kind in ("jit", "torchexport", "aot") and device
        model = cache.get_or_load(key, partial(loaders.load_source, model, options, device))
    elif options.model_kwargs:
        raise BenchError("model_kwargs goes to a source's loader, but the model is already built")

    saved_inputs = None
    if isinstance(model, torch.export.ExportedProgram):
        saved_inputs, model = model.example_inputs, model.module()
        _reject_cast(model, options)
    if isinstance(model, torch.nn.Module):
        model = _prepare_module(model, device, options, exit_stack)
    elif options.precision not in (None, "fp32") or options.compile:
        raise BenchError("an AOT package is compiled already, at a fixed precision")

    examples, make = _prepare_inputs(model, request, saved_inputs, options, device)
    function, first_token, tokens = _get_entry_points(model, options)
    eager = precision.prepare_process(function, options, exit_stack, device)
    workload = build_workload(eager, examples, make, options)
    expects = _describe_signature(model)
    if not tokens and not all(can_accept(getattr(model, "forward", model), example) for example in workload.examples):
        raise BenchError(f"the model cannot be called with ({workload.examples[0]}); {expects}")

    if options.compile:
        function, seconds = _compile_model(model, workload.examples[0], options, device, exit_stack)
        workload = replace(
            build_workload(function, examples, make, options), compile_time=seconds, traced_steps=workload.steps
        )
    else:
        function = eager
    if options.cuda_graphs:
        workload.traced_steps, workload.uncaptured_steps = workload.traced_steps or workload.steps, workload.steps
        workload.steps = [compilers.capture_graph(step, device, options.cuda_graph_kwargs) for step in workload.steps]
        workload.unseen = None
    if device != "cpu":
        _add_transfers(workload, function, options, device)
    if first_token:
        workload.first_token = bind_arguments(
            precision.prepare_process(first_token, options, exit_stack, device), workload.examples[0]
        )
    bind_example = workload.bind_example if options.timing_basis == "inference" or device == "cpu" else None
    return replace(
        workload,
        bind_example=bind_example and (lambda example: bind_example(tensors.prepare_example(example, options, device))),
        model=model,
        runtime=TorchRuntime(model if isinstance(model, torch.nn.Module) else None),
        device=device,
        tokens=tokens,
        expects=expects if from_source or make else None,
    )


def _list_weights(module: torch.nn.Module) -> list[torch.Tensor]:
    return list(chain(module.parameters(), module.buffers()))


def _find_device(model: object) -> str:
    weights = _list_weights(model) if isinstance(model, torch.nn.Module) else []
    return next((devices.get_name(tensor.device) for tensor in weights if not tensor.is_cpu), "cpu")


def _reject_cast(module: torch.nn.Module, options: Options) -> None:
    dtype = precision.get_cast_dtype(options)
    if dtype and any(weight.is_floating_point() and weight.dtype != dtype for weight in module.parameters()):
        raise BenchError(f"precision={options.precision!r}: an exported program has a fixed precision; export it again")


def _prepare_module(module: torch.nn.Module, device: str, options: Options, exit_stack: ExitStack) -> torch.nn.Module:
    """Return the module in eval mode. A move or a cast cannot be undone exactly, so it is applied to a copy."""
    dtype = precision.get_cast_dtype(options)
    moves = options.device is not None and any(
        devices.get_name(weight.device) != device for weight in _list_weights(module)
    )
    if moves or (dtype and any(w.is_floating_point() and w.dtype != dtype for w in module.parameters())):
        module = copy.deepcopy(module).to(device=device, dtype=dtype)
    modes = [(part, part.training) for part in module.modules() if hasattr(part, "training")]

    def restore_modes() -> None:
        module.train(modes[0][1])
        for part, training in modes:
            part.training = training

    if any(training for _, training in modes):
        with suppress(NotImplementedError):  # An exported program's mode is fixed.
            module.eval()
            exit_stack.callback(restore_modes)
    return module


def _prepare_inputs(
    model: Any, request: InputRequest, saved: Any, options: Options, device: str
) -> tuple[list[Example], ExampleFactory | None]:
    forward = getattr(model, "forward", model)
    examples = request.examples
    if examples is None and request.specs is None and saved:
        examples = [repeat_to_batch(Example(*saved), options.batch_size) if options.batch_size else Example(*saved)]
    if examples is not None:
        if request.from_loader:
            examples = [_remove_labels(forward, example) for example in examples]
        return [tensors.prepare_example(example, options, device) for example in examples], None
    described = (request.specs, {}) if request.specs else tensors.infer_specs(model, options.generate is not None)
    if described is None:
        if (
            can_accept(forward, Example((), dict(options.kwargs or {})))
            and isinstance(model, torch.nn.Module)
            and not isinstance(model, torch.jit.ScriptModule)
        ):
            return [Example()], None
        raise BenchError(
            'the model needs inputs: pass them, or a shape such as shape=("B", 3, 224, 224); '
            f"{_describe_signature(model)}"
        )
    make = tensors.create_example_factory(model, described[0], options, device, described[1])
    return [make(options.seed)], make


def _remove_labels(forward: Callable[..., Any], batch: Example) -> Example:
    shorter = (Example(batch.args[:count], batch.kwargs) for count in range(len(batch.args), 0, -1))
    return next((example for example in shorter if can_accept(forward, example)), batch)


def _describe_signature(model: Any) -> str:
    if isinstance(model, torch.jit.ScriptModule):
        return f"it takes {getattr(model.forward, 'schema', 'what its forward method does')}"
    parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
    described = f"it takes ({', '.join(str(p.replace(annotation=p.empty)) for p in parameters)})"
    layers = model.modules() if isinstance(model, torch.nn.Module) else ()
    first = next((layer for layer in layers if not list(layer.children()) and list(layer.parameters())), None)
    return described if first is None else f"{described}, and its first layer is {first}"


def _get_entry_points(model: Any, options: Options) -> tuple[Callable[..., Any], Callable[..., Any] | None, int]:
    """Return the function to time; and for `generate`, a function for one token, and the token count."""
    if options.generate is None:
        return model, None, 0
    if not hasattr(model, "generate"):
        raise BenchError(
            f"generate: a {type(model).__name__} has no generate method; load the model with its language head"
        )
    if options.compile or options.cuda_graphs:
        raise BenchError(
            "generate cannot be combined with compile or cuda_graphs: compile model.forward in the test instead"
        )
    keywords = {"do_sample": False, **options.generate}
    tokens = int(keywords.get("max_new_tokens", _DEFAULT_TOKEN_COUNT))

    def bind_token_count(count: int) -> Callable[..., Any]:
        return partial(model.generate, **{**keywords, "min_new_tokens": count, "max_new_tokens": count})

    return bind_token_count(tokens), bind_token_count(1), tokens


def _compile_model(
    model: Any, example: Example, options: Options, device: str, exit_stack: ExitStack
) -> tuple[Callable[..., Any], float]:
    start = time.perf_counter()
    example = example.map_arrays(lambda array: array.clone())
    compiler = precision.prepare_process(compilers.compile_module, options, exit_stack, device)
    function = precision.prepare_process(compiler(model, example, options, exit_stack), options, exit_stack, device)
    with loaders.ignore_deprecations():
        bind_arguments(function, example)()  # torch.compile does its work in the first call.
    return function, time.perf_counter() - start


def _add_transfers(workload: Workload, function: Callable[..., Any], options: Options, device: str) -> None:
    def to_host(output: object) -> object:
        return tensors.transfer_example(Example((output,)), options, "cpu").args[0]

    def create_transfers(example: Example, step: Callable[[], object]) -> Transfers:
        on_host = tensors.transfer_example(example, options, "cpu")
        if not options.cuda_graphs:
            return Transfers(
                partial(tensors.transfer_example, on_host, options, device),
                lambda moved: bind_arguments(function, moved)(),
                to_host,
            )
        pairs = list(zip(example.list_arrays(), on_host.list_arrays(), strict=True))
        return Transfers(lambda: [static.copy_(host) for static, host in pairs], lambda _: step(), to_host)

    each = [create_transfers(example, step) for example, step in zip(workload.examples, workload.steps, strict=True)]
    event_time = partial(_measure_event_time, workload.steps[0]) if device.startswith("cuda") else None
    workload.transfers = replace(each[0], event_time=event_time)
    if options.timing_basis == "total":
        workload.steps, workload.unseen = [transfers.run_all for transfers in each], None


def _measure_event_time(step: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    step()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000

"""Picks the backend for a model, and imports only that one."""

import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from ..errors import BenchError, DeviceUnavailable, TwinUnavailable, require_modules
from ..inputs.request import InputRequest
from ..options import Options
from ..system import gpu
from .base import Runtime, Workload
from .sources import Source, SourceCache, create_weights_only_error, is_instance, parse_source

_LIBRARIES = {"torchvision": ["torchvision"], "huggingface": ["transformers"]}


def load_workload(
    model: object,
    request: InputRequest,
    options: Options,
    directories: Sequence[Path],
    cache: SourceCache,
    exit_stack: ExitStack,
) -> Workload:
    """Closing `exit_stack` restores the user's objects and the process's settings."""
    if isinstance(model, str | os.PathLike):
        model = parse_source(model, directories)
    if (
        (isinstance(model, Source) and model.kind == "onnx")
        or is_instance(model, "onnxruntime", "InferenceSession")
        or is_instance(model, "onnx", "ModelProto")
    ):
        require_modules("onnxruntime", "onnx")
        from .onnx import workload as onnx_workload

        return onnx_workload.load_workload(model, request, options, cache)
    if (
        isinstance(model, Source)
        or is_instance(model, "torch.nn", "Module")
        or is_instance(model, "torch.export", "ExportedProgram")
    ):
        require_modules("torch", *(_LIBRARIES.get(model.kind, ()) if isinstance(model, Source) else ()))
        from .torch import workload as torch_workload

        return torch_workload.load_workload(model, request, options, cache, exit_stack)
    if isinstance(model, dict) and model:
        raise create_weights_only_error("the dict given as the model")
    if not callable(model):
        raise BenchError(
            f"the model is {'missing' if model is None else f'a {type(model).__name__}'}: pass a module, "
            "an ONNX session, a callable or a source to model_bench, or to @pytest.mark.benchmark_model"
        )
    from . import callables

    return callables.load_callable(model, request, options, exit_stack)


def get_runtimes(workload: Workload | None) -> list[Runtime]:
    """Return the workload's own runtime, and any other that is imported, since Python code may call into it."""
    runtimes = [workload.runtime] if workload and workload.runtime else []
    names = {runtime.name for runtime in runtimes}
    if "onnx" in names:
        return runtimes
    if "torch" not in names and sys.modules.get("torch"):
        runtimes.append(get_runtime("torch"))
    if sys.modules.get("onnxruntime") and find_spec("onnx"):
        runtimes.append(get_runtime("onnx"))
    return runtimes


def get_runtime(name: str) -> Runtime:
    """Return the runtime that a recipe names, whether or not today's model uses it."""
    if name == "torch" and find_spec("torch"):
        from .torch.runtime import TorchRuntime

        return TorchRuntime()
    if name == "onnx" and find_spec("onnxruntime") and find_spec("onnx"):
        from .onnx.runtime import OnnxRuntime

        return OnnxRuntime()
    raise TwinUnavailable(f"the runtime {name!r} is not installed")


def require_device(device: str) -> None:
    """Raises unless some installed runtime can use the device. Cheap where there is no such hardware."""
    if device == "cpu":
        return
    if device == "mps" and sys.platform != "darwin":
        raise DeviceUnavailable(device, "this is not macOS")
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if device.startswith("cuda") and not is_hidden and (error := gpu.get_driver_error()):
        raise DeviceUnavailable(device, f"the NVIDIA driver does not work: {error}", present=True)
    if device.startswith("cuda") and int(device.partition(":")[2] or 0) >= len(gpus := gpu.get_visible_gpus()):
        raise DeviceUnavailable(device, f"{len(gpus)} NVIDIA GPUs are visible" if gpus else "no NVIDIA GPU is visible")
    if device.startswith("cuda") and find_spec("onnxruntime"):
        from .onnx import sessions

        if sessions.has_cuda():
            return
    if device == "mps" and find_spec("onnxruntime") and not find_spec("torch"):
        return
    if find_spec("torch") is None:
        raise DeviceUnavailable(device, "neither torch nor onnxruntime-gpu is installed", present=True)
    from .torch import devices

    devices.require_device(device)

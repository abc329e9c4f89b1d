"""torch's view of the devices."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import psutil
import torch

from ...errors import DeviceUnavailable
from ...measure.targets import Step
from ...system import gpu, machine


def require_device(device: str) -> str:
    """Checks the device and returns its full name."""
    target = torch.device(device)
    if target.type == "mps" and not torch.backends.mps.is_available():
        raise DeviceUnavailable(device, "torch finds no Apple GPU")
    if target.type != "cuda":
        return device
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (target.index or 0) >= count:
        present = (target.index or 0) < len(gpu.get_visible_gpus())
        raise DeviceUnavailable(device, f"torch {torch.__version__} finds {count} usable GPUs", present=present)
    return f"cuda:{torch.cuda.current_device() if target.index is None else target.index}"


def get_name(device: torch.device) -> str:
    return str(device) if device.type == "cuda" else device.type


def list_used_accelerators() -> list[str]:
    """Return the accelerators on which this process holds memory."""
    if torch.cuda.is_initialized():
        return [f"cuda:{index}" for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index)]
    return ["mps"] if torch.backends.mps.is_available() else []


def create_synchronizer(devices: Iterable[str]) -> Step | None:
    """Each device is named: without an argument torch waits for the current one, wherever the model is."""
    waits = [
        torch.mps.synchronize if device == "mps" else partial(torch.cuda.synchronize, torch.device(device))
        for device in sorted(devices)
        # Other names are ONNX providers. Uninitialised, CUDA has no work of torch's to wait for.
        if (device == "mps" and torch.backends.mps.is_available())
        or (device.startswith("cuda") and torch.cuda.is_initialized())
    ]
    if len(waits) > 1:
        return lambda: [wait() for wait in waits]
    return waits[0] if waits else None


@contextmanager
def seed_generators(device: str, seed: int) -> Iterator[None]:
    """Seed torch's generators, and leave the user's random streams as they were."""
    indices = [torch.device(device).index] if device.startswith("cuda") else []
    with torch.random.fork_rng(indices, device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        for index in indices:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield


def get_default_thread_count() -> int:
    """The environment at the process's start belongs to the machine. A variable that an import sets does not."""
    environment = psutil.Process().environ()
    limits = [
        int(value) for name in ("OMP", "MKL") if (value := environment.get(f"{name}_NUM_THREADS", "")).isdecimal()
    ]
    return max(1, min(machine.detect_hardware("cpu").cores, psutil.cpu_count(logical=False) or 1, *limits))


def get_free_bytes(device: str) -> int:
    if not device.startswith("cuda"):
        return machine.get_available_memory()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def get_cuda_versions() -> dict[str, str]:
    return {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}


def find_gpu(device: str) -> gpu.GpuDevice | None:
    uuid = torch.cuda.get_device_properties(device).uuid
    return gpu.find_gpu_by_uuid(f"GPU-{uuid}") or gpu.find_gpu_by_uuid(f"MIG-{uuid}")

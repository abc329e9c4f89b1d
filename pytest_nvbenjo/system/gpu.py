"""NVIDIA GPUs, through NVML. Any query may be unsupported; its answer is then `None`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import psutil
import pynvml

from .temporary import ROOT_VARIABLE

_ARCHITECTURES = {
    value: name.removeprefix("NVML_DEVICE_ARCH_").capitalize()
    for name, value in vars(pynvml).items()
    if name.startswith("NVML_DEVICE_ARCH_")
}
# The other reasons (idle, application clocks, sync boost, display) do not mean that work was slowed.
_THROTTLE_REASONS = {
    pynvml.nvmlClocksEventReasonSwPowerCap: "power cap",
    pynvml.nvmlClocksEventReasonHwSlowdown: "hardware slowdown",
    pynvml.nvmlClocksEventReasonSwThermalSlowdown: "thermal",
    pynvml.nvmlClocksEventReasonHwThermalSlowdown: "hardware thermal",
    pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown: "power brake",
}
_MIN_CLOCK_FRACTION = 0.75
"""NVBench discards samples below the same fraction."""


def _query_nvml(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def _list_related_pids() -> set[int]:
    """Return the processes of this run, which are idle while one of them measures."""
    process = psutil.Process()
    for variable in (ROOT_VARIABLE, "PYTEST_XDIST_WORKER"):
        if variable in os.environ:
            process = process.parent() or process
    return {process.pid, *(child.pid for child in process.children(recursive=True))}


@dataclass(frozen=True)
class GpuDevice:
    handle: Any

    @property
    def name(self) -> str | None:
        name: str | None = _query_nvml(pynvml.nvmlDeviceGetName, self.handle)
        return name

    def describe_hardware(self) -> dict[str, Any]:
        memory = _query_nvml(pynvml.nvmlDeviceGetMemoryInfo, self.handle)
        capability = _query_nvml(pynvml.nvmlDeviceGetCudaComputeCapability, self.handle)
        return {
            "name": self.name,
            "architecture": _ARCHITECTURES.get(_query_nvml(pynvml.nvmlDeviceGetArchitecture, self.handle)),
            "memory_bytes": memory and memory.total,
            "max_sm_clock_mhz": _query_nvml(pynvml.nvmlDeviceGetMaxClockInfo, self.handle, pynvml.NVML_CLOCK_SM),
            "max_memory_clock_mhz": _query_nvml(pynvml.nvmlDeviceGetMaxClockInfo, self.handle, pynvml.NVML_CLOCK_MEM),
            "capability": capability and ".".join(map(str, capability)),
            "driver": get_driver_version(),
        }

    def _list_processes(self) -> list[Any]:
        return _query_nvml(pynvml.nvmlDeviceGetComputeRunningProcesses, self.handle) or []

    def get_process_memory(self) -> int | None:
        """In a container the list may hold host PIDs or zeros, which leaves this process's part unknown."""
        return next((each.usedGpuMemory or None for each in self._list_processes() if each.pid == os.getpid()), None)

    def count_other_processes(self) -> int | None:
        pids = [each.pid for each in self._list_processes()]
        if len(pids) <= 1:
            return 0 if pids else None
        if os.getpid() in pids:
            return len(set(pids) - _list_related_pids())
        # The PIDs are the host's. One is this process, and in a child another is its parent.
        return len(pids) - 1 - (ROOT_VARIABLE in os.environ)

    def list_throttle_reasons(self) -> list[str] | None:
        bits = _query_nvml(pynvml.nvmlDeviceGetCurrentClocksEventReasons, self.handle)
        return None if bits is None else [reason for bit, reason in _THROTTLE_REASONS.items() if bits & bit]

    def is_throttled(self) -> bool:
        """A mild power cap is a GPU's normal state under load, so only a much lower clock counts."""
        if not self.list_throttle_reasons():
            return False
        clock, max_clock = (
            _query_nvml(function, self.handle, pynvml.NVML_CLOCK_SM)
            for function in (pynvml.nvmlDeviceGetClockInfo, pynvml.nvmlDeviceGetMaxClockInfo)
        )
        return bool(clock and max_clock and clock < _MIN_CLOCK_FRACTION * max_clock)

    def get_energy(self) -> float | None:
        """Return the joules that the whole GPU has used since the driver loaded."""
        millijoules = _query_nvml(pynvml.nvmlDeviceGetTotalEnergyConsumption, self.handle)
        return None if millijoules is None else millijoules / 1000


@cache
def _enumerate_gpus() -> tuple[tuple[GpuDevice, ...], str | None]:
    gpus = []
    try:
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            gpus.append(GpuDevice(pynvml.nvmlDeviceGetHandleByIndex(index)))
    except pynvml.NVMLError as error:
        return tuple(gpus), None if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else str(error)
    return tuple(gpus), None


def get_gpus() -> tuple[GpuDevice, ...]:
    return _enumerate_gpus()[0]


def get_driver_error() -> str | None:
    """Return why an installed driver does not work."""
    return _enumerate_gpus()[1]


def get_driver_version() -> str | None:
    version: str | None = _query_nvml(pynvml.nvmlSystemGetDriverVersion)
    return version


def find_gpu_by_uuid(uuid: str) -> GpuDevice | None:
    handle = _query_nvml(pynvml.nvmlDeviceGetHandleByUUID, uuid) if get_gpus() else None
    return None if handle is None else GpuDevice(handle)


def get_visible_gpus() -> list[GpuDevice | None]:
    """Return the GPUs by CUDA index, taking CUDA's order to be NVML's. NVML itself ignores CUDA_VISIBLE_DEVICES."""
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    if names is None or not get_gpus():
        return list(get_gpus())
    visible: list[GpuDevice | None] = []
    for name in map(str.strip, names.split(",")):
        if name.startswith(("GPU-", "MIG-")):
            visible.append(find_gpu_by_uuid(name))
        elif name.isdigit() and int(name) < len(get_gpus()):
            visible.append(get_gpus()[int(name)])
        else:
            break
    return visible

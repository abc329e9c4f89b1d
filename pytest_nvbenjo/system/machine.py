"""The stable facts that key a baseline, and the wider description that goes into a run's file."""

import math
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, TypedDict

import psutil
from msgspec import Struct

from . import gpu

_CGROUP_MEMBERSHIP, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIBRARIES = (
    "pytest-nvbenjo",
    "pytest",
    "numpy",
    "torch",
    "torchvision",
    "transformers",
    "onnx",
    "onnxruntime",
    "onnxruntime-gpu",
)


class Hardware(Struct, frozen=True, kw_only=True):
    """No clock speeds, host names or versions: those change while the machine stays the same."""

    os: str
    arch: str
    cpu: str
    cores: int
    device: str
    gpu: str | None = None

    @property
    def family(self) -> tuple[str, str, str]:
        """Stored ratios carry over best within a family."""
        return self.os, self.arch, self.device

    def get_key(self, label: str | None = None) -> str:
        """Return the name of this machine's directory of baselines."""
        if label:
            return to_slug(label if self.device == "cpu" else f"{label}-{self.device}")
        accelerator = self.gpu or ("" if self.device == "cpu" else self.device)
        return to_slug(f"{self.os}-{self.arch}-{self.cpu}-{self.cores}c-{accelerator}")


def to_slug(text: str) -> str:
    return re.sub(r"[\W]+", "-", text.lower()).strip("-")


def detect_hardware(device: str, gpu_name: str | None = None) -> Hardware:
    quota = get_cpu_quota()
    cores = min(_count_allowed_cores(), math.ceil(quota)) if quota else _count_allowed_cores()
    return Hardware(
        os=platform.system(),
        arch=platform.machine(),
        cpu=_read_cpu_model(),
        cores=cores,
        device=device.partition(":")[0],
        gpu=gpu_name,
    )


def _count_allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


@cache
def _read_cpu_model() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    if sys.platform != "linux":
        return platform.processor()
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    facts = dict(re.findall(r"^(.+?)\s*: (.*)$", first, re.MULTILINE))
    name = re.sub(r"\(R\)|\(TM\)|@.*|\b(CPU|Processor)\b", "", facts.get("model name", ""))
    # Hypervisors give one name to several generations, and Arm kernels give none.
    numbers = (facts.get(key, "") for key in ("cpu family", "model", "CPU implementer", "CPU part"))
    return " ".join(" ".join([name, *numbers]).split())


def _read_cgroup_values(controller: str, *names: str) -> Iterator[list[int]]:
    """Yield the numbers in these files for this process's cgroup and each ancestor. Version 2 has no `controller`."""
    with suppress(OSError):
        for line in _CGROUP_MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller not in controllers.split(","):
                continue
            # A container may see its own group at the root of the mount, under the host's name for it.
            for group in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents):
                with suppress(OSError, ValueError):
                    files = (_CGROUP_ROOT / controller / group / name for name in names)
                    yield [int(word) for file in files for word in file.read_text().split()]


def get_cpu_quota() -> float | None:
    """Return the CPU time that the container may use, in cores."""
    limits = [*_read_cgroup_values("", "cpu.max"), *_read_cgroup_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min((quota / period for quota, period in limits if quota > 0), default=None)


def get_available_memory() -> int:
    limits = [*_read_cgroup_values("", "memory.max"), *_read_cgroup_values("memory", "memory.limit_in_bytes")]
    resident_bytes = psutil.Process().memory_info().rss
    return int(min([psutil.virtual_memory().available, *(limit - resident_bytes for (limit,) in limits)]))


@cache
def get_library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def get_runtime_versions() -> dict[str, str]:
    """Return the installed versions by the names that a trace uses, where either build is `onnxruntime`."""
    return {name.removesuffix("-gpu"): version for name, version in get_library_versions().items()}


class SystemInfo(TypedDict, total=False):
    os: str
    os_release: str
    arch: str
    cpu: str
    cores: int
    cpu_quota: float | None
    memory_bytes: int
    gpus: list[dict[str, Any]]
    versions: dict[str, str]


def system_info() -> SystemInfo:
    """Describes the machine, without host or user names."""
    host = detect_hardware("cpu")
    return {
        "os": host.os,
        "os_release": platform.release(),
        "arch": host.arch,
        "cpu": host.cpu,
        "cores": host.cores,
        "cpu_quota": get_cpu_quota(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": [device.describe_hardware() for device in gpu.get_gpus()],
        "versions": dict(get_library_versions()),
    }

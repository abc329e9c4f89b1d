"""Which results fail. pytest and the command share this policy."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .errors import DeviceUnavailable

if TYPE_CHECKING:  # Every pytest run in the environment imports this module.
    from .results import Finding, Result


def is_ci() -> bool:
    return os.environ.get("CI", "").lower() not in ("", "0", "false")


@dataclass(frozen=True)
class Policy:
    is_ci: bool = False
    is_strict: bool = False
    required_devices: tuple[str, ...] = ()

    @property
    def requires_comparison(self) -> bool:
        return self.is_ci or self.is_strict

    def is_failure(self, finding: "Finding") -> bool:
        if finding.verdict == "new":
            return self.is_strict or (self.is_ci and finding.kind != "absent")
        if finding.verdict == "inconclusive":
            return self.is_strict or (self.is_ci and finding.kind == "unbounded")
        return finding.verdict in ("regressed", "error")

    def should_fail(self, result: "Result") -> bool:
        return any(map(self.is_failure, result.findings))

    def should_skip(self, error: BaseException) -> bool:
        if not isinstance(error, DeviceUnavailable):
            return False
        is_required = not {error.device, error.device.partition(":")[0]}.isdisjoint(self.required_devices)
        return not (is_required or (error.present and self.is_ci))

"""`--bench-against`: pairs of pytest children, one on the working tree and one on the other side."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import pytest
from msgspec import structs

from ..baselines.entry import Baseline
from ..errors import ChildError
from ..measure.targets import TimingTarget
from ..processes.channel import Child
from ..processes.checkout import Checkout, create_checkout
from ..processes.environments import get_overlay
from ..processes.launch import build_request, receive_reply
from ..processes.remote import RemoteTarget
from ..runner.case import Case
from ..system.temporary import GuardedDirectory
from .settings import SETTINGS
from .spawn import Children


class Revisions:
    def __init__(
        self, config: pytest.Config, children: Children, ref: str | None, max_copied_bytes: int | None = None
    ) -> None:
        self._config, self.settings, self._children = config, config.stash[SETTINGS], children
        self._ref, self._max_copied_bytes = ref, max_copied_bytes

    @cached_property
    def checkout(self) -> Checkout | None:
        if not self._ref:
            return None
        directory = GuardedDirectory()
        self._config.add_cleanup(directory.close)
        self._config.add_cleanup(self._children.close)  # Cleanups run in reverse order.
        return create_checkout(self._config.rootpath, self._ref, directory.path, self._max_copied_bytes)

    def create_revision(self, case: Case, versions: Mapping[str, str] | None = None) -> "CaseRevision":
        """The other side gets these `versions` of the runtimes."""
        releases = [f"{name} {version}" for name, version in (versions or {}).items()]
        name = " with ".join(filter(None, [self._ref, *releases])) or "the other interpreter"
        return CaseRevision(self, case, name, get_overlay(versions) if versions else None)

    def get_pair(self, index: int, timeout: float, overlay: Path | None, is_exclusive: bool = False) -> list[Child]:
        """Return the children of the working tree and of the other side. New ones import in parallel."""
        children = self._children
        if is_exclusive:
            children.close(kept_keys=[(0, index), (1, index)])
        if children.other_side != (self._ref, overlay):  # The cached children run other code.
            children.close()
            children.other_side = self._ref, overlay
        start_other = partial(children.start_child, self.checkout, self.settings.against_python, overlay)
        return [
            children.get_cached_child((side, index), start_child, timeout)
            for side, start_child in enumerate([partial(children.start_child), start_other])
        ]


@dataclass
class CaseRevision:
    """Every method raises `ChildError` if a side cannot run the case."""

    revisions: Revisions
    case: Case
    name: str
    overlay: Path | None
    shared_models: list[str] = field(default_factory=list)
    fingerprint: str | None = None
    """Of the other side's operators, once it has been loaded."""

    @property
    def has_other_environment(self) -> bool:
        return bool(self.overlay or self.revisions.settings.against_python)

    @contextmanager
    def _open_case(self, children: list[Child], should_describe: bool) -> Iterator[list[dict[str, Any]]]:
        """The children load one after the other, because a test's fixtures may not support running twice at once."""
        replies = []
        try:
            for child in children:
                child.send(
                    build_request(
                        self.case, "side", describe=should_describe, refine_profile=self.has_other_environment
                    )
                )
                replies.append(child.receive() if should_describe else receive_reply(child))
            yield replies
            serving = [child for child, reply in zip(children, replies, strict=True) if "absent" not in reply]
            for child in serving:
                child.send(None)
            for child in serving:
                child.receive()
        except BaseException as error:
            # A child that is in the middle of a request would answer the next one wrongly.
            for child in children if replies or not isinstance(error, ChildError) else ():
                child.kill()
            raise

    def load_baseline(self) -> Baseline | None:
        other_side = self.revisions.get_pair(0, self.case.options.hang_timeout, self.overlay)[1:]
        with self._open_case(other_side, should_describe=True) as (reply,):
            pass
        if "absent" in reply:
            return None
        self.shared_models = reply["shared_models"]
        baseline, checkout = msgspec.convert(reply["baseline"], Baseline), self.revisions.checkout
        self.fingerprint = baseline.entry.fingerprint
        return Baseline(structs.replace(baseline.entry, commit=checkout and checkout.commit), baseline.recipe)

    @contextmanager
    def open_pair(self, index: int, is_exclusive: bool) -> Iterator[tuple[TimingTarget, TimingTarget]]:
        children = self.revisions.get_pair(index, self.case.options.hang_timeout, self.overlay, is_exclusive)
        with self._open_case(children, should_describe=False):
            yield RemoteTarget(children[0]), RemoteTarget(children[1])

"""Finds the files that a revision's test reads from the working tree, or shares with it."""

import filecmp
import os
import sys
from pathlib import Path
from typing import Any

from ..inputs.files import MODEL_FILE_EVENT
from .checkout import Checkout
from .imports import Redirect

_MODEL_SUFFIXES = {".bin", ".ckpt", ".gguf", ".onnx", ".ort", ".pkl", ".pt", ".pt2", ".pth", ".safetensors"}
_MODULE_SUFFIXES = (".py", ".pyc")


class FileAccessLog:
    """Both sides create one, so that its audit hook slows them equally."""

    def __init__(self) -> None:
        self._paths: dict[str, bool] = {}
        """Whether each file that was read is known to be a model."""
        self._paths_at_collection: dict[str, bool] | None = None
        sys.addaudithook(self._record_event)

    def _record_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        is_read = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_read or event == MODEL_FILE_EVENT) and not isinstance(arguments[0], int):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if not path.endswith(_MODULE_SUFFIXES):
                self._paths[path] = not is_read or self._paths.get(path, False)

    def start_test(self) -> None:
        if self._paths_at_collection is None:
            self._paths_at_collection = self._paths
        self._paths = dict(self._paths_at_collection)

    def classify_files(self, checkout: Checkout, redirect: Redirect) -> tuple[list[str], list[str]]:
        """Return the changed files that were read from the working tree, and the git-ignored models."""
        changed_files, shared_models = [], []
        for name, is_model in sorted(self._paths.items()):
            path = Path(name).resolve()
            counterpart = redirect.map_path(path) or path
            if not (path.is_file() and counterpart.is_relative_to(checkout.directory)):
                continue
            relative_path = counterpart.relative_to(checkout.directory)
            is_model |= path.suffix.lower() in _MODEL_SUFFIXES
            if any(map(relative_path.is_relative_to, checkout.ignored_paths)):
                if is_model and (path != counterpart or path.stat().st_mtime < checkout.created_at):
                    shared_models.append(relative_path.as_posix())
            elif not filecmp.cmp(path, counterpart, shallow=False) if counterpart.is_file() else is_model:
                changed_files.append(relative_path.as_posix())
        return changed_files, shared_models

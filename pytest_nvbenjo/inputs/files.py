"""Files that a test names."""

import os
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from ..errors import BenchError
from ..system.disk import read_bytes

MODEL_FILE_EVENT = "pytest_nvbenjo.model_file"
"""An audit event with the path of a model, which native code may open without raising `open`."""

MAX_YAML_BYTES = 1 << 20
MAX_YAML_VALUES = 100_000
MAX_YAML_DEPTH = 64


def locate_file(name: str | os.PathLike[str], directories: Sequence[Path]) -> Path:
    """Return the first existing path; a relative `name` is tried in each of `directories`."""
    candidates = list(dict.fromkeys(directory / Path(name).expanduser() for directory in directories))
    for candidate in candidates:
        if os.path.exists(candidate):
            return candidate
    raise BenchError(f"{os.fspath(name)} not found; looked for {' and '.join(map(str, candidates))}")


def read_yaml(path: Path, loader_type: type[yaml.BaseLoader | yaml.SafeLoader]) -> Any:
    try:
        loader = loader_type(read_bytes(path, MAX_YAML_BYTES))
        if (root := loader.get_single_node()) is None:
            return None
        _check_nodes(root)
        return loader.construct_document(root)
    except RecursionError:
        raise BenchError(f"{path} is nested more than {MAX_YAML_DEPTH} deep") from None
    except (ValueError, yaml.YAMLError) as error:
        raise BenchError(f"{path}: {error}") from None


def _check_nodes(root: yaml.Node) -> None:
    """Enforce the limits with aliases expanded, and reject duplicate keys, which PyYAML silently overwrites."""
    pending, seen = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        if depth > MAX_YAML_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.SequenceNode):
            pending += ((item, depth + 1) for item in node.value)
        elif isinstance(node, yaml.MappingNode):
            pending += ((part, depth + 1) for pair in node.value for part in pair)
            keys = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
            if duplicates := [key for key, count in keys.items() if count > 1 and key != "<<"]:
                raise ValueError(f"duplicate key {duplicates[0]!r} in the mapping at line {node.start_mark.line + 1}")
        if (seen := seen + 1) + len(pending) > MAX_YAML_VALUES:
            raise ValueError(f"it holds more than {MAX_YAML_VALUES} values")


def load_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return dict(loaded)
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise BenchError(f"{path} is not a .npy or .npz file of plain arrays: {error}") from None

"""Reads nvbenjo's YAML files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ..errors import BenchError
from ..inputs.files import read_yaml

_RENAMED = {
    "type_or_path": "model",
    "kwargs": "model_kwargs",
    "num_warmup_batches": "warmup",
    "num_batches": "iterations",
    "custom_batchmetrics": "metrics",
    "execution_providers": "providers",
    "intra_op_num_threads": "threads",
    "inter_op_num_threads": "inter_op_threads",
}
_DEFAULT_VALUES = {"threads": "0", "inter_op_threads": "0", "precision": "long"}
"""nvbenjo's values for the runtime's own choice, and for a model that is not cast."""
# Nothing is cached between runs, and `nvbenjo-bench profile` takes the place of the profiling keys.
_IGNORED = ("_target_", "cache_dir", "enable_profiling", "profiling_prefix")


def _require_mapping(value: object, key_name: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise BenchError(f"expected a mapping under `{key_name}:`")
    return value


def _translate_options(section: object, key_name: str) -> dict[str, Any]:
    items = _require_mapping(section or {}, key_name).items()
    options = {
        _RENAMED.get(key, key): value for key, value in items if key not in _IGNORED and value not in (None, {}, [])
    }
    return options | {name: None for name, word in _DEFAULT_VALUES.items() if str(options.get(name)).lower() == word}


def read_suite(path: Path) -> dict[str, list[dict[str, Any]]]:
    """Return each model's layers of options, in descending precedence."""
    document = read_yaml(path, yaml.SafeLoader)
    try:
        shared = _translate_options(
            _require_mapping(document.get("nvbenjo") if isinstance(document, dict) else None, "nvbenjo"), "nvbenjo"
        )
        models = {
            str(name): _translate_options(each, str(name))
            for name, each in _require_mapping(shared.pop("models", None), "models").items()
        }
        for name, model in models.items():
            if "runtime_options" in model:
                labelled = _require_mapping(model["runtime_options"], "runtime_options").items()
                model["runtime_options"] = {
                    label: _translate_options(options, str(label)) for label, options in labelled
                }
            source = str(model.get("model", name)).lower()
            if source.endswith(".onnx") or source.startswith("onnx:"):
                model.setdefault("threads", 1)  # nvbenjo's default.
    except BenchError as error:
        raise BenchError(f"{path}: {error}") from None
    return {name: [model, shared] for name, model in models.items()}

"""Loads the model that a source names."""

import pickle
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from ...errors import BenchError, create_unknown_name_error
from ...options import Options
from ..sources import Source, create_untrusted_error, create_weights_only_error
from . import devices


@contextmanager
def ignore_deprecations() -> Iterator[None]:
    """torch warns about calls that we make, not the user, and `-W error` would turn that into a failure."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        yield


def require_torchscript() -> Any:
    if not hasattr(torch.jit, "load"):
        raise BenchError(
            f"torch {torch.__version__} has no TorchScript. Save the model with torch.export.save and pass "
            '"torchexport:PATH", or use compile="torch_compile"'
        )
    return torch.jit


def load_source(source: Source, options: Options, device: str) -> Any:
    keywords = dict(options.model_kwargs or {})
    try:
        with devices.seed_generators("cpu", options.seed), ignore_deprecations():
            return _LOADERS[source.kind](source.location, keywords, device)
    except (
        OSError,
        RuntimeError,
        ValueError,
        TypeError,
        AttributeError,
        ImportError,
        pickle.UnpicklingError,
        EOFError,
    ) as error:
        raise BenchError(f"cannot load {source.location} as a {source.kind} model: {error}") from None


def _load_torchvision(name: str, keywords: dict[str, Any], device: str) -> Any:
    from torchvision import models

    if name.lower() not in models.list_models():
        raise create_unknown_name_error("torchvision model", name, models.list_models())
    # Weights are random unless asked for, so nothing is downloaded.
    if ".detection." in (module_name := models.get_model_builder(name).__module__) or ".segmentation." in module_name:
        keywords.setdefault("weights_backbone", None)
    return models.get_model(name, **keywords)


def _load_huggingface(name: str, keywords: dict[str, Any], device: str) -> Any:
    import transformers

    hub = {
        key: keywords[key]
        for key in ("revision", "cache_dir", "token", "subfolder", "trust_remote_code", "local_files_only")
        if key in keywords
    }
    config = transformers.AutoConfig.from_pretrained(name, **{"trust_remote_code": False, **hub})
    saved_as = (config.architectures or ["AutoModel"])[0]
    return getattr(transformers, saved_as, transformers.AutoModel).from_pretrained(name, **keywords)


def _load_torchscript(path: str, keywords: dict[str, Any], device: str) -> Any:
    return require_torchscript().load(path, map_location=device, **keywords)


def _load_exported(path: str, keywords: dict[str, Any], device: str) -> Any:
    from torch.export.passes import move_to_device_pass

    with open(path, "rb") as file:
        return move_to_device_pass(torch.export.load(file, **keywords), device)


def _load_aot_package(path: str, keywords: dict[str, Any], device: str) -> Any:
    from torch._inductor import aoti_load_package

    index = torch.device(device).index
    package = aoti_load_package(path, device_index=-1 if index is None else index, **keywords)
    built_for = package.get_metadata().get("AOTI_DEVICE_KEY", "cpu")
    if built_for != torch.device(device).type:
        raise BenchError(
            f"{path} was compiled for {built_for}, so it cannot run on {device}: pass device={built_for!r}"
        )
    return package


def _load_untrusted(path: str, keywords: dict[str, Any], device: str) -> Any:
    try:
        return _load_pickle(path, keywords | {"weights_only": True}, device)
    except pickle.UnpicklingError:
        raise create_untrusted_error(path, "pickle") from None


def _load_pickle(path: str, keywords: dict[str, Any], device: str) -> Any:
    model = torch.load(path, **{"map_location": "cpu", "weights_only": False, **keywords})
    if isinstance(model, Mapping):
        raise create_weights_only_error(path)
    if not isinstance(model, torch.nn.Module):
        raise BenchError(f"{path} holds a {type(model).__name__}, not a torch.nn.Module")
    return model


_LOADERS: dict[str, Callable[[str, dict[str, Any], str], Any]] = {
    "torchvision": _load_torchvision,
    "huggingface": _load_huggingface,
    "jit": _load_torchscript,
    "torchexport": _load_exported,
    "aot": _load_aot_package,
    "pickle": _load_pickle,
    "untrusted": _load_untrusted,
}

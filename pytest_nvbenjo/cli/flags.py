"""Turns flags, which are text, into options."""

import re
from argparse import Namespace
from typing import Any

import yaml

from ..errors import BenchError
from ..options import MATRIX_AXES, OPTIONS

_TEXT_FLAGS = ("name", "input_schema", "inputs")


def _parse_flag(name: str, text: str) -> Any:
    text = text.strip()
    if name in _TEXT_FLAGS:
        return text
    if text.startswith(("{", "[")):
        return yaml.safe_load(text)
    if name == "shape":
        return re.split(r"\s*,\s*|(?<=[\dB])x", text.strip("(), ").replace('"', "").replace("'", ""))
    if "=" in text:
        return {
            key.strip(): yaml.safe_load(value) for key, _, value in (pair.partition("=") for pair in text.split(","))
        }
    if name in MATRIX_AXES:
        return text.split(",")
    return yaml.safe_load(text) if name == "generate" else text


def parse_flags(arguments: Namespace) -> dict[str, Any]:
    options = {}
    for name in ("inputs", "runtime_options", *MATRIX_AXES, *OPTIONS):
        if (text := getattr(arguments, name, None)) is not None:
            try:
                options[name] = _parse_flag(name, text)
            except (yaml.YAMLError, RecursionError) as error:
                raise BenchError(f"--{name.replace('_', '-')} is not valid YAML: {error}") from None
    return options

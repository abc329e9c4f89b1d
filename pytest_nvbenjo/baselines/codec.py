"""Decodes and encodes the project's JSON files."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ..errors import BenchError
from ..system.disk import read_bytes
from .entry import SCHEMA, Entry, Recipe

T = TypeVar("T")

MAX_BYTES = 512 << 20


def read_file(path: Path) -> bytes:
    return read_bytes(path, MAX_BYTES)


def decode_document[T](data: bytes, kind: type[T], path: object) -> T:
    try:
        document = msgspec.json.decode(data.decode(json.detect_encoding(data)))
        schema = document.get("schema") if isinstance(document, dict) else None
        if isinstance(schema, int) and schema > SCHEMA:
            raise BenchError(
                f"{path} has format {schema}, but this release reads up to {SCHEMA}: upgrade pytest-nvbenjo"
            )
        if schema is None:
            raise ValueError("it has no `schema`")
        return msgspec.convert(document, kind)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        if b"\n=======" in data:
            raise BenchError(
                f"{path} holds a merge conflict: keep one side, or delete the file and save again"
            ) from None
        raise BenchError(f"{path} is damaged ({error}): restore it, or delete it and save again") from None


def encode_document(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value, order="sorted"), indent=2) + b"\n"


def encode_entry(entry: Entry) -> bytes:
    """One line for each row of the profile. JSON strings hold no newline, so only indentation is removed."""
    return re.sub(rb"\[\n[^\[\]{}]*\]", lambda match: re.sub(rb"\n *", b" ", match[0]), encode_document(entry))


def encode_recipe(recipe: Recipe) -> bytes:
    """One line for each row of a table."""

    def encode_rows(value: Any) -> bytes:
        if isinstance(value, dict) and value:
            return b"{\n%s\n}" % b",\n".join(
                b"%s: %s" % (msgspec.json.encode(key), encode_rows(value[key])) for key in sorted(value)
            )
        if isinstance(value, list | tuple) and value and isinstance(value[0], list | tuple | dict):
            return b"[\n%s\n]" % b",\n".join(msgspec.json.encode(row, order="sorted") for row in value)
        return msgspec.json.encode(value)

    return encode_rows(msgspec.to_builtins(recipe)) + b"\n"


def compute_digest(recipe: Recipe | Entry) -> str:
    """Return a hash of the content, which line endings and formatters do not change."""
    return hashlib.sha256(msgspec.json.encode(recipe, order="sorted")).hexdigest()[:24]

"""A baseline directory: `<machine>/<test>.json` for each entry, and `twins/<hash>.json` for each recipe.

One file for each test and machine lets branches that save different tests merge cleanly.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from filelock import FileLock
from msgspec import structs

from ..errors import BenchError
from ..system.disk import write_file
from ..system.machine import to_slug
from . import codec
from .entry import Baseline, Entry, Recipe

TWINS = "twins"

_ENTRY_NAME = re.compile(rf"(?!{TWINS}/)[^/]+/[^/]*-[0-9a-f]{{10}}\.json")


def is_entry_name(name: str) -> bool:
    """`name` is relative to the baseline directory."""
    return bool(_ENTRY_NAME.fullmatch(name))


def get_file_stem(id: str) -> str:
    """The hash keeps apart ids that differ only in case or punctuation."""
    readable = to_slug(id.rpartition(".py::")[2]).encode("ascii", "ignore").decode()[:80]
    return f"{readable}-{hashlib.sha256(id.encode()).hexdigest()[:10]}"


@dataclass(frozen=True)
class Store:
    directory: Path
    file_contents: Mapping[str, bytes] | None = None
    """The directory's files, for a reader that may be on another machine."""

    def read_files(self) -> dict[str, bytes]:
        return {name: self._read_file(name) for name in self._list_names("*")}

    @cached_property
    def _copied_directories(self) -> list[str]:
        return sorted({name.partition("/")[0] for name in self.file_contents or ()})

    def _list_names(self, stem: str) -> list[str]:
        if self.file_contents is not None:
            names = (
                self.file_contents
                if stem == "*"
                else (f"{directory}/{stem}.json" for directory in self._copied_directories)
            )
            return [name for name in names if name in self.file_contents]
        if stem == "*":
            paths = sorted(self.directory.glob("*/*.json"))
        else:
            paths = [
                path for machine in sorted(self.directory.glob("*")) if (path := machine / f"{stem}.json").is_file()
            ]
        return [f"{path.parent.name}/{path.name}" for path in paths]

    def _read_file(self, name: str) -> bytes:
        return codec.read_file(self.directory / name) if self.file_contents is None else self.file_contents[name]

    def _read_entry(self, name: str) -> Entry:
        entry = codec.decode_document(self._read_file(name), Entry, self.directory / name)
        if name != _get_entry_name(entry):
            raise BenchError(
                f"{self.directory / name} holds the entry that belongs in {_get_entry_name(entry)}: "
                "move it there, or delete it"
            )
        return entry

    def _list_entry_names(self) -> list[str]:
        return list(filter(is_entry_name, self._list_names("*")))

    def read_entries(self, *, should_skip_damaged: bool = False) -> list[Entry]:
        entries = []
        for name in self._list_entry_names():
            with suppress(BenchError) if should_skip_damaged else nullcontext():
                entries.append(self._read_entry(name))
        return entries

    def get_entry_path(self, entry: Entry) -> Path:
        return self.directory / _get_entry_name(entry)

    def find_entries(self, id: str) -> list[Entry]:
        """Return every machine's entry for one test."""
        return [self._read_entry(name) for name in self._list_names(get_file_stem(id))]

    def find_baselines(self, id: str) -> list[Baseline]:
        return [Baseline(entry, self.read_recipe(entry)) for entry in self.find_entries(id)]

    def read_recipe(self, entry: Entry) -> Recipe | None:
        if entry.recipe is None:
            return None
        name = f"{TWINS}/{entry.recipe}.json"
        remedy = f"or delete {self.directory / _get_entry_name(entry)} and save again"
        if name not in self._list_names(entry.recipe):
            raise BenchError(f"{self.directory / name} is missing: commit it, {remedy}")
        recipe = codec.decode_document(self._read_file(name), Recipe, self.directory / name)
        if codec.compute_digest(recipe) != entry.recipe:
            raise BenchError(f"{self.directory / name} was changed: restore it, {remedy}")
        return recipe

    def save_baselines(self, baselines: Iterable[Baseline]) -> None:
        """Adds or replaces these entries. A recipe is in place before the entry that names it."""
        with self._hold_lock():
            replaced, written_recipes = [], set()
            for baseline in baselines:
                name = _get_entry_name(baseline.entry)
                if (self.directory / name).exists():
                    replaced.append(self._read_entry(name))
                if baseline.recipe is not None and baseline.entry.recipe not in written_recipes:
                    written_recipes.add(baseline.entry.recipe)
                    write_file(
                        self.directory / TWINS / f"{baseline.entry.recipe}.json", codec.encode_recipe(baseline.recipe)
                    )
                write_file(self.directory / name, codec.encode_entry(baseline.entry))
            self._drop_recipes(replaced)

    def move_entries(self, former_id: str, target: Entry) -> None:
        """Give every machine's entry for `former_id` the id, test and file of `target`, unless it has one there."""
        with self._hold_lock():
            for entry in self.find_entries(former_id):
                moved = structs.replace(
                    entry, id=target.id, test=target.test, file=target.file, first_entry=entry.lineage
                )
                if not self.get_entry_path(moved).exists():
                    write_file(self.get_entry_path(moved), codec.encode_entry(moved))
                self.get_entry_path(entry).unlink()

    def remove_entries(self, entries: list[Entry]) -> None:
        with self._hold_lock():
            for entry in entries:
                (self.directory / _get_entry_name(entry)).unlink(missing_ok=True)
            self._drop_recipes(entries)

    def _drop_recipes(self, gone: list[Entry]) -> None:
        """Searches the files' text, so that a damaged entry keeps its recipe too."""
        unused = {entry.recipe for entry in gone if entry.recipe}
        for name in self._list_entry_names() if unused else ():
            unused -= set(re.findall(r"[0-9a-f]{24}", self._read_file(name).replace(b"\0", b"").decode("latin-1")))
        for recipe in unused:
            (self.directory / TWINS / f"{recipe}.json").unlink(missing_ok=True)

    @contextmanager
    def _hold_lock(self) -> Iterator[None]:
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            with FileLock(self.directory / ".lock"):
                if not (self.directory / ".gitignore").exists():
                    write_file(self.directory / ".gitignore", b".lock\n.*.tmp\n")
                yield
        except OSError as error:
            raise BenchError(f"cannot write to {self.directory}: {error.strerror}") from None


def _get_entry_name(entry: Entry) -> str:
    return f"{to_slug(entry.machine)}/{get_file_stem(entry.id)}.json"

"""Makes a child import the checkout's code wherever it would import the working tree's, or an installed copy of it.

Otherwise the project would be compared with itself.
"""

import filecmp
import json
import os
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from importlib import metadata
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path, PurePosixPath
from types import ModuleType
from urllib.parse import urlparse
from urllib.request import url2pathname

from .checkout import Checkout

_OWN_PACKAGE = __name__.partition(".")[0]
_INSTALL_DIRECTORY_NAMES = {"site-packages", "dist-packages"}


class Redirect:
    def __init__(self, checkout: Checkout) -> None:
        self._working_tree, self._directory = Path(checkout.working_tree), Path(checkout.directory)
        self._excluded = {self._working_tree / name for name in checkout.environments} | {self._directory}
        if not self._working_tree.is_relative_to(prefix := Path(sys.prefix).resolve()):
            self._excluded.add(prefix)
        self._modules = set(map(PurePosixPath, checkout.tracked_modules))
        self._source_roots: defaultdict[PurePosixPath, list[PurePosixPath]] = defaultdict(list)
        """For each path that a module could be installed under, the tracked directories that contain that path."""
        for module in sorted(self._modules, key=lambda module: (len(module.parts), module)):
            for root in module.parents:
                if root / "__init__.py" not in self._modules or not root.parts:
                    self._source_roots[module.relative_to(root)].append(root)
        self._installed_roots: dict[Path, Path] = {}
        """The checkout's directory for each installed package that has been redirected."""

    def install_finder(self) -> None:
        self._locally_installed_files  # noqa: B018  (Reading metadata imports modules, which a finder must not do.)
        sys.path[:] = [str(self.map_path(entry) or entry) for entry in sys.path]
        sys.meta_path.insert(0, self)

    def map_path(self, name: str | Path) -> Path | None:
        """Return the checkout's counterpart of a path in the working tree."""
        path = Path(name).resolve()
        if not path.is_relative_to(self._working_tree) or not self._excluded.isdisjoint([path, *path.parents]):
            return None
        if not _INSTALL_DIRECTORY_NAMES.isdisjoint(path.relative_to(self._working_tree).parts):
            return None
        return self._directory / path.relative_to(self._working_tree)

    @cached_property
    def _locally_installed_files(self) -> set[Path]:
        """The Python files of distributions that were installed from the working tree."""
        files: set[Path] = set()
        for distribution in metadata.distributions():
            url = urlparse(json.loads(distribution.read_text("direct_url.json") or "{}").get("url", ""))
            if url.scheme == "file" and self.map_path(url2pathname(url.path)) and not url.path.endswith(".whl"):
                files |= {Path(file.locate()) for file in distribution.files or () if "editable" not in file.name}
        return {file for file in files if file.suffix == ".py"}

    def _map_installed_module(self, name: str, file: Path) -> Path | None:
        """Return the checkout's counterpart of an installed module, if that is a copy of the project's."""
        for parent in file.parents if self._installed_roots else ():
            if parent in self._installed_roots:
                counterpart = self._installed_roots[parent] / file.relative_to(parent)
                # A file that the build generated or compiled has no counterpart, and serves both sides.
                return counterpart if PurePosixPath(counterpart.relative_to(self._directory)) in self._modules else None
        is_package = file.name == "__init__.py"
        relative_path = PurePosixPath(*file.parts[-name.count(".") - 1 - is_package :])
        roots = self._source_roots.get(relative_path, [])
        if not roots or file.is_relative_to(self._directory):
            return None
        if not is_package and (file.parent / "__init__.py").exists():  # Its package was not redirected.
            return None
        identical = [root for root in roots if self._is_copy(file, root / relative_path)]
        is_installed = not _INSTALL_DIRECTORY_NAMES.isdisjoint(file.parts)
        conventional = [root for root in roots if is_installed and is_package and str(root) in (".", "src")]
        candidates = identical or (roots if file in self._locally_installed_files else conventional)
        if not candidates:
            return None
        counterpart = self._directory / candidates[0] / relative_path
        if is_package:
            self._installed_roots[file.parent] = counterpart.parent
        return counterpart

    def _is_copy(self, file: Path, module: PurePosixPath) -> bool:
        """Whether the installed module, or any file of the installed package, equals a non-empty tracked one."""
        is_package = module.name == "__init__.py"
        members = [each for each in self._modules if each.is_relative_to(module.parent)] if is_package else [module]
        return any(
            copy.is_file() and source.is_file() and copy.stat().st_size and filecmp.cmp(copy, source, shallow=False)
            for member in members
            for copy in [file.parent / member.relative_to(module.parent)]
            for source in (self._working_tree / member, self._directory / member)
        )

    def _map_module(self, name: str, file: str) -> Path | None:
        if name == "__main__" or name.partition(".")[0] == _OWN_PACKAGE:
            return None
        return self.map_path(file) or self._map_installed_module(name, Path(file))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next((spec for finder in finders if (spec := finder.find_spec(name, path, target))), None)
        if not (spec and spec.has_location and spec.origin and (counterpart := self._map_module(name, spec.origin))):
            return spec
        if not counterpart.exists():
            raise ModuleNotFoundError(f"the revision has no module {name!r}", name=name)
        locations = spec.submodule_search_locations and [str(counterpart.parent), *spec.submodule_search_locations]
        return spec_from_file_location(name, counterpart, submodule_search_locations=locations)

    def find_unredirected_modules(self) -> list[str]:
        """Return the imported modules that came from the working tree, or from an installed copy of it."""
        files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
        return [
            name
            for name, file in files.items()
            if isinstance(file, str) and os.path.isabs(file) and self._is_unredirected(name, file)
        ]

    def _is_unredirected(self, name: str, file: str) -> bool:
        if name.partition(".")[0] == _OWN_PACKAGE:
            return False
        has_redirected_parent = any(parent in self._installed_roots for parent in Path(file).parents)
        is_local = Path(file) in self._locally_installed_files and not has_redirected_parent
        return is_local or self._map_module(name, file) is not None

"""Which file a copy, a move or a get of the fsspec adapter stores where."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fsspec import AbstractFileSystem
from fsspec.implementations.local import make_path_posix

if TYPE_CHECKING:
    from .fsspec import HeadraceFileSystem

Pairs = list[tuple[str, str]]


class Plan:
    """Stands in for the file system under fsspec's own rules, and copies nothing."""

    def __init__(self, system: HeadraceFileSystem, recursive: bool, maxdepth: int | None) -> None:
        self.expand_path, self.isdir, self._strip = system.expand_path, system.isdir, system._strip_protocol
        self._system, self._recursive, self._maxdepth = system, recursive, maxdepth
        self._pairs: Pairs = []

    def cp_file(self, source: str, target: str) -> None:
        self._pairs.append((self._strip(source), self._strip(target)))

    def get_file(self, source: str, target: str, **_: Any) -> None:
        self._pairs.append((source, target))

    def of_copy(self, source: Any, target: Any) -> Pairs:
        if not self._are_names(source, target):
            return self._by_rules(AbstractFileSystem.copy, source, target)
        is_folder = os.fspath(target).endswith("/") or self.isdir(target)
        return self._by_name(os.fspath(source), self._strip(target), is_folder)

    def of_get(self, source: Any, target: Any) -> Pairs:
        if not self._are_names(source, target):
            return self._by_rules(AbstractFileSystem.get, source, target)
        local = make_path_posix(target)
        return self._by_name(os.fspath(source), local.rstrip("/"), local.endswith("/") or os.path.isdir(local))

    def _are_names(self, source: Any, target: Any) -> bool:
        return all(isinstance(each, str | os.PathLike) for each in (source, target)) and self._system._is_name(source)

    def _by_rules(self, rules: Callable[..., None], source: Any, target: Any) -> Pairs:
        rules(self, source, target, self._recursive, maxdepth=self._maxdepth)
        return self._pairs

    def _by_name(self, source: str, target: str, is_into_folder: bool) -> Pairs:
        """As `cp` does. fsspec's rules take a name with `[` for a pattern, and a folder of one file for that file."""
        root, paths = self._strip(source), self.expand_path(source, self._recursive, self._maxdepth)
        if not self._recursive or self._maxdepth is not None:
            paths = [path for path in paths if not self.isdir(path)]
        if is_into_folder and not source.endswith("/"):
            target += "/" + root.rpartition("/")[2]
        return [(path, target + (path.removeprefix(root) if root else f"/{path}")) for path in paths]

"""Whose code may be imported. A stored sweep can name any module, and whoever can write to the store can edit it."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from hpo.errors import InputError


class NotAllowedError(InputError):
    """A sweep names code that this process's operator has not allowed."""


@dataclass(frozen=True)
class Trust:
    """The modules that a sweep may import, and the folders to look for them in."""

    modules: tuple[str, ...] = ()  # each with everything inside it
    folders: tuple[str, ...] = ()  # where they may be, besides among the installed packages
    closed: bool = False  # for workers: nothing is added for having been run from the same home

    def __or__(self, other: "Trust") -> "Trust":
        """Return a trust that allows what either allows, and is closed if either is."""
        modules = tuple(dict.fromkeys([*self.modules, *other.modules]))
        folders = tuple(dict.fromkeys([*self.folders, *other.folders]))
        return Trust(modules, folders, self.closed or other.closed)

    def allows(self, path: str | None) -> bool:
        """Return whether an import path lies in an allowed module. An empty path names no code, so it is allowed."""
        if not path:
            return True
        return any(path == module or path.startswith(f"{module}.") for module in self.modules)

    def require(self, paths: Iterable[str | None]) -> None:
        """Raise NotAllowedError unless every import path is allowed, and add the folders to `sys.path`."""
        for path in filter(None, paths):
            if not self.allows(path):
                module = path.rpartition(".")[0]
                raise NotAllowedError(
                    f"The sweep names the code {path}, which is not allowed here. If you trust it, "
                    f"give --allow {module} or set HPO_ALLOW."
                )
            sys.path.extend(folder for folder in self.folders if folder not in sys.path)

"""Whose code may be imported. A stored sweep can name any module, and whoever can write to the store can edit it."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass

from hpo.errors import InputError


class NotAllowedError(InputError):
    """A sweep names code that this process's operator has not allowed."""


@dataclass(frozen=True)
class Trust:
    modules: tuple[str, ...] = ()  # each with everything inside it
    folders: tuple[str, ...] = ()  # where they may be, besides among the installed packages
    closed: bool = False  # for workers: nothing is added for having been run from the same home

    def __or__(self, other: "Trust") -> "Trust":
        modules, folders = (
            dict.fromkeys((*self.modules, *other.modules)),
            dict.fromkeys((*self.folders, *other.folders)),
        )
        return Trust(tuple(modules), tuple(folders), self.closed or other.closed)

    def allows(self, path: str | None) -> bool:
        return not path or any(f"{path}.".startswith(f"{module}.") for module in self.modules)

    def require(self, paths: Iterable[str | None]) -> None:
        """Raise unless each is allowed, and make them importable."""
        for path in filter(None, paths):
            if not self.allows(path):
                raise NotAllowedError(
                    f"The sweep names the code {path}, which is not allowed here. If you trust it, "
                    f"give --allow {path.rpartition('.')[0]} or set HPO_ALLOW."
                )
            sys.path.extend(folder for folder in self.folders if folder not in sys.path)

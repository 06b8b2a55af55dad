"""Copy the code that an exported model runs, and list the packages that this code imports.

Our modules go under a name made from their text, so they clash neither with an installed hpo nor with a model
exported by another version. Nothing is imported to find them.
"""

import ast
import hashlib
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from hpo.errors import InputError

_ENTRY = "hpo.tabular.results.served"
_OURS = ("hpo", "trainers")
_ROOT = Path(__file__).parents[3]
# Looking a name up reads every installed package's list of files, so the usual ones are listed here.
_USUAL = ("mlflow", "numpy", "pandas", "pyarrow", "pydantic", "safetensors", "lightgbm", "xgboost", "torch", "skops")
_KNOWN = {"sklearn": "scikit-learn"} | {name: name for name in _USUAL}


def _file(module: str) -> Path | None:
    top, *inner = module.split(".")
    if top in _OURS:
        stem = _ROOT / top
    elif (found := PathFinder.find_spec(top)) is None:
        return None
    else:
        stem = Path(next(iter(found.submodule_search_locations or ()), None) or str(found.origin).removesuffix(".py"))
    stem = stem.joinpath(*inner)
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


@cache
def _imports(module: str, path: Path) -> list[str]:
    """In our own code, an import inside a function is not on the way to a prediction."""
    tree, names = ast.parse(path.read_bytes()), []
    for node in tree.body if module.split(".")[0] in _OURS else ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parents = module.split(".")[: (path.name == "__init__.py") - node.level or None] if node.level else []
            base = ".".join(filter(None, [*parents, node.module]))
            names += [base, *(f"{base}.{alias.name}" for alias in node.names)]
    return names


@cache
def _distribution(top: str) -> str | None:
    """The package that pip would install for this module. One installed from a folder or a URL is copied instead."""
    if top in _KNOWN:
        return _KNOWN[top] if PathFinder.find_spec(top) else None
    for name in _installed().get(top, ()):
        if metadata.distribution(name).read_text("direct_url.json") is None:
            return name
    return None


_installed = cache(metadata.packages_distributions)


def _closure(modules: Iterable[str], requirements: set[str]) -> Iterator[tuple[str, Path]]:
    seen, waiting = set(), list(modules)
    while waiting:
        if (module := waiting.pop()) in seen or (top := module.split(".")[0]) in sys.stdlib_module_names:
            continue
        seen.add(module)
        if top not in _OURS and (name := _distribution(top)):
            requirements.add(name)
        elif path := _file(module):
            waiting += [*_imports(module, path), module.rpartition(".")[0] or module]
            yield module, path


def bundle(modules: Iterable[str], folder: Path) -> tuple[str, list[str]]:
    """Fill `folder`. Returns the name of the loader's module there, and the requirements."""
    requirements = {"mlflow"}
    sources = {module: (path, path.read_bytes()) for module, path in _closure([_ENTRY, *modules], requirements)}
    if lost := [m for m in modules if m not in sources and not _distribution(m.split(".")[0])]:
        raise InputError(f"The model needs the module {lost[0]}, which cannot be found here.")
    package = "hpo_" + hashlib.sha256(b"".join(text for _, (_, text) in sorted(sources.items()))).hexdigest()[:10]
    for module, (path, text) in sources.items():
        stem = folder.joinpath(*[package] * (module.split(".")[0] in _OURS), *module.split("."))
        target = stem / path.name if path.name == "__init__.py" else stem.with_suffix(".py")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(re.sub(rb"(?m)^(\s*from )(?=(hpo|trainers)[. ])", rb"\1" + package.encode() + b".", text))
    (folder / package / "__init__.py").touch()
    # A local version such as 2.13.0+cpu is on no index.
    return f"{package}.{_ENTRY}", [f"{name}=={metadata.version(name).split('+')[0]}" for name in sorted(requirements)]

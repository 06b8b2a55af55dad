"""Copy the code that an exported model runs, and list the packages that this code imports.

Our modules go under a name made from their text, so they clash neither with an installed hpo nor with a model
exported by another version. Nothing is imported to find them.
"""

import ast
import hashlib
import re
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from hpo.errors import InputError

_LOADER = "hpo.tabular.results.served"  # the module that MLflow loads an exported model with
_OUR_PACKAGES = ("hpo", "trainers")
_IMPORT_OF_OURS = re.compile(rb"(?m)^(\s*from )(?=(hpo|trainers)[. ])")
_ROOT = Path(__file__).parents[3]  # the folder that holds our packages
_HASH_LENGTH = 10  # hexadecimal digits in the bundled package's name
# Looking a name up reads every installed package's list of files, so the usual ones are listed here.
_USUAL = ("mlflow", "numpy", "pandas", "pyarrow", "pydantic", "safetensors", "lightgbm", "xgboost", "torch", "skops")
_KNOWN_DISTRIBUTIONS = {"sklearn": "scikit-learn"} | {name: name for name in _USUAL}


def bundle(modules: Iterable[str], folder: Path) -> tuple[str, list[str]]:
    """Copy the loader and `modules` into `folder`, with whatever they import that pip cannot install.

    Return the name of the loader's module there, and the pinned requirements.
    """
    modules = list(modules)
    paths, distributions = _follow_imports([_LOADER, *modules])
    for module in modules:
        if module not in paths and not _distribution(_top_level(module)):
            raise InputError(f"The model needs the module {module}, which cannot be found here.")

    sources = {module: path.read_bytes() for module, path in paths.items()}
    package = _package_name(sources)
    for module, source in sources.items():
        parent = folder / package if _is_ours(module) else folder
        stem = parent.joinpath(*module.split("."))
        target = stem / "__init__.py" if _is_package(paths[module]) else stem.with_suffix(".py")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(_IMPORT_OF_OURS.sub(rb"\1" + package.encode() + b".", source))
    (folder / package / "__init__.py").touch()

    requirements = [_pinned(name) for name in sorted(distributions | {"mlflow"})]
    return f"{package}.{_LOADER}", requirements


def _package_name(sources: Mapping[str, bytes]) -> str:
    text = b"".join(sources[module] for module in sorted(sources))
    return "hpo_" + hashlib.sha256(text).hexdigest()[:_HASH_LENGTH]


def _pinned(distribution: str) -> str:
    version, _, _ = metadata.version(distribution).partition("+")  # a local version such as 2.13.0+cpu is on no index
    return f"{distribution}=={version}"


def _top_level(module: str) -> str:
    return module.split(".")[0]


def _is_ours(module: str) -> bool:
    return _top_level(module) in _OUR_PACKAGES


def _is_package(path: Path) -> bool:
    return path.name == "__init__.py"


def _follow_imports(modules: Iterable[str]) -> tuple[dict[str, Path], set[str]]:
    """Return all that the modules need, however indirectly: the files to copy by module, and what pip must install."""
    paths = {}
    distributions = set()
    seen = set()
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        if module in seen or _top_level(module) in sys.stdlib_module_names:
            continue
        seen.add(module)
        distribution = None if _is_ours(module) else _distribution(_top_level(module))
        if distribution:
            distributions.add(distribution)
            continue
        path = _source_file(module)
        if path is None:  # such as a function's name, from `from module import function`
            continue
        paths[module] = path
        waiting += _imports(module, path)
        parent, _, _ = module.rpartition(".")
        if parent:
            waiting.append(parent)
    return paths, distributions


def _source_file(module: str) -> Path | None:
    top_level, *inner = module.split(".")
    location = _location(top_level)
    if location is None:
        return None
    stem = location.joinpath(*inner)
    for path in (stem / "__init__.py", stem.with_suffix(".py")):
        if path.is_file():
            return path
    return None


def _location(top_level: str) -> Path | None:
    """Return a top-level package's folder, or a top-level module's path without its suffix."""
    if top_level in _OUR_PACKAGES:
        return _ROOT / top_level
    spec = PathFinder.find_spec(top_level)
    if spec is None:
        return None
    folders = list(spec.submodule_search_locations or ())
    if folders:
        return Path(folders[0])
    return Path(str(spec.origin).removesuffix(".py"))


@cache
def _imports(module: str, path: Path) -> list[str]:
    """Return the dotted names that a module imports. Some may be names inside modules, rather than modules."""
    tree = ast.parse(path.read_bytes())
    # In our own code, an import inside a function is not on the way to a prediction.
    nodes = tree.body if _is_ours(module) else ast.walk(tree)
    names = []
    for node in nodes:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            origin = _absolute_origin(node, module, path)
            names.append(origin)
            names += [f"{origin}.{alias.name}" for alias in node.names]
    return names


def _absolute_origin(node: ast.ImportFrom, module: str, path: Path) -> str:
    """Return the full name of X in a module's `from X import ...`, which may be relative."""
    parts = []
    if node.level:
        parts = module.split(".")
        n_levels_up = node.level - 1 if _is_package(path) else node.level  # in a package, one dot means itself
        if n_levels_up:
            parts = parts[:-n_levels_up]
    if node.module:
        parts.append(node.module)
    return ".".join(parts)


@cache
def _distribution(top_level: str) -> str | None:
    """Return what pip would install for a top-level module, or None if it must be copied or is not installed."""
    if top_level in _KNOWN_DISTRIBUTIONS:
        is_installed = PathFinder.find_spec(top_level) is not None
        return _KNOWN_DISTRIBUTIONS[top_level] if is_installed else None
    for name in _distributions_by_module().get(top_level, ()):
        # pip writes this file for what it installs from a folder or a URL.
        is_from_index = metadata.distribution(name).read_text("direct_url.json") is None
        if is_from_index:
            return name
    return None


@cache
def _distributions_by_module() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()

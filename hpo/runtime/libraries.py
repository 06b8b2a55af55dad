"""Compare the libraries on this machine with those that a sweep was submitted with."""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import distributions
from importlib.util import find_spec

from hpo import __version__
from trainers import find_family

_RECORDED = ("numpy", "torch", "lightgbm", "xgboost", "scikit-learn", "optuna", "mlflow")


@cache
def installed_versions() -> dict[str, str]:
    """Return the versions of hpo and of the libraries that a sweep's results depend on."""
    versions = {"hpo": __version__}
    for name in _RECORDED:
        for distribution in distributions(name=name):
            versions.setdefault(name, distribution.version)  # the first on the path is the one imported
    return versions


def version_differences(recorded: Mapping[str, str]) -> list[str]:
    """Describe each library whose version here is not the recorded one. Builds, such as +cpu, do not count."""
    here = installed_versions()
    return [
        f"{name} {here[name]} (the sweep has {version})"
        for name, version in recorded.items()
        if name in here and here[name].partition("+")[0] != version.partition("+")[0]
    ]


def missing_library(family_key: str) -> str | None:
    """Return a package that a model family imports and this machine lacks. Nothing is imported to find out."""
    for module in find_family(family_key).modules:
        package = "torch" if module.startswith("trainers.mlp") else module.partition(".")[0]
        if find_spec(package) is None:
            return package
    return None

"""Compare the libraries on this machine with those that a sweep was submitted with."""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import distributions

from hpo import __version__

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

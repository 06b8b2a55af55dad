"""Hyperparameter sweeps for tabular data, tracked in Optuna and MLflow."""

import importlib
import time
from typing import TYPE_CHECKING

STARTED = time.time()  # the command's time budget counts from here, before the slow imports
__version__ = "0.2.0.dev0"
__all__ = [
    "DataWarning",
    "HpoError",
    "InputError",
    "SweepClassifier",
    "SweepRegressor",
    "SweepResult",
    "Trainer",
    "load",
    "run",
]
_HOMES = {
    "hpo.errors": ("DataWarning", "HpoError", "InputError"),
    "hpo.api.sweeps": ("SweepResult", "load", "run"),
    "hpo.api.estimators": ("SweepClassifier", "SweepRegressor"),
    "trainers.custom": ("Trainer",),
}

if TYPE_CHECKING:
    from hpo.api.estimators import SweepClassifier, SweepRegressor
    from hpo.api.sweeps import SweepResult, load, run
    from hpo.errors import DataWarning, HpoError, InputError
    from trainers.custom import Trainer
else:

    def __getattr__(name: str) -> object:
        """Imported on first use, so that the command starts at once."""
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(module), name)
        raise AttributeError(f"module 'hpo' has no attribute {name!r}")

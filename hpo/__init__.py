"""Hyperparameter sweeps for tabular data, tracked in Optuna and MLflow."""

import time

STARTED = time.time()  # a time budget counts from here, before the slow imports
__version__ = "0.1.0"

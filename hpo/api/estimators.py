"""Sweeps as scikit-learn estimators."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from hpo.api.sweeps import SweepResult, load, run
from hpo.data.frame import Frame
from hpo.errors import InputError
from hpo.results.model import Model
from trainers.watch import Array


class _Portable:
    """A model that pickles whole, so that it outlives the sweep's stores."""

    def __init__(self, model: Model) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            model.copy_members(folder := model.describe_in(Path(scratch, "model")))
            self._files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
        self._model: Model | None = None

    def __getstate__(self) -> dict[str, object]:
        return {"_files": self._files, "_model": None}

    @property
    def model(self) -> Model:
        if self._model is None:
            with tempfile.TemporaryDirectory() as folder:
                for name, content in self._files.items():
                    Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
                    Path(folder, name).write_bytes(content)
                _ = (model := Model.load(Path(folder))).members
            self._model = model
        return self._model


class _Sweep(BaseEstimator):  # type: ignore[misc]
    def __init__(
        self,
        *,
        time: str | float | None = None,
        trials: int | None = None,
        metric: str | None = None,
        models: Sequence[str] | Mapping[str, Any] | None = None,
        folds: int | None = None,
        random_state: int | None = None,
        workers: int | None = None,
        home: str | None = None,
        verbose: bool = False,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        """The arguments are those of `hpo.run`, and `options` holds any others."""
        self.time, self.trials, self.metric, self.models, self.folds = time, trials, metric, models, folds
        self.random_state, self.workers, self.home, self.verbose, self.options = (
            random_state,
            workers,
            home,
            verbose,
            options,
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.non_deterministic = self.workers != 1 or self.trials is None or self.time is not None
        return tags

    def _checked(self, x: Any, y: Any = "no_validation", **rules: Any) -> Any:
        """A data frame keeps its words and dates. Anything else must be numbers."""
        rules |= {"ensure_all_finite": "allow-nan", "skip_check_array": isinstance(x, pd.DataFrame)}
        return validate_data(self, x, y, reset=not isinstance(y, str), **rules)

    def _examples(self, x: Any, y: Any) -> tuple[pd.DataFrame, Array]:
        x, y = self._checked(x, y, ensure_min_samples=4)
        check_consistent_length(x, y := column_or_1d(y, warn=True))
        return pd.DataFrame(x).rename(columns=str), y

    def _sweep(self, frame: pd.DataFrame, y: Array, task: str) -> Self:
        target = next(name for i in range(frame.shape[1] + 1) if (name := "target" + "_" * i) not in frame)
        options = {
            name: getattr(self, name) for name in ("time", "trials", "metric", "models", "workers", "home", "verbose")
        }
        options |= {"task": task, "seed": self.random_state, "folds": self.folds}
        if len(y) < 10 and not self.folds:
            options["folds"] = len(y) // 2
        if not hasattr(self, "feature_names_in_"):  # an array has no ids or free text to set aside
            options["features"] = list(frame)
        try:
            result = run(frame.assign(**{target: y}), target, **options | dict(self.options or {}))
        except InputError as error:
            raise ValueError(str(error)) from None
        self.sweep_name_, self.best_, self.estimate_ = result.name, result.best, result.estimate
        self._portable = _Portable(result.open_model())
        return self

    def _predict(self, x: Any, *, proba: bool = False) -> Array:
        check_is_fitted(self)
        frame, model = pd.DataFrame(self._checked(x)), self._portable.model
        return model.predict_rows(
            Frame(frame.set_axis(range(frame.shape[1]), axis=1), model.schema.positions[1:]), proba=proba
        )

    def result(self) -> SweepResult:
        """The fitted sweep, reopened from its stores."""
        check_is_fitted(self)
        stores = {key: value for key, value in (self.options or {}).items() if key in ("storage", "tracking_uri")}
        return load(self.sweep_name_, home=self.home, **stores)


class SweepRegressor(RegressorMixin, _Sweep):  # type: ignore[misc]
    """`fit` runs a tracked sweep, and `predict` uses its ensemble."""

    def fit(self, X: Any, y: Any) -> Self:  # noqa: N803
        frame, y = self._examples(X, y)
        return self._sweep(frame, check_array(y, ensure_2d=False, dtype=np.float64, input_name="y"), "regression")

    def predict(self, X: Any) -> Array:  # noqa: N803
        return self._predict(X)


class SweepClassifier(ClassifierMixin, _Sweep):  # type: ignore[misc]
    """`fit` runs a tracked sweep, and `predict` uses its ensemble. The sweep sees classes by their positions."""

    def fit(self, X: Any, y: Any) -> Self:  # noqa: N803
        frame, y = self._examples(X, y)
        check_classification_targets(y)
        self.classes_, positions = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class, so there is nothing to learn.")
        return self._sweep(frame, positions, "binary" if len(self.classes_) == 2 else "multiclass")

    def predict(self, X: Any) -> Array:  # noqa: N803
        positions = self._predict(X)
        return np.asarray(self.classes_[positions])

    def predict_proba(self, X: Any) -> Array:  # noqa: N803
        return self._predict(X, proba=True)[:, np.argsort(self._portable.model.classes)]

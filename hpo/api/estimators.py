"""Sweeps as scikit-learn estimators."""

import tempfile
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
from narwhals.dependencies import is_into_dataframe
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from hpo.api.sweeps import SweepResult, load, run, with_categories
from hpo.errors import DataWarning, InputError
from hpo.tabular.data.frame import Frame
from hpo.tabular.results.model import Model
from trainers.monitor import Array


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
        """Apply scikit-learn's checks. A data frame keeps its words and dates, and anything else must be numbers."""
        rules |= {"ensure_all_finite": "allow-nan", "skip_check_array": is_into_dataframe(x)}
        return validate_data(self, x, y, reset=not isinstance(y, str), **rules)

    def _examples(self, x: Any, y: Any) -> tuple[Any, Array]:
        x, y = self._checked(x, y, ensure_min_samples=4)
        y = column_or_1d(y, warn=True)
        check_consistent_length(x, y)
        return x, y

    def _sweep(self, x: Any, y: Array, task: str) -> Self:
        """Run a sweep on checked examples, and keep its model."""
        self._fitted_on_frame = is_into_dataframe(x)
        features = Frame(x).read()
        target = "target"
        while target in features.column_names:
            target += "_"
        shared = ("time", "trials", "metric", "models", "folds", "workers", "home", "verbose")
        options: dict[str, Any] = {name: getattr(self, name) for name in shared}
        options |= {"task": task, "seed": self.random_state}
        if len(y) < 10 and not self.folds:
            options["folds"] = len(y) // 2
        if not hasattr(self, "feature_names_in_"):  # an array has no ids or free text to set aside
            options["features"] = features.column_names
        options |= self.options or {}
        options["categorical"] = with_categories(options.get("categorical"), x, target)
        try:
            result = run(features.append_column(target, pa.array(y)), target, **options)
        except InputError as error:
            raise ValueError(str(error)) from None
        self.sweep_name_ = result.name
        self.best_ = result.best
        self.estimate_ = result.estimate
        self._portable = _Portable(result.open_model())
        return self

    def _predict(self, x: Any, *, proba: bool = False) -> Array:
        check_is_fitted(self)
        x = self._checked(x)
        model = self._portable.model
        # As in scikit-learn, columns are taken in order unless they had names both then and now.
        had_names = getattr(self, "_fitted_on_frame", hasattr(self, "feature_names_in_"))
        rows = Frame(x, model.schema.expected, by_position=not had_names)
        predictions, notices = model.predict_rows(rows, proba=proba)
        for notice in notices:
            warnings.warn(notice, DataWarning, stacklevel=3)
        return predictions

    def result(self) -> SweepResult:
        """The fitted sweep, reopened from its stores."""
        check_is_fitted(self)
        stores = {key: value for key, value in (self.options or {}).items() if key in ("storage", "tracking_uri")}
        return load(self.sweep_name_, home=self.home, **stores)


class SweepRegressor(RegressorMixin, _Sweep):  # type: ignore[misc]
    """`fit` runs a tracked sweep, and `predict` uses its ensemble."""

    def fit(self, X: Any, y: Any) -> Self:  # noqa: N803
        x, y = self._examples(X, y)
        return self._sweep(x, check_array(y, ensure_2d=False, dtype=np.float64, input_name="y"), "regression")

    def predict(self, X: Any) -> Array:  # noqa: N803
        return self._predict(X)


class SweepClassifier(ClassifierMixin, _Sweep):  # type: ignore[misc]
    """`fit` runs a tracked sweep, and `predict` uses its ensemble. The sweep sees classes by their positions."""

    def fit(self, X: Any, y: Any) -> Self:  # noqa: N803
        x, y = self._examples(X, y)
        check_classification_targets(y)
        self.classes_, positions = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class, so there is nothing to learn.")
        return self._sweep(x, positions, "binary" if len(self.classes_) == 2 else "multiclass")

    def predict(self, X: Any) -> Array:  # noqa: N803
        positions = self._predict(X)
        return np.asarray(self.classes_[positions])

    def predict_proba(self, X: Any) -> Array:  # noqa: N803
        return self._predict(X, proba=True)[:, np.argsort(self._portable.model.classes)]

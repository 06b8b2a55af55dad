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

_NO_TARGET = "no_validation"  # what scikit-learn's `validate_data` takes for "there is no y"
_MIN_ROWS_PER_FOLD = 2
_MIN_ROWS = 2 * _MIN_ROWS_PER_FOLD  # enough for two folds
_MIN_ROWS_FOR_DEFAULT_FOLDS = 5 * _MIN_ROWS_PER_FOLD  # a sweep has five folds by default


class _Portable:
    """A model that pickles whole, so that it outlives the sweep's stores.

    Users' pickles hold this class's import path and its attributes' names, so neither may change.
    """

    def __init__(self, model: Model) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            folder = model.describe_in(Path(scratch, "model"))
            model.copy_members(folder)
            paths = [path for path in folder.rglob("*") if path.is_file()]
            self._files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        self._model: Model | None = None

    def __getstate__(self) -> dict[str, object]:
        return {"_files": self._files, "_model": None}

    @property
    def model(self) -> Model:
        """The model, which is loaded from the kept files on first use."""
        if self._model is None:
            with tempfile.TemporaryDirectory() as folder:
                for name, content in self._files.items():
                    path = Path(folder, name)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)
                model = Model.load(Path(folder))
                _ = model.members  # loads the checkpoints while their files exist
            self._model = model
        return self._model


class _Sweep(BaseEstimator):  # type: ignore[misc]
    """The parameters, input checks and fitting that the regressor and the classifier share."""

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
        self.time = time
        self.trials = trials
        self.metric = metric
        self.models = models
        self.folds = folds
        self.random_state = random_state
        self.workers = workers
        self.home = home
        self.verbose = verbose
        self.options = options

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        is_reproducible = self.workers == 1 and self.trials is not None and self.time is None
        tags.non_deterministic = not is_reproducible
        return tags

    def _validate(self, x: Any, y: Any = _NO_TARGET, **checks: Any) -> Any:
        """Apply scikit-learn's checks. A data frame keeps its words and dates, and anything else must be numbers."""
        is_fitting = not isinstance(y, str)
        return validate_data(
            self, x, y, reset=is_fitting, ensure_all_finite="allow-nan", skip_check_array=is_into_dataframe(x), **checks
        )

    def _validate_training_data(self, x: Any, y: Any) -> tuple[Any, Array]:
        x, y = self._validate(x, y, ensure_min_samples=_MIN_ROWS)
        y = column_or_1d(y, warn=True)
        check_consistent_length(x, y)
        return x, y

    def _run_sweep(self, x: Any, y: Array, task: str) -> Self:
        """Run a sweep on validated data, and keep its model."""
        self._fitted_on_frame = is_into_dataframe(x)
        features = Frame(x).read()
        target = "target"
        while target in features.column_names:
            target += "_"
        options = self._run_options(task, len(y), features.column_names)
        options["categorical"] = with_categories(options.get("categorical"), x, target)
        table = features.append_column(target, pa.array(y))
        try:
            result = run(table, target, **options)
        except InputError as error:
            raise ValueError(str(error)) from None
        self.sweep_name_ = result.name
        self.best_ = result.best
        self.estimate_ = result.estimate
        self._portable = _Portable(result.open_model())
        return self

    def _run_options(self, task: str, n_rows: int, feature_names: list[str]) -> dict[str, Any]:
        """Return the keyword arguments for `hpo.run`. Those in `self.options` override the rest."""
        options: dict[str, Any] = {
            "time": self.time,
            "trials": self.trials,
            "metric": self.metric,
            "models": self.models,
            "folds": self.folds,
            "workers": self.workers,
            "home": self.home,
            "verbose": self.verbose,
            "task": task,
            "seed": self.random_state,
        }
        if n_rows < _MIN_ROWS_FOR_DEFAULT_FOLDS and not self.folds:
            options["folds"] = n_rows // _MIN_ROWS_PER_FOLD
        if not hasattr(self, "feature_names_in_"):  # an array has no ids or free text to set aside
            options["features"] = feature_names
        options.update(self.options or {})
        return options

    def _predict(self, x: Any, *, proba: bool = False) -> Array:
        check_is_fitted(self)
        x = self._validate(x)
        model = self._portable.model
        # As in scikit-learn, columns are taken in order unless they had names both then and now.
        had_names = getattr(self, "_fitted_on_frame", hasattr(self, "feature_names_in_"))
        rows = Frame(x, model.schema.expected, by_position=not had_names)
        predictions, notices = model.predict_rows(rows, proba=proba)
        for notice in notices:
            warnings.warn(notice, DataWarning, stacklevel=3)
        return predictions

    def result(self) -> SweepResult:
        """Return the fitted sweep, reopened from its stores."""
        check_is_fitted(self)
        options = self.options or {}
        stores = {key: options[key] for key in ("storage", "tracking_uri") if key in options}
        return load(self.sweep_name_, home=self.home, **stores)


class SweepRegressor(RegressorMixin, _Sweep):  # type: ignore[misc]
    """A regressor whose `fit` runs a tracked sweep, and whose `predict` uses the sweep's ensemble."""

    def fit(self, X: Any, y: Any) -> Self:  # noqa: N803
        """Run a sweep on `X` and `y`, and keep its ensemble."""
        x, y = self._validate_training_data(X, y)
        y = check_array(y, ensure_2d=False, dtype=np.float64, input_name="y")
        return self._run_sweep(x, y, "regression")

    def predict(self, X: Any) -> Array:  # noqa: N803
        """Return the predicted target for each row."""
        return self._predict(X)


class SweepClassifier(ClassifierMixin, _Sweep):  # type: ignore[misc]
    """A classifier whose `fit` runs a tracked sweep, and whose `predict` uses the sweep's ensemble.

    The sweep sees each class as its position in `classes_`.
    """

    def fit(self, X: Any, y: Any) -> Self:  # noqa: N803
        """Run a sweep on `X` and `y`, and keep its ensemble."""
        x, y = self._validate_training_data(X, y)
        check_classification_targets(y)
        self.classes_, positions = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y has only one class, so there is nothing to learn.")
        task = "binary" if len(self.classes_) == 2 else "multiclass"
        return self._run_sweep(x, positions, task)

    def predict(self, X: Any) -> Array:  # noqa: N803
        """Return the predicted class for each row."""
        positions = self._predict(X)
        return np.asarray(self.classes_[positions])

    def predict_proba(self, X: Any) -> Array:  # noqa: N803
        """Return each row's probabilities, with a column for each of `classes_`."""
        probabilities = self._predict(X, proba=True)
        column_order = np.argsort(self._portable.model.classes)
        return probabilities[:, column_order]

"""Families made from users' own code: a scikit-learn-compatible estimator, or a `Trainer`.

Both train on the plain dense encoding. Beside the keys of `encoding`, a fold's checkpoint has these:

    classes    the number of classes, or 0 for regression
    target     a centre and a spread, which convert the model's predictions to the problem's `targets`
    own.NAME   each array of a `Trainer`'s state; an estimator is stored in a skops file instead
"""

import importlib
import inspect
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from trainers import checkpoint, encoding
from trainers.contract import Family, FitContext, FoldModels, PrunedError
from trainers.monitor import Array
from trainers.space import Params
from trainers.target_scale import TargetScale
from trainers.target_stats import State

_STATE_PREFIX = "own."  # keeps a Trainer's names apart from those of the encoding
_ARGUMENTS = "arguments.json"  # what a Trainer was made with, apart from n_inputs
# In scikit-learn or the boosting libraries, a parameter with one of these names may be in the target's units.
_IN_TARGET_UNITS = {
    "C", "alpha", "ccp_alpha", "epsilon", "gamma", "lambda_l1", "max_delta_step", "min_gain_to_split",
    "min_impurity_decrease", "min_split_gain", "min_split_loss", "reg_alpha", "residual_threshold",
}  # fmt: skip
# Beyond these spreads of the target, squared errors do not fit in float32.
_MIN_ORDINARY_SPREAD = 1e-12
_MAX_ORDINARY_SPREAD = 1e12


class Trainer(Protocol):
    """One fold's model, made as `Trainer(n_inputs=..., n_classes=..., seed=..., **params)`.

    `n_classes` is 0 for regression. Rows are float32, filled, standardised and one-hot. Targets are standardised
    float32 numbers, or int64 classes from 0.
    """

    def fit(self, x: Array, y: Array, weights: Array) -> Iterator[object]:
        """Train, and yield after each epoch. It is not resumed once the trial should stop."""

    def predict(self, x: Array) -> Array:
        """Return (rows,) numbers, or (rows, classes) probabilities."""

    def state(self) -> Mapping[str, Array]:
        """Return everything that was learned, as named arrays."""

    def restore(self, state: Mapping[str, Array]) -> None:
        """Take back what `state` gave, in a new instance."""


def load_object(path: str) -> Any:
    """Import and return the object at `path`, which is written `package.module.Name`.

    What a module merely imports from another package cannot be reached through it.
    """
    module, _, name = path.rpartition(".")
    found = getattr(importlib.import_module(module), name)
    defined_in = str(getattr(found, "__module__", ""))
    if _package(defined_in) != _package(module):
        raise ImportError(f"{name} is not defined in {_package(module)}; name it by its own path, in {defined_in}")
    return found


def _package(path: str) -> str:
    """Return the top-level package of a dotted path."""
    return path.partition(".")[0]


def _load_class(path: str) -> Any:
    """Return the model class at `path`. Allowing a package must not let a stored sweep call any function in it."""
    found = load_object(path)
    if not inspect.isclass(found) or not hasattr(found, "fit"):
        raise TypeError(f"{path} is not a class with a fit method")
    return found


def _predict_estimator(model: Any, state: State, x: Array) -> Array:
    """Return an estimator's predictions in the units of the problem's `targets`."""
    n_classes = state["classes"][0]
    if not n_classes:
        centre, spread = state.get("target", (0.0, 1.0))  # format 1 has none
        predictions = np.asarray(model.predict(x), np.float64).reshape(len(x))
        return np.asarray((predictions - centre) / spread)
    probabilities = np.zeros((len(x), n_classes))  # a class may be absent from this fold
    probabilities[:, np.asarray(model.classes_, np.int64)] = model.predict_proba(x)
    return probabilities


def _scales_to_offer(model_class: Any, context: FitContext, fold: int) -> list[TargetScale]:
    """Return the scales on which to offer the target to an estimator, best first. The last leaves it as it is."""
    standard = context.problem.target_scale(fold)
    unchanged = TargetScale()
    wants_standard = getattr(model_class, "standardise_target", None)
    if wants_standard is False or not context.problem.standardised:
        return [unchanged]
    is_ordinary = _MIN_ORDINARY_SPREAD < standard.spread < _MAX_ORDINARY_SPREAD
    depends_on_unit = any(name in _IN_TARGET_UNITS for name in context.params)
    if wants_standard is None and is_ordinary and depends_on_unit:
        centred = TargetScale(centre=standard.centre)  # what the user set keeps its meaning
        return [centred, unchanged]
    return [standard, unchanged]


def _fit_estimator_on_scale(model_class: Any, context: FitContext, fold: int, scale: TargetScale) -> tuple[Any, State]:
    """Fit and score one fold's estimator, with the target on this scale. Return it and the fold's state."""
    problem = context.problem
    rows = problem.folds[fold]
    encoding_state, dense = encoding.fit_plain(problem, fold)
    standard = problem.target_scale(fold)
    # The centre and spread of the target as this estimator sees it.
    centre = scale.encode(np.array(standard.centre))
    spread = standard.spread / scale.spread
    state = {**encoding_state, "classes": np.array([problem.n_classes]), "target": np.array([centre, spread])}

    arguments = context.params
    if "random_state" in inspect.signature(model_class).parameters:
        arguments = {"random_state": context.seed + fold, **arguments}
    y = problem.targets(fold, rows.train) if scale == standard else scale.encode(problem.y[rows.train])
    weights = problem.train_weights(fold)
    fit_options = {} if weights is None else {"sample_weight": weights}
    model = model_class(**arguments)
    model.fit(dense[rows.train], y, **fit_options)

    monitor = context.monitors[fold]
    predict_train = partial(_predict_estimator, model, state, dense[monitor.train_rows])
    loss = monitor.update(1, _predict_estimator(model, state, dense[rows.valid]), predict_train)
    if not math.isfinite(loss):
        raise PrunedError(f"diverged: fold {fold}'s loss is not finite")
    return model, state


def _fit_estimator_fold(model_class: Any, context: FitContext, fold: int) -> tuple[Any, State]:
    """Fit one fold's estimator on the first scale of the target that it accepts."""
    *preferred, unchanged = _scales_to_offer(model_class, context, fold)
    for scale in preferred:
        # Models of counts and amounts refuse a centred target, and each library raises an error of its own.
        # An error with another cause is raised again below.
        with suppress(Exception):
            return _fit_estimator_on_scale(model_class, context, fold, scale)
    return _fit_estimator_on_scale(model_class, context, fold, unchanged)


def _fit_estimator(path: str, context: FitContext) -> None:
    import skops.io

    model_class = _load_class(path)
    context.device = "cpu"
    for fold in range(len(context.problem.folds)):
        model, state = _fit_estimator_fold(model_class, context, fold)
        context.end_fold(fold)
        file = context.folder / f"fold{fold}.skops"
        file.write_bytes(skops.io.dumps(model))
        if fold == 0:
            _load_skops(path, file)  # better to fail now than when the model is wanted
        checkpoint.save_fold(context.folder, fold, state)


def _load_skops(path: str, file: Path) -> Any:
    """Return a stored estimator. Beyond what skops trusts, only types of a few packages and of its own are built."""
    import skops.io

    trusted_packages = {"sklearn", "collections", _package(path)}
    unknown_types = skops.io.get_untrusted_types(file=file)
    trusted_types = [name for name in unknown_types if _package(name) in trusted_packages]
    return skops.io.load(file, trusted=trusted_types)


def _load_estimator(path: str, folder: Path) -> FoldModels:
    states = checkpoint.load_folds(folder)
    models = [_load_skops(path, folder / f"fold{fold}.skops") for fold in range(len(states))]
    return _fold_models(models, states, _predict_estimator)


def _predict_trainer(model: Trainer, state: State, x: Array) -> Array:
    """Return a trainer's predictions in the units of the problem's `targets`."""
    output = np.asarray(model.predict(x), np.float64)
    n_classes = int(state["classes"][0])
    expected = (len(x), n_classes) if n_classes else (len(x),)
    if output.shape != expected:
        raise ValueError(f"predict must return an array of shape {expected}, not {output.shape}")
    mean, spread = state["target"]
    return np.asarray(output * spread + mean)


def _trainer_arguments(context: FitContext, fold: int) -> Params:
    return {"n_classes": context.problem.n_classes, "seed": context.seed + fold, **context.params}


def _fit_trainer_fold(model_class: Any, context: FitContext, fold: int) -> State:
    """Run one fold's trainer until it ends or must stop. Return the fold's state at its best epoch."""
    problem = context.problem
    rows = problem.folds[fold]
    monitor = context.monitors[fold]
    deadline = context.fold_deadline(fold)
    encoding_state, dense = encoding.fit_plain(problem, fold)

    y = problem.targets(fold, rows.train)
    mean = 0.0
    spread = 1.0
    if not problem.n_classes:
        mean = y.mean()
        spread = y.std() or 1.0
        y = ((y - mean) / spread).astype(np.float32)
    state = {**encoding_state, "target": np.array([mean, spread]), "classes": np.array([problem.n_classes])}
    weights = problem.train_weights(fold)
    weights = np.ones(len(y), np.float32) if weights is None else weights.astype(np.float32)

    model: Trainer = model_class(n_inputs=dense.shape[1], **_trainer_arguments(context, fold))
    valid = dense[rows.valid]
    predict_train = partial(_predict_trainer, model, state, dense[monitor.train_rows])
    for epoch, _ in enumerate(model.fit(dense[rows.train], y, weights), start=1):
        loss = monitor.update(epoch, _predict_trainer(model, state, valid), predict_train)
        if not math.isfinite(loss):
            raise PrunedError(f"diverged: fold {fold}'s loss is not finite at epoch {epoch}")
        if monitor.best_step == epoch:
            for name, value in model.state().items():
                state[_STATE_PREFIX + name] = np.asarray(value).copy()  # training goes on changing the original
        if epoch == context.refit_steps:
            break
        if time.time() > deadline:
            context.shrunk = True
            break
    return state


def _fit_trainer(path: str, context: FitContext) -> None:
    model_class = _load_class(path)
    context.device = "cpu"
    n_folds = len(context.problem.folds)
    for fold in range(n_folds):
        state = _fit_trainer_fold(model_class, context, fold)
        if not context.monitors[fold].best_step:
            raise ValueError(f"{path}.fit must yield at least once")
        context.end_fold(fold)
        checkpoint.save_fold(context.folder, fold, state)
    # The folds' arguments differ only in the seed, so the last fold's serve to load them all.
    arguments = _trainer_arguments(context, n_folds - 1)
    (context.folder / _ARGUMENTS).write_text(json.dumps(arguments))


def _load_trainer(path: str, folder: Path) -> FoldModels:
    arguments = json.loads((folder / _ARGUMENTS).read_text())
    states = checkpoint.load_folds(folder)
    model_class = _load_class(path)
    models = []
    for state in states:
        model: Trainer = model_class(n_inputs=len(encoding.sources(state)), **arguments)
        own_keys = [key for key in state if key.startswith(_STATE_PREFIX)]
        model.restore({key.removeprefix(_STATE_PREFIX): state[key] for key in own_keys})
        models.append(model)
    return _fold_models(models, states, _predict_trainer)


def _fold_models(models: list[Any], states: list[State], predict: Callable[[Any, State, Array], Array]) -> FoldModels:
    """Return fold models that each encode new rows with their own state, and then call `predict`."""

    def predict_each(x: Array) -> list[Array]:
        return [
            predict(model, state, encoding.transform(state, x).dense())
            for model, state in zip(models, states, strict=True)
        ]

    return FoldModels(predict_each)


def _family(
    path: str,
    *,
    fit: Callable[[str, FitContext], None],
    load: Callable[[str, Path], FoldModels],
    libraries: tuple[str, ...],
    stops_early: bool,
) -> Family:
    """Return the family of the user's class at `path`. `libraries` are what `fit` and `load` import besides it."""
    module, _, _ = path.rpartition(".")
    modules = (module, *libraries)
    return Family(
        params={},  # the sweep file supplies them
        space=lambda shape: {},
        portfolio=lambda shape: [],
        cost=lambda params, shape: 1.0,  # nothing is known of it until a trial has run
        cost_parameter=None,
        fit=partial(fit, path),
        load=partial(load, path),
        modules=modules,
        loads=modules,
        stops_early=stops_early,
        extrapolates=lambda: bool(getattr(_load_class(path), "extrapolates", False)),
    )


# For each kind of user's model: the class's path -> its family.
KINDS: dict[str, Callable[[str], Family]] = {
    "estimator": partial(_family, fit=_fit_estimator, load=_load_estimator, libraries=("skops.io",), stops_early=False),
    "trainer": partial(_family, fit=_fit_trainer, load=_load_trainer, libraries=(), stops_early=True),
}

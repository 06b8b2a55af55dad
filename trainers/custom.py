"""Families made from users' own code: a scikit-learn-compatible estimator, or a `Trainer`."""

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
from trainers.target_scale import TargetScale
from trainers.target_stats import State

_OWN = "own."
_ARGUMENTS = "arguments.json"
# In scikit-learn or the boosting libraries, a parameter with one of these names may be in the target's units.
_IN_TARGET_UNITS = {
    "C", "alpha", "ccp_alpha", "epsilon", "gamma", "lambda_l1", "max_delta_step", "min_gain_to_split",
    "min_impurity_decrease", "min_split_gain", "min_split_loss", "reg_alpha", "residual_threshold",
}  # fmt: skip
_ORDINARY_SPREADS = (1e-12, 1e12)  # beyond these, squared errors do not fit in float32


class Trainer(Protocol):
    """One fold's model, made as `Trainer(n_inputs=..., n_classes=..., seed=..., **params)`.

    `n_classes` is 0 for regression. Rows are float32, filled, standardised and one-hot. Targets are standardised
    float32 numbers, or int64 classes from 0.
    """

    def fit(self, x: Array, y: Array, weights: Array) -> Iterator[object]:
        """Train, and yield after each epoch. It is not resumed once the trial should stop."""

    def predict(self, x: Array) -> Array:
        """(rows,) numbers, or (rows, classes) probabilities."""

    def state(self) -> Mapping[str, Array]:
        """Everything that was learned."""

    def restore(self, state: Mapping[str, Array]) -> None:
        """Take back what `state` gave, in a new instance."""


def load_object(path: str) -> Any:
    """`package.module.Name`. What a module merely imports from another package cannot be reached through it."""
    module, _, name = path.rpartition(".")
    found = getattr(importlib.import_module(module), name)
    if (home := str(getattr(found, "__module__", ""))).split(".")[0] != module.split(".")[0]:
        raise ImportError(f"{name} is not defined in {module.split('.')[0]}; name it by its own path, in {home}")
    return found


def _load_class(path: str) -> Any:
    """Allowing a package must not let a stored sweep call just any function in it."""
    if not (inspect.isclass(found := load_object(path)) and hasattr(found, "fit")):
        raise TypeError(f"{path} is not a class with a fit method")
    return found


def _estimate(model: Any, state: State, x: Array) -> Array:
    """Return an estimator's predictions in the units of the problem's `targets`."""
    n_classes = state["classes"][0]
    if not n_classes:
        centre, spread = state.get("target", (0.0, 1.0))  # format 1 has none
        return np.asarray((np.asarray(model.predict(x), np.float64).reshape(len(x)) - centre) / spread)
    probabilities = np.zeros((len(x), n_classes))  # a class may be absent from this fold
    probabilities[:, np.asarray(model.classes_, np.int64)] = model.predict_proba(x)
    return probabilities


def _target_forms(kind: Any, training: FitContext, fold: int) -> list[TargetScale]:
    """Return the scales on which to offer the target to an estimator. The last leaves it as it is."""
    scale = training.problem.target_scale(fold)
    wanted = getattr(kind, "standardise_target", None)
    if wanted is False or not training.problem.standardised:
        return [TargetScale()]
    ordinary = _ORDINARY_SPREADS[0] < scale.spread < _ORDINARY_SPREADS[1]
    if wanted is None and ordinary and _IN_TARGET_UNITS & training.params.keys():
        return [TargetScale(centre=scale.centre), TargetScale()]  # what the user set keeps its meaning
    return [scale, TargetScale()]


def _fit_one_estimator(kind: Any, training: FitContext, fold: int, form: TargetScale) -> tuple[Any, State]:
    problem = training.problem
    rows = problem.folds[fold]
    state, dense = encoding.fit_plain(problem, fold)
    scale = problem.target_scale(fold)
    # The centre and spread of the target as this estimator sees it.
    seen = np.array([form.encode(np.array(scale.centre)), scale.spread / form.spread])
    state = state | {"classes": np.array([problem.n_classes]), "target": seen}

    arguments = training.params
    if "random_state" in inspect.signature(kind).parameters:
        arguments = {"random_state": training.seed + fold} | arguments
    y = problem.targets(fold, rows.train) if form == scale else form.encode(problem.y[rows.train])
    weights = problem.train_weights(fold)
    options = {} if weights is None else {"sample_weight": weights}
    model = kind(**arguments)
    model.fit(dense[rows.train], y, **options)

    monitor = training.monitors[fold]
    predict_train = partial(_estimate, model, state, dense[monitor.train_rows])
    if not math.isfinite(monitor.update(1, _estimate(model, state, dense[rows.valid]), predict_train)):
        raise PrunedError(f"diverged: fold {fold}'s loss is not finite")
    return model, state


def _fit_first_form(kind: Any, training: FitContext, fold: int) -> tuple[Any, State]:
    """Fit the estimator on the first form of the target that it accepts."""
    *preferred, as_it_is = _target_forms(kind, training, fold)
    for form in preferred:
        # Models of counts and amounts refuse a centred target, and each library raises an error of its own.
        # An error with another cause is raised again below.
        with suppress(Exception):
            return _fit_one_estimator(kind, training, fold, form)
    return _fit_one_estimator(kind, training, fold, as_it_is)


def _fit_estimator(path: str, training: FitContext) -> None:
    import skops.io

    kind = _load_class(path)
    training.device = "cpu"
    n_folds = len(training.problem.folds)
    for fold in range(n_folds):
        model, state = _fit_first_form(kind, training, fold)
        training.on_stage(fold < n_folds - 1)
        stored = training.folder / f"fold{fold}.skops"
        stored.write_bytes(skops.io.dumps(model))
        if fold == 0:
            _load_skops(path, stored)  # better to fail now than when the model is wanted
        checkpoint.save_fold(training.folder, fold, state)


def _load_skops(path: str, stored: Path) -> Any:
    """Beyond what skops trusts, only types of scikit-learn and of the estimator's own package are built."""
    import skops.io

    packages = {"sklearn", "collections", path.split(".")[0]}
    found = skops.io.get_untrusted_types(file=stored)
    return skops.io.load(stored, [name for name in found if name.split(".")[0] in packages])


def _load_estimator(path: str, folder: Path) -> FoldModels:
    states = checkpoint.load_folds(folder)
    folds = [(state, _load_skops(path, folder / f"fold{k}.skops")) for k, state in enumerate(states)]
    return FoldModels(
        lambda x: [_estimate(model, state, encoding.transform(state, x).dense()) for state, model in folds]
    )


def _output(model: Trainer, state: State, x: Array) -> Array:
    output, (mean, spread) = np.asarray(model.predict(x), np.float64), state["target"]
    if output.shape != (expected := (len(x), n) if (n := int(state["classes"][0])) else (len(x),)):
        raise ValueError(f"predict must return an array of shape {expected}, not {output.shape}")
    return np.asarray(output * spread + mean)


def _fit_trainer(path: str, training: FitContext) -> None:
    problem = training.problem
    kind = _load_class(path)
    training.device = "cpu"
    for fold, (rows, monitor) in enumerate(zip(problem.folds, training.monitors, strict=True)):
        ends = training.fold_deadline(fold)
        state, dense = encoding.fit_plain(problem, fold)
        y = problem.targets(fold, rows.train)
        weights = problem.train_weights(fold)
        mean, spread = (0.0, 1.0) if problem.n_classes else (y.mean(), y.std() or 1.0)
        state = state | {"target": np.array([mean, spread]), "classes": np.array([problem.n_classes])}
        y = y if problem.n_classes else ((y - mean) / spread).astype(np.float32)
        weights = np.ones(len(y), np.float32) if weights is None else weights.astype(np.float32)
        arguments = {"n_classes": problem.n_classes, "seed": training.seed + fold, **training.params}
        model: Trainer = kind(n_inputs=dense.shape[1], **arguments)
        valid = dense[rows.valid]
        predict_train = partial(_output, model, state, dense[monitor.train_rows])
        for epoch, _ in enumerate(model.fit(dense[rows.train], y, weights), 1):
            if not math.isfinite(monitor.update(epoch, _output(model, state, valid), predict_train)):
                raise PrunedError(f"diverged: fold {fold}'s loss is not finite at epoch {epoch}")
            if monitor.best_step == epoch:
                state |= {_OWN + name: np.asarray(value).copy() for name, value in model.state().items()}
            if epoch == training.refit_steps:
                break
            if time.time() > ends:
                training.shrunk = True
                break
        if not monitor.best_step:
            raise ValueError(f"{path}.fit must yield at least once")
        training.on_stage(fold < len(problem.folds) - 1)
        checkpoint.save_fold(training.folder, fold, state)
    (training.folder / _ARGUMENTS).write_text(json.dumps(arguments))


def _load_trainer(path: str, folder: Path) -> FoldModels:
    arguments = json.loads((folder / _ARGUMENTS).read_text())
    folds = []
    for state in checkpoint.load_folds(folder):
        model: Trainer = _load_class(path)(n_inputs=len(encoding.sources(state)), **arguments)
        model.restore({name.removeprefix(_OWN): value for name, value in state.items() if name.startswith(_OWN)})
        folds.append((state, model))
    return FoldModels(lambda x: [_output(model, state, encoding.transform(state, x).dense()) for state, model in folds])


def _family(path: str, *, estimator: bool) -> Family:
    """The sweep file supplies its parameters. Nothing is known of its cost until a trial has run."""
    fit, load = (_fit_estimator, _load_estimator) if estimator else (_fit_trainer, _load_trainer)
    modules = [path.rpartition(".")[0]]
    if estimator:
        modules.append("skops.io")
    return Family(
        params={},
        space=lambda shape: {},
        portfolio=lambda shape: [],
        cost=lambda params, shape: 1.0,
        cost_parameter=None,
        fit=partial(fit, path),
        load=partial(load, path),
        modules=tuple(modules),
        loads=tuple(modules),
        stops_early=not estimator,
        extrapolates=lambda: bool(getattr(_load_class(path), "extrapolates", False)),
    )


KINDS: dict[str, Callable[[str], Family]] = {
    "estimator": partial(_family, estimator=True),
    "trainer": partial(_family, estimator=False),
}

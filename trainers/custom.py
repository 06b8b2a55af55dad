"""Families made from users' own code: a scikit-learn-compatible estimator, or a `Trainer`."""

import importlib
import inspect
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from trainers import checkpoint, encoding
from trainers.contract import Family, Predict, PrunedError, Training
from trainers.target_stats import State
from trainers.watch import Array

_OWN, _ARGUMENTS = "own.", "arguments.json"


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


def _estimate(model: Any, x: Array, n_classes: int) -> Array:
    if not n_classes:
        return np.asarray(model.predict(x), np.float64).reshape(len(x))
    probabilities = np.zeros((len(x), n_classes))  # a class may be absent from this fold
    probabilities[:, np.asarray(model.classes_, np.int64)] = model.predict_proba(x)
    return probabilities


def _fit_estimator(path: str, training: Training) -> None:
    import skops.io

    problem, kind, training.device = training.problem, _load_class(path), "cpu"
    seeded = "random_state" in inspect.signature(kind).parameters
    for fold, (rows, watch) in enumerate(zip(problem.folds, training.watches, strict=True)):
        (state, dense), weights = encoding.fit_plain(problem, fold), problem.train_weights(fold)
        model = kind(**({"random_state": training.seed + fold} if seeded else {}) | training.params)
        model.fit(dense[rows.train], problem.y[rows.train], **{} if weights is None else {"sample_weight": weights})
        predict_train = partial(_estimate, model, dense[watch.train_rows], problem.n_classes)
        if not math.isfinite(watch.update(1, _estimate(model, dense[rows.valid], problem.n_classes), predict_train)):
            raise PrunedError(f"diverged: fold {fold}'s loss is not finite")
        training.on_stage(fold < len(problem.folds) - 1)
        (stored := training.folder / f"fold{fold}.skops").write_bytes(skops.io.dumps(model))
        if fold == 0:
            _load_skops(path, stored)  # better to fail now than when the model is wanted
        checkpoint.save_fold(training.folder, fold, state | {"classes": np.array([problem.n_classes])})


def _load_skops(path: str, stored: Path) -> Any:
    """Beyond what skops trusts, only types of scikit-learn and of the estimator's own package are built."""
    import skops.io

    packages = {"sklearn", "collections", path.split(".")[0]}
    found = skops.io.get_untrusted_types(file=stored)
    return skops.io.load(stored, [name for name in found if name.split(".")[0] in packages])


def _load_estimator(path: str, folder: Path) -> Predict:
    folds = [(s, _load_skops(path, folder / f"fold{k}.skops")) for k, s in enumerate(checkpoint.load_folds(folder))]
    return lambda x: np.mean([_estimate(m, encoding.transform(s, x).dense(), s["classes"][0]) for s, m in folds], 0)


def _output(model: Trainer, state: State, x: Array) -> Array:
    output, (mean, spread) = np.asarray(model.predict(x), np.float64), state["target"]
    if output.shape != (expected := (len(x), n) if (n := int(state["classes"][0])) else (len(x),)):
        raise ValueError(f"predict must return an array of shape {expected}, not {output.shape}")
    return np.asarray(output * spread + mean)


def _fit_trainer(path: str, training: Training) -> None:
    problem, kind, training.device = training.problem, _load_class(path), "cpu"
    for fold, (rows, watch) in enumerate(zip(problem.folds, training.watches, strict=True)):
        ends, (state, dense) = training.share_ends(fold), encoding.fit_plain(problem, fold)
        y, weights = problem.y[rows.train], problem.train_weights(fold)
        mean, spread = (0.0, 1.0) if problem.n_classes else (y.mean(), y.std() or 1.0)
        state = state | {"target": np.array([mean, spread]), "classes": np.array([problem.n_classes])}
        y = y if problem.n_classes else ((y - mean) / spread).astype(np.float32)
        weights = np.ones(len(y), np.float32) if weights is None else weights.astype(np.float32)
        arguments = {"n_classes": problem.n_classes, "seed": training.seed + fold, **training.params}
        model: Trainer = kind(n_inputs=dense.shape[1], **arguments)
        valid, predict_train = dense[rows.valid], partial(_output, model, state, dense[watch.train_rows])
        for epoch, _ in enumerate(model.fit(dense[rows.train], y, weights), 1):
            if not math.isfinite(watch.update(epoch, _output(model, state, valid), predict_train)):
                raise PrunedError(f"diverged: fold {fold}'s loss is not finite at epoch {epoch}")
            if watch.best_step == epoch:
                state |= {_OWN + name: np.asarray(value).copy() for name, value in model.state().items()}
            if time.time() > ends:
                training.shrunk = True
                break
        if not watch.best_step:
            raise ValueError(f"{path}.fit must yield at least once")
        training.on_stage(fold < len(problem.folds) - 1)
        checkpoint.save_fold(training.folder, fold, state)
    (training.folder / _ARGUMENTS).write_text(json.dumps(arguments))


def _load_trainer(path: str, folder: Path) -> Predict:
    arguments, folds = json.loads((folder / _ARGUMENTS).read_text()), []
    for state in checkpoint.load_folds(folder):
        model: Trainer = _load_class(path)(n_inputs=len(encoding.sources(state)), **arguments)
        model.restore({name.removeprefix(_OWN): value for name, value in state.items() if name.startswith(_OWN)})
        folds.append((state, model))
    return lambda x: np.mean([_output(model, state, encoding.transform(state, x).dense()) for state, model in folds], 0)


def _family(path: str, *, estimator: bool) -> Family:
    """The sweep file supplies its parameters. Nothing is known of its cost until a trial has run."""
    fit, load = (_fit_estimator, _load_estimator) if estimator else (_fit_trainer, _load_trainer)
    modules = (path.rpartition(".")[0], *["skops.io"] * estimator)
    return Family(
        {}, lambda shape: {}, lambda shape: [], lambda params, shape: 1.0, thrift=None, fit=partial(fit, path),
        load=partial(load, path), modules=modules, loads=modules, stops_early=not estimator,
    )  # fmt: skip


KINDS: dict[str, Callable[[str], Family]] = {
    "estimator": partial(_family, estimator=True),
    "trainer": partial(_family, estimator=False),
}

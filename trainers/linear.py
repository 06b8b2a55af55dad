"""Ridge and logistic regression: nearly free, and on small tables a useful part of the blend."""

import time
from functools import partial
from pathlib import Path

import numpy as np

from trainers import checkpoint, encoding
from trainers.contract import Family, Predict, Shape, Training, count_outputs, to_probabilities
from trainers.space import Param, Params, Space
from trainers.target_stats import State
from trainers.watch import Array

PARAMS = {
    "alpha": Param(1.0, exclude_low=True),  # as in scikit-learn's Ridge; 1 / C for classes
    "scaling": Param("robust", choices=("robust", "standard")),
    "target_stats": Param(False),
}
_MAX_ROWS = 100_000  # more rows no longer move a linear fit


def _space(shape: Shape) -> Space:
    return {"alpha": (0.1, 1.0, 3.0, 10.0, 30.0, 100.0), "target_stats": (False, True) if shape.has_codes else False}


def _cost(params: Params, shape: Shape) -> float:
    n_inputs = encoding.count_inputs(shape.features)
    per_cell = 30 + (shape.n_outputs * 10 + 60 if shape.n_classes else n_inputs / 20)
    return shape.n_folds * shape.n_rows * (n_inputs + 10 * shape.n_classes) * per_cell * 1e-9


def _design(encoded: encoding.Encoded, rows: Array | slice) -> Array:
    return np.hstack([encoded.numbers[rows], encoded.flags[rows]], dtype=np.float64)


def _ridge(x: Array, y: Array, alpha: float) -> tuple[Array, Array]:
    centre = x.mean(0)
    x = x - centre
    weights = np.linalg.solve(x.T @ x + alpha * np.eye(x.shape[1]), x.T @ (y - y.mean()))
    return weights[:, None], np.array([y.mean() - centre @ weights])


def _logistic(x: Array, y: Array, training: Training, deadline: float) -> tuple[Array, Array]:
    from scipy.optimize import minimize

    n_outputs, alpha, rows = count_outputs(training.problem.n_classes), training.params["alpha"], np.arange(len(y))

    def loss_and_gradient(flat: Array) -> tuple[float, Array]:
        weights, bias = flat[n_outputs:].reshape(-1, n_outputs), flat[:n_outputs]
        error = to_probabilities(x @ weights + bias)
        loss = -np.log(error[rows, y] + 1e-300).sum() + alpha / 2 * (weights**2).sum()
        error[rows, y] -= 1
        error = error[:, -n_outputs:]
        return loss / len(y), np.append(error.sum(0), x.T @ error + alpha * weights) / len(y)

    def stop_when_late(_: Array) -> None:
        if time.time() > deadline:
            training.shrunk = True
            raise StopIteration

    start, options = np.zeros((x.shape[1] + 1) * n_outputs), {"maxiter": 200, "gtol": 1e-4}
    flat = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", callback=stop_when_late, options=options).x
    return flat[n_outputs:].reshape(-1, n_outputs), flat[:n_outputs]


def _apply(state: State, encoded: encoding.Encoded, rows: Array | slice) -> Array:
    raw = _design(encoded, rows) @ state["weights"] + state["bias"]
    return to_probabilities(raw) if state["classes"][0] else raw[:, 0]


def _fit(training: Training) -> None:
    problem, params, n_folds = training.problem, training.params, len(training.watches)
    training.device = "cpu"
    for fold, (rows, watch) in enumerate(zip(problem.folds, training.watches, strict=True)):
        share_ends = time.time() + (training.deadline - time.time()) / (n_folds - fold)
        state, encoded = encoding.fit(
            problem, fold, scaling=params["scaling"], stats=params["target_stats"], embed=False
        )
        sample = rows.train[:: -(-len(rows.train) // _MAX_ROWS)]
        x, y = _design(encoded, sample), problem.y[sample]
        weights, bias = _logistic(x, y, training, share_ends) if problem.n_classes else _ridge(x, y, params["alpha"])
        state |= {"weights": weights, "bias": bias, "classes": np.array([problem.n_classes])}
        train_sample = rows.train[watch.train_positions]
        watch.update(1, _apply(state, encoded, rows.valid), partial(_apply, state, encoded, train_sample))
        checkpoint.save_fold(training.folder, fold, state)
        training.on_stage(False)


def _load(folder: Path) -> Predict:
    states = checkpoint.load_folds(folder)
    return lambda x: np.mean([_apply(state, encoding.transform(state, x), slice(None)) for state in states], axis=0)


FAMILY = Family(
    PARAMS,
    _space,
    lambda shape: [{"alpha": 10.0, "target_stats": True}],
    _cost,
    thrift=None,
    fit=_fit,
    load=_load,
    modules=(),
)

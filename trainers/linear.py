"""Least squares and logistic regression, with a penalty and polynomial terms if wanted.

The built-in ridge is nearly free, and on small tables a useful part of the blend. It is solved here because
importing scikit-learn would take longer than all its trials. Lasso and elastic net are scikit-learn's.
"""

import itertools
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from trainers import checkpoint, encoding
from trainers.contract import Family, Predict, PrunedError, Shape, Training, count_outputs, to_probabilities
from trainers.space import Param, Params, Range, Space
from trainers.target_stats import State
from trainers.watch import Array, take

PARAMS = {
    "penalty": Param("ridge", choices=("none", "ridge", "lasso", "elastic_net")),
    "alpha": Param(1.0, exclude_low=True),  # as in scikit-learn's Ridge, Lasso and ElasticNet; 1 / C for classes
    "l1_ratio": Param(0.5, 0, 1),
    "degree": Param(1, 1, 30),
    "scaling": Param("standard", choices=("robust", "standard")),
    "target_stats": Param(False),
}
MAX_TERMS = 3000
_MAX_ROWS = 100_000  # more rows no longer move a linear fit
_MAX_CELLS = 50_000_000
Term = tuple[int, ...]  # the dense columns that it multiplies


def _space(shape: Shape) -> Space:
    stats = (False, True) if shape.has_codes else False
    return {"alpha": (0.1, 1.0, 3.0, 10.0, 30.0, 100.0), "scaling": "robust", "target_stats": stats}


def _count_products(n_numbers: int, degree: int) -> int:
    return math.comb(n_numbers + degree, degree) - 1 - n_numbers


def _cost(params: Params, shape: Shape) -> float:
    n_products = _count_products(sum(feature.continuous for feature in shape.features), params["degree"])
    n_inputs = encoding.count_inputs(shape.features) + min(n_products, MAX_TERMS)
    per_cell = 30 + (shape.n_outputs * 10 + 60 if shape.n_classes else n_inputs / 20)
    return shape.n_folds * shape.n_rows * (n_inputs + 10 * shape.n_classes) * per_cell * 1e-9


def _products(state: State) -> list[Term]:
    n_numbers, degree = map(int, state["polynomial"])
    return [t for d in range(2, degree + 1) for t in itertools.combinations_with_replacement(range(n_numbers), d)]


def _design(state: State, encoded: encoding.Encoded, rows: Array) -> Array:
    x = encoded.dense(rows, np.float64)
    products = [x[:, term].prod(1) for term in _products(state)]
    return np.column_stack([x, *products]) if products else x


def _least_squares(x: Array, y: Array, w: Array | None, alpha: float) -> tuple[Array, Array]:
    centre, mean = np.average(x, 0, w), np.average(y, 0, w)
    x, y = x - centre, y - mean
    if w is not None:
        x, y = x * np.sqrt(w)[:, None], y * np.sqrt(w)
    weights = np.linalg.solve(x.T @ x + alpha * np.eye(x.shape[1]), x.T @ y) if alpha else np.linalg.lstsq(x, y)[0]
    return weights[:, None], np.array([mean - centre @ weights])


def _logistic(
    x: Array, y: Array, w: Array | None, alpha: float, training: Training, ends: float
) -> tuple[Array, Array]:
    from scipy.optimize import minimize

    n_outputs, rows = count_outputs(training.problem.n_classes), np.arange(len(y))
    by_row = np.ones(len(y)) if w is None else w

    def loss_and_gradient(flat: Array) -> tuple[float, Array]:
        weights, bias = flat[n_outputs:].reshape(-1, n_outputs), flat[:n_outputs]
        error = to_probabilities(x @ weights + bias)
        loss = -np.log(error[rows, y] + 1e-300) @ by_row + alpha / 2 * (weights**2).sum()
        error[rows, y] -= 1
        error = error[:, -n_outputs:] * by_row[:, None]
        return loss / len(y), np.append(error.sum(0), x.T @ error + alpha * weights) / len(y)

    def stop_when_late(_: Array) -> None:
        if time.time() > ends:
            training.shrunk = True
            raise StopIteration

    start, options = np.zeros((x.shape[1] + 1) * n_outputs), {"maxiter": 200, "gtol": 1e-4}
    flat = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", callback=stop_when_late, options=options).x
    return flat[n_outputs:].reshape(-1, n_outputs), flat[:n_outputs]


def _sparse(x: Array, y: Array, w: Array | None, params: Params, n_classes: int) -> tuple[Array, Array]:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import ElasticNet, LogisticRegression

    alpha, ratio = params["alpha"], 1.0 if params["penalty"] == "lasso" else params["l1_ratio"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the trial's score judges what it reached
        if not n_classes:
            model = ElasticNet(alpha, l1_ratio=ratio, precompute=len(x) > x.shape[1]).fit(x, y, w)
            return model.coef_[:, None], np.array([model.intercept_])
        model = LogisticRegression(C=1 / alpha, l1_ratio=ratio, solver="saga", max_iter=200, random_state=0).fit(
            x, y, w
        )
    if n_classes == 2:
        return model.coef_.T, model.intercept_
    weights, bias = np.zeros((x.shape[1], n_classes)), np.full(n_classes, -30.0)  # a class may be absent here
    present = model.classes_[-len(model.coef_) :]
    bias[model.classes_] = 0
    weights[:, present], bias[present] = model.coef_.T, model.intercept_
    return weights, bias


def _apply(state: State, encoded: encoding.Encoded, rows: Array) -> Array:
    batches = np.array_split(rows, -(-len(rows) * len(state["weights"]) // _MAX_CELLS))
    raw = np.concatenate([_design(state, encoded, batch) @ state["weights"] for batch in batches]) + state["bias"]
    return to_probabilities(raw) if state["classes"][0] else raw[:, 0]


def _fit(training: Training) -> None:
    problem, params = training.problem, training.params
    training.device, n_numbers = "cpu", sum(feature.continuous for feature in problem.features)
    if (n_products := _count_products(n_numbers, params["degree"])) > MAX_TERMS:
        raise PrunedError(f"degree {params['degree']} of {n_numbers} numbers has over {MAX_TERMS:,} terms")
    n_rows = min(_MAX_ROWS, _MAX_CELLS // max(1, n_products))
    for fold, (rows, watch) in enumerate(zip(problem.folds, training.watches, strict=True)):
        ends, sample = training.share_ends(fold), slice(None, None, -(-len(rows.train) // n_rows))
        state, encoded = encoding.fit(
            problem, fold, scaling=params["scaling"], stats=params["target_stats"], embed=False
        )
        state |= {"polynomial": np.array([n_numbers, params["degree"]]), "classes": np.array([problem.n_classes])}
        x, y = _design(state, encoded, rows.train[sample]), problem.y[rows.train[sample]]
        w, alpha = take(problem.train_weights(fold), sample), params["alpha"] * (params["penalty"] != "none")
        if params["penalty"] in ("lasso", "elastic_net"):
            state["weights"], state["bias"] = _sparse(x, y, w, params, problem.n_classes)
        elif problem.n_classes:
            state["weights"], state["bias"] = _logistic(x, y, w, alpha, training, ends)
        else:
            state["weights"], state["bias"] = _least_squares(x, y, w, alpha)
        watch.update(1, _apply(state, encoded, rows.valid), partial(_apply, state, encoded, watch.train_rows))
        checkpoint.save_fold(training.folder, fold, state)
        training.on_stage(False)


def _load(folder: Path) -> Predict:
    states = checkpoint.load_folds(folder)
    return lambda x: np.mean([_apply(state, encoding.transform(state, x), np.arange(len(x))) for state in states], 0)


def coefficients(state: State, offsets: Sequence[float]) -> dict[Term, Array]:
    """One fold's coefficients, by output. The empty term is the intercept, and `offsets` are by feature.

    Standard scaling is undone, so they are in the columns' own units. Robust scaling is not linear, and stays.
    """
    n_dense, n_numbers = len(encoding.sources(state)), 0 if state["clip"][0] else len(state["numeric"])
    slopes, shifts = np.ones(n_dense), np.zeros(n_dense)  # a dense column is slope * value + shift
    slopes[:n_numbers] = state["scale"][:n_numbers]
    centres = state["centre"][:n_numbers] + np.asarray(offsets)[state["numeric"][:n_numbers]]
    shifts[:n_numbers] = -centres * slopes[:n_numbers]
    found: dict[Term, Array] = defaultdict(lambda: np.zeros_like(state["bias"]), {(): state["bias"].copy()})
    for term, weight in zip([*((i,) for i in range(n_dense)), *_products(state)], state["weights"], strict=True):
        columns, powers = np.unique(term, return_counts=True)
        for kept in itertools.product(*(range(power + 1) for power in powers)):  # the binomial theorem
            factors = [
                math.comb(p, k) * slopes[c] ** k * shifts[c] ** (p - k)
                for c, p, k in zip(columns, powers, kept, strict=True)
            ]
            found[tuple(np.repeat(columns, kept).tolist())] += weight * math.prod(factors)
    return dict(found)


FAMILY = Family(
    PARAMS,
    _space,
    lambda shape: [{"alpha": 10.0, "target_stats": True}],
    _cost,
    thrift=None,
    fit=_fit,
    load=_load,
    modules=(),
    stops_early=False,
    widens={"penalty": {"alpha": Range(1e-5, 1e3, log=True)}},  # lasso's alpha is in the target's units
)

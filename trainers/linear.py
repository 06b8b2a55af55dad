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
from trainers.contract import Family, FitContext, FoldModels, PrunedError, Shape, count_outputs, to_probabilities
from trainers.monitor import Array, take
from trainers.space import Param, Params, Range, Space
from trainers.target_scale import TargetScale
from trainers.target_stats import State

PARAMS = {
    "penalty": Param("ridge", choices=("none", "ridge", "lasso", "elastic_net")),
    "alpha": Param(1.0, exclude_low=True),  # as in scikit-learn's Ridge, Lasso and ElasticNet; 1 / C for classes
    "relative_alpha": Param(False),  # the L1 penalty is in deviations of the target, rather than in its units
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
    x: Array, y: Array, w: Array | None, alpha: float, training: FitContext, ends: float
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


def _sparse(
    x: Array, y: Array, w: Array | None, params: Params, n_classes: int, scale: TargetScale
) -> tuple[Array, Array]:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import ElasticNet, LogisticRegression

    alpha = params["alpha"]
    ratio = 1.0 if params["penalty"] == "lasso" else params["l1_ratio"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the trial's score judges what it reached
        if not n_classes:
            l1 = alpha * ratio
            l2 = alpha * (1 - ratio)  # unlike the L1 penalty, this one has no unit
            if not params["relative_alpha"]:
                l1 = scale.convert({"l1": l1}, {"l1": 1})["l1"]
            model = ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), precompute=len(x) > x.shape[1]).fit(x, y, w)
            return model.coef_[:, None], np.array([model.intercept_])
        model = LogisticRegression(C=1 / alpha, l1_ratio=ratio, solver="saga", max_iter=200, random_state=0)
        model.fit(x, y, w)
    if n_classes == 2:
        return model.coef_.T, model.intercept_
    weights = np.zeros((x.shape[1], n_classes))
    bias = np.full(n_classes, -30.0)  # a class may be absent here
    present = model.classes_[-len(model.coef_) :]
    bias[model.classes_] = 0
    weights[:, present] = model.coef_.T
    bias[present] = model.intercept_
    return weights, bias


def _apply(state: State, encoded: encoding.Encoded, rows: Array) -> Array:
    batches = np.array_split(rows, -(-len(rows) * len(state["weights"]) // _MAX_CELLS))
    raw = np.concatenate([_design(state, encoded, batch) @ state["weights"] for batch in batches]) + state["bias"]
    return to_probabilities(raw) if state["classes"][0] else raw[:, 0]


def _fit(training: FitContext) -> None:
    problem = training.problem
    params = training.params
    training.device = "cpu"
    n_numbers = sum(feature.continuous for feature in problem.features)
    n_products = _count_products(n_numbers, params["degree"])
    if n_products > MAX_TERMS:
        raise PrunedError(f"degree {params['degree']} of {n_numbers} numbers has over {MAX_TERMS:,} terms")
    n_rows = min(_MAX_ROWS, _MAX_CELLS // max(1, n_products))
    for fold, (rows, monitor) in enumerate(zip(problem.folds, training.monitors, strict=True)):
        ends = training.fold_deadline(fold)
        sample = slice(None, None, math.ceil(len(rows.train) / n_rows))
        state, encoded = encoding.fit(
            problem, fold, scaling=params["scaling"], stats=params["target_stats"], embed=False
        )
        state |= {"polynomial": np.array([n_numbers, params["degree"]]), "classes": np.array([problem.n_classes])}
        x = _design(state, encoded, rows.train[sample])
        y = problem.targets(fold, rows.train[sample])
        w = take(problem.train_weights(fold), sample)
        alpha = 0.0 if params["penalty"] == "none" else params["alpha"]
        if params["penalty"] in ("lasso", "elastic_net"):
            state["weights"], state["bias"] = _sparse(x, y, w, params, problem.n_classes, problem.target_scale(fold))
        elif problem.n_classes:
            state["weights"], state["bias"] = _logistic(x, y, w, alpha, training, ends)
        else:
            state["weights"], state["bias"] = _least_squares(x, y, w, alpha)
        monitor.update(1, _apply(state, encoded, rows.valid), partial(_apply, state, encoded, monitor.train_rows))
        checkpoint.save_fold(training.folder, fold, state)
        training.on_stage(False)


def _load(folder: Path) -> FoldModels:
    states = checkpoint.load_folds(folder)
    return FoldModels(lambda x: [_apply(state, encoding.transform(state, x), np.arange(len(x))) for state in states])


def coefficients(
    state: State, offsets: Sequence[float], units: Sequence[float], scale: TargetScale
) -> dict[Term, Array]:
    """Return one fold's coefficients, by output, in the target's units. The empty term is the intercept.

    Each feature is its column's (value - offset) / unit. That and standard scaling are undone, so the coefficients
    are in the columns' own units. Robust scaling is not linear, and stays.
    """
    n_dense = len(encoding.sources(state))
    n_numbers = 0 if state["clip"][0] else len(state["numeric"])
    numeric = state["numeric"][:n_numbers]
    slopes = np.ones(n_dense)  # a dense column is slope * value + shift
    shifts = np.zeros(n_dense)
    slopes[:n_numbers] = state["scale"][:n_numbers] / np.asarray(units, np.float64)[numeric]
    centres = state["centre"][:n_numbers] * np.asarray(units, np.float64)[numeric] + np.asarray(offsets)[numeric]
    shifts[:n_numbers] = -centres * slopes[:n_numbers]
    found: dict[Term, Array] = defaultdict(lambda: np.zeros_like(state["bias"]))
    found[()] = state["bias"] * scale.spread + scale.centre
    for term, weight in zip([*((i,) for i in range(n_dense)), *_products(state)], state["weights"], strict=True):
        columns, powers = np.unique(term, return_counts=True)
        for kept in itertools.product(*(range(power + 1) for power in powers)):  # the binomial theorem
            factors = [
                math.comb(p, k) * slopes[c] ** k * shifts[c] ** (p - k)
                for c, p, k in zip(columns, powers, kept, strict=True)
            ]
            found[tuple(np.repeat(columns, kept).tolist())] += weight * scale.spread * math.prod(factors)
    return dict(found)


FAMILY = Family(
    PARAMS,
    _space,
    lambda shape: [{"alpha": 10.0, "target_stats": True}],
    _cost,
    cost_parameter=None,
    fit=_fit,
    load=_load,
    modules=(),
    stops_early=False,
    extrapolates=lambda: True,
    # The built-in range must suit a target in any unit. An alpha that the user gives is scikit-learn's.
    widens={
        "penalty": {"alpha": Range(1e-5, 1e3, log=True), "relative_alpha": True},
        "alpha": {"relative_alpha": False},
    },
)

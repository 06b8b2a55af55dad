"""Least squares and logistic regression, with a penalty and polynomial terms if wanted.

The built-in ridge is nearly free, and on small tables a useful part of the blend. It is solved here because
importing scikit-learn would take longer than all its trials. Lasso and elastic net are scikit-learn's.

The design matrix is the dense encoding, followed by products of its continuous columns. Beside the keys of
`encoding`, a fold's checkpoint has these:

    polynomial   the number of continuous columns, and the degree
    classes      the number of classes, or 0 for regression
    weights      (terms, outputs): a row for each column of the design matrix
    bias         (outputs,)
"""

import itertools
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainers import checkpoint, encoding
from trainers.contract import (
    ABSENT_CLASS_LOGIT,
    Family,
    FitContext,
    FoldModels,
    PrunedError,
    Shape,
    count_outputs,
    to_probabilities,
)
from trainers.monitor import Array, take
from trainers.space import Param, Params, Range, Space
from trainers.target_scale import TargetScale
from trainers.target_stats import State

PARAMS = {
    "penalty": Param("ridge", choices=("none", "ridge", "lasso", "elastic_net")),
    "alpha": Param(1.0, exclude_low=True),  # as in scikit-learn's Ridge, Lasso and ElasticNet; 1 / C for classes
    "relative_alpha": Param(False),  # the L1 penalty is in deviations of the target, rather than in its units
    "l1_ratio": Param(0.5, low=0, high=1),
    "degree": Param(1, low=1, high=30),
    "scaling": Param("standard", choices=("robust", "standard")),
    "target_stats": Param(False),
}
MAX_TERMS = 3000  # products in a polynomial; a trial with more is pruned
_MAX_ROWS = 100_000  # more rows no longer move a linear fit
_MAX_CELLS = 50_000_000  # of a design matrix: 400 MB in float64
_MAX_ITERATIONS = 200  # for logistic regression, with either solver
_GRADIENT_TOLERANCE = 1e-4
_MIN_PROBABILITY = 1e-300  # keeps a logarithm finite

Term = tuple[int, ...]  # the dense columns that it multiplies
Solution = tuple[Array, Array]  # (terms, outputs) weights and an (outputs,) bias


def _space(shape: Shape) -> Space:
    return {
        "alpha": (0.1, 1.0, 3.0, 10.0, 30.0, 100.0),
        "scaling": "robust",
        "target_stats": (False, True) if shape.has_codes else False,
    }


def _portfolio(shape: Shape) -> list[Params]:
    return [{"alpha": 10.0, "target_stats": True}]


def _cost(params: Params, shape: Shape) -> float:
    """Return rough seconds on one core, in proportion to the cells of the folds' design matrices."""
    n_continuous = sum(feature.continuous for feature in shape.features)
    n_products = _count_products(n_continuous, params["degree"])
    n_inputs = encoding.count_inputs(shape.features) + min(n_products, MAX_TERMS)
    n_cells = shape.n_folds * shape.n_rows * (n_inputs + 10 * shape.n_classes)
    solver_nanoseconds = shape.n_outputs * 10 + 60 if shape.n_classes else n_inputs / 20
    nanoseconds_per_cell = 30 + solver_nanoseconds
    return n_cells * nanoseconds_per_cell * 1e-9


def _count_products(n_continuous: int, degree: int) -> int:
    """Return how many terms of degree 2 or more a polynomial has."""
    n_terms = math.comb(n_continuous + degree, degree)
    return n_terms - 1 - n_continuous  # without the constant and the linear terms


def _products(state: State) -> list[Term]:
    """Return the polynomial's terms of degree 2 or more, in the order of the design matrix."""
    n_continuous, max_degree = state["polynomial"].tolist()
    terms: list[Term] = []
    for degree in range(2, max_degree + 1):
        terms.extend(itertools.combinations_with_replacement(range(n_continuous), degree))
    return terms


def _design_matrix(state: State, encoded: encoding.Encoded, rows: Array) -> Array:
    dense = encoded.dense(rows, np.float64)
    products = [dense[:, term].prod(axis=1) for term in _products(state)]
    return np.column_stack([dense, *products]) if products else dense


def _least_squares(x: Array, y: Array, row_weights: Array | None, alpha: float) -> Solution:
    """Solve a ridge regression, or ordinary least squares if `alpha` is 0."""
    # Centring takes the bias out of the problem, so that it is not penalised.
    x_mean = np.average(x, axis=0, weights=row_weights)
    y_mean = np.average(y, axis=0, weights=row_weights)
    x = x - x_mean
    y = y - y_mean
    if row_weights is not None:
        roots = np.sqrt(row_weights)
        x = x * roots[:, None]
        y = y * roots
    if alpha:
        weights = np.linalg.solve(x.T @ x + alpha * np.eye(x.shape[1]), x.T @ y)
    else:
        weights, *_ = np.linalg.lstsq(x, y)
    bias = y_mean - x_mean @ weights
    return weights[:, None], np.array([bias])


def _logistic(
    x: Array, y: Array, row_weights: Array | None, alpha: float, context: FitContext, deadline: float
) -> Solution:
    """Solve a logistic regression with an L2 penalty by L-BFGS, as far as the deadline allows."""
    from scipy.optimize import minimize

    n_outputs = count_outputs(context.problem.n_classes)
    n_rows = len(y)
    rows = np.arange(n_rows)
    by_row = np.ones(n_rows) if row_weights is None else row_weights

    def unpack(flat: Array) -> Solution:
        return flat[n_outputs:].reshape(-1, n_outputs), flat[:n_outputs]

    def loss_and_gradient(flat: Array) -> tuple[float, Array]:
        weights, bias = unpack(flat)
        probabilities = to_probabilities(x @ weights + bias)
        log_loss = -np.log(probabilities[rows, y] + _MIN_PROBABILITY) @ by_row
        penalty = alpha / 2 * (weights**2).sum()
        # The logits' gradient is the probabilities less the one-hot labels. Two classes have only the second's logit.
        probabilities[rows, y] -= 1
        errors = probabilities[:, -n_outputs:] * by_row[:, None]
        gradient = np.append(errors.sum(axis=0), x.T @ errors + alpha * weights)
        return (log_loss + penalty) / n_rows, gradient / n_rows

    def stop_at_deadline(_: Array) -> None:
        if time.time() > deadline:
            context.shrunk = True
            raise StopIteration  # SciPy then returns what it has reached

    result = minimize(
        loss_and_gradient,
        x0=np.zeros((x.shape[1] + 1) * n_outputs),
        jac=True,
        method="L-BFGS-B",
        callback=stop_at_deadline,
        options={"maxiter": _MAX_ITERATIONS, "gtol": _GRADIENT_TOLERANCE},
    )
    return unpack(result.x)


def _l1_ratio(params: Params) -> float:
    return 1.0 if params["penalty"] == "lasso" else float(params["l1_ratio"])


def _sparse_least_squares(
    x: Array, y: Array, row_weights: Array | None, params: Params, scale: TargetScale
) -> Solution:
    """Solve a lasso or elastic net regression with scikit-learn."""
    from sklearn.linear_model import ElasticNet

    l1 = params["alpha"] * _l1_ratio(params)
    l2 = params["alpha"] * (1 - _l1_ratio(params))  # unlike the L1 penalty, this one has no unit
    if not params["relative_alpha"]:
        l1 = scale.convert({"l1": l1}, powers={"l1": 1})["l1"]
    model = ElasticNet(alpha=l1 + l2, l1_ratio=l1 / (l1 + l2), precompute=len(x) > x.shape[1])
    _fit_quietly(model, x, y, row_weights)
    return model.coef_[:, None], np.array([model.intercept_])


def _sparse_logistic(x: Array, y: Array, row_weights: Array | None, params: Params, n_classes: int) -> Solution:
    """Solve a logistic regression with a lasso or elastic net penalty with scikit-learn."""
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(
        C=1 / params["alpha"],
        l1_ratio=_l1_ratio(params),
        solver="saga",
        max_iter=_MAX_ITERATIONS,
        random_state=0,
    )
    _fit_quietly(model, x, y, row_weights)
    if n_classes == 2:
        return model.coef_.T, model.intercept_

    # These rows may lack some classes. If only two are left, the first has no coefficients and its logit is 0.
    with_coefficients = model.classes_[-len(model.coef_) :]
    weights = np.zeros((x.shape[1], n_classes))
    weights[:, with_coefficients] = model.coef_.T
    bias = np.full(n_classes, ABSENT_CLASS_LOGIT)
    bias[model.classes_] = 0
    bias[with_coefficients] = model.intercept_
    return weights, bias


def _fit_quietly(model: Any, x: Array, y: Array, row_weights: Array | None) -> None:
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the trial's score judges what it reached
        model.fit(x, y, sample_weight=row_weights)


def _solve(context: FitContext, fold: int, x: Array, y: Array, row_weights: Array | None, deadline: float) -> Solution:
    """Fit one fold's design matrix with the solver for its task and penalty."""
    problem = context.problem
    params = context.params
    if params["penalty"] in ("lasso", "elastic_net"):
        if problem.n_classes:
            return _sparse_logistic(x, y, row_weights, params, problem.n_classes)
        return _sparse_least_squares(x, y, row_weights, params, problem.target_scale(fold))
    alpha = 0.0 if params["penalty"] == "none" else params["alpha"]
    if problem.n_classes:
        return _logistic(x, y, row_weights, alpha, context, deadline)
    return _least_squares(x, y, row_weights, alpha)


def _predict(state: State, encoded: encoding.Encoded, rows: Array) -> Array:
    n_cells = len(rows) * len(state["weights"])
    batches = np.array_split(rows, math.ceil(n_cells / _MAX_CELLS))
    sums = [_design_matrix(state, encoded, batch) @ state["weights"] for batch in batches]
    output = np.concatenate(sums) + state["bias"]
    return to_probabilities(output) if state["classes"][0] else output[:, 0]


def _fit(context: FitContext) -> None:
    problem = context.problem
    params = context.params
    context.device = "cpu"
    n_continuous = sum(feature.continuous for feature in problem.features)
    n_products = _count_products(n_continuous, params["degree"])
    if n_products > MAX_TERMS:
        raise PrunedError(f"degree {params['degree']} of {n_continuous} numbers has over {MAX_TERMS:,} terms")
    max_rows = min(_MAX_ROWS, _MAX_CELLS // max(1, n_products))

    for fold, rows in enumerate(problem.folds):
        deadline = context.fold_deadline(fold)
        state, encoded = encoding.fit(
            problem, fold, scaling=params["scaling"], stats=params["target_stats"], embed=False
        )
        state["polynomial"] = np.array([n_continuous, params["degree"]])
        state["classes"] = np.array([problem.n_classes])

        sample = slice(None, None, math.ceil(len(rows.train) / max_rows))
        x = _design_matrix(state, encoded, rows.train[sample])
        y = problem.targets(fold, rows.train[sample])
        row_weights = take(problem.train_weights(fold), sample)
        state["weights"], state["bias"] = _solve(context, fold, x, y, row_weights, deadline)

        monitor = context.monitors[fold]
        predict_train = partial(_predict, state, encoded, monitor.train_rows)
        monitor.update(1, _predict(state, encoded, rows.valid), predict_train)
        checkpoint.save_fold(context.folder, fold, state)
        context.on_stage(False)  # the pruner may not stop a linear trial


def _load(folder: Path) -> FoldModels:
    states = checkpoint.load_folds(folder)

    def predict_each(x: Array) -> list[Array]:
        rows = np.arange(len(x))
        return [_predict(state, encoding.transform(state, x), rows) for state in states]

    return FoldModels(predict_each)


def coefficients(
    state: State, offsets: Sequence[float], units: Sequence[float], scale: TargetScale
) -> dict[Term, Array]:
    """Return one fold's coefficients, by output, in the target's units. The empty term is the intercept.

    Each feature is its column's (value - offset) / unit. That and standard scaling are undone, so the coefficients
    are in the columns' own units. Robust scaling is not linear, and stays.
    """
    slopes, shifts = _column_scaling(state, offsets, units)
    terms: list[Term] = [(column,) for column in range(len(slopes))]
    terms += _products(state)

    by_term: dict[Term, Array] = defaultdict(lambda: np.zeros_like(state["bias"]))
    by_term[()] = state["bias"] * scale.spread + scale.centre
    for scaled_term, weight in zip(terms, state["weights"], strict=True):
        for term, factor in _expand(scaled_term, slopes, shifts):
            by_term[term] += weight * scale.spread * factor
    return dict(by_term)


def _column_scaling(state: State, offsets: Sequence[float], units: Sequence[float]) -> tuple[Array, Array]:
    """Return the slopes and shifts with which each dense column is `slope * value + shift`."""
    n_dense = len(encoding.sources(state))
    slopes = np.ones(n_dense)
    shifts = np.zeros(n_dense)
    is_robust = bool(state["clip"][0])
    if is_robust:
        return slopes, shifts
    features = state["numeric"]
    numeric = slice(len(features))  # their place among the dense columns
    feature_units = np.asarray(units, np.float64)[features]
    centres = state["centre"][numeric] * feature_units + np.asarray(offsets)[features]
    slopes[numeric] = state["scale"][numeric] / feature_units
    shifts[numeric] = -centres * slopes[numeric]
    return slopes, shifts


def _expand(term: Term, slopes: Array, shifts: Array) -> Iterator[tuple[Term, float]]:
    """Multiply out a product of scaled columns by the binomial theorem. Yield each resulting term and its factor."""
    columns, powers = np.unique(term, return_counts=True)
    choices = [range(power + 1) for power in powers]
    for exponents in itertools.product(*choices):
        factors = [
            math.comb(power, exponent) * slopes[column] ** exponent * shifts[column] ** (power - exponent)
            for column, power, exponent in zip(columns, powers, exponents, strict=True)
        ]
        yield tuple(np.repeat(columns, exponents).tolist()), math.prod(factors)


FAMILY = Family(
    params=PARAMS,
    space=_space,
    portfolio=_portfolio,
    cost=_cost,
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

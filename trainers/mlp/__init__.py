"""Multi-layer perceptrons in PyTorch: the parameters, the search space, the portfolio and the cost estimates.

All folds of a trial train at once, packed into one network. This module does not import PyTorch. The others do:

    train       the training loop; start here
    step        one optimizer step: dropout, the forward pass, the loss and the backward pass
    network     the packed parameters, and the arithmetic of the two passes
    optimizer   the update rules and the learning-rate schedules
    replay      the step as a CUDA graph
    model       predicting, saving and loading
"""

import math
from itertools import pairwise
from pathlib import Path

from trainers.contract import SMALL_TABLE, Family, FitContext, FoldModels, Shape, is_bulky
from trainers.encoding import MAX_ONE_HOT, count_inputs
from trainers.space import Param, Params, Range, Space

_BYTES_PER_NUMBER = 4  # float32
_FULL_DROPOUT_ROWS = 15_000  # with more rows than this, the portfolio's dropout falls in proportion

PARAMS = {
    "depth": Param(2, low=1, high=32),
    "width": Param(128, low=1, high=16_384),
    "layers": Param("", pattern=(r"[1-9]\d{0,3}(-[1-9]\d{0,3}){0,31}", 'widths such as "128-256-64"')),
    "activation": Param("relu", choices=("relu", "gelu", "silu", "tanh", "elu", "leaky_relu", "sigmoid")),
    "dropout": Param(0.0, low=0, high=0.95),
    "dropout_layers": Param(0, low=0, high=32),  # only after the first this many; 0: after all
    "weight_decay": Param(0.0),
    "l1": Param(0.0),
    "input_noise": Param(0.0),  # the standard deviation of the noise added to the dense inputs
    "optimizer": Param("adamw", choices=("sgd", "momentum", "adam", "adamw", "muon")),
    "learning_rate": Param(2e-3, exclude_low=True),
    "schedule": Param("one_cycle", choices=("constant", "cosine", "linear", "one_cycle")),
    "batch_size": Param(128, low=1),
    "epochs": Param(50, low=1),
    "patience": Param(0),  # epochs; 0 never stops early
    "scaling": Param("robust", choices=("robust", "standard")),
    "embedding": Param("none", choices=("none", "periodic")),
    "embedding_size": Param(8, low=1, high=256),
    "embedding_scale": Param(0.3, exclude_low=True),
    "category_embedding": Param(0, low=0, high=256),  # the vectors' size; 0: one-hot only
    "target_stats": Param(False),
    "averaging": Param(0.0, low=0, high=1),  # the share of the steps that the weights are averaged over
    "precision": Param("auto", choices=("auto", "fp32", "bf16")),
}


def hidden_widths(params: Params) -> tuple[int, ...]:
    """Return the width of each hidden layer: from `layers` if that is set, and otherwise from `depth` and `width`."""
    if params["layers"]:
        return tuple(int(width) for width in params["layers"].split("-"))
    return (int(params["width"]),) * int(params["depth"])


def _batch_size(shape: Shape) -> int:
    """Return the power of two nearest to twice the square root of the number of rows, from 32 to 512."""
    exponent = round(math.log2(shape.n_rows) / 2 + 1)
    return int(min(512, max(32, 2**exponent)))


def _space(shape: Shape) -> Space:
    batch_size = _batch_size(shape)
    small = shape.n_rows < SMALL_TABLE
    has_large_category = any(feature.n_levels > MAX_ONE_HOT for feature in shape.features)
    return {
        "depth": Range(1, 4),
        "width": (64, 128, 256) if small else (96, 128, 256, 384),
        "activation": ("relu", "silu"),
        "dropout": Range(0.0, 0.5 if small else 0.35),
        "weight_decay": Range(2e-3, 1.0 if small else 0.3, log=True),
        "l1": (0.0, 1e-4, 3e-4, 1e-3, 3e-3) if small else (0.0, 1e-5),
        "optimizer": ("adamw", "muon"),
        "learning_rate": Range(1e-3, 2.5e-2, log=True),
        "batch_size": (batch_size // 2, batch_size, batch_size * 2),
        "epochs": Range(1 if shape.n_rows > 100_000 else 4, 100 if small else 300, log=True),
        "embedding": ("none", "periodic"),
        "embedding_size": (4, 8, 16),
        "embedding_scale": Range(0.02, 6.0, log=True),
        "category_embedding": (0, 8) if has_large_category else 0,
        "target_stats": (False, True) if shape.has_codes else False,
        "averaging": (0.0, 0.1),
    }


def _portfolio(shape: Shape) -> list[Params]:
    is_small = shape.n_rows < SMALL_TABLE
    configurations = _small_table_portfolio(shape) if is_small else _large_table_portfolio(shape)
    dropout_factor = min(1, _FULL_DROPOUT_ROWS / shape.n_rows)
    return [params | {"dropout": params["dropout"] * dropout_factor, "averaging": 0.1} for params in configurations]


def _small_table_portfolio(shape: Shape) -> list[Params]:
    plain: Params = {
        "optimizer": "adamw",
        "learning_rate": 4e-3,
        "depth": 2,
        "width": 128,
        "activation": "relu",
        "dropout": 0.1,
        "weight_decay": 0.02,
        "l1": 1e-3,
        "embedding": "none",
        "embedding_size": 4,
        "embedding_scale": 0.1,
        "target_stats": False,
        "batch_size": _batch_size(shape),
        "epochs": 30,
    }
    periodic = plain | {
        "activation": "silu",
        "embedding": "periodic",
        "embedding_scale": 0.2,
        "target_stats": True,
        "epochs": 40,
    }
    muon = plain | {
        "optimizer": "muon",
        "depth": 3,
        "dropout": 0.2,
        "weight_decay": 0.1,
        "l1": 1e-4,
        "embedding": "periodic",
        "embedding_scale": 0.05,
    }
    if shape.n_classes > 2:  # so much L1 underfits many classes, and the study would then get no more time
        plain |= {"learning_rate": 1.5e-2, "depth": 3, "activation": "silu", "weight_decay": 0.08, "l1": 1e-4}
    return [plain, periodic, muon]


def _large_table_portfolio(shape: Shape) -> list[Params]:
    batch_size = _batch_size(shape)
    epochs = min(40, round(4400 / shape.n_rows**0.5))
    smooth: Params = {
        "optimizer": "adamw",
        "learning_rate": 1.5e-2,
        "depth": 3,
        "width": 128,
        "activation": "silu",
        "dropout": 0.1,
        "weight_decay": 0.08,
        "l1": 0.0,
        "embedding": "none",
        "embedding_size": 4,
        "embedding_scale": 0.05,
        "target_stats": True,
        "batch_size": batch_size,
        "epochs": epochs,
    }
    smooth_wide = smooth | {"width": 256, "embedding": "periodic", "embedding_scale": 0.04}
    smooth_deep = smooth | {
        "learning_rate": 1.2e-2,
        "depth": 4,
        "width": 256,
        "dropout": 0.15,
        "target_stats": False,
        "epochs": epochs * 3,
    }
    # A sharp network has periodic embeddings of high frequency.
    sharp: Params = {
        "optimizer": "muon",
        "learning_rate": 8e-3,
        "depth": 3,
        "width": 96,
        "activation": "relu",
        "dropout": 0.03,
        "weight_decay": 0.02,
        "l1": 0.0,
        "embedding": "periodic",
        "embedding_size": 8,
        "embedding_scale": 1.0,
        "target_stats": False,
        "batch_size": batch_size * 2,
        "epochs": epochs,
    }
    sharper = sharp | {
        "width": 128,
        "activation": "silu",
        "dropout": 0.15,
        "embedding_size": 16,
        "embedding_scale": 3.0,
        "target_stats": True,
        "epochs": epochs * 2,
    }
    # Smooth networks do best on classes, and sharp ones on numbers.
    if shape.n_classes:
        return [smooth, smooth_wide, sharp, smooth_deep, sharper]
    return [sharp, sharper, smooth_wide, smooth_deep]


def _count_periodic_inputs(params: Params, shape: Shape) -> int:
    if params["embedding"] == "none":
        return 0
    n_continuous = sum(feature.continuous for feature in shape.features)
    return int(params["embedding_size"]) * n_continuous


def _layer_widths(params: Params, shape: Shape) -> tuple[int, ...]:
    """Return roughly the widths of the input, of each hidden layer and of the output."""
    d_in = count_inputs(shape.features) + _count_periodic_inputs(params, shape)
    return (d_in, *hidden_widths(params), shape.n_outputs)


def _count_weights(widths: tuple[int, ...]) -> int:
    return sum(d_in * d_out for d_in, d_out in pairwise(widths))


def _memory(params: Params, shape: Shape) -> float:
    """Return roughly how many bytes a trial holds beyond the table itself."""
    widths = _layer_widths(params, shape)
    # Each weight also has a gradient, two moments, an average, a best value and copies in a lower precision.
    n_for_weights = 7 * _count_weights(widths)
    n_for_activations = 5 * sum(widths) * min(params["batch_size"], shape.n_rows)
    n_for_inputs = shape.n_rows * count_inputs(shape.features)
    n_packed_folds = 1 if is_bulky(shape.n_rows, len(shape.features), shape.n_folds) else shape.n_folds
    return float(_BYTES_PER_NUMBER * n_packed_folds * (n_for_weights + n_for_activations + n_for_inputs))


def _cost(params: Params, shape: Shape) -> float:
    """Return rough seconds on one core: the passes cost time for each row, and the update for each step."""
    widths = _layer_widths(params, shape)
    n_weights = _count_weights(widths)
    n_units = sum(widths[1:])
    seconds_per_row = n_weights * 0.016e-9 + n_units * 1.2e-9 + _count_periodic_inputs(params, shape) * 5e-9
    seconds_per_step = shape.n_folds * n_weights * 0.8e-9 + len(widths) * 8e-5
    if params["optimizer"] == "muon":  # it orthogonalises the matrices between hidden layers
        n_products = sum(d_in * d_out * min(d_in, d_out) for d_in, d_out in pairwise(hidden_widths(params)))
        seconds_per_step += shape.n_folds * n_products * 0.1e-9 + 3e-4
    n_rows_seen = params["epochs"] * shape.n_rows
    return float(n_rows_seen * (shape.n_folds * seconds_per_row + seconds_per_step / params["batch_size"]))


def _fit(context: FitContext) -> None:
    from trainers.mlp.train import fit

    fit(context)


def _load(folder: Path) -> FoldModels:
    from trainers.mlp.model import load

    return load(folder)


FAMILY = Family(
    params=PARAMS,
    space=_space,
    portfolio=_portfolio,
    cost=_cost,
    cost_parameter=("epochs", 0.8),
    fit=_fit,
    load=_load,
    modules=("trainers.mlp.train",),
    loads=("trainers.mlp.model",),
    packs_folds=True,
    memory=_memory,
    gains_from_gpu=lambda shape: True,
    replaces={"layers": ("depth", "width")},
)

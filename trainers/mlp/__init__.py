"""Multi-layer perceptrons in PyTorch: the parameters, the space and the first configurations."""

import math
from itertools import pairwise
from pathlib import Path

from trainers.contract import SMALL_TABLE, Family, FitContext, FoldModels, Shape, is_bulky
from trainers.encoding import MAX_ONE_HOT, count_inputs
from trainers.space import Param, Params, Range, Space

PARAMS = {
    "depth": Param(2, 1, 32),
    "width": Param(128, 1, 16_384),
    "layers": Param("", pattern=(r"[1-9]\d{0,3}(-[1-9]\d{0,3}){0,31}", 'widths such as "128-256-64"')),
    "activation": Param("relu", choices=("relu", "gelu", "silu", "tanh", "elu", "leaky_relu", "sigmoid")),
    "dropout": Param(0.0, 0, 0.95),
    "dropout_layers": Param(0, 0, 32),  # only after the first this many; 0: after all
    "weight_decay": Param(0.0),
    "l1": Param(0.0),
    "input_noise": Param(0.0),
    "optimizer": Param("adamw", choices=("sgd", "momentum", "adam", "adamw", "muon")),
    "learning_rate": Param(2e-3, exclude_low=True),
    "schedule": Param("one_cycle", choices=("constant", "cosine", "linear", "one_cycle")),
    "batch_size": Param(128, 1),
    "epochs": Param(50, 1),
    "patience": Param(0),  # epochs; 0 never stops early
    "scaling": Param("robust", choices=("robust", "standard")),
    "embedding": Param("none", choices=("none", "periodic")),
    "embedding_size": Param(8, 1, 256),
    "embedding_scale": Param(0.3, exclude_low=True),
    "category_embedding": Param(0, 0, 256),
    "target_stats": Param(False),
    "averaging": Param(0.0, 0, 1),
    "precision": Param("auto", choices=("auto", "fp32", "bf16")),
}


def hidden_widths(params: Params) -> tuple[int, ...]:
    if params["layers"]:
        return tuple(int(width) for width in params["layers"].split("-"))
    return (int(params["width"]),) * int(params["depth"])


def _batch_size(shape: Shape) -> int:
    return int(2 ** min(9, max(5, round(math.log2(shape.n_rows) / 2 + 1))))


def _space(shape: Shape) -> Space:
    batch, small = _batch_size(shape), shape.n_rows < SMALL_TABLE
    return {
        "depth": Range(1, 4),
        "width": (64, 128, 256) if small else (96, 128, 256, 384),
        "activation": ("relu", "silu"),
        "dropout": Range(0.0, 0.5 if small else 0.35),
        "weight_decay": Range(2e-3, 1.0 if small else 0.3, log=True),
        "l1": (0.0, 1e-4, 3e-4, 1e-3, 3e-3) if small else (0.0, 1e-5),
        "optimizer": ("adamw", "muon"),
        "learning_rate": Range(1e-3, 2.5e-2, log=True),
        "batch_size": (batch // 2, batch, batch * 2),
        "epochs": Range(1 if shape.n_rows > 100_000 else 4, 100 if small else 300, log=True),
        "embedding": ("none", "periodic"),
        "embedding_size": (4, 8, 16),
        "embedding_scale": Range(0.02, 6.0, log=True),
        "category_embedding": (0, 8) if any(f.n_levels > MAX_ONE_HOT for f in shape.features) else 0,
        "target_stats": (False, True) if shape.has_codes else False,
        "averaging": (0.0, 0.1),
    }


def _portfolio(shape: Shape) -> list[Params]:
    batch, epochs = _batch_size(shape), min(40, round(4400 / shape.n_rows**0.5))
    names = ("optimizer", "learning_rate", "depth", "width", "activation", "dropout", "weight_decay", "l1",
             "embedding", "embedding_size", "embedding_scale", "target_stats", "batch_size", "epochs")  # fmt: skip
    if shape.n_rows < SMALL_TABLE:
        rows = [
            ("adamw", 4e-3, 2, 128, "relu", 0.1, 0.02, 1e-3, "none", 4, 0.1, False, batch, 30),
            ("adamw", 4e-3, 2, 128, "silu", 0.1, 0.02, 1e-3, "periodic", 4, 0.2, True, batch, 40),
            ("muon", 4e-3, 3, 128, "relu", 0.2, 0.1, 1e-4, "periodic", 4, 0.05, False, batch, 30),
        ]
        if shape.n_classes > 2:  # so much L1 underfits many classes, and the study would then get no more time
            rows[0] = ("adamw", 1.5e-2, 3, 128, "silu", 0.1, 0.08, 1e-4, "none", 4, 0.1, False, batch, 30)
    else:
        rows = [
            ("muon", 8e-3, 3, 96, "relu", 0.03, 0.02, 0.0, "periodic", 8, 1.0, False, batch * 2, epochs),
            ("adamw", 1.5e-2, 3, 128, "silu", 0.1, 0.08, 0.0, "none", 4, 0.05, True, batch, epochs),
            ("adamw", 1.5e-2, 3, 256, "silu", 0.1, 0.08, 0.0, "periodic", 4, 0.04, True, batch, epochs),
            ("muon", 8e-3, 3, 128, "silu", 0.15, 0.02, 0.0, "periodic", 16, 3.0, True, batch * 2, epochs * 2),
            ("adamw", 1.2e-2, 4, 256, "silu", 0.15, 0.08, 0.0, "none", 4, 0.05, False, batch, epochs * 3),
        ]
        # Smooth networks do best on classes, and sharp ones on numbers.
        rows = [rows[i] for i in ((1, 2, 0, 4, 3) if shape.n_classes else (0, 3, 2, 4))]
    portfolio: list[Params] = [dict(zip(names, row, strict=True), averaging=0.1) for row in rows]
    return [start | {"dropout": start["dropout"] * min(1, 15_000 / shape.n_rows)} for start in portfolio]


def _sizes(params: Params, shape: Shape) -> tuple[tuple[int, ...], int, int]:
    """One fold's layer widths, its number of weights, and its number of periodic inputs."""
    n_embedded = (params["embedding"] != "none") * params["embedding_size"]
    n_embedded *= sum(feature.continuous for feature in shape.features)
    widths = (count_inputs(shape.features) + n_embedded, *hidden_widths(params), shape.n_outputs)
    return widths, sum(a * b for a, b in pairwise(widths)), n_embedded


def _memory(params: Params, shape: Shape) -> float:
    widths, n_weights, _ = _sizes(params, shape)
    activations = 5 * sum(widths) * min(params["batch_size"], shape.n_rows)
    n_folds = 1 if is_bulky(shape.n_rows, len(shape.features), shape.n_folds) else shape.n_folds
    return float(4 * n_folds * (7 * n_weights + activations + shape.n_rows * count_inputs(shape.features)))


def _cost(params: Params, shape: Shape) -> float:
    widths, n_weights, n_embedded = _sizes(params, shape)
    per_row = n_weights * 0.016e-9 + sum(widths[1:]) * 1.2e-9 + n_embedded * 5e-9
    per_step = shape.n_folds * n_weights * 0.8e-9 + len(widths) * 8e-5
    if params["optimizer"] == "muon":
        per_step += shape.n_folds * sum(a * b * min(a, b) for a, b in pairwise(widths[1:-1])) * 0.1e-9 + 3e-4
    return float(params["epochs"] * shape.n_rows * (shape.n_folds * per_row + per_step / params["batch_size"]))


def _fit(training: FitContext) -> None:
    from trainers.mlp.train import fit

    fit(training)


def _load(folder: Path) -> FoldModels:
    from trainers.mlp.model import load

    return load(folder)


FAMILY = Family(
    PARAMS,
    _space,
    _portfolio,
    _cost,
    cost_parameter=("epochs", 0.8),
    fit=_fit,
    load=_load,
    modules=("trainers.mlp.train",),
    packs_folds=True,
    memory=_memory,
    loads=("trainers.mlp.model",),
    gains_from_gpu=lambda shape: True,
    replaces={"layers": ("depth", "width")},
)

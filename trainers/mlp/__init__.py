"""Multi-layer perceptrons in PyTorch: the parameters, the space and the first configurations."""

import math
from itertools import pairwise
from pathlib import Path

from trainers.contract import Family, Predict, Shape, Training
from trainers.encoding import count_inputs
from trainers.space import Param, Params, Range, Space

PARAMS = {
    "depth": Param(2, 1, 32),
    "width": Param(128, 1, 16_384),
    "layers": Param("", pattern=(r"[1-9]\d{0,3}(-[1-9]\d{0,3}){0,31}", 'widths such as "128-256-64"')),
    "activation": Param("relu", choices=("relu", "gelu", "silu", "tanh", "elu", "leaky_relu", "sigmoid")),
    "dropout": Param(0.0, 0, 0.95),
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
    return (params["width"],) * params["depth"]


def _batch_size(shape: Shape) -> int:
    return int(2 ** min(9, max(5, round(math.log2(shape.n_rows) / 2 + 1))))


def _space(shape: Shape) -> Space:
    batch = _batch_size(shape)
    return {
        "depth": Range(1, 4),
        "width": (64, 128, 256, 384),
        "activation": ("relu", "silu"),
        "dropout": Range(0.0, 0.5),
        "weight_decay": Range(1e-4, 1.0, log=True),
        "optimizer": ("adamw", "muon"),
        "learning_rate": Range(5e-4, 3e-2, log=True),
        "batch_size": (batch // 2, batch, batch * 2, batch * 4),
        "epochs": Range(2 if shape.n_rows > 50_000 else 5, 200, log=True),
        "embedding": ("none", "periodic"),
        "embedding_scale": Range(0.03, 5.0, log=True),
        "category_embedding": (0, 8) if any(f.n_levels > 32 for f in shape.features) else 0,
        "target_stats": (False, True) if shape.has_codes else False,
        "averaging": (0.0, 0.1),
    }


def _starts(shape: Shape) -> list[Params]:
    return [{"depth": 2, "width": 128, "batch_size": _batch_size(shape)}]


def _sizes(params: Params, shape: Shape) -> tuple[tuple[int, ...], int, int]:
    """One fold's layer widths, its number of weights, and its number of periodic inputs."""
    n_embedded = (params["embedding"] != "none") * params["embedding_size"]
    n_embedded *= sum(not feature.n_levels and not feature.binary for feature in shape.features)
    widths = (count_inputs(shape.features) + n_embedded, *hidden_widths(params), shape.n_outputs)
    return widths, sum(a * b for a, b in pairwise(widths)), n_embedded


def _memory(params: Params, shape: Shape) -> float:
    widths, n_weights, _ = _sizes(params, shape)
    activations = 5 * sum(widths) * min(params["batch_size"], shape.n_rows)
    return float(4 * shape.n_folds * (7 * n_weights + activations + shape.n_rows * count_inputs(shape.features)))


def _cost(params: Params, shape: Shape) -> float:
    widths, n_weights, n_embedded = _sizes(params, shape)
    per_row = n_weights * 0.016e-9 + sum(widths[1:]) * 1.2e-9 + n_embedded * 5e-9
    per_step = shape.n_folds * n_weights * 0.8e-9 + len(widths) * 8e-5
    if params["optimizer"] == "muon":
        per_step += shape.n_folds * sum(a * b * min(a, b) for a, b in pairwise(widths[1:-1])) * 0.06e-9
    return float(params["epochs"] * shape.n_rows * (shape.n_folds * per_row + per_step / params["batch_size"]))


def _fit(training: Training) -> None:
    from trainers.mlp.train import fit

    fit(training)


def _load(folder: Path) -> Predict:
    from trainers.mlp.model import load

    return load(folder)


FAMILY = Family(
    PARAMS,
    _space,
    _starts,
    _cost,
    thrift=("epochs", 0.8),
    fit=_fit,
    load=_load,
    modules=("trainers.mlp.train",),
    memory=_memory,
    uses_gpu=True,
    replaces={"layers": ("depth", "width")},
)

"""scikit-learn's trees as plain arrays, which load without pickle and predict without scikit-learn."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainers import checkpoint, encoding
from trainers.contract import FoldModels, to_probabilities
from trainers.monitor import Array
from trainers.target_stats import State

_PATHS = 100_000  # rows times trees followed at once, so that they stay in cache


def flatten(trees: Sequence[Any], columns: Sequence[Any], scale: float, bias: Array, *, logits: bool = False) -> State:
    """The model is `bias` plus `scale` times the trees' sum, each tree adding to its `columns` of the output.

    A node is its position among all the splits, and a leaf is ~position among all the leaves.
    """
    parts: dict[str, list[Array]] = {name: [] for name in ("roots", "feature", "threshold", "children", "values")}
    n_splits = n_leaves = 0
    for tree, where in zip(trees, columns, strict=True):
        split = tree.children_left >= 0
        place = np.where(split, n_splits + split.cumsum() - 1, ~(n_leaves + (~split).cumsum() - 1)).astype(np.int32)
        values = np.zeros((tree.n_leaves, len(bias)), np.float32 if len(bias) > 1 else np.float64)
        values[:, where] = tree.value[~split, 0] * scale
        children = place[np.column_stack([tree.children_left[split], tree.children_right[split]]).ravel()]
        found = (place[:1], tree.feature[split].astype(np.int32), tree.threshold[split], children, values)
        for part, array in zip(parts.values(), found, strict=True):
            part.append(array)
        n_splits, n_leaves = n_splits + split.sum(), n_leaves + tree.n_leaves
    return {name: np.concatenate(part) for name, part in parts.items()} | {"bias": bias, "logits": np.array([logits])}


def predict(state: State, x: Array) -> Array:
    """`x` is the dense encoding."""
    roots, totals = state["roots"], []
    for batch in np.array_split(x, min(len(x), -(-len(x) * len(roots) // _PATHS))):
        cells, starts = batch.ravel(), np.tile(np.arange(len(batch)) * batch.shape[1], len(roots))
        nodes = np.repeat(roots, len(batch))
        active = np.flatnonzero(nodes >= 0)
        while len(active):
            at = nodes[active]
            right = cells.take(starts[active] + state["feature"].take(at)) > state["threshold"].take(at)
            nodes[active] = at = state["children"].take(2 * at + right)
            active = active[at >= 0]
        totals.append(state["values"][~nodes].reshape(len(roots), len(batch), -1).sum(0, np.float64))
    return decode(np.concatenate(totals) + state["bias"], logits=state["logits"][0])


def decode(raw: Array, *, logits: bool) -> Array:
    return to_probabilities(raw) if logits else raw[:, 0].copy() if raw.shape[1] == 1 else raw


def load(folder: Path) -> FoldModels:
    states = checkpoint.load_folds(folder)
    return FoldModels(lambda x: [predict(state, encoding.transform(state, x).dense()) for state in states])

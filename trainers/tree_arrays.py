"""Store scikit-learn's trees as plain arrays, which load without pickle and predict without scikit-learn.

The splits of all trees are numbered from 0, and so are the leaves. A node is written as its number if it is a split,
and as ~number, which is negative, if it is a leaf. Checkpoints store these keys:

    roots                (trees,) nodes
    feature, threshold   (splits,): a row goes right if its dense column `feature` is above `threshold`
    children             (2 * splits,) nodes: the left child of each split, then the right one
    values               (leaves, outputs): what a leaf adds to the output
    bias                 (outputs,): what the output starts from
    logits               whether the output is logits, rather than probabilities or a number
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trainers import checkpoint, encoding
from trainers.contract import FoldModels, to_probabilities
from trainers.monitor import Array
from trainers.target_stats import State

_MAX_PATHS = 100_000  # rows times trees followed at once, so that they stay in cache


def flatten(trees: Sequence[Any], columns: Sequence[Any], scale: float, bias: Array, *, logits: bool = False) -> State:
    """Return the arrays of a model that is `bias` plus `scale` times the sum of the trees.

    `trees` are the `tree_` attributes of fitted estimators. Each adds to its own `columns` of the output.
    """
    n_outputs = len(bias)
    dtype = np.float32 if n_outputs > 1 else np.float64
    pieces: dict[str, list[Array]] = {name: [] for name in ("roots", "feature", "threshold", "children", "values")}
    n_splits = 0
    n_leaves = 0
    for tree, own_columns in zip(trees, columns, strict=True):
        is_split = tree.children_left >= 0
        is_leaf = ~is_split
        split_numbers = n_splits + is_split.cumsum() - 1
        leaf_numbers = n_leaves + is_leaf.cumsum() - 1
        nodes = np.where(is_split, split_numbers, ~leaf_numbers).astype(np.int32)  # by scikit-learn's node id
        child_ids = np.column_stack([tree.children_left[is_split], tree.children_right[is_split]])
        values = np.zeros((tree.n_leaves, n_outputs), dtype)
        values[:, own_columns] = tree.value[is_leaf, 0] * scale

        pieces["roots"].append(nodes[:1])
        pieces["feature"].append(tree.feature[is_split].astype(np.int32))
        pieces["threshold"].append(tree.threshold[is_split])
        pieces["children"].append(nodes[child_ids.ravel()])
        pieces["values"].append(values)
        n_splits += is_split.sum()
        n_leaves += tree.n_leaves
    state = {name: np.concatenate(arrays) for name, arrays in pieces.items()}
    return state | {"bias": bias, "logits": np.array([logits])}


def predict(state: State, x: Array) -> Array:
    """Return the model's predictions for rows of the dense encoding."""
    n_paths = len(x) * len(state["roots"])
    n_batches = min(len(x), math.ceil(n_paths / _MAX_PATHS))
    totals = [_sum_of_trees(state, batch) for batch in np.array_split(x, n_batches)]
    return decode(np.concatenate(totals) + state["bias"], logits=state["logits"][0])


def _sum_of_trees(state: State, x: Array) -> Array:
    """Follow every row down every tree, one level at a time. Return the (rows, outputs) sums of the leaves."""
    n_rows, n_columns = x.shape
    n_trees = len(state["roots"])
    cells = x.ravel()
    # These two have an entry for each path: every row in the first tree, then every row in the next.
    row_starts = np.tile(np.arange(n_rows) * n_columns, n_trees)
    nodes = np.repeat(state["roots"], n_rows)
    active = np.flatnonzero(nodes >= 0)  # the paths that have not reached a leaf
    while len(active):
        splits = nodes[active]
        values = cells.take(row_starts[active] + state["feature"].take(splits))
        goes_right = values > state["threshold"].take(splits)
        children = state["children"].take(2 * splits + goes_right)
        nodes[active] = children
        active = active[children >= 0]
    leaves = state["values"][~nodes].reshape(n_trees, n_rows, -1)
    return np.asarray(leaves.sum(axis=0, dtype=np.float64))


def decode(raw: Array, *, logits: bool) -> Array:
    """Return a model's (rows, outputs) sums as (rows,) numbers or (rows, classes) probabilities."""
    if logits:
        return to_probabilities(raw)
    if raw.shape[1] == 1:
        return raw[:, 0].copy()
    return raw


def load(folder: Path) -> FoldModels:
    """Return the fold models of a checkpoint of trees."""
    states = checkpoint.load_folds(folder)

    def predict_each(x: Array) -> list[Array]:
        return [predict(state, encoding.transform(state, x).dense()) for state in states]

    return FoldModels(predict_each)

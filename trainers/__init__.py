"""Model families: arrays in, curves and a checkpoint out.

Importing this package loads NumPy only. Each family imports its library when it first trains or loads.
Start with `contract`, which says what a family is, and `pipeline`, which is how a trial calls one.
"""

from trainers import custom, lightgbm, linear, mlp, trees, xgboost
from trainers.contract import Family

FAMILIES: dict[str, Family] = {
    "lightgbm": lightgbm.FAMILY,
    "mlp": mlp.FAMILY,
    "xgboost": xgboost.FAMILY,
    "linear": linear.FAMILY,
    "tree": trees.TREE,
    "forest": trees.FOREST,
    "gbdt": trees.GBDT,
}
DEFAULT_MODELS = ("lightgbm", "mlp", "xgboost")


def find_family(key: str) -> Family:
    """Return the family that `key` names: a built-in name, `estimator:PATH` or `trainer:PATH`.

    A user's code is not imported until it is used.
    """
    kind, _, path = key.partition(":")
    if path:
        return custom.KINDS[kind](path)
    return FAMILIES[key]

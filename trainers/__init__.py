"""Model families: arrays in, curves and a checkpoint out.

Importing this package loads NumPy only. Each family imports its library when it first trains or loads.
"""

from trainers import lightgbm, linear, mlp, xgboost
from trainers.contract import Family

FAMILIES: dict[str, Family] = {
    "lightgbm": lightgbm.FAMILY,
    "mlp": mlp.FAMILY,
    "xgboost": xgboost.FAMILY,
    "linear": linear.FAMILY,
}

"""The figures in docs/examples: python benchmarks/examples.py DATA [house] [cars] [dependent]"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import hpo

SWEEPS, DATA = Path(__file__).parent.parent / "sweeps", Path(sys.argv[1])


def house(home):
    """Mean squared error on each seed's 30%, divided by the variance of the price in its other 70%."""
    table, rows = DATA / "ames_kaggle/train.csv", []
    for seed in range(5):
        options = {"data": table, "seed": seed, "home": home, "verbose": False}
        recipe = hpo.run(SWEEPS / "house-recipe.yaml", name=f"recipe-{seed}", **options)
        sweep = hpo.run(SWEEPS / "house-holdout.yaml", name=f"sweep-{seed}", **options)
        recipe.report(Path(home, "report.html"), predictions=(validated := Path(home, "validated.csv")))
        variance = pd.read_csv(table, index_col="Id").SalePrice.drop(pd.read_csv(validated).Id).var()
        rows.append([recipe.best["score"] / variance, sweep.summary["test"]["score"] / variance])
        print(
            f"seed {seed}: recipe {rows[-1][0]:.3f} in {recipe.best['seconds']:.0f} s, sweep {rows[-1][1]:.3f}",
            flush=True,
        )
    recipe, sweep = np.mean(rows, 0)
    print(f"mean: recipe {recipe:.3f}, sweep {sweep:.3f}, {1 - sweep / recipe:.0%} lower")


def cars(home):
    result = hpo.run(SWEEPS / "used-cars.yaml", data=DATA / "used_car/train_1500.csv", home=home, verbose=False)
    board = result.leaderboard.query("state == 'complete'")
    board = board.assign(log=[params["log_target"] for params in board.params]).drop(columns=["params", "run_id"])
    shown = pd.concat([board.query("model == 'lightgbm' and number == 0"), board.groupby("model").head(1)])
    print(shown.to_string(), result, sep="\n")


def dependent(home):
    """What random folds promise, and what folds by group or in time do."""
    bikes = {"target": "cnt", "drop": ["casual", "registered"]}
    voices = {"target": "total_UPDRS", "drop": ["motor_UPDRS"]}
    for path, options, method, by in (
        ("parkinsons_telemonitoring/parkinsons_updrs.data", voices, "group", "subject#"),
        ("bike_sharing/hour.csv.gz", bikes, "time", "dteday"),
    ):
        for name, how in ((f"{method}-kfold", {}), (method, {"validation": method, "by": by, "holdout": 0.2})):
            result = hpo.run(DATA / path, name=name, time="20s", home=home, verbose=False, **options, **how)
            print(result, "A constant:", result.summary["baseline"], flush=True)


for example in (house, cars, dependent):
    if example.__name__ in sys.argv[2:] or len(sys.argv) == 2:
        with tempfile.TemporaryDirectory() as folder:
            example(folder)

"""What each training technique adds: python benchmarks/techniques.py DATA

One fold of each table, a first configuration as the base, one thing changed at a time, the mean of 3 seeds.
A cell is the change in cross-fitted validation loss, so above zero the base is better.
"""

import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from tables import prepare as split

from hpo.tabular.data.prepare import prepare
from hpo.tabular.metrics import Scorer
from hpo.tabular.spec.load import load_spec
from trainers import FAMILIES
from trainers.contract import FitContext

SEEDS = (0, 1, 2)
TABLES = ("california", "adult", "diamonds", "letter", "amazon")
BASE = {"precision": "fp32", "dropout": 0.1}
CHANGES = {
    "bf16, not fp32": {"precision": "bf16"},
    "fresh dropout masks, not the pool": {"fresh": True},
    "the other optimizer (Muon or AdamW)": {"optimizer": {"muon": "adamw", "adamw": "muon"}},
    "the other embedding (periodic or none)": {"embedding": {"periodic": "none", "none": "periodic"}},
    "standard scaling, not robust": {"scaling": "standard"},
    "a constant rate, not one cycle": {"schedule": "constant"},
    "no weight averaging": {"averaging": 0.0},
    "no target statistics": {"target_stats": False},
    "category embeddings in their place": {"target_stats": False, "category_embedding": 8},
}


@cache
def load(table):
    folder = split(table, Path(sys.argv[1]), Path(tempfile.gettempdir(), "hpo-race"))
    flags = {"data.target": "target", "task": (folder / "task").read_text()}
    if table == "amazon":  # its numbers are all codes
        flags["data.categorical"] = list(pd.read_csv(folder / "test.csv", nrows=0))
    found = prepare(load_spec(folder / "train.csv", flags))
    problem = found.table.problem(found.shape, Scorer(found.spec.metric))
    problem.folds = problem.folds[:1]
    return problem, found.shape


def loss(table, change, seed):
    import torch

    from trainers.mlp import step

    (problem, shape), family = load(table), FAMILIES["mlp"]
    params = {name: param.default for name, param in family.params.items()} | family.portfolio(shape)[0] | BASE
    params["epochs"] = min(params["epochs"], 15)
    params |= {name: value[params[name]] if isinstance(value, dict) else value for name, value in change.items()}
    pooled = step.Pool.draw
    if change.get("fresh"):
        torch.manual_seed(seed)
        step.Pool.draw = lambda pool: torch.nn.functional.dropout(torch.ones_like(pooled(pool)), params["dropout"])
    with tempfile.TemporaryDirectory() as folder:
        family.fit(training := FitContext(problem, params, Path(folder), seed))
    step.Pool.draw = pooled
    return problem.loss(problem.y[problem.folds[0].valid], training.monitors[0].crossfit, None)


if __name__ == "__main__":
    with ProcessPoolExecutor() as pool:

        def losses(change):
            jobs = [[pool.submit(loss, table, change, seed) for seed in SEEDS] for table in TABLES]
            return np.array([[job.result() for job in row] for row in jobs])

        base = losses({})
        print(f"| MLP | {' | '.join(TABLES)} | geometric mean |\n{'|---' * (len(TABLES) + 2)}|")
        cells = " | ".join(f"{row.mean():.4f} ± {row.std(ddof=1) / row.mean():.1%}" for row in base)
        print(f"| base loss ± seeds' deviation | {cells} | |")
        for name, change in CHANGES.items():
            ratios = losses(change).mean(1) / base.mean(1)
            cells = " | ".join(f"{ratio - 1:+.1%}" for ratio in (*ratios, statistics.geometric_mean(ratios)))
            print(f"| {name} | {cells} |", flush=True)

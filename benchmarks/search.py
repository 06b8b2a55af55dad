"""What each technique of the search adds: python benchmarks/search.py DATA

Whole `hpo run` commands with one thing changed, each scored on its table's test rows.
A cell is the change in test loss, so above zero the default is better.
"""

import argparse
import itertools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from race import HERE, loss_on_test_rows, output
from race_report import markdown
from tables import prepare

SEEDS = (0, 1)
# A change is settings for the sweep file, or a function in altered.py.
CHANGES = {
    "default": {},
    "no first configurations": "no_first_configurations",
    "no pruning": {"search": {"pruning": "none"}},
    "equal time for each study": "equal_time",
    "trials not sized for the budget": "no_sizing",
    "random draws, not TPE": {"search": {"method": "random"}},
    "`linear` and `forest` too": {"models": ["lightgbm", "mlp", "xgboost", "linear", "forest"]},
}
# Tables, training rows, seconds, changes and settings. Few rows let a short sweep get well past its first
# configurations.
PARTS = {
    "cut": (("california", "adult", "diamonds", "letter", "amazon"), 2500, 20, list(CHANGES), {}),
    "whole": (("diamonds", "letter"), None, 30, ["default", "equal time for each study"], {}),
}
RESULTS = HERE / "results" / "search.jsonl"


def sweep(folder, part, change, seed):
    _, n_rows, seconds, _, shared = PARTS[part]
    function, settings = (how, {}) if isinstance(how := CHANGES[change], str) else ("none", how)
    with tempfile.TemporaryDirectory() as home:
        train = pd.read_csv(folder / "train.csv")
        train.sample(n_rows or len(train), random_state=seed).to_csv(f"{home}/train.csv", index=False)
        given = {"data": {"path": "train.csv", "target": "target"}, "task": (folder / "task").read_text()}
        Path(home, "race.yaml").write_text(json.dumps(given | shared | settings))
        printed = output(sys.executable, HERE / "altered.py", function, "run", f"{home}/race.yaml", "--seed", seed,
                         "--time", seconds, "--json", "--home", home)  # fmt: skip
        return {
            "loss": loss_on_test_rows(folder, home, "ensemble"),
            "trials": sum(json.loads(printed)["trials"].values()),
        }


def measure(data, part, only):
    tables, _, _, changes, _ = PARTS[part]
    # The changes take turns, so that a slow spell of the machine falls on all of them.
    for table, seed, change in itertools.product([t for t in tables if t in (only or tables)], SEEDS, changes):
        folder = prepare(table, data, Path(tempfile.gettempdir(), "hpo-race"))
        line = {"part": part, "data": table, "seed": seed, "change": change} | sweep(folder, part, change, seed)
        with RESULTS.open("a") as file:
            print(json.dumps(line), file=file)


def report(part):
    """From the latest result of each run."""
    tables, _, seconds, changes, _ = PARTS[part]
    runs = pd.read_json(RESULTS, lines=True).query("part == @part").groupby(["change", "data", "seed"]).last()
    base, rows = runs.loss["default"], []
    for change in changes:
        shifts = np.log(runs.loss[change] / base)
        cells = [f"{np.expm1(shifts[table].mean()):+.1%}" for table in tables]
        cells.append(f"{np.expm1(shifts.mean()):+.1%} ± {shifts.sem():.1%}")
        if change == "default":
            cells = [*(f"{base[table].mean():#.4g}" for table in tables), ""]
        rows.append([change, *cells, f"{runs.trials[change].mean():.0f}"])
    markdown([f"{seconds} s", *tables, "geometric mean ± standard error", "trials"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?", help="the folder of real tables; without it, only report")
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=list(PARTS))
    parser.add_argument("--tables", nargs="+")
    args = parser.parse_args()
    for part in args.parts:
        if args.data:
            measure(args.data, part, args.tables)
        report(part)

"""What each technique of the search adds: python benchmarks/search.py DATA [small|large]

Whole `hpo run` commands with one thing changed, each scored on its table's test rows.
A cell is the change in test loss, so above zero the default is better.
"""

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
    "a sampler blind to seconds": "blind_to_seconds",
    "random draws, not TPE": {"search": {"method": "random"}},
    "`linear` and `forest` too": {"models": ["lightgbm", "mlp", "xgboost", "linear", "forest"]},
    "no screening": "no_screening",
}
# Tables, training rows, seconds and changes. Few rows let a short sweep get well past its first configurations.
PARTS = {
    "small": (("california", "adult", "diamonds", "letter", "amazon"), 2500, 20, list(CHANGES)[:-1]),
    "large": (("flights",), None, 180, ["default", "no screening"]),
}


def sweep(folder, n_rows, seconds, change, seed):
    """The test loss, and the number of trials."""
    function, settings = (how, {}) if isinstance(how := CHANGES[change], str) else ("none", how)
    with tempfile.TemporaryDirectory() as home:
        train = pd.read_csv(folder / "train.csv")
        train.sample(n_rows or len(train), random_state=seed).to_csv(f"{home}/train.csv", index=False)
        shared = {"data": {"path": "train.csv", "target": "target"}, "task": (folder / "task").read_text()}
        Path(home, "race.yaml").write_text(json.dumps(shared | settings))
        printed = output(sys.executable, HERE / "altered.py", function, "run", f"{home}/race.yaml", "--seed", seed,
                         "--time", seconds, "--json", "--home", home)  # fmt: skip
        found = loss_on_test_rows(folder, home, "ensemble"), sum(json.loads(printed)["trials"].values())
    print(folder.name, seed, change, *found, file=sys.stderr)
    return found


def compare(data, tables, n_rows, seconds, changes):
    folders = [prepare(table, data, Path(tempfile.gettempdir(), "hpo-race")) for table in tables]
    # The changes take turns, so that a slow spell of the machine falls on all of them.
    runs = [[[sweep(f, n_rows, seconds, change, seed) for change in changes] for seed in SEEDS] for f in folders]
    losses, n_trials = np.moveaxis(np.array(runs), -1, 0)  # (tables, seeds, changes)
    shifts = np.log(losses / losses[..., :1])
    rows = [["default", *(f"{loss:#.4g}" for loss in losses[..., 0].mean(1)), "", f"{n_trials[..., 0].mean():.0f}"]]
    for i, change in enumerate(changes[1:], 1):
        each = shifts[..., i]
        mean = f"{np.expm1(each.mean()):+.1%} ± {each.std(ddof=1) / each.size**0.5:.1%}"
        rows.append([change, *(f"{x:+.1%}" for x in np.expm1(each.mean(1))), mean, f"{n_trials[..., i].mean():.0f}"])
    markdown([f"{seconds} s", *tables, "geometric mean ± standard error", "trials"], rows)


if __name__ == "__main__":
    for part in sys.argv[2:] or PARTS:
        compare(Path(sys.argv[1]), *PARTS[part])

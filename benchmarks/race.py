"""Race `hpo` against the peers: same splits, same cores, one after another.

    python benchmarks/race.py DATA --autogluon OTHER_VENV/bin/python
    python benchmarks/race_report.py

Each result is appended to --out as a JSON line, so a race can be run in parts.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from peers.common import loss
from tables import prepare

HERE = Path(__file__).parent
HPO = Path(sys.executable).with_name("hpo")
TUNED_ON = ["ames", "california", "adult", "diamonds", "letter"]
UNSEEN = ["bank", "bike", "wine"]
PEERS = {"script": "script.py", "flaml": "with_flaml.py", "autogluon": "with_autogluon.py"}
ENTRANTS = ["script:60", "flaml:60", "autogluon:60", "hpo:15", "hpo:60", "hpo:300"]


def output(*command: object) -> str:
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def loss_on_test_rows(folder: Path, home: str, model: str) -> float:
    task = (folder / "task").read_text()
    proba = [] if task == "regression" else ["--proba"]
    output(HPO, "predict", "race", folder / "test.csv", "-o", f"{home}/p.csv", "--model", model, *proba, "--home", home)
    y, predicted = pd.read_csv(folder / "answers.csv")["target"], pd.read_csv(f"{home}/p.csv").to_numpy(np.float64)
    return round(loss(y.to_numpy(), predicted[:, 0] if task == "regression" else predicted, task), 5)


def run_hpo(folder: Path, seconds: float, extra: list[str]) -> dict:
    """Defaults, an empty home and tracking on. The wall time is the whole `hpo run` command's."""
    task = (folder / "task").read_text()
    with tempfile.TemporaryDirectory() as home:
        started = time.monotonic()
        printed = output(HPO, "run", folder / "train.csv", "--target", "target", "--task", task, "--name", "race",
                         "--time", f"{seconds}s", "--json", "--home", home, *extra)  # fmt: skip
        wall = time.monotonic() - started
        models = ("ensemble", "best") if seconds == 60 else ("ensemble",)
        losses = {model: loss_on_test_rows(folder, home, model) for model in models}
    result = json.loads(printed)
    return {
        "wall": round(wall, 1),
        "loss": losses["ensemble"],
        "best_trial_loss": losses.get("best"),
        "weights": {model["model"]: round(model["weight"], 2) for model in result["models"]},
        "trials": result["trials"]["complete"] + result["trials"]["pruned"],
        "estimate": result["estimate"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of real tables")
    parser.add_argument("--tables", nargs="+", default=TUNED_ON + UNSEEN)
    parser.add_argument("--entrants", nargs="+", default=ENTRANTS, metavar="NAME:SECONDS")
    parser.add_argument("--autogluon", default=sys.executable, help="a Python that has AutoGluon")
    parser.add_argument("--splits", type=Path, default=Path(tempfile.gettempdir()) / "hpo-race")
    parser.add_argument("--out", type=Path, default=HERE / "results" / "race.jsonl")
    args, extra = parser.parse_known_args()
    args.out.parent.mkdir(exist_ok=True)
    for table in args.tables:
        folder = prepare(table, args.data, args.splits)
        for entrant in args.entrants:
            name, seconds = entrant.split(":")
            if name == "hpo":
                result = run_hpo(folder, float(seconds), extra)
            else:
                python = args.autogluon if name == "autogluon" else sys.executable
                printed = output(python, HERE / "peers" / PEERS[name], folder, "--seconds", seconds)
                result = json.loads(printed.splitlines()[-1])
            line = json.dumps({"data": table, "entrant": name, "budget": float(seconds), **result})
            print(line, flush=True)
            with args.out.open("a") as file:
                print(line, file=file)


if __name__ == "__main__":
    main()

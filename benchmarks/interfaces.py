"""Time every command and API call, on a small and a large table and on sweeps of 50 and 5,000 trials. Linux only.

    python benchmarks/interfaces.py DATA [tables] [trials]

The small table is Ames (1,095 rows), and the large one flights (245,509 rows). What only reads is timed as the best
of three. Beside `predict` is a plain script that imports pandas and the model's libraries, reads the same file, loads
the same checkpoints and predicts, with its columns encoded the quickest way.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from overhead import HPO, family, proportional_bytes
from tables import prepare

import hpo
from hpo.settings import Settings
from hpo.storage.database import Database
from hpo.storage.sweep_storage import SweepStorage

PLAIN = """
import sys, pathlib, numpy, pandas, lightgbm
frame = pandas.read_csv(sys.argv[1])
x = numpy.column_stack([c if c.dtype.kind in "if" else c.astype("category").cat.codes for _, c in frame.items()])
models = [lightgbm.Booster(model_file=path) for path in pathlib.Path(sys.argv[2]).glob("fold*.txt")]
each = [model.predict(x, predict_disable_shape_check=True) for model in models]
pandas.DataFrame({"target": numpy.mean(each, 0)}).to_csv("plain.csv", index=False)
"""


def seconds(call, turns=1):
    times = []
    for _ in range(turns):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)


def command(*arguments, turns=1, program=HPO):
    return seconds(lambda: subprocess.run([program, *map(str, arguments)], check=True, capture_output=True), turns)


def storage(name):
    return SweepStorage.open(Database(Settings.from_environment()), name)


def on_table(name, budget):
    folder, found = prepare(name, Path(sys.argv[1]), Path(tempfile.gettempdir(), "hpo-race")), {}
    train, test, table = folder / "train.csv", folder / "test.csv", [folder / "train.csv", "--target", "target"]
    found["`check`"], found["`init`"] = command("check", *table, turns=3), command("init", *table, "--name", name)
    started = time.time()
    found["`run`, less its budget"] = command("run", *table, "--name", name, "--time", budget) - budget
    found["`run`: first trial done, from an empty home"] = min(t.ended for t in storage(name).ranked()) - started
    found["`predict`, the ensemble"] = command("predict", name, test, "-o", "out.csv", turns=3)
    found["`predict`, one LightGBM trial"] = command(
        "predict", name, test, "-o", "out.csv", "--model", "lightgbm", turns=3
    )
    checkpoint = next(
        Path(os.environ["HPO_HOME"]).glob(f"artifacts/{name}/{storage(name).ranked('lightgbm')[0].run_id}/*/checkpoint")
    )
    found["the plain script, that trial"] = command("-c", PLAIN, test, checkpoint, turns=3, program=sys.executable)
    found["`report`"], found["`export`"] = command("report", name), command("export", name, f"{name}-model")
    found["`submit`"], found["`stop`"] = command("submit", *table, "--name", "later"), command("stop", "later")
    frame, rows, result = pd.read_csv(train), pd.read_csv(test), hpo.load(name)
    for label in ("first", "next"):
        found[f"`hpo.run` of one linear trial, {label} call"] = seconds(
            lambda: hpo.run(frame, target="target", trials=1, models=["linear"], verbose=False)
        )
    found["`result.predict`, first call"] = seconds(lambda: result.predict(rows))
    found["`result.predict`, again"] = seconds(lambda: result.predict(rows))
    found["`result.predict`, one row"] = seconds(lambda: result.predict(rows[:1]), 3)
    found["`result.report`"] = seconds(result.report)
    return found


def on_trials(n_trials):
    name, found, memory = f"s{n_trials}", {}, {}
    pd.DataFrame(np.random.default_rng(0).normal(size=(100, 4)), columns=list("abcy")).to_csv("t.csv", index=False)
    space = {"alpha": {"low": 1e-3, "high": 1e3, "log": True}, "degree": [1, 2]}
    sweep = {"name": name, "data": {"path": "t.csv", "target": "y"}, "validation": {"folds": 2}}
    Path("s.yaml").write_text(
        json.dumps(sweep | {"budget": {"trials": n_trials}, "models": {"linear": {"space": space}}})
    )
    started, watched = time.time(), None
    process = subprocess.Popen([HPO, "run", "s.yaml"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        time.sleep(1)
        with suppress(hpo.HpoError, OSError):
            done = (watched := watched or storage(name)).refresh().trials.count("complete")
            for mark in (100, 1000, 4900):
                if done >= mark and mark not in memory:
                    memory[mark] = sum(map(proportional_bytes, family(process.pid))) / 2**20
    found["`run`, in all"] = time.time() - started
    found |= {f"memory at trial {mark:,}, in MB": size for mark, size in memory.items()}
    for words in (["--help"], ["list"], *([each, name] for each in ("status", "best", "trials", "compare"))):
        found[f"`{words[0]}`"] = command(*words, turns=3)
    found["`hpo.load` and `leaderboard`"] = seconds(lambda: hpo.load(name).leaderboard, 3)
    found["`predict`"] = command("predict", name, "t.csv", "-o", "out.csv", turns=3)
    found["`report`"], found["`gc`"], found["`delete`"] = (
        command("report", name),
        command("gc", name),
        command("delete", name, "--yes"),
    )
    return found


def compare(title, measure, cases):
    columns = {}
    for label, arguments in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ["HPO_HOME"] = f"{folder}/home"
            columns[label] = measure(*arguments)
            os.chdir("/")
    print(f"| {title} | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for row in [*columns.values()][-1]:
        print(f"| {row} | {' | '.join(f'{c[row]:.3g}' if row in c else '' for c in columns.values())} |", flush=True)


if __name__ == "__main__":
    sys.argv[1], parts = str(Path(sys.argv[1]).resolve()), sys.argv[2:] or ["tables", "trials"]
    if "tables" in parts:
        compare("seconds", on_table, {"small": ("ames", 10), "large": ("flights", 30)})
    if "trials" in parts:
        compare("seconds", on_trials, {"50 trials": (50,), "5,000 trials": (5000,)})

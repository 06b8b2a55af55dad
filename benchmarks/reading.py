"""Time reading and encoding a million rows beside `pandas.read_csv` alone: python benchmarks/reading.py"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from hpo.tabular.data.prepare import prepare
from hpo.tabular.spec.load import load_spec

N = 1_000_000


def tables():
    rng = np.random.default_rng(0)
    numbers = pd.DataFrame(
        {f"x{i}": rng.normal(size=N).round(4) for i in range(10)} | {"y": rng.normal(size=N).round(4)}
    )
    mixed = numbers.assign(
        id=np.arange(N),
        colour=rng.choice(["red", "green", "blue"], N),
        shop=pd.Series(rng.integers(5000, size=N)).map("s{}".format),
        day=(np.datetime64("2020-01-01") + rng.integers(1500, size=N)).astype(str),
        gaps=numbers["x0"].mask(rng.random(N) < 0.2),
    )
    yield "numbers", numbers, {}, {}
    yield "mixed", mixed, {}, {}
    yield "mixed, NA for gaps", mixed, {}, {"na_rep": "NA"}
    yield "mixed, decimal commas", mixed, {"sep": ";", "decimal": ","}, {}


def seconds(run, *arguments, **options):
    started = time.perf_counter()
    run(*arguments, **options)
    return time.perf_counter() - started


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name, frame, dialect, saving in tables():
            frame.to_csv(path := Path(folder, "t.csv"), index=False, **dialect, **saving)
            spec = load_spec(path, {"data.target": "y"})
            theirs, ours = np.min(
                [(seconds(pd.read_csv, path, **dialect), seconds(prepare, spec)) for _ in range(3)], 0
            )
            print(f"{name}: pandas {theirs:.2f} s, hpo {ours:.2f} s, {ours / theirs:.1f}x", flush=True)

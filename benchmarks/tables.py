"""The real tables that the benchmarks use, each split once into 75% training and 25% test rows.

A table's folder holds train.csv (with the column `target`), test.csv (without it), answers.csv
and `task`. Class labels are 0..n-1; skewed prices are logged, so that plain RMSE is the usual score.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split


@dataclass(frozen=True)
class Source:
    file: str
    target: str
    task: str
    drop: tuple[str, ...] = ()
    log: bool = False
    separator: str = ","


SOURCES = {
    "ames": Source("ames_kaggle/train.csv", "SalePrice", "regression", ("Id",), log=True),
    "california": Source("california_housing/housing.csv.gz", "median_house_value", "regression", log=True),
    "adult": Source("adult/adult_with_header.csv.gz", "income", "binary"),
    "diamonds": Source("diamonds/diamonds.csv.gz", "price", "regression", log=True),
    "letter": Source("letter/letterdata.csv", "letter", "multiclass"),
    "bank": Source("bank_marketing/bank-full.csv.gz", "y", "binary", ("duration",), separator=";"),
    "bike": Source("bike_sharing/hour.csv.gz", "cnt", "regression", ("instant", "dteday", "casual", "registered")),
    "wine": Source("wine_quality/winequality-white.csv", "quality", "regression", separator=";"),
    "amazon": Source("amazon_access/train.csv.gz", "ACTION", "binary"),
    "credit": Source("credit_g/credit.csv", "default", "binary"),
    "mercedes": Source("mercedes/train.csv.gz", "y", "regression", ("ID",)),
    "flights": Source(
        "nycflights13/flights.csv.gz", "arr_delay", "regression", ("arr_time", "air_time", "year", "time_hour")
    ),
}


def prepare(name: str, data: Path, out: Path) -> Path:
    """Write the table's folder under `out`, unless it is there, and return it."""
    source, folder = SOURCES[name], out / name
    if (folder / "task").exists():
        return folder
    frame = pd.read_csv(data / source.file, sep=source.separator, skipinitialspace=True)
    frame = frame.dropna(subset=source.target).drop(columns=list(source.drop))
    y = frame.pop(source.target)
    if source.task != "regression":
        y = y.astype("category").cat.codes
    frame["target"] = np.log(y) if source.log else y
    strata = None if source.task == "regression" else y
    train, test = train_test_split(frame, test_size=0.25, random_state=0, stratify=strata)
    folder.mkdir(parents=True, exist_ok=True)
    train.to_csv(folder / "train.csv", index=False)
    test.drop(columns="target").to_csv(folder / "test.csv", index=False)
    test[["target"]].to_csv(folder / "answers.csv", index=False)
    (folder / "task").write_text(source.task)
    return folder

"""Run and reopen sweeps from Python. Training and tracking happen in other processes."""

import json
import logging
import os
import random
import re
import tempfile
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cached_property
from pathlib import Path
from time import time as now
from typing import TYPE_CHECKING, Any, Literal

from hpo.api import calls
from hpo.errors import DataWarning, InputError
from hpo.processes.calls import release_spare, run_in_subprocess, warm_spare
from hpo.settings import Settings

if TYPE_CHECKING:
    import optuna
    import pandas as pd

    from hpo.tabular.results.model import Model
    from trainers.monitor import Array

Table = Any  # a path, a pandas, Polars or Arrow frame, or anything that pandas makes a frame from
FilePath = str | os.PathLike[str]


def run(
    source: Table,
    /,
    target: str | int | None = None,
    *,
    name: str | None = None,
    time: str | float | None = None,
    trials: int | None = None,
    metric: str | None = None,
    models: Sequence[str] | Mapping[str, Any] | None = None,
    workers: int | None = None,
    device: Literal["auto", "cpu", "cuda"] = "auto",
    verbose: bool = True,
    home: FilePath | None = None,
    storage: str | None = None,
    tracking_uri: str | None = None,
    **options: Any,
) -> "SweepResult":
    """Start or resume a sweep on a table or from a sweep file, as `hpo run` does, and wait for its result.

    `options` are the sweep file's other keys without their sections, such as `drop`, `folds` or `holdout`.
    """
    started, settings = now(), Settings.from_environment(home, storage, tracking_uri)
    if device not in ("auto", "cpu", "cuda") or not (workers is None or (isinstance(workers, int) and workers > 0)):
        raise InputError(f"Expected device auto, cpu or cuda, and 1 or more workers; found {device!r} and {workers!r}.")
    warm_spare(calls.warm_up)

    from hpo.tabular.spec.code import trust_of
    from hpo.tabular.spec.load import as_keys, as_option, load_spec

    if not _is_path(source):  # a frame may differ each time that a cell is run, so it does not resume unless named
        name = name or new_name(str(target))
    options |= {"target": target, "name": name, "time": time, "trials": trials, "metric": metric, "models": models}
    with tempfile.TemporaryDirectory() as scratch:
        data = options.pop("data", None)
        training = source if data is None else data
        options["categorical"] = with_categories(options.get("categorical"), training, target)
        path = _as_file(source, Path(scratch, "frame"))
        for key, table in (("path", data), ("test", options.get("test"))):
            options[key] = None if table is None else str(_as_file(table, Path(scratch, key)))
        spec = load_spec(path, as_keys(**json.loads(json.dumps(options, default=_plain))), as_option)
        settings = settings.trusting(trust_of(spec, path if _is_path(source) else Path(path.name)))
        try:
            run_in_subprocess(
                calls.run_sweep, spec, settings, workers=workers, device=device, started=started, verbose=verbose
            )
        except InputError as error:
            raise InputError(re.sub(rf"{re.escape(scratch)}/\w+\.parquet", "The data frame", str(error))) from None
        finally:
            if spec.paths:  # it has imported the user's code, which may be edited before the next call
                release_spare()
    return SweepResult(settings, spec.name)


def load(
    name: str,
    *,
    home: FilePath | None = None,
    storage: str | None = None,
    tracking_uri: str | None = None,
    allow: Sequence[str] = (),
) -> "SweepResult":
    """Reopen a sweep. `allow` lists the modules that it may import, if it was run from another home."""
    return SweepResult(Settings.from_environment(home, storage, tracking_uri, allow), name)


def new_name(target: str) -> str:
    """One that is not in use, even if many sweeps start in the same second."""
    stem = re.sub(r"\W+", "-", target).strip("-")[:30] or "sweep"
    return f"{stem}-{datetime.now():%Y%m%d-%H%M%S}-{uuid.uuid4().hex[:12]}"


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """Importing LightGBM draws a random number, and opening Optuna's storage sets Alembic's log level."""
    state, level = random.getstate(), (alembic := logging.getLogger("alembic")).level
    try:
        yield
    finally:
        random.setstate(state)
        alembic.setLevel(level)


def _is_path(table: Table) -> bool:
    return isinstance(table, str | os.PathLike)


def _plain(value: Any) -> object:
    if isinstance(value, range | set) or hasattr(value, "tolist"):
        return value.tolist() if hasattr(value, "tolist") else list(value)
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    raise InputError(f"A sweep cannot store {value!r:.80}. Give code by its import path, as text.")


def with_categories(named: str | Sequence[str] | None, table: Table, target: object) -> Sequence[str] | None:
    """Add a frame's own categorical columns, whose values may be numbers, to those that the user named."""
    names = [named] if isinstance(named, str | int) else named
    if _is_path(table):
        return names
    from hpo.tabular.data.frame import category_names

    typed = [name for name in category_names(table) if name.casefold() != str(target).casefold()]
    return [*(() if names is None else names), *typed] if typed else names


def _as_file(table: Table, stem: Path) -> Path:
    if _is_path(table):
        return Path(table).expanduser()
    import pyarrow.parquet

    from hpo.tabular.data.frame import Frame

    pyarrow.parquet.write_table(Frame(table).read(), path := stem.with_suffix(".parquet"), compression=None)
    return path


class SweepResult:
    """A sweep as it stood when this was made."""

    def __init__(self, settings: Settings, name: str) -> None:
        from hpo.storage.database import Database
        from hpo.storage.sweep_storage import SweepStorage
        from hpo.tabular.objective import TableObjective
        from hpo.tracking.summary import summarise

        self.name = name
        self._settings = settings
        self._storage = SweepStorage.open(Database(settings), name)
        self._objective = TableObjective(self._storage)
        self._models: dict[str, Model] = {}
        self.summary: dict[str, Any] = summarise(self._objective)  # what `hpo status --json` prints
        self.best: dict[str, Any] = self.summary["best"]  # model, number, score, params, ...
        self.estimate: dict[str, Any] = self.summary["estimate"]  # score, low, high; and reason, if those two are None

    def __repr__(self) -> str:
        from hpo.tracking.summary import answer

        return f"<SweepResult {self.name!r}, {self.summary['trials']['complete']} trials. {answer(self.summary)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"A sweep lives in its stores. Reopen it with hpo.load({self.name!r}), or export its model.")

    @cached_property
    def leaderboard(self) -> "pd.DataFrame":
        """A row for each trial, best first."""
        import pandas as pd

        from hpo.storage.lookup import list_trials
        from hpo.tracking.summary import describe

        columns = ["model", "number", "state", "score", "train_score", "fit", "seconds", "params", "run_id"]
        return pd.DataFrame(describe(self._objective, list_trials(self._storage)), columns=columns)

    @cached_property
    def studies(self) -> dict[str, "optuna.Study"]:
        """By model."""
        with _leaving_no_trace():
            import optuna

            storage = optuna.storages.RDBStorage(self._settings.storage)
        return {
            model: optuna.load_study(study_name=f"{self.name}/{model}", storage=storage)
            for model in self._storage.studies
        }

    @property
    def classes(self) -> "Array":
        """In the order of `predict_proba`'s columns. Of two, the second is the positive one."""
        return self.open_model().classes

    def predict(self, rows: Table, model: str = "ensemble", **form: Any) -> "Array":
        """Predict in the target's own units or labels. `model` is `ensemble`, `best`, MODEL or MODEL/NUMBER.

        `form` states how the rows are written: `encoding`, `separator`, `decimal`, `dates`, `header` or `sheet`.
        """
        return self._predict(rows, model, form, proba=False)

    def predict_proba(self, rows: Table, model: str = "ensemble", **form: Any) -> "Array":
        """Predict a column for each of `classes`. The arguments are those of `predict`."""
        return self._predict(rows, model, form, proba=True)

    def _predict(self, rows: Table, choice: str, stated: dict[str, Any], *, proba: bool) -> "Array":
        from hpo.tabular.data.frame import Frame
        from hpo.tabular.data.read import Reader
        from hpo.tabular.spec.load import load_format

        form = load_format({"header": self._objective.stored.sweep.spec.data.header} | stated, prefix="")
        model = self.open_model(choice)
        with _leaving_no_trace():
            _ = model.members
        expected = model.schema.expected
        source = Reader(Path(rows).expanduser(), form, expected) if _is_path(rows) else Frame(rows, expected, form)
        predictions, notices = model.predict_rows(source, proba=proba)
        for notice in notices:
            warnings.warn(notice, DataWarning, stacklevel=3)
        return predictions

    def open_model(self, choice: str = "ensemble") -> "Model":
        from hpo.tabular.finalize import choose_ensemble, open_model

        if choice not in self._models:
            stored = self._objective.stored
            self._models[choice] = open_model(stored, choose_ensemble(stored, choice))
        return self._models[choice]

    def report(
        self,
        out: FilePath | None = None,
        *,
        model: str = "ensemble",
        learning_curve: bool = False,
        predictions: FilePath | None = None,
        importances: FilePath | None = None,
    ) -> Path:
        """As `hpo report`. Returns the page's path."""
        from hpo.report import Request

        tables = [Path(path) if path else None for path in (predictions, importances)]
        request = Request(Path(out or f"{self.name}.html"), model, learning_curve, *tables)
        run_in_subprocess(calls.write_report, self._settings, self.name, request)
        return request.out

    def export(self, folder: FilePath, *, model: str = "ensemble", register: str | None = None) -> str:
        """As `hpo export`. Returns what `mlflow.pyfunc.load_model` takes: the registered URI, or else the folder."""
        from hpo.objectives import open_objective
        from hpo.tracking.calls import export

        uri = run_in_subprocess(
            export, self._settings, self.name, open_objective, choice=model, folder=Path(folder), register=register
        )
        return uri or str(folder)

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
    from hpo.tabular.spec.types import TableSpec
    from trainers.monitor import Array

Table = Any  # a path, a pandas, Polars or Arrow frame, or anything that pandas makes a frame from
FilePath = str | os.PathLike[str]

_MAX_NAME_STEM = 30  # characters of the target's name in a generated sweep name
_N_RANDOM_DIGITS = 12
_LEADERBOARD_COLUMNS = ["model", "number", "state", "score", "train_score", "fit", "seconds", "params", "run_id"]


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
    started = now()
    settings = Settings.from_environment(home, storage, tracking_uri)
    _check_resources(device, workers)
    warm_spare(calls.warm_up)

    # This import is slow, so it runs while the other process starts.
    from hpo.tabular.spec.code import trust_of

    if not _is_path(source):  # a frame may differ each time that a cell is run, so it does not resume unless named
        name = name or new_name(str(target))
    options |= {"target": target, "name": name, "time": time, "trials": trials, "metric": metric, "models": models}
    with tempfile.TemporaryDirectory() as scratch:
        spec, path = _build_spec(source, options, Path(scratch))
        if not _is_path(source):  # look for the user's code in the working folder, not beside the temporary file
            path = Path(path.name)
        settings = settings.trusting(trust_of(spec, path))
        try:
            run_in_subprocess(
                calls.run_sweep, spec, settings, workers=workers, device=device, started=started, verbose=verbose
            )
        except InputError as error:
            temporary_file = rf"{re.escape(scratch)}/\w+\.parquet"
            message = re.sub(temporary_file, "The data frame", str(error))
            raise InputError(message) from None
        finally:
            if spec.paths:  # the other process has imported the user's code, which may be edited before the next call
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
    """Return a sweep name that is not in use, even if many sweeps start in the same second."""
    stem = re.sub(r"\W+", "-", target).strip("-")
    stem = stem[:_MAX_NAME_STEM] or "sweep"
    suffix = uuid.uuid4().hex[:_N_RANDOM_DIGITS]
    return f"{stem}-{datetime.now():%Y%m%d-%H%M%S}-{suffix}"


def _check_resources(device: str, workers: int | None) -> None:
    is_valid_device = device in ("auto", "cpu", "cuda")
    is_valid_count = workers is None or (isinstance(workers, int) and workers > 0)
    if not (is_valid_device and is_valid_count):
        raise InputError(f"Expected device auto, cpu or cuda, and 1 or more workers; found {device!r} and {workers!r}.")


def _build_spec(source: Table, options: dict[str, Any], scratch: Path) -> tuple["TableSpec", Path]:
    """Return the sweep's spec and the file that it was read from. Frames are written to files in `scratch`."""
    from hpo.tabular.spec.load import as_keys, as_option, load_spec

    options = dict(options)
    data = options.pop("data", None)
    test = options.get("test")
    training_table = source if data is None else data
    options["categorical"] = with_categories(options.get("categorical"), training_table, options["target"])
    path = _as_file(source, scratch / "frame")
    options["path"] = None if data is None else str(_as_file(data, scratch / "path"))
    options["test"] = None if test is None else str(_as_file(test, scratch / "test"))
    # The round trip leaves only the types that a sweep file can hold.
    plain_options = json.loads(json.dumps(options, default=_to_json))
    return load_spec(path, as_keys(**plain_options), as_option), path


def _is_path(table: Table) -> bool:
    return isinstance(table, str | os.PathLike)


def _to_json(value: Any) -> object:
    """Return a value that JSON lacks as one that it has: an array as a list, or a class as its import path."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range | set):
        return list(value)
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    raise InputError(f"A sweep cannot store {value!r:.80}. Give code by its import path, as text.")


def with_categories(named: str | Sequence[str] | None, table: Table, target: object) -> Sequence[str] | None:
    """Add a frame's own categorical columns, whose values may be numbers, to those that the user named."""
    names = [named] if isinstance(named, str | int) else named
    if _is_path(table):
        return names
    from hpo.tabular.data.frame import category_names

    from_frame = [name for name in category_names(table) if name.casefold() != str(target).casefold()]
    if not from_frame:
        return names
    if names is None:
        return from_frame
    return [*names, *from_frame]


def _as_file(table: Table, stem: Path) -> Path:
    """Return the table's path. A frame is first written to a Parquet file at `stem`."""
    if _is_path(table):
        return Path(table).expanduser()
    import pyarrow.parquet

    from hpo.tabular.data.frame import Frame

    path = stem.with_suffix(".parquet")
    pyarrow.parquet.write_table(Frame(table).read(), path, compression=None)
    return path


@contextmanager
def _preserving_global_state() -> Iterator[None]:
    """Restore the caller's random state and Alembic's log level afterwards.

    Importing LightGBM draws a random number, and opening Optuna's storage sets that level.
    """
    random_state = random.getstate()
    alembic_logger = logging.getLogger("alembic")
    log_level = alembic_logger.level
    try:
        yield
    finally:
        random.setstate(random_state)
        alembic_logger.setLevel(log_level)


class SweepResult:
    """A sweep's trials, scores and models, as they stood when it was opened."""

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
        """A data frame with a row for each trial, best first."""
        import pandas as pd

        from hpo.storage.lookup import list_trials
        from hpo.tracking.summary import describe

        rows = describe(self._objective, list_trials(self._storage))
        return pd.DataFrame(rows, columns=_LEADERBOARD_COLUMNS)

    @cached_property
    def studies(self) -> dict[str, "optuna.Study"]:
        """The sweep's Optuna studies, by the name of their model."""
        with _preserving_global_state():
            import optuna

            storage = optuna.storages.RDBStorage(self._settings.storage)
        return {
            model: optuna.load_study(study_name=f"{self.name}/{model}", storage=storage)
            for model in self._storage.studies
        }

    @property
    def classes(self) -> "Array":
        """The class labels, in the order of `predict_proba`'s columns. Of two, the second is the positive one."""
        return self.open_model().classes

    def predict(self, rows: Table, model: str = "ensemble", **form: Any) -> "Array":
        """Predict in the target's own units or labels. `model` is `ensemble`, `best`, MODEL or MODEL/NUMBER.

        `form` states how the rows are written: `encoding`, `separator`, `decimal`, `dates`, `header` or `sheet`.
        """
        return self._predict(rows, model, form, proba=False)

    def predict_proba(self, rows: Table, model: str = "ensemble", **form: Any) -> "Array":
        """Predict a column for each of `classes`. The arguments are those of `predict`."""
        return self._predict(rows, model, form, proba=True)

    def _predict(self, rows: Table, choice: str, format_options: dict[str, Any], *, proba: bool) -> "Array":
        from hpo.tabular.data.frame import Frame
        from hpo.tabular.data.read import Reader
        from hpo.tabular.spec.load import load_format

        training_header = self._objective.stored.sweep.spec.data.header
        file_format = load_format({"header": training_header} | format_options, prefix="")
        model = self.open_model(choice)
        with _preserving_global_state():
            _ = model.members  # loads the checkpoints, which imports their libraries
        expected = model.schema.expected
        source: Reader | Frame
        if _is_path(rows):
            source = Reader(Path(rows).expanduser(), file_format, expected)
        else:
            source = Frame(rows, expected, file_format)
        predictions, notices = model.predict_rows(source, proba=proba)
        for notice in notices:
            warnings.warn(notice, DataWarning, stacklevel=3)
        return predictions

    def open_model(self, choice: str = "ensemble") -> "Model":
        """Return the model that `choice` names: `ensemble`, `best`, MODEL or MODEL/NUMBER."""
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
        """Write the sweep's HTML report, as `hpo report` does, and return its path."""
        from hpo.report import Request

        request = Request(
            out=Path(out or f"{self.name}.html"),
            model=model,
            learning_curve=learning_curve,
            predictions=Path(predictions) if predictions else None,
            importances=Path(importances) if importances else None,
        )
        run_in_subprocess(calls.write_report, self._settings, self.name, request)
        return request.out

    def export(self, folder: FilePath, *, model: str = "ensemble", register: str | None = None) -> str:
        """Write the model as an MLflow pyfunc, as `hpo export` does.

        Return what `mlflow.pyfunc.load_model` takes: the registered URI, or else the folder.
        """
        from hpo.objectives import open_objective
        from hpo.tracking.calls import export

        uri = run_in_subprocess(
            export, self._settings, self.name, open_objective, choice=model, folder=Path(folder), register=register
        )
        return uri or str(folder)

"""Options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from hpo.errors import HpoError
from hpo.settings import DEFAULT_HOME, Settings


def complete_sweep(incomplete: str) -> list[str]:
    """For shell completion, from the stores that the environment names."""
    from hpo.storage.database import Database
    from hpo.storage.sweep_storage import sweep_names

    with suppress(HpoError):
        return [name for name in sweep_names(Database(Settings.from_environment())) if name.startswith(incomplete)]
    return []


Name = Annotated[str, Argument(metavar="SWEEP", help="The sweep's name.", autocompletion=complete_sweep)]
Choice = Annotated[str, Option("--model", help="ensemble, best, MODEL or MODEL/NUMBER.")]
Source = Annotated[Path, Argument(metavar="FILE", help="A sweep file (.yaml), or a table with --target.")]
Json = Annotated[bool, Option("--json", help="Print one JSON document.")]
Workers = Annotated[
    int | None, Option(min=1, max=1024, help="Trials to run at once. [default: one per core, 8 per GPU]")
]
Device = Annotated[Literal["auto", "cpu", "cuda"], Option(help="auto uses every visible GPU; cuda insists on one.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="Start the workers on this Ray cluster.")]
Flags = dict[str, Any]  # dotted keys of the sweep file; None is not given


def split(names: str | None) -> list[str] | None:
    return None if names is None else [name.strip() for name in names.split(",") if name.strip()]


def stores(
    home: Annotated[Path, Option(envvar="HPO_HOME", help="The folder for stores and working files.")] = DEFAULT_HOME,
    storage: Annotated[str | None, Option(envvar="OPTUNA_STORAGE", help="Optuna's database URL.")] = None,
    tracking_uri: Annotated[str | None, Option(envvar="MLFLOW_TRACKING_URI", help="MLflow's URL.")] = None,
    allow: Annotated[str | None, Option(envvar="HPO_ALLOW", help="Modules that a stored sweep may import.")] = None,
) -> Settings:
    return Settings.resolve(home, storage, tracking_uri, split(allow) or ())


def file_format(
    header: Annotated[
        bool | None, Option("--header/--no-header", help="With none, columns are named 1, 2, ... or as in training.")
    ] = None,
    encoding: Annotated[str | None, Option(help="Such as utf-8, utf-16, cp1252 or gbk.")] = None,
    separator: Annotated[str | None, Option(help="One character, tab or space.")] = None,
    decimal: Annotated[str | None, Option(help="The decimal mark: . or ,")] = None,
    dates: Annotated[str | None, Option(help="For dates like 01/02/2024: day_first or month_first.")] = None,
    sheet: Annotated[str | None, Option(help="The sheet of a workbook.")] = None,
) -> Flags:
    stated = {"encoding": encoding, "separator": separator, "decimal": decimal, "dates": dates, "sheet": sheet}
    return {key: value for key, value in (stated | {"header": header}).items() if value is not None}


def sweep_flags(
    target: Annotated[str | None, Option(help="The column to predict.")] = None,
    name: Annotated[str | None, Option(help="The sweep's name. [default: the file's]")] = None,
    data: Annotated[str | None, Option(help="A table to use in place of the sweep file's.")] = None,
    task: Annotated[str | None, Option(help="regression, binary or multiclass. [default: inferred]")] = None,
    metric: Annotated[str | None, Option(help="[default: rmse, or log_loss for classes]")] = None,
    models: Annotated[
        str | None, Option(help="Also linear, tree, forest, gbdt. [default: lightgbm,xgboost,mlp]")
    ] = None,
    id_column: Annotated[str | None, Option("--id", help="The column to copy into predictions.")] = None,
    drop: Annotated[str | None, Option(help="Columns to leave out, as a,b.")] = None,
    categorical: Annotated[str | None, Option(help="Columns to treat as categories, as a,b.")] = None,
    time: Annotated[str | None, Option(help="Such as 60s or 10m. [default: 2m, unless --trials is given]")] = None,
    trials: Annotated[int | None, Option(help="Trials over the whole sweep.")] = None,
    folds: Annotated[int | None, Option(help="[default: 5, or one split from 100,000 rows]")] = None,
    validation: Annotated[
        str | None, Option(help="kfold, repeated_kfold, split, leave_one_out, group or time.")
    ] = None,
    by: Annotated[str | None, Option(help="The column for --validation group or time.")] = None,
    weight: Annotated[str | None, Option(help="A column of sample weights.")] = None,
    search: Annotated[str | None, Option(help="tpe, gp, random, grid or greedy. [default: tpe]")] = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
) -> Flags:
    from hpo.tabular.spec.load import as_keys

    return as_keys(
        name=name, task=task, metric=metric, seed=seed, models=split(models), path=data, target=target, id=id_column,
        drop=split(drop), categorical=split(categorical), weight=weight, time=time, trials=trials, folds=folds,
        validation=validation, by=by, search=search,
    )  # fmt: skip


def with_options(**groups: Callable[..., Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command each group's options. Its parameter of that name receives what the group returns."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        parameters = {key: inspect.signature(group).parameters for key, group in groups.items()}

        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            built = {key: groups[key](**{name: given.pop(name) for name in names}) for key, names in parameters.items()}
            command(**given, **built)

        flat = [
            inner.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for name, outer in inspect.signature(command).parameters.items()
            for inner in (parameters[name].values() if name in groups else [outer])
        ]
        wrapper.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
        return wrapper

    return decorate

"""Options that several commands share.

A single option is an annotated type. A group of options is a function, which `with_options` adds to a command.
"""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from hpo.errors import HpoError
from hpo.settings import DEFAULT_HOME, Settings


def complete_sweep(incomplete: str) -> list[str]:
    """Return the sweep names that start with `incomplete`, from the stores that the environment names."""
    from hpo.storage.database import Database
    from hpo.storage.sweep_storage import sweep_names

    try:
        names = sweep_names(Database(Settings.from_environment()))
    except HpoError:
        return []
    return [name for name in names if name.startswith(incomplete)]


SweepName = Annotated[str, Argument(metavar="SWEEP", help="The sweep's name.", autocompletion=complete_sweep)]
ModelChoice = Annotated[str, Option("--model", help="ensemble, best, MODEL or MODEL/NUMBER.")]
Source = Annotated[Path, Argument(metavar="FILE", help="A sweep file (.yaml), or a table with --target.")]
JsonFlag = Annotated[bool, Option("--json", help="Print one JSON document.")]
Workers = Annotated[
    int | None, Option(min=1, max=1024, help="Trials to run at once. [default: one per core, 8 per GPU]")
]
Device = Annotated[Literal["auto", "cpu", "cuda"], Option(help="auto uses every visible GPU; cuda insists on one.")]
RayAddress = Annotated[str | None, Option(metavar="ADDRESS", help="Start the workers on this Ray cluster.")]
Flags = dict[str, Any]  # values by their keys in a sweep file; None means that the flag was not given
Command = Callable[..., None]


def split_commas(names: str | None) -> list[str] | None:
    """Return the names in an option's value such as `a,b`, or None if the option was not given."""
    if names is None:
        return None
    return [name.strip() for name in names.split(",") if name.strip()]


def store_options(
    home: Annotated[Path, Option(envvar="HPO_HOME", help="The folder for stores and working files.")] = DEFAULT_HOME,
    storage: Annotated[str | None, Option(envvar="OPTUNA_STORAGE", help="Optuna's database URL.")] = None,
    tracking_uri: Annotated[str | None, Option(envvar="MLFLOW_TRACKING_URI", help="MLflow's URL.")] = None,
    allow: Annotated[str | None, Option(envvar="HPO_ALLOW", help="Modules that a stored sweep may import.")] = None,
) -> Settings:
    """Return the settings that say where the stores are."""
    return Settings.resolve(home, storage, tracking_uri, split_commas(allow) or ())


def format_options(
    header: Annotated[
        bool | None, Option("--header/--no-header", help="With none, columns are named 1, 2, ... or as in training.")
    ] = None,
    encoding: Annotated[str | None, Option(help="Such as utf-8, utf-16, cp1252 or gbk.")] = None,
    separator: Annotated[str | None, Option(help="One character, tab or space.")] = None,
    decimal: Annotated[str | None, Option(help="The decimal mark: . or ,")] = None,
    dates: Annotated[str | None, Option(help="For dates like 01/02/2024: day_first or month_first.")] = None,
    sheet: Annotated[str | None, Option(help="The sheet of a workbook.")] = None,
) -> Flags:
    """Return the options that were given about how a table's file is written."""
    options = {
        "encoding": encoding,
        "separator": separator,
        "decimal": decimal,
        "dates": dates,
        "sheet": sheet,
        "header": header,
    }
    return {key: value for key, value in options.items() if value is not None}


def sweep_options(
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
    """Return the options that override a sweep file, under its dotted keys."""
    from hpo.tabular.spec.load import as_keys

    return as_keys(
        name=name,
        task=task,
        metric=metric,
        seed=seed,
        models=split_commas(models),
        path=data,
        target=target,
        id=id_column,
        drop=split_commas(drop),
        categorical=split_commas(categorical),
        weight=weight,
        time=time,
        trials=trials,
        folds=folds,
        validation=validation,
        by=by,
        search=search,
    )


def with_options(**groups: Callable[..., Any]) -> Callable[[Command], Command]:
    """Return a decorator that adds groups of options to a command. Typer has no way to share such a group.

    With `@with_options(settings=store_options)`, Typer sees the parameters of `store_options` in place of the
    command's `settings` parameter, and `settings` receives what `store_options` returns.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            group_results = {}
            for name, group in groups.items():
                group_arguments = {option: arguments.pop(option) for option in inspect.signature(group).parameters}
                group_results[name] = group(**group_arguments)
            command(**arguments, **group_results)

        parameters = _expand_groups(command, groups)
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def _expand_groups(command: Command, groups: dict[str, Callable[..., Any]]) -> list[inspect.Parameter]:
    """Return the command's parameters, with each one that names a group replaced by the group's own."""
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if name in groups:
            parameters.extend(inspect.signature(groups[name]).parameters.values())
        else:
            parameters.append(parameter)
    # Only keyword-only parameters may mix those with and without defaults in any order.
    return [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]

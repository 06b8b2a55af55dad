"""The commands that read sweeps."""

import os
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpo.cli.options import (
    Flags,
    JsonFlag,
    ModelChoice,
    SweepName,
    complete_sweep,
    format_options,
    store_options,
    with_options,
)
from hpo.errors import InputError
from hpo.settings import DASHBOARD_PORT, MAX_PORT, MLFLOW_PORT, Settings

if TYPE_CHECKING:
    from hpo.runtime.objective import Objective
    from hpo.storage.database import Database

_WATCH_POLL_SECONDS = 1

ModelFilter = Annotated[str | None, typer.Option(help="Only this model's trials.")]


def open_sweep(settings: Settings, name: str, model: str | None = None) -> "Objective":
    """Return a stored sweep. With `model`, it must have a study of that model."""
    from hpo.objectives import open_objective
    from hpo.storage.database import Database
    from hpo.storage.lookup import require_study
    from hpo.storage.sweep_storage import SweepStorage

    storage = SweepStorage.open(Database(settings), name)
    if model is not None:
        require_study(storage, model)
    return open_objective(storage)


@with_options(settings=store_options)
def list_sweeps(*, as_json: JsonFlag = False, settings: Settings) -> None:
    """List the sweeps."""
    from hpo.display import terminal, views
    from hpo.objectives import open_objective
    from hpo.storage.database import Database
    from hpo.storage.sweep_storage import SweepStorage, sweep_names
    from hpo.tracking.summary import summarise

    database = Database(settings)
    objectives = [open_objective(SweepStorage.open(database, name)) for name in sweep_names(database)]
    summaries = [summarise(objective) for objective in objectives]
    terminal.show(summaries, views.sweeps, as_json)


@with_options(settings=store_options)
def status(
    sweep: SweepName,
    *,
    watch: Annotated[bool, typer.Option("--watch", help="Follow the sweep until it has its result.")] = False,
    as_json: JsonFlag = False,
    settings: Settings,
) -> None:
    """Show a sweep's progress, workers and leaders."""
    from hpo.display import terminal, views
    from hpo.tracking.summary import summarise

    objective = open_sweep(settings, sweep)
    storage = objective.storage
    with views.Progress() as progress:
        while watch and (storage.trials.unpublished() or not storage.clock.concluded):
            progress.update(objective)
            time.sleep(_WATCH_POLL_SECONDS)
            storage.refresh()
    terminal.show(summarise(objective), views.summary, as_json)


@with_options(settings=store_options)
def trials(
    sweep: SweepName,
    *,
    model: ModelFilter = None,
    top: Annotated[int | None, typer.Option(min=1, help="Only the first this many.")] = None,
    as_json: JsonFlag = False,
    settings: Settings,
) -> None:
    """List a sweep's trials, best first."""
    from hpo.display import terminal, views
    from hpo.storage.lookup import list_trials
    from hpo.tracking.summary import describe

    objective = open_sweep(settings, sweep, model)
    listed = list_trials(objective.storage, model)[:top]
    terminal.show(describe(objective, listed), views.trials, as_json)


@with_options(settings=store_options)
def best(sweep: SweepName, *, model: ModelFilter = None, as_json: JsonFlag = False, settings: Settings) -> None:
    """Show the best trial and its parameters."""
    from hpo.display import terminal, views
    from hpo.storage.lookup import find_trial
    from hpo.tracking.summary import describe

    objective = open_sweep(settings, sweep, model)
    best_trial = find_trial(objective.storage, model or "best")
    [described] = describe(objective, [best_trial])
    document = {"sweep": sweep, "metric": objective.storage.sweep.metric, **described}
    terminal.show(document, views.trial, as_json)


@with_options(settings=store_options)
def compare(
    sweeps: Annotated[list[str], typer.Argument(metavar="SWEEP...", autocompletion=complete_sweep)],
    *,
    as_json: JsonFlag = False,
    settings: Settings,
) -> None:
    """Set the models of one or more sweeps side by side."""
    from hpo.display import terminal, views
    from hpo.tracking.summary import summarise

    summaries = [summarise(open_sweep(settings, name)) for name in sweeps]
    problems = {(summary["metric"], summary["data_hash"]) for summary in summaries}
    if len(problems) > 1:
        terminal.say("These sweeps differ in metric, data or folds, so their scores are not strictly comparable.")
    terminal.show(summaries, views.comparison, as_json)


@with_options(format_flags=format_options, settings=store_options)
def predict(
    sweep: SweepName,
    table: Annotated[Path, typer.Argument(metavar="FILE", help="The rows to predict.")],
    *,
    out: Annotated[Path, typer.Option("--out", "-o", help="A .csv, .tsv or .parquet file.")],
    proba: Annotated[bool, typer.Option("--proba", help="Write each class's probability.")] = False,
    model: ModelChoice = "ensemble",
    as_json: JsonFlag = False,
    format_flags: Flags,
    settings: Settings,
) -> None:
    """Predict a file's rows with a sweep's model."""
    from joblib import cpu_count

    os.environ.setdefault("OMP_NUM_THREADS", str(cpu_count()))  # OpenMP itself ignores a container's quota

    from hpo.display import terminal
    from hpo.tabular.predict import predict_file
    from hpo.tabular.spec.load import load_format
    from hpo.tabular.stored import StoredTable

    stored = StoredTable(open_sweep(settings, sweep).storage)
    progress = terminal.counter("rows predicted")
    file_format = load_format({"header": stored.sweep.spec.data.header} | format_flags)
    written = predict_file(stored, table, out, file_format, choice=model, proba=proba, progress=progress)
    for notice in written.notices:
        terminal.say(notice)
    document = {
        "sweep": sweep,
        "model": model,
        "rows": written.n_rows,
        "path": str(out),
        "notices": written.notices,
        "drift": [vars(drift) for drift in written.drift],
    }
    terminal.show_text(document, f"Wrote {written.n_rows:,} rows to {out}.", as_json)


@with_options(settings=store_options)
def ui(
    *,
    mlflow_port: Annotated[int, typer.Option(min=1, max=MAX_PORT, help="If taken, the next free one.")] = MLFLOW_PORT,
    dashboard_port: Annotated[int, typer.Option(min=1, max=MAX_PORT, help="Likewise.")] = DASHBOARD_PORT,
    as_json: JsonFlag = False,
    settings: Settings,
) -> None:
    """Start the MLflow UI and the Optuna dashboard on 127.0.0.1."""
    from hpo.display import terminal
    from hpo.servers.ui import serve
    from hpo.storage.database import Database
    from hpo.storage.sweep_storage import sweep_names

    database = Database(settings)
    names = sweep_names(database)
    if not names:
        raise InputError(f"There are no sweeps in {settings.home} yet. Start one with `hpo run`.")
    if database.read_only:
        terminal.say("The home is read-only, so the UIs show a copy of its databases as they are now.")
    else:
        _upgrade_idle_sweeps(database, names)
    # These then act like Ctrl-C, which stops both servers.
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)

    def announce(addresses: dict[str, str]) -> None:
        text = f"MLflow            {addresses['mlflow']}\nOptuna dashboard  {addresses['optuna']}"
        terminal.show_text(addresses, text, as_json)
        terminal.say("Ctrl-C stops both.")

    runs = open_sweep(settings, names[-1]).storage.runs
    experiment = runs.experiment if runs else None
    serve(settings, experiment, mlflow_port, dashboard_port, announce)


def _upgrade_idle_sweeps(database: "Database", names: list[str]) -> None:
    """Upgrade the sweeps that have no workers. One in format 1 would not survive the dashboard's buttons."""
    from hpo.storage.sweep_storage import SweepStorage

    for name in names:
        storage = SweepStorage(database, name).refresh()
        if not storage.workers:
            storage.upgrade()

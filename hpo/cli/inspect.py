"""The commands that read sweeps."""

import os
import signal
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpo.cli.options import Choice, Flags, Json, Name, complete_sweep, file_format, stores, with_options
from hpo.errors import InputError
from hpo.settings import DASHBOARD_PORT, MLFLOW_PORT, Settings

if TYPE_CHECKING:
    from hpo.runtime.objective import Objective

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


@with_options(settings=stores)
def list_sweeps(*, as_json: Json = False, settings: Settings) -> None:
    """List the sweeps."""
    from hpo.display import terminal, views
    from hpo.objectives import open_objective
    from hpo.storage.database import Database
    from hpo.storage.sweep_storage import SweepStorage, sweep_names
    from hpo.tracking.summary import summarise

    database = Database(settings)
    sweeps = [open_objective(SweepStorage.open(database, name)) for name in sweep_names(database)]
    terminal.show([summarise(sweep) for sweep in sweeps], views.sweeps, as_json)


@with_options(settings=stores)
def status(
    sweep: Name,
    *,
    watch: Annotated[bool, typer.Option("--watch", help="Follow the sweep until it has its result.")] = False,
    as_json: Json = False,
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
            time.sleep(1)
            storage.refresh()
    terminal.show(summarise(objective), views.summary, as_json)


@with_options(settings=stores)
def trials(
    sweep: Name,
    *,
    model: ModelFilter = None,
    top: Annotated[int | None, typer.Option(min=1, help="Only the first this many.")] = None,
    as_json: Json = False,
    settings: Settings,
) -> None:
    """List a sweep's trials, best first."""
    from hpo.display import terminal, views
    from hpo.storage.lookup import list_trials
    from hpo.tracking.summary import describe

    objective = open_sweep(settings, sweep, model)
    listed = list_trials(objective.storage, model)[:top]
    terminal.show(describe(objective, listed), views.trials, as_json)


@with_options(settings=stores)
def best(sweep: Name, *, model: ModelFilter = None, as_json: Json = False, settings: Settings) -> None:
    """Show the best trial and its parameters."""
    from hpo.display import terminal, views
    from hpo.storage.lookup import find_trial
    from hpo.tracking.summary import describe

    objective = open_sweep(settings, sweep, model)
    [described] = describe(objective, [find_trial(objective.storage, model or "best")])
    document = {"sweep": sweep, "metric": objective.storage.sweep.metric, **described}
    terminal.show(document, views.trial, as_json)


@with_options(settings=stores)
def compare(
    sweeps: Annotated[list[str], typer.Argument(metavar="SWEEP...", autocompletion=complete_sweep)],
    *,
    as_json: Json = False,
    settings: Settings,
) -> None:
    """Set the models of one or more sweeps side by side."""
    from hpo.display import terminal, views
    from hpo.tracking.summary import summarise

    summaries = [summarise(open_sweep(settings, name)) for name in sweeps]
    if len({(summary["metric"], summary["data_hash"]) for summary in summaries}) > 1:
        terminal.say("These sweeps differ in metric, data or folds, so their scores are not strictly comparable.")
    terminal.show(summaries, views.comparison, as_json)


@with_options(form=file_format, settings=stores)
def predict(
    sweep: Name,
    table: Annotated[Path, typer.Argument(metavar="FILE", help="The rows to predict.")],
    *,
    out: Annotated[Path, typer.Option("--out", "-o", help="A .csv, .tsv or .parquet file.")],
    proba: Annotated[bool, typer.Option("--proba", help="Write each class's probability.")] = False,
    model: Choice = "ensemble",
    as_json: Json = False,
    form: Flags,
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
    stated = load_format({"header": stored.sweep.spec.data.header} | form)
    written = predict_file(stored, table, out, stated, choice=model, proba=proba, progress=progress)
    for notice in written.notices:
        terminal.say(notice)
    document = {"sweep": sweep, "model": model, "rows": written.n_rows, "path": str(out)}
    document |= {"notices": written.notices, "drift": [vars(drift) for drift in written.drift]}
    terminal.show(document, lambda _: f"Wrote {written.n_rows:,} rows to {out}.", as_json)


@with_options(settings=stores)
def ui(
    *,
    mlflow_port: Annotated[int, typer.Option(min=1, max=65_535, help="If taken, the next free one.")] = MLFLOW_PORT,
    dashboard_port: Annotated[int, typer.Option(min=1, max=65_535, help="Likewise.")] = DASHBOARD_PORT,
    as_json: Json = False,
    settings: Settings,
) -> None:
    """Start the MLflow UI and the Optuna dashboard on 127.0.0.1."""
    from hpo.display import terminal
    from hpo.servers.ui import serve
    from hpo.storage.database import Database
    from hpo.storage.sweep_storage import SweepStorage, sweep_names

    database = Database(settings)
    names = sweep_names(database)
    if not names:
        raise InputError(f"There are no sweeps in {settings.home} yet. Start one with `hpo run`.")
    if database.read_only:
        terminal.say("The home is read-only, so the UIs show a copy of its databases as they are now.")
    else:
        for storage in (SweepStorage(database, name).refresh() for name in names):
            if not storage.workers:
                storage.upgrade()  # a sweep in format 1 would not survive the dashboard's buttons
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    def announce(addresses: dict[str, str]) -> None:
        terminal.show(addresses, lambda a: f"MLflow            {a['mlflow']}\nOptuna dashboard  {a['optuna']}", as_json)
        terminal.say("Ctrl-C stops both.")

    runs = open_sweep(settings, names[-1]).storage.runs
    serve(settings, runs.experiment if runs else None, mlflow_port, dashboard_port, announce)

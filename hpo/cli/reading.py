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
    from hpo.stores.ledger import Ledger

ModelFilter = Annotated[str | None, typer.Option(help="Only this model's trials.")]


def open_sweep(settings: Settings, name: str, model: str | None = None) -> "Ledger":
    """Return a stored sweep. With `model`, it must have a study of that model."""
    from hpo.stores.database import Database
    from hpo.stores.ledger import Ledger

    ledger = Ledger.open(Database(settings), name)
    if model is not None:
        from hpo.results.summary import require_study

        require_study(ledger, model)
    return ledger


@with_options(settings=stores)
def list_sweeps(*, as_json: Json = False, settings: Settings) -> None:
    """List the sweeps."""
    from hpo.cli import display, views
    from hpo.results.summary import summarise
    from hpo.stores.database import Database
    from hpo.stores.ledger import Ledger, sweep_names

    database = Database(settings)
    display.show([summarise(Ledger(database, name).refresh()) for name in sweep_names(database)], views.sweeps, as_json)


@with_options(settings=stores)
def status(
    sweep: Name,
    *,
    watch: Annotated[bool, typer.Option("--watch", help="Follow the sweep until it has its result.")] = False,
    as_json: Json = False,
    settings: Settings,
) -> None:
    """Show a sweep's progress, workers and leaders."""
    from hpo.cli import display, views
    from hpo.results.summary import summarise

    ledger = open_sweep(settings, sweep)
    with views.Progress() as progress:
        while watch and (ledger.unpublished() or not ledger.clock.concluded):
            progress.update(ledger)
            time.sleep(1)
            ledger.refresh()
    display.show(summarise(ledger), views.summary, as_json)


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
    from hpo.cli import display, views
    from hpo.results.summary import describe, list_trials

    ledger = open_sweep(settings, sweep, model)
    display.show(describe(ledger, list_trials(ledger, model)[:top]), views.trials, as_json)


@with_options(settings=stores)
def best(sweep: Name, *, model: ModelFilter = None, as_json: Json = False, settings: Settings) -> None:
    """Show the best trial and its parameters."""
    from hpo.cli import display, views
    from hpo.results.summary import describe, find_trial

    ledger = open_sweep(settings, sweep, model)
    document = {
        "sweep": sweep,
        "metric": ledger.sweep.metric,
        **describe(ledger, [find_trial(ledger, model or "best")])[0],
    }
    display.show(document, views.trial, as_json)


@with_options(settings=stores)
def compare(
    sweeps: Annotated[list[str], typer.Argument(metavar="SWEEP...", autocompletion=complete_sweep)],
    *,
    as_json: Json = False,
    settings: Settings,
) -> None:
    """Set the models of one or more sweeps side by side."""
    from hpo.cli import display, views
    from hpo.results.summary import summarise

    summaries = [summarise(open_sweep(settings, name)) for name in sweeps]
    if len({(summary["metric"], summary["data_hash"]) for summary in summaries}) > 1:
        display.say("These sweeps differ in metric, data or folds, so their scores are not strictly comparable.")
    display.show(summaries, views.comparison, as_json)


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

    from hpo.cli import display
    from hpo.results.predict import predict_file
    from hpo.spec.load import load_format

    ledger = open_sweep(settings, sweep)
    progress = display.counter("rows predicted")
    stated = load_format({"header": ledger.sweep.spec.data.header} | form)
    written = predict_file(ledger, table, out, stated, choice=model, proba=proba, progress=progress)
    for notice in written.notices:
        display.say(notice)
    document = {"sweep": sweep, "model": model, "rows": written.n_rows, "path": str(out)}
    document |= {"notices": written.notices, "drift": [vars(drift) for drift in written.drift]}
    display.show(document, lambda _: f"Wrote {written.n_rows:,} rows to {out}.", as_json)


@with_options(settings=stores)
def ui(
    *,
    mlflow_port: Annotated[int, typer.Option(min=1, max=65_535, help="If taken, the next free one.")] = MLFLOW_PORT,
    dashboard_port: Annotated[int, typer.Option(min=1, max=65_535, help="Likewise.")] = DASHBOARD_PORT,
    as_json: Json = False,
    settings: Settings,
) -> None:
    """Start the MLflow UI and the Optuna dashboard on 127.0.0.1."""
    from hpo.cli import display
    from hpo.stores.database import Database
    from hpo.stores.ledger import Ledger, sweep_names
    from hpo.ui import serve

    database = Database(settings)
    names = sweep_names(database)
    if not names:
        raise InputError(f"There are no sweeps in {settings.home} yet. Start one with `hpo run`.")
    if database.read_only:
        display.say("The home is read-only, so the UIs show a copy of its databases as they are now.")
    else:
        for ledger in (Ledger(database, name).refresh() for name in names):
            if not ledger.workers:
                ledger.upgrade()  # a sweep in format 1 would not survive the dashboard's buttons
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)

    def announce(addresses: dict[str, str]) -> None:
        display.show(addresses, lambda a: f"MLflow            {a['mlflow']}\nOptuna dashboard  {a['optuna']}", as_json)
        display.say("Ctrl-C stops both.")

    runs = open_sweep(settings, names[-1]).runs
    serve(settings, runs.experiment if runs else None, mlflow_port, dashboard_port, announce)

"""The commands that prepare, start and stop sweeps."""

import signal
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpo import STARTED
from hpo.cli.options import (
    Device,
    Flags,
    Json,
    Name,
    Ray,
    Source,
    Workers,
    file_format,
    split,
    stores,
    sweep_flags,
    with_options,
)
from hpo.errors import HpoError, InputError, hint
from hpo.settings import Settings

if TYPE_CHECKING:
    from hpo.data.prepare import Prepared
    from hpo.spec.types import Spec
    from hpo.stores.ledger import Ledger
    from hpo.work.crew import Crew
    from hpo.work.worker import Worker


def _load(source: Path, flags: Flags, form: Flags) -> "Spec":
    from hpo.spec.load import load_spec

    return load_spec(source, flags | {f"data.{key}": value for key, value in form.items()})


def _prepare(spec: "Spec", crew: "Crew | None" = None) -> "Prepared":
    """`crew` is cut down to the trials that fit in memory at once."""
    from hpo.data.prepare import prepare
    from hpo.memory import available_bytes, trials_that_fit

    prepared = prepare(spec)
    n_trials = trials_that_fit(prepared, available_bytes())
    if crew:
        crew.shrink(n_trials)
    return prepared


def _leave_on_signals(worker: "Worker") -> list[int]:
    """Returns a list that gains the signal, if one comes."""
    received: list[int] = []

    def leave(number: int, _: object) -> None:
        received.append(number)
        worker.leaving = True

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, leave)
    return received


def _require_model(ledger: "Ledger") -> None:
    if not ledger.count("complete"):
        ended = ledger.having("failed") or ledger.having("pruned")
        why = f" The last, {ended[-1].name}, {ended[-1].state}: {ended[-1].why}" if ended else ""
        raise HpoError(f"No trial of {ledger.name!r} completed.{why}")


@with_options(flags=sweep_flags, form=file_format, settings=stores)
def run(
    source: Source, *, flags: Flags, workers: Workers = None, device: Device = "auto", ray: Ray = None,
    as_json: Json = False, form: Flags, settings: Settings,
) -> None:  # fmt: skip
    """Start or resume a sweep on this machine, or on a Ray cluster."""
    from hpo.work.crew import Crew
    from trainers import FAMILIES

    spec = _load(source, flags, form)
    models = [model for model in FAMILIES if model in spec.models]
    with Crew(0 if ray else workers, device, models, all_cores=True) as crew, ExitStack() as stack:
        from hpo.cli import display, views
        from hpo.results.summary import summarise
        from hpo.work.on_ray import cluster
        from hpo.work.submit import connect, submit
        from hpo.work.worker import Worker, stop_sweep

        prepared = _prepare(spec, None if workers else crew)
        views.introduce(prepared)
        crew.check_device()
        launch = stack.enter_context(cluster(ray, workers, device)) if ray else None
        ledger = submit(database := connect(settings), prepared, STARTED)
        del prepared
        check_cluster = launch(settings, spec.name) if launch else lambda: None
        worker = Worker(database, crew, spec.name, display.say)
        received, progress = _leave_on_signals(worker), stack.enter_context(views.Progress())

        def on_tick() -> None:
            check_cluster()
            progress.update(worker.ledger)

        worker.run(on_tick, keeps_time=True)
        if ray and received:  # so that the workers hand back their trials before Ray ends them
            stop_sweep(database, spec.name, display.say)
    ledger.refresh()
    views.warn_of_leftovers(ledger)
    if not received:
        _require_model(ledger)
    display.show(summarise(ledger), views.summary, as_json)
    if received:
        display.say("Stopped. Run the same command to resume.")
        raise typer.Exit(128 + received[0])
    display.say(f"Next: hpo predict {spec.name} FILE -o predictions.csv    or    hpo ui")


@with_options(flags=sweep_flags, form=file_format, settings=stores)
def submit(source: Source, *, flags: Flags, as_json: Json = False, form: Flags, settings: Settings) -> None:
    """Register a sweep and upload its table, for workers to run."""
    from hpo.cli import display, views
    from hpo.results.summary import summarise
    from hpo.work import submit as submitting

    prepared = _prepare(_load(source, flags, form))
    views.introduce(prepared)
    ledger = submitting.submit(submitting.connect(settings), prepared, None)

    from hpo.stores.tracker import publish

    publish(settings, ledger.name, ledger.sweep.key)
    display.show(summarise(ledger.refresh()), lambda _: f"Submitted {ledger.name}.", as_json)
    display.say(f"Next: hpo worker {ledger.name}    or    hpo status {ledger.name} --watch")


@with_options(settings=stores)
def worker(
    sweep: Annotated[str | None, typer.Argument(help="Serve this sweep and exit. [default: all, for ever]")] = None,
    *,
    models: Annotated[str | None, typer.Option(help="Take only these models' trials, as a,b.")] = None,
    workers: Workers = None,
    device: Device = "auto",
    settings: Settings,
) -> None:
    """Run trials of submitted sweeps."""
    from hpo.work.crew import Crew
    from trainers import FAMILIES

    taken = split(models) or list(FAMILIES)
    if unknown := [model for model in taken if model not in FAMILIES]:
        raise InputError(f"--models: unknown model {unknown[0]!r}. {hint(unknown[0], FAMILIES)}")
    with Crew(workers, device, taken) as crew:
        from hpo.cli import display, views
        from hpo.work.submit import connect
        from hpo.work.worker import Worker

        crew.check_device()
        serving = Worker(connect(settings), crew, sweep, display.say)
        received, log = _leave_on_signals(serving), views.TrialLog(serving.name)
        display.say(f"Worker {serving.name}: {len(crew.slots)} trials at once, of {', '.join(taken)}.")
        serving.run(lambda: log.update(duty.ledger for duty in serving.duties.values()))
    if received:
        raise typer.Exit(130 if received[0] == signal.SIGINT else 0)
    if not serving.ledger.clock.stopped:
        _require_model(serving.ledger)


@with_options(settings=stores)
def stop(sweep: Name, *, as_json: Json = False, settings: Settings) -> None:
    """End a sweep: workers drop their running trials, and the ensemble is built from the rest."""
    from hpo.cli import display, views
    from hpo.results.summary import summarise
    from hpo.stores.database import Database
    from hpo.work.worker import stop_sweep

    display.show(summarise(stop_sweep(Database(settings), sweep, display.say)), views.summary, as_json)


@with_options(flags=sweep_flags, form=file_format)
def check(source: Source, *, flags: Flags, as_json: Json = False, form: Flags) -> None:
    """Read and validate everything, train nothing, and show how each column was understood."""
    from hpo.cli import display, views
    from hpo.data.report import describe_table

    display.show(describe_table(_prepare(_load(source, flags, form))), views.columns, as_json)


@with_options(flags=sweep_flags, form=file_format)
def init(
    table: Annotated[Path, typer.Argument(metavar="FILE", help="The table.")],
    *,
    flags: Flags,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="[default: NAME.yaml]")] = None,
    as_json: Json = False,
    form: Flags,
) -> None:
    """Write a commented sweep file for a table."""
    from hpo.cli import display
    from hpo.spec.template import sweep_file

    prepared = _prepare(_load(table, flags, form))
    out = out or Path(f"{prepared.spec.name}.yaml")
    if out.exists():
        raise InputError(f"{out} exists. Remove it, or choose another name with -o.")
    if out.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"A sweep file's name ends in .yaml; found {out}.")
    out.write_text(sweep_file(prepared, out.parent), "utf-8")
    display.show({"sweep": prepared.spec.name, "path": str(out)}, lambda _: f"Wrote {out}.", as_json)
    display.say(f"Next: hpo run {out}")

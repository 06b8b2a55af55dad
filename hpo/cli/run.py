"""The commands that prepare, start and stop sweeps."""

import signal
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
from hpo.errors import InputError, hint
from hpo.settings import Settings
from hpo.trust import Trust

if TYPE_CHECKING:
    from hpo.tabular.data.prepare import Prepared
    from hpo.tabular.spec.types import TableSpec


def _load(source: Path, flags: Flags, form: Flags) -> tuple["TableSpec", Trust]:
    from hpo.tabular.spec.code import trust_of
    from hpo.tabular.spec.load import load_spec

    spec = load_spec(source, flags | {f"data.{key}": value for key, value in form.items()})
    return spec, trust_of(spec, source)


def _prepare(source: Path, flags: Flags, form: Flags) -> tuple["Prepared", Trust]:
    from hpo.tabular.data.prepare import prepare
    from hpo.tabular.memory import available_bytes, trials_that_fit

    spec, trust = _load(source, flags, form)
    trials_that_fit(prepared := prepare(spec, trust), available_bytes())
    return prepared, trust


@with_options(flags=sweep_flags, form=file_format, settings=stores)
def run(
    source: Source, *, flags: Flags, workers: Workers = None, device: Device = "auto", ray: Ray = None,
    as_json: Json = False, form: Flags, settings: Settings,
) -> None:  # fmt: skip
    """Start or resume a sweep on this machine, or on a Ray cluster."""
    from hpo.runtime.pool import ProcessPool
    from hpo.tabular.workload import table_workload

    spec, trust = _load(source, flags, form)
    settings = settings.trusting(trust)
    workload = table_workload(list(spec.models), settings.trust)
    with ProcessPool(0 if ray else workers, device, workload, all_cores=True) as pool:
        from hpo.display import terminal, views
        from hpo.launch.local import run_sweep
        from hpo.launch.on_ray import RayOptions
        from hpo.tracking.summary import summarise

        on_ray = RayOptions(ray, workers, on_gpus=device == "cuda") if ray else None
        with views.Progress() as progress:
            ending = run_sweep(spec, settings, pool, progress, STARTED, workers=workers, ray=on_ray)
    terminal.show(summarise(ending.objective), views.summary, as_json)
    if ending.signal:
        terminal.say("Stopped. Run the same command to resume.")
        raise typer.Exit(128 + ending.signal)
    terminal.say(
        f"Next: hpo predict {spec.name} FILE -o predictions.csv    or    hpo report {spec.name}    or    hpo ui"
    )


@with_options(flags=sweep_flags, form=file_format, settings=stores)
def submit(source: Source, *, flags: Flags, as_json: Json = False, form: Flags, settings: Settings) -> None:
    """Register a sweep and upload its table, for workers to run."""
    from hpo.display import terminal, views
    from hpo.objectives import open_objective
    from hpo.runtime.connect import check_artifacts, connect
    from hpo.tabular.submission import submit_table
    from hpo.tracking.summary import summarise

    prepared, trust = _prepare(source, flags, form)
    settings = settings.trusting(trust)
    views.introduce(prepared)
    database = connect(settings)
    check_artifacts(settings, prepared.spec.name, for_other_machines=True)
    storage = submit_table(database, prepared, started=None)

    from hpo.tracking.publisher import publish

    publish(settings, storage.name, storage.sweep.key, open_objective)
    terminal.show(summarise(open_objective(storage.refresh())), lambda _: f"Submitted {storage.name}.", as_json)
    terminal.say(f"Next: hpo worker {storage.name}    or    hpo status {storage.name} --watch")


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
    from hpo.runtime.pool import ProcessPool
    from hpo.tabular.workload import table_workload
    from trainers import FAMILIES

    taken = split(models) or None
    settings = settings.trusting(Trust(closed=True))
    # With code allowed, any other name may be that of a user's own model.
    if not settings.trust.modules and (unknown := [model for model in taken or () if model not in FAMILIES]):
        raise InputError(f"--models: unknown model {unknown[0]!r}. {hint(unknown[0], FAMILIES)}")
    with ProcessPool(workers, device, table_workload(taken, settings.trust)) as pool:
        from hpo.display import terminal, views
        from hpo.launch.local import leaving_on_signals, require_complete_trial
        from hpo.objectives import open_objective
        from hpo.runtime.connect import connect
        from hpo.runtime.worker import Worker

        pool.find_gpus()
        serving = Worker(connect(settings, pool.publisher), pool, open_objective, sweep, terminal.say)
        with leaving_on_signals(serving) as received:
            log = views.TrialLog(serving.name)
            terminal.say(
                f"Worker {serving.name}: {len(pool.slots)} trials at once, of {', '.join(taken or ['any model'])}."
            )
            serving.run(lambda: log.update(runner.storage for runner in serving.runners.values()))
    if received:
        raise typer.Exit(130 if received[0] == signal.SIGINT else 0)
    storage = serving.objective.storage
    if not storage.clock.stopped:
        require_complete_trial(storage)


@with_options(settings=stores)
def stop(sweep: Name, *, as_json: Json = False, settings: Settings) -> None:
    """End a sweep: workers drop their running trials, and the ensemble is built from the rest."""
    from hpo.display import terminal, views
    from hpo.launch.local import stop_sweep
    from hpo.storage.database import Database
    from hpo.tracking.summary import summarise

    terminal.show(summarise(stop_sweep(Database(settings), sweep, terminal.say)), views.summary, as_json)


@with_options(flags=sweep_flags, form=file_format)
def check(source: Source, *, flags: Flags, as_json: Json = False, form: Flags) -> None:
    """Read and validate everything, train nothing, and show how each column was understood."""
    from hpo.display import terminal, views
    from hpo.tabular.data.report import describe_table

    terminal.show(describe_table(_prepare(source, flags, form)[0]), views.columns, as_json)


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
    from hpo.display import terminal
    from hpo.tabular.spec.template import sweep_file

    prepared, _ = _prepare(table, flags, form)
    out = out or Path(f"{prepared.spec.name}.yaml")
    if out.exists():
        raise InputError(f"{out} exists. Remove it, or choose another name with -o.")
    if out.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"A sweep file's name ends in .yaml; found {out}.")
    out.write_text(sweep_file(prepared, out.parent), "utf-8")
    terminal.show({"sweep": prepared.spec.name, "path": str(out)}, lambda _: f"Wrote {out}.", as_json)
    terminal.say(f"Next: hpo run {out}")

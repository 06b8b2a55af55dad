"""The commands that prepare, start and stop sweeps."""

import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpo import STARTED
from hpo.cli.options import (
    Device,
    Flags,
    JsonFlag,
    RayAddress,
    Source,
    SweepName,
    Workers,
    format_options,
    split_commas,
    store_options,
    sweep_options,
    with_options,
)
from hpo.errors import InputError, hint
from hpo.settings import Settings
from hpo.trust import Trust

if TYPE_CHECKING:
    from hpo.tabular.data.prepare import Prepared
    from hpo.tabular.spec.types import TableSpec

_SIGNAL_EXIT_BASE = 128  # by the shell's convention, a command that a signal ends exits with this plus its number


def _load_spec(source: Path, flags: Flags, format_flags: Flags) -> tuple["TableSpec", Trust]:
    """Return the sweep's spec with the flags applied, and the code that it may import."""
    from hpo.tabular.spec.code import trust_of
    from hpo.tabular.spec.load import load_spec

    data_flags = {f"data.{key}": value for key, value in format_flags.items()}
    spec = load_spec(source, flags | data_flags)
    return spec, trust_of(spec, source)


def _prepare_table(source: Path, flags: Flags, format_flags: Flags) -> tuple["Prepared", Trust]:
    """Read and check the sweep's table. Return it, and the code that the sweep may import."""
    from hpo.tabular.data.prepare import prepare
    from hpo.tabular.memory import available_bytes, trials_that_fit

    spec, trust = _load_spec(source, flags, format_flags)
    prepared = prepare(spec, trust)
    trials_that_fit(prepared, available_bytes())  # raises if not even one trial fits in memory
    return prepared, trust


@with_options(flags=sweep_options, format_flags=format_options, settings=store_options)
def run(
    source: Source,
    *,
    flags: Flags,
    workers: Workers = None,
    device: Device = "auto",
    ray: RayAddress = None,
    as_json: JsonFlag = False,
    format_flags: Flags,
    settings: Settings,
) -> None:
    """Start or resume a sweep on this machine, or on a Ray cluster."""
    from hpo.runtime.pool import ProcessPool
    from hpo.tabular.workload import table_workload

    spec, trust = _load_spec(source, flags, format_flags)
    settings = settings.trusting(trust)
    workload = table_workload(list(spec.models), settings.trust)
    local_workers = 0 if ray else workers
    with ProcessPool(local_workers, device, workload, all_cores=True) as pool:
        # These imports are slow, so they run while the pool's processes start.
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
        raise typer.Exit(_SIGNAL_EXIT_BASE + ending.signal)
    terminal.say(
        f"Next: hpo predict {spec.name} FILE -o predictions.csv    or    hpo report {spec.name}    or    hpo ui"
    )


@with_options(flags=sweep_options, format_flags=format_options, settings=store_options)
def submit(source: Source, *, flags: Flags, as_json: JsonFlag = False, format_flags: Flags, settings: Settings) -> None:
    """Register a sweep and upload its table, for workers to run."""
    from hpo.display import terminal, views
    from hpo.objectives import open_objective
    from hpo.runtime.connect import check_artifacts, connect
    from hpo.tabular.submission import submit_table
    from hpo.tracking.summary import summarise

    prepared, trust = _prepare_table(source, flags, format_flags)
    settings = settings.trusting(trust)
    views.introduce(prepared)
    database = connect(settings)
    check_artifacts(settings, prepared.spec.name, for_other_machines=True)
    storage = submit_table(database, prepared, started=None)

    from hpo.tracking.publisher import publish

    publish(settings, storage.name, storage.sweep.key, open_objective)
    summary = summarise(open_objective(storage.refresh()))
    terminal.show_text(summary, f"Submitted {storage.name}.", as_json)
    terminal.say(f"Next: hpo worker {storage.name}    or    hpo status {storage.name} --watch")


@with_options(settings=store_options)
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

    model_names = split_commas(models) or None
    settings = settings.trusting(Trust(closed=True))
    # With code allowed, any other name may be that of a user's own model.
    if model_names and not settings.trust.modules:
        _require_built_in(model_names)
    workload = table_workload(model_names, settings.trust)
    with ProcessPool(workers, device, workload) as pool:
        # These imports are slow, so they run while the pool's processes start.
        from hpo.display import terminal, views
        from hpo.launch.local import leaving_on_signals, require_complete_trial
        from hpo.objectives import open_objective
        from hpo.runtime.connect import connect
        from hpo.runtime.worker import Worker

        pool.find_gpus()
        database = connect(settings, pool.publisher)
        this_worker = Worker(database, pool, open_objective, sweep, terminal.say)
        log = views.TrialLog(this_worker.name)

        def log_finished_trials() -> None:
            log.update(runner.storage for runner in this_worker.runners.values())

        with leaving_on_signals(this_worker) as signals:
            accepted = ", ".join(model_names) if model_names else "any model"
            terminal.say(f"Worker {this_worker.name}: {len(pool.slots)} trials at once, of {accepted}.")
            this_worker.run(log_finished_trials)
    if signals:
        # Any signal but Ctrl-C is a normal way to shut a worker down.
        was_interrupted = signals[0] == signal.SIGINT
        raise typer.Exit(_SIGNAL_EXIT_BASE + signal.SIGINT.value if was_interrupted else 0)
    storage = this_worker.objective.storage
    if not storage.clock.stopped:
        require_complete_trial(storage)


def _require_built_in(model_names: list[str]) -> None:
    """Raise an InputError at the first name that is not a built-in model's."""
    from trainers import FAMILIES

    for name in model_names:
        if name not in FAMILIES:
            raise InputError(f"--models: unknown model {name!r}. {hint(name, FAMILIES)}")


@with_options(settings=store_options)
def stop(sweep: SweepName, *, as_json: JsonFlag = False, settings: Settings) -> None:
    """End a sweep: workers drop their running trials, and the ensemble is built from the rest."""
    from hpo.display import terminal, views
    from hpo.launch.stop import stop_sweep
    from hpo.storage.database import Database
    from hpo.tracking.summary import summarise

    objective = stop_sweep(Database(settings), sweep, terminal.say)
    terminal.show(summarise(objective), views.summary, as_json)


@with_options(flags=sweep_options, format_flags=format_options)
def check(source: Source, *, flags: Flags, as_json: JsonFlag = False, format_flags: Flags) -> None:
    """Read and validate everything, train nothing, and show how each column was understood."""
    from hpo.display import terminal, views
    from hpo.tabular.data.report import describe_table

    prepared, _ = _prepare_table(source, flags, format_flags)
    terminal.show(describe_table(prepared), views.columns, as_json)


@with_options(flags=sweep_options, format_flags=format_options)
def init(
    table: Annotated[Path, typer.Argument(metavar="FILE", help="The table.")],
    *,
    flags: Flags,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="[default: NAME.yaml]")] = None,
    as_json: JsonFlag = False,
    format_flags: Flags,
) -> None:
    """Write a commented sweep file for a table."""
    from hpo.display import terminal
    from hpo.tabular.spec.template import sweep_file

    prepared, _ = _prepare_table(table, flags, format_flags)
    out = out or Path(f"{prepared.spec.name}.yaml")
    if out.exists():
        raise InputError(f"{out} exists. Remove it, or choose another name with -o.")
    if out.suffix.lower() not in (".yaml", ".yml"):
        raise InputError(f"A sweep file's name ends in .yaml; found {out}.")
    out.write_text(sweep_file(prepared, out.parent), "utf-8")
    terminal.show_text({"sweep": prepared.spec.name, "path": str(out)}, f"Wrote {out}.", as_json)
    terminal.say(f"Next: hpo run {out}")

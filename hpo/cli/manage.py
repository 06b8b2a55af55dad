"""The commands that explain, export and tidy sweeps."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from hpo.cli.inspect import open_sweep
from hpo.cli.options import Choice, Json, Name, stores, with_options
from hpo.errors import InputError
from hpo.settings import Settings


@with_options(settings=stores)
def report(
    sweep: Name,
    *,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="An .html file. [default: SWEEP.html]")] = None,
    model: Choice = "ensemble",
    learning_curve: Annotated[bool, typer.Option("--learning-curve", help="Refit on fewer rows too.")] = False,
    predictions: Annotated[Path | None, typer.Option(help="Save the out-of-fold predictions here.")] = None,
    importances: Annotated[Path | None, typer.Option(help="Save the feature importances here.")] = None,
    as_json: Json = False,
    settings: Settings,
) -> None:
    """Explain a sweep's result in one page that works offline."""
    from hpo.display import terminal
    from hpo.report import Request
    from hpo.report.page import write_report

    request = Request(out or Path(f"{sweep}.html"), model, learning_curve, predictions, importances)
    document = write_report(settings, sweep, request)
    terminal.show(document, lambda found: "\n".join([*found["answer"], f"Wrote {', '.join(found['paths'])}."]), as_json)


@with_options(settings=stores)
def export(
    sweep: Name,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    *,
    register: Annotated[str | None, typer.Option(metavar="NAME", help="Add it to the model registry too.")] = None,
    model: Choice = "ensemble",
    as_json: Json = False,
    settings: Settings,
) -> None:
    """Write a sweep's model as an MLflow pyfunc that runs without hpo."""
    from hpo.display import terminal
    from hpo.tracking import registry

    uri = registry.export(open_sweep(settings, sweep), model, folder, register)
    text = f"Wrote {folder}." + f" Registered {uri}." * bool(uri)
    terminal.show({"sweep": sweep, "model": model, "path": str(folder), "registered": uri}, lambda _: text, as_json)
    terminal.say(f"Next: mlflow models serve -m {folder} --env-manager local")


@with_options(settings=stores)
def gc(
    sweep: Name,
    *,
    keep: Annotated[int, typer.Option(min=1, help="Leaders of each model to keep, besides the ensemble.")] = 3,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would free.")] = False,
    as_json: Json = False,
    settings: Settings,
) -> None:
    """Drop the checkpoints that are neither among the leaders nor in the ensemble."""
    from hpo.display import terminal
    from hpo.tracking.cleanup import collect_garbage

    n_dropped, n_bytes = collect_garbage(open_sweep(settings, sweep), keep, dry_run=dry_run)
    text = f"{'Would drop' if dry_run else 'Dropped'} {n_dropped:,} checkpoints, freeing {n_bytes / 1e6:,.1f} MB."
    terminal.show({"sweep": sweep, "checkpoints": n_dropped, "bytes": n_bytes}, lambda _: text, as_json)


@with_options(settings=stores)
def delete(
    sweep: Name,
    *,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: Json = False,
    settings: Settings,
) -> None:
    """Remove a sweep from Optuna and MLflow, and free its name."""
    from hpo.display import terminal
    from hpo.tracking.cleanup import delete_sweep, open_for_deletion

    storage = open_for_deletion(settings, sweep)
    if not yes:
        print(
            f"Delete {sweep!r}, with its {len(storage.trials):,} trials and its models? [y/N] ",
            end="",
            file=sys.stderr,
            flush=True,
        )
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise InputError("Nothing was deleted. Answer y, or give --yes.")

    kept = delete_sweep(storage.refresh())
    text = f"Deleted {sweep}."
    if kept:
        text += f" Its registered models stay: {', '.join(kept)}."
    terminal.show({"sweep": sweep, "registered": kept}, lambda _: text, as_json)


def schema() -> None:
    """Print the JSON Schema of sweep files, for editors."""
    from hpo.tabular.spec.json_schema import json_schema

    print(json.dumps(json_schema(), indent=1))

"""The commands that explain, export and tidy sweeps."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from hpo.cli.inspect import open_sweep
from hpo.cli.options import JsonFlag, ModelChoice, SweepName, store_options, with_options
from hpo.errors import InputError
from hpo.settings import Settings

_BYTES_PER_MB = 1e6


@with_options(settings=store_options)
def report(
    sweep: SweepName,
    *,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="An .html file. [default: SWEEP.html]")] = None,
    model: ModelChoice = "ensemble",
    learning_curve: Annotated[bool, typer.Option("--learning-curve", help="Refit on fewer rows too.")] = False,
    predictions: Annotated[Path | None, typer.Option(help="Save the out-of-fold predictions here.")] = None,
    importances: Annotated[Path | None, typer.Option(help="Save the feature importances here.")] = None,
    as_json: JsonFlag = False,
    settings: Settings,
) -> None:
    """Explain a sweep's result in one page that works offline."""
    from hpo.display import terminal
    from hpo.report import Request
    from hpo.report.page import write_report

    request = Request(
        out=out or Path(f"{sweep}.html"),
        model=model,
        learning_curve=learning_curve,
        predictions=predictions,
        importances=importances,
    )
    document = write_report(settings, sweep, request)
    paths = ", ".join(document["paths"])
    lines = [*document["answer"], f"Wrote {paths}."]
    terminal.show_text(document, "\n".join(lines), as_json)


@with_options(settings=store_options)
def export(
    sweep: SweepName,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    *,
    register: Annotated[str | None, typer.Option(metavar="NAME", help="Add it to the model registry too.")] = None,
    model: ModelChoice = "ensemble",
    as_json: JsonFlag = False,
    settings: Settings,
) -> None:
    """Write a sweep's model as an MLflow pyfunc that runs without hpo."""
    from hpo.display import terminal
    from hpo.tracking import registry

    uri = registry.export(open_sweep(settings, sweep), model, folder, register)
    text = f"Wrote {folder}."
    if uri:
        text += f" Registered {uri}."
    document = {"sweep": sweep, "model": model, "path": str(folder), "registered": uri}
    terminal.show_text(document, text, as_json)
    terminal.say(f"Next: mlflow models serve -m {folder} --env-manager local")


@with_options(settings=store_options)
def gc(
    sweep: SweepName,
    *,
    keep: Annotated[int, typer.Option(min=1, help="Leaders of each model to keep, besides the ensemble.")] = 3,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what it would free.")] = False,
    as_json: JsonFlag = False,
    settings: Settings,
) -> None:
    """Drop the checkpoints that are neither among the leaders nor in the ensemble."""
    from hpo.display import terminal
    from hpo.tracking.cleanup import collect_garbage

    n_dropped, n_bytes = collect_garbage(open_sweep(settings, sweep), keep, dry_run=dry_run)
    verb = "Would drop" if dry_run else "Dropped"
    text = f"{verb} {n_dropped:,} checkpoints, freeing {n_bytes / _BYTES_PER_MB:,.1f} MB."
    terminal.show_text({"sweep": sweep, "checkpoints": n_dropped, "bytes": n_bytes}, text, as_json)


@with_options(settings=store_options)
def delete(
    sweep: SweepName,
    *,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    as_json: JsonFlag = False,
    settings: Settings,
) -> None:
    """Remove a sweep from Optuna and MLflow, and free its name."""
    from hpo.display import terminal
    from hpo.tracking.cleanup import delete_sweep, open_for_deletion

    storage = open_for_deletion(settings, sweep)
    if not yes:
        question = f"Delete {sweep!r}, with its {len(storage.trials):,} trials and its models?"
        if not _confirm(question):
            raise InputError("Nothing was deleted. Answer y, or give --yes.")

    registered = delete_sweep(storage.refresh())
    text = f"Deleted {sweep}."
    if registered:
        text += f" Its registered models stay: {', '.join(registered)}."
    terminal.show_text({"sweep": sweep, "registered": registered}, text, as_json)


def _confirm(question: str) -> bool:
    """Ask a question on stderr, and return whether the answer is yes."""
    # `typer.confirm` writes the end of its prompt to stdout, and exits with another code when there is no input.
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline().strip().lower()
    return answer in ("y", "yes")


def schema() -> None:
    """Print the JSON Schema of sweep files, for editors."""
    from hpo.tabular.spec.json_schema import json_schema

    print(json.dumps(json_schema(), indent=1))

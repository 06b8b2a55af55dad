"""The `hpo` command. Commands import what they need when they run, so that `--help` is instant."""

import os
import sys
from typing import Annotated

import typer

from hpo import __version__, garbage
from hpo.cli import inspect, manage, run
from hpo.errors import HpoError
from hpo.redaction import redact

app = typer.Typer(
    help="Tune MLPs, LightGBM and XGBoost on a table, with every trial in Optuna and MLflow.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (run.run, run.init, run.check, run.submit, run.worker, run.stop):
    app.command()(command)
app.command("list")(inspect.list_sweeps)
for command in (inspect.status, inspect.trials, inspect.best, inspect.compare, inspect.predict, inspect.ui):
    app.command()(command)
for command in (manage.report, manage.export, manage.gc, manage.delete, manage.schema):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"hpo {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    garbage.defer()
    # NumPy would otherwise start a thread for each core of the host, beside the trials.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        app(prog_name="hpo")
    except (HpoError, OSError) as error:
        from hpo.display.terminal import plain

        print(f"Error: {plain(redact(str(error)), keep_lines=True)}", file=sys.stderr, flush=True)
        # After an error in a file, pyarrow may still be reading ahead, and it aborts if Python shuts down under it.
        os._exit(error.exit_code if isinstance(error, HpoError) else 1)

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

# `hpo --help` lists the commands in this order.
app.command()(run.run)
app.command()(run.init)
app.command()(run.check)
app.command()(run.submit)
app.command()(run.worker)
app.command()(run.stop)
app.command("list")(inspect.list_sweeps)
app.command()(inspect.status)
app.command()(inspect.trials)
app.command()(inspect.best)
app.command()(inspect.compare)
app.command()(inspect.predict)
app.command()(inspect.ui)
app.command()(manage.report)
app.command()(manage.export)
app.command()(manage.gc)
app.command()(manage.delete)
app.command()(manage.schema)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"hpo {__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Declare the options that come before a command's name."""


def main() -> None:
    """Run the command line, and turn an expected error into a message and an exit code."""
    garbage.defer()
    # NumPy would otherwise start a thread for each core of the host, beside the trials.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        app(prog_name="hpo")
    except (HpoError, OSError) as error:
        from hpo.display.terminal import plain

        message = plain(redact(str(error)), keep_lines=True)
        print(f"Error: {message}", file=sys.stderr, flush=True)
        exit_code = error.exit_code if isinstance(error, HpoError) else 1
        # After an error in a file, pyarrow may still be reading ahead, and it aborts if Python shuts down under it.
        os._exit(exit_code)

"""Start the MLflow UI and the Optuna dashboard on 127.0.0.1, and stop them together."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from hpo.errors import HpoError
from hpo.redaction import redact
from hpo.settings import ARTIFACTS, MLFLOW_ENVIRONMENT, TRAINING_VIEW, Settings, sqlite_path
from hpo.storage import relocation, sqlite_files

HOST = "127.0.0.1"
_START_SECONDS = 90


def free_port(wanted: int, taken: int = 0) -> int:
    """`wanted`, or the next one that is free."""
    for port in range(wanted, min(wanted + 100, 65_536)):
        with socket.socket() as probe, suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((HOST, port))
            if port != taken:
                return port
    raise HpoError(f"No port from {wanted} to {wanted + 99} is free.")


@contextmanager
def _server(name: str, arguments: Sequence[str], environment: dict[str, str]) -> Iterator[Callable[[], None]]:
    """Run a Python module as a server that ends with this process. Yield a check that raises if it has ended."""
    with tempfile.TemporaryFile("w+") as log, tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(
            [sys.executable, "-m", "hpo.processes.tether", sys.executable, "-m", *arguments],
            env=os.environ | environment,
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )

        def check() -> None:
            if process.poll() is not None:
                log.seek(0)
                raise HpoError(f"{name} stopped:\n{redact(log.read())[-2000:]}")

        with process:
            try:
                yield check
            finally:
                for stop in (signal.SIGTERM, signal.SIGKILL):  # MLflow's server is a group of processes
                    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                        os.killpg(process.pid, stop)
                        process.wait(5)


def _answers(url: str) -> bool:
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=2).close()
    except OSError as error:
        return isinstance(error, urllib.error.HTTPError)
    return True


def _servable(settings: Settings, scratch: Path) -> Settings:
    """Return the stores to serve. Both servers write as they start, so a read-only database is copied to `scratch`."""
    storage = sqlite_path(settings.storage)
    tracking = sqlite_path(settings.tracking)
    relocation.follow_home(settings)
    if tracking and tracking.exists() and sqlite_files.is_read_only(tracking):
        copy = relocation.relocated_snapshot(settings, tracking, scratch / "mlflow")
        settings = replace(settings, tracking=f"sqlite:///{copy}")
    if storage and sqlite_files.is_read_only(storage):
        copy = sqlite_files.snapshot(storage, scratch / "optuna")
        settings = replace(settings, storage=f"sqlite:///{copy}")
    return settings


def serve(
    settings: Settings,
    experiment: str | None,
    mlflow_port: int,
    dashboard_port: int,
    announce: Callable[[dict[str, str]], None],
) -> None:
    """Run until interrupted. `announce` gets the addresses once both answer; MLflow's opens `experiment`."""
    page = f"/{experiment}/runs" if experiment else ""
    mlflow_port = free_port(mlflow_port)
    dashboard_port = free_port(dashboard_port, mlflow_port)
    local = {"optuna": f"http://{HOST}:{dashboard_port}"}
    with ExitStack() as stack:
        settings = _servable(settings, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        arguments = ["hpo.servers.dashboard", HOST, str(dashboard_port)]
        checks = [stack.enter_context(_server("The Optuna dashboard", arguments, {"OPTUNA_STORAGE": settings.storage}))]
        if not settings.tracking_server:
            local["mlflow"] = f"http://{HOST}:{mlflow_port}"
            # URLs go in the environment, where other users cannot read their passwords.
            environment = MLFLOW_ENVIRONMENT | {
                "MLFLOW_BACKEND_STORE_URI": settings.tracking,
                "MLFLOW_ARTIFACTS_DESTINATION": str(settings.home / ARTIFACTS),
                "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # its jobs take 11 processes and 1.5 GB
            }
            arguments = ["mlflow", "server", "--host", HOST, "--port", str(mlflow_port), "--workers", "1"]
            checks.append(stack.enter_context(_server("MLflow", arguments, environment)))
        give_up = time.time() + _START_SECONDS
        announced = False
        while True:
            for check in checks:
                check()
            if not announced and all(map(_answers, local.values())):
                announced = True
                mlflow = local.get("mlflow") or settings.tracking_server
                announce({"mlflow": f"{mlflow}/#/experiments{page}{TRAINING_VIEW}", "optuna": local["optuna"]})
            if not announced and time.time() > give_up:
                raise HpoError(f"The servers did not answer within {_START_SECONDS} seconds.")
            time.sleep(0.2)

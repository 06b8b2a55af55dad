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
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from hpo.errors import HpoError
from hpo.redaction import redact
from hpo.settings import ARTIFACTS, MAX_PORT, MLFLOW_ENVIRONMENT, TRAINING_VIEW, Settings, sqlite_path
from hpo.storage import relocation, sqlite_files

HOST = "127.0.0.1"
_START_SECONDS = 90  # MLflow starts slowly on a busy machine
_STOP_SECONDS = 5  # how long a server has to exit after each signal
_REQUEST_SECONDS = 2
_POLL_SECONDS = 0.2
_N_PORTS_TRIED = 100
_LOG_TAIL_CHARACTERS = 2000  # enough for the end of a traceback

HealthCheck = Callable[[], None]  # raises HpoError if its server has ended


def free_port(wanted: int, taken: int = 0) -> int:
    """Return the first free port from `wanted` upwards, other than `taken`."""
    last = wanted + _N_PORTS_TRIED - 1
    for port in range(wanted, min(last, MAX_PORT) + 1):
        with socket.socket() as probe, suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((HOST, port))
            if port != taken:
                return port
    raise HpoError(f"No port from {wanted} to {last} is free.")


@contextmanager
def _server(name: str, arguments: Sequence[str], environment: dict[str, str]) -> Iterator[HealthCheck]:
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
                log_tail = redact(log.read())[-_LOG_TAIL_CHARACTERS:]
                raise HpoError(f"{name} stopped:\n{log_tail}")

        with process:
            try:
                yield check
            finally:
                _stop_process_group(process)


def _stop_process_group(leader: subprocess.Popen[bytes]) -> None:
    """Ask a process group to exit, and then kill what is left. MLflow's server is several processes."""
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(leader.pid, signal_number)
            leader.wait(_STOP_SECONDS)


def _dashboard_server(settings: Settings, port: int) -> AbstractContextManager[HealthCheck]:
    arguments = ["hpo.servers.dashboard", HOST, str(port)]
    return _server("The Optuna dashboard", arguments, {"OPTUNA_STORAGE": settings.storage})


def _mlflow_server(settings: Settings, port: int) -> AbstractContextManager[HealthCheck]:
    # URLs go in the environment, where other users cannot read their passwords.
    environment = MLFLOW_ENVIRONMENT | {
        "MLFLOW_BACKEND_STORE_URI": settings.tracking,
        "MLFLOW_ARTIFACTS_DESTINATION": str(settings.home / ARTIFACTS),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # its jobs take 11 processes and 1.5 GB
    }
    arguments = ["mlflow", "server", "--host", HOST, "--port", str(port), "--workers", "1"]
    return _server("MLflow", arguments, environment)


def _answers(url: str) -> bool:
    """Return whether a server responds at the URL, even with an error status."""
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        without_proxy.open(url, timeout=_REQUEST_SECONDS).close()
    except OSError as error:
        return isinstance(error, urllib.error.HTTPError)
    return True


def _wait_until_answering(urls: Sequence[str], checks: Sequence[HealthCheck]) -> None:
    """Return once every URL answers. Raise HpoError if a server ends first, or they take too long."""
    deadline = time.time() + _START_SECONDS
    while True:
        for check in checks:
            check()
        if all(_answers(url) for url in urls):
            return
        if time.time() > deadline:
            raise HpoError(f"The servers did not answer within {_START_SECONDS} seconds.")
        time.sleep(_POLL_SECONDS)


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
    mlflow_port = free_port(mlflow_port)
    dashboard_port = free_port(dashboard_port, taken=mlflow_port)
    mlflow_url = settings.tracking_server or f"http://{HOST}:{mlflow_port}"
    dashboard_url = f"http://{HOST}:{dashboard_port}"
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        settings = _servable(settings, Path(scratch))
        checks = [stack.enter_context(_dashboard_server(settings, dashboard_port))]
        started_urls = [dashboard_url]
        if not settings.tracking_server:
            checks.append(stack.enter_context(_mlflow_server(settings, mlflow_port)))
            started_urls.append(mlflow_url)
        _wait_until_answering(started_urls, checks)

        page = f"/{experiment}/runs" if experiment else ""
        announce({"mlflow": f"{mlflow_url}/#/experiments{page}{TRAINING_VIEW}", "optuna": dashboard_url})
        while True:
            time.sleep(_POLL_SECONDS)
            for check in checks:
                check()

"""Real PostgreSQL, MLflow and Optuna dashboard servers on loopback."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path
from wsgiref.simple_server import WSGIRequestHandler, make_server

import optuna
import optuna_dashboard
import psycopg
import pytest
import requests

from hpo.settings import MLFLOW_ENVIRONMENT
from tests.helpers import PATIENCE, free_port, until


def missing(what):
    """CI installs everything, so there a skip would hide a broken test."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def postgres_bin():
    found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")][0]
    return Path(found).resolve().parent if found else missing("PostgreSQL")


class Postgres:
    def __init__(self, *options):
        self._bin, self.folder, self.port = postgres_bin(), Path(tempfile.mkdtemp()), free_port()
        self.user = "postgres" if os.geteuid() == 0 else None  # it refuses to run as root
        if self.user:
            shutil.chown(self.folder, self.user)
        self.options, self._numbers = list(options), itertools.count()
        self._run("initdb", "--no-sync", "--auth=trust", "--username=postgres", "--encoding=UTF8")

    def _run(self, program, *arguments):
        command = [self._bin / program, "-D", self.folder / "data", *arguments]
        subprocess.run(command, user=self.user, cwd=self.folder, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder} -c max_connections=300 " + " ".join(self.options)
        self._run("pg_ctl", "start", "--wait", "-l", self.folder / "log", "-o", options)
        return self

    def stop(self):
        self._run("pg_ctl", "stop", "--wait", "--mode=fast")

    def new_database(self):
        name = f"db{next(self._numbers)}"
        with psycopg.connect(host="127.0.0.1", port=self.port, user="postgres", autocommit=True) as admin:
            admin.execute(f"CREATE DATABASE {name}")
        return f"postgresql://postgres@127.0.0.1:{self.port}/{name}"

    def close(self):
        with suppress(subprocess.CalledProcessError):
            self.stop()
        shutil.rmtree(self.folder)


def answers(url):
    with suppress(OSError):
        return urllib.request.urlopen(url, timeout=2).status == 200
    return False


class MlflowServer:
    def __init__(self, folder, backend, options=("--artifacts-destination", "artifacts")):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.backend = backend
        self._folder = folder
        self._options = ["--workers", "1", "--backend-store-uri", backend, *options]

    def start(self):
        command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(self.port)]
        env = os.environ | MLFLOW_ENVIRONMENT | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        quiet = subprocess.DEVNULL
        self._process = subprocess.Popen(
            command + self._options, cwd=self._folder, env=env, start_new_session=True, stdout=quiet, stderr=quiet
        )
        until(lambda: answers(f"{self.url}/health"), 180)
        return self

    def signal(self, number):
        os.killpg(self._process.pid, number)

    def stop(self):
        self.signal(signal.SIGKILL)
        self._process.wait()


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serving(application, tls=None):
    """Serve a WSGI application from a thread, and yield its URL. `tls` is an SSL context."""
    with make_server("127.0.0.1", 0, application, handler_class=_QuietHandler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def edit_in_dashboard(place, study, rename_to=None):
    """Delete or rename a study with the requests that the dashboard's buttons send."""
    storage = optuna.storages.RDBStorage(place.settings.storage)
    with serving(optuna_dashboard.wsgi(storage)) as url:
        address = f"{url}/api/studies/{storage.get_study_id_from_name(study)}"
        if rename_to:
            response = requests.post(f"{address}/rename", json={"study_name": rename_to}, timeout=PATIENCE)
        else:
            response = requests.delete(address, json={}, timeout=PATIENCE)
    storage.engine.dispose()
    response.raise_for_status()

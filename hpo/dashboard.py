"""Serve the Optuna dashboard: `python -m hpo.dashboard HOST PORT`, with OPTUNA_STORAGE set.

The dashboard has no authentication of its own. With HPO_DASHBOARD_PASSWORD set, it asks for that password.
"""

import base64
import hmac
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIServer, make_server
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import optuna
import optuna_dashboard

from hpo.settings import Settings


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


def _guarded(application: WSGIApplication, password: str) -> WSGIApplication:
    expected = b"Basic " + base64.b64encode(f"hpo:{password}".encode())

    def guard(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if hmac.compare_digest(environ.get("HTTP_AUTHORIZATION", "").encode(), expected):
            return application(environ, start_response)
        start_response("401 Unauthorized", [("WWW-Authenticate", 'Basic realm="hpo"')])
        return [b"Sign in as hpo.\n"]

    return guard


def _local_only(application: WSGIApplication) -> WSGIApplication:
    """A web page can point its own name at 127.0.0.1, and the browser would then let it delete studies."""

    def guard(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if environ.get("HTTP_HOST", "").split(":")[0] in ("127.0.0.1", "localhost"):
            return application(environ, start_response)
        start_response("403 Forbidden", [])
        return [b"Open this at 127.0.0.1 or localhost.\n"]

    return guard


def main(host: str, port: str) -> None:
    url = Settings.resolve(Path(), os.environ["OPTUNA_STORAGE"]).storage
    storage = optuna.storages.RDBStorage(url, {"pool_pre_ping": True}, skip_table_creation=True)
    application: WSGIApplication = optuna_dashboard.wsgi(storage)
    if password := os.environ.get("HPO_DASHBOARD_PASSWORD"):
        application = _guarded(application, password)
    if host == "127.0.0.1":
        application = _local_only(application)
    make_server(host, int(port), application, _Server).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])

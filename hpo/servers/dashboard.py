"""Serve the Optuna dashboard: `python -m hpo.servers.dashboard HOST PORT`, with OPTUNA_STORAGE set.

The dashboard has no authentication of its own. With HPO_DASHBOARD_PASSWORD set, it asks for that password.
It answers to IP addresses, `localhost`, HOST and the name in HPO_HOST, and to no other name.
"""

import base64
import hmac
import ipaddress
import os
import sys
from collections.abc import Collection, Iterable
from pathlib import Path
from socketserver import ThreadingMixIn
from urllib.parse import urlsplit
from wsgiref.simple_server import WSGIServer, make_server
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import optuna
import optuna_dashboard

from hpo.settings import Settings


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


def _with_password(application: WSGIApplication, password: str) -> WSGIApplication:
    """Wrap an application so that it asks for the user `hpo` and this password, by HTTP basic authentication."""
    expected = b"Basic " + base64.b64encode(f"hpo:{password}".encode())

    def guard(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if hmac.compare_digest(environ.get("HTTP_AUTHORIZATION", "").encode(), expected):
            return application(environ, start_response)
        start_response("401 Unauthorized", [("WWW-Authenticate", 'Basic realm="hpo"')])
        return [b"Sign in as hpo.\n"]

    return guard


def is_own_host(header: str, names: Collection[str]) -> bool:
    """Return whether a Host header holds one of `names` or an IP address, neither of which a stranger can redirect."""
    try:
        host = urlsplit(f"//{header}").hostname or ""
        if host not in names:
            ipaddress.ip_address(host)  # raises ValueError for a name
    except ValueError:
        return False
    return True


def _with_host_check(application: WSGIApplication, names: Collection[str]) -> WSGIApplication:
    """Wrap an application so that it refuses other host names.

    A web page can point its own name at this server, and then read or delete studies (DNS rebinding).
    """

    def guard(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if is_own_host(environ.get("HTTP_HOST", ""), names):
            return application(environ, start_response)
        start_response("403 Forbidden", [])
        return [b"Open this at localhost or an IP address, or set HPO_HOST to the name that you use.\n"]

    return guard


def main(host: str, port: str) -> None:
    """Serve the dashboard until the process is stopped."""
    url = Settings.resolve(Path(), os.environ["OPTUNA_STORAGE"]).storage
    storage = optuna.storages.RDBStorage(url, {"pool_pre_ping": True}, skip_table_creation=True)
    application: WSGIApplication = optuna_dashboard.wsgi(storage)
    if password := os.environ.get("HPO_DASHBOARD_PASSWORD"):
        application = _with_password(application, password)
    names = {"localhost", host.lower()}
    if public_name := os.environ.get("HPO_HOST"):
        names.add(public_name.lower())
    application = _with_host_check(application, names)
    make_server(host, int(port), application, _Server).serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Prepare the Compose stack's PostgreSQL: `python -m hpo.servers.initialise FOLDER`. It is safe to run at every start.

It connects as the administrator through libpq's own variables, makes a role and a database each for Optuna and
MLflow, and a role for the dashboard that can only read. A role whose password is not given gets a random one.
Each password is kept in FOLDER/ROLE/pg_service.conf, where that role's services read it.
"""

import os
import secrets
import sys
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql
from sqlalchemy import make_url

from hpo.settings import Settings
from hpo.storage.database import Database

_PASSWORD_VARIABLES = {"optuna": "HPO_DB_PASSWORD", "mlflow": "HPO_DB_PASSWORD", "dashboard": "HPO_DASHBOARD_PASSWORD"}
# A service file, because libpq ignores a password file that more than one user can read.
_BEFORE_PASSWORD = "[hpo]\npassword="


def settle_password(variable: str, service_file: Path) -> str:
    """Return the password in `variable`, else the one kept before, else a new one. Keep it in the service file."""
    password = os.environ.get(variable)
    if password and (password != password.rstrip() or "\n" in password):
        sys.exit(f"{variable} cannot end in a space or hold a line break. Change it in .env.")
    if not password and service_file.exists():
        password = service_file.read_text().removeprefix(_BEFORE_PASSWORD).rstrip()
    if not password:
        password = secrets.token_urlsafe(32)

    # Running services read the file for each connection, so it is replaced whole.
    draft = service_file.with_suffix(".new")
    draft.write_text(f"{_BEFORE_PASSWORD}{password}\n")
    draft.chmod(0o644)  # `cli` runs as any user. Only the role's own services mount this folder.
    draft.replace(service_file)
    return password


def _ensure_role(admin: psycopg.Connection[Any], role: str, password: str) -> None:
    name = sql.Identifier(role)
    if not admin.execute("SELECT FROM pg_roles WHERE rolname = %s", [role]).rowcount:
        admin.execute(sql.SQL("CREATE ROLE {} LOGIN").format(name))
    # Hashed here, so that the server's log can never hold it.
    hashed = admin.pgconn.encrypt_password(password.encode(), role.encode()).decode()
    admin.execute(sql.SQL("ALTER ROLE {} PASSWORD {}").format(name, hashed))


def _ensure_database(admin: psycopg.Connection[Any], owner: str) -> None:
    if not admin.execute("SELECT FROM pg_database WHERE datname = %s", [owner]).rowcount:
        admin.execute(sql.SQL("CREATE DATABASE {0} OWNER {0}").format(sql.Identifier(owner)))


def main(folder: Path) -> None:
    """Create the roles, the databases and Optuna's tables, and keep the passwords under `folder`."""
    with psycopg.connect(dbname="postgres", autocommit=True) as admin:
        passwords = {}
        for role, variable in _PASSWORD_VARIABLES.items():
            passwords[role] = settle_password(variable, folder / role / "pg_service.conf")
            _ensure_role(admin, role, passwords[role])
        _ensure_database(admin, "optuna")
        _ensure_database(admin, "mlflow")

    storage = make_url(os.environ["OPTUNA_STORAGE"]).set(password=passwords["optuna"])
    settings = Settings.resolve(Path(), storage.render_as_string(hide_password=False))
    Database(settings, create=True)  # the tables must exist before they can be granted
    with psycopg.connect(dbname="optuna") as admin:
        admin.execute("GRANT SELECT ON ALL TABLES IN SCHEMA public TO dashboard")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

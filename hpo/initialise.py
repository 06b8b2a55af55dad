"""Prepare the Compose stack's PostgreSQL: `python -m hpo.initialise`. It is safe to run at every start.

It connects as the administrator through libpq's own variables, makes a role and a database each for Optuna and
MLflow, and a role for the dashboard that can only read. A role whose password is not given gets none.
"""

import os
from pathlib import Path

import psycopg
from psycopg import sql

from hpo.settings import Settings
from hpo.stores.database import Database

_PASSWORDS = {"optuna": "HPO_DB_PASSWORD", "mlflow": "HPO_DB_PASSWORD", "dashboard": "HPO_DASHBOARD_PASSWORD"}


def main() -> None:
    with psycopg.connect(dbname="postgres", autocommit=True) as admin:
        for role, variable in _PASSWORDS.items():
            name, password = sql.Identifier(role), os.environ.get(variable)
            if not admin.execute("SELECT FROM pg_roles WHERE rolname = %s", [role]).rowcount:
                admin.execute(sql.SQL("CREATE ROLE {} LOGIN").format(name))
            # Hashed here, so that the server's log can never hold it.
            hashed = admin.pgconn.encrypt_password(password.encode(), role.encode()).decode() if password else None
            admin.execute(sql.SQL("ALTER ROLE {} PASSWORD {}").format(name, hashed))
            if role != "dashboard" and not admin.execute("SELECT FROM pg_database WHERE datname = %s", [role]).rowcount:
                admin.execute(sql.SQL("CREATE DATABASE {0} OWNER {0}").format(name))
    Database(Settings.resolve(Path(), os.environ["OPTUNA_STORAGE"]), create=True)
    with psycopg.connect(dbname="optuna") as admin:
        admin.execute("GRANT SELECT ON ALL TABLES IN SCHEMA public TO dashboard")


if __name__ == "__main__":
    main()

"""What the tests of the Compose files share."""

import os
import shutil
import subprocess
from functools import cache

from tests.helpers import PATIENCE

SECRETS = {
    "HPO_DB_PASSWORD": "db p@ss/w'rd{1}",
    "HPO_MLFLOW_PASSWORD": "mlflow-password-2",
    "HPO_DASHBOARD_PASSWORD": "dashboard-password-3",
    "HPO_SECRET_KEY": "secret-key-4",
}
SHARED = {**SECRETS, "HPO_HOST": "tuner.example"}


def succeeds(*command):
    if not shutil.which(command[0]):
        return False
    return subprocess.run(command, capture_output=True, check=False, timeout=PATIENCE).returncode == 0


@cache
def compose_program():
    """Return the command that runs Compose, or None."""
    for program in (["docker-compose"], ["docker", "compose"]):
        if succeeds(*program, "version"):
            return program
    return None


def without_settings():
    """Return the environment without the variables that describe a developer's own stack."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("HPO_", "COMPOSE_"))}

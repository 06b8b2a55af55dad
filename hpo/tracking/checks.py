"""Check at the start that MLflow can be used, through the client that will do the work."""

import uuid

from packaging.version import InvalidVersion, Version

from hpo.errors import HpoError
from hpo.redaction import redact
from hpo.settings import Settings
from hpo.storage.artifacts import open_repository
from hpo.storage.client import MlflowException, connected, database, package_for
from hpo.storage.relocation import local_path
from hpo.storage.sweep_storage import SweepStorage
from hpo.tracking import experiments
from hpo.tracking.sweep_runs import drop_purged_trials

MIN_SERVER_VERSION = Version("3.0")  # the first with logged models
_ANSWER_SECONDS = 5


def check_tracking(settings: Settings) -> None:
    """Raise, within seconds and with the cause, unless MLflow answers, accepts our credentials and is new enough."""
    if settings.tracking_server:
        _check_version(settings)
    with connected(settings) as client:
        client.search_experiments(max_results=1)


def _check_version(settings: Settings) -> None:
    from mlflow.utils.credentials import get_default_host_creds
    from mlflow.utils.rest_utils import http_request

    server = settings.tracking_server
    try:
        # These credentials carry MLflow's own settings for passwords, tokens and certificates.
        credentials = get_default_host_creds(settings.tracking)
        response = http_request(credentials, "/version", "GET", timeout=_ANSWER_SECONDS)
    except (MlflowException, OSError, ValueError) as error:
        raise HpoError(redact(f"Cannot reach MLflow at {server}: {_first_cause(error)}")) from None
    try:
        version = Version(response.text.strip())
    except InvalidVersion:
        return  # it wants a password first, or a proxy hides this page; the next request tells
    if version.release < MIN_SERVER_VERSION.release:
        raise HpoError(
            f"The server at {server} runs MLflow {version}, and hpo needs {MIN_SERVER_VERSION} or later. Upgrade it."
        )


def _first_cause(error: BaseException) -> str:
    """Return the error that started a chain, such as a refused connection or an untrusted certificate."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return f"{error}. For a private CA, set MLFLOW_TRACKING_SERVER_CERT_PATH to its certificate."
    return str(error)


def check_artifacts(settings: Settings, name: str, for_other_machines: bool) -> None:
    """Raise unless the place where a server keeps this sweep's files can be used, here and by its workers.

    If the sweep is being resumed, the trials whose files the server has lost are marked, so that no ensemble uses them.
    """
    with connected(settings) as client, database(settings).exclusive(f"runs {name}"):
        storage = SweepStorage(database(settings), name).refresh()
        key = storage.sweep.key if storage.exists else None
        # A server tells where it keeps files only by giving an experiment a location.
        experiment = experiments.recorded_experiment(client, storage)
        if experiment:
            drop_purged_trials(client, storage, experiment)
        else:
            experiment = experiments.available_experiment(client, settings, name, key)
        problem = _artifact_problem(settings, experiment.artifact_location, for_other_machines)
        if problem is None:
            return
        vacant = experiment.tags.get(experiments.OWNER_TAG) == experiments.VACANT
        if vacant and not client.search_runs([experiment.experiment_id], max_results=1):
            experiments.retire(client, experiment, uuid.uuid4().hex[:12])  # it would keep its location for good
    raise HpoError(
        redact(
            f"MLflow at {settings.tracking_server} keeps the files of {name!r} in {experiment.artifact_location}, "
            f"{problem}, or start the server with --serve-artifacts and no --default-artifact-root."
        )
    )


def _artifact_problem(settings: Settings, location: str, for_other_machines: bool) -> str | None:
    if for_other_machines and local_path(location):
        return "a folder from which workers on other machines cannot fetch the table. Use `hpo run` on its machine"
    try:
        open_repository(settings, location).list_artifacts()
    except ImportError as error:
        return f"which needs the package {package_for(error)}. Install that on every machine"
    except Exception as error:  # each kind of storage has errors of its own
        return f"which cannot be read from here ({str(error)[:300]}). Give every machine access to it"
    return None

"""Read, write and delete the files of a sweep's runs and models, wherever its MLflow keeps them."""

import tempfile
from pathlib import Path
from typing import Any

from hpo.errors import InputError, MissingFileError
from hpo.settings import ARTIFACTS, Settings
from hpo.storage.client import MlflowException, connected
from hpo.storage.folder import folder_in_home
from hpo.storage.relocation import local_path
from hpo.storage.sweep_storage import SweepStorage

Repository = Any  # MLflow's ArtifactRepository


def open_repository(settings: Settings, uri: str) -> Repository:
    """Return MLflow's interface to the files at an artifact address."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

    return get_artifact_repository(uri, tracking_uri=settings.tracking)


def address_in_home(storage: SweepStorage, uri: str) -> str:
    """Return this home's counterpart of an address in another copy or mount of it, and any other address as it is."""
    path = local_path(uri)
    folder = folder_in_home(storage)
    if path is None or folder is None or path.is_relative_to(folder):
        return uri
    _, found, inner = str(path).rpartition(f"/{ARTIFACTS}/{storage.name}/")
    return (folder / inner).as_uri() if found else uri


def repository(storage: SweepStorage, uri: str) -> Repository:
    """Return the interface to one of the sweep's runs' or models' files."""
    return open_repository(storage.database.settings, address_in_home(storage, uri))


def deletable_repository(storage: SweepStorage, uri: str) -> Repository:
    """Return `repository`, but raise if its files belong to neither the home nor the server that was named."""
    settings = storage.database.settings
    path = local_path(address_in_home(storage, uri))
    if path and path.exists() and not settings.tracking_server:
        inside = any(path.resolve().is_relative_to(root.resolve()) for root in settings.artifact_roots)
        if not inside:
            raise InputError(
                f"Nothing was deleted: {storage.name!r} has files in {path}, outside the home {settings.home}. "
                "Give the home that holds them with --home."
            )
    return repository(storage, uri)


def log_text(storage: SweepStorage, run: Any, text: str, name: str) -> None:
    """Store `text` as a file of one of the sweep's runs."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, name)
        path.write_text(text, "utf-8")
        repository(storage, run.info.artifact_uri).log_artifact(str(path))


def size(files: Repository, path: str) -> int:
    """Return the bytes under a folder of a repository."""
    entries = files.list_artifacts(path)
    return sum(size(files, entry.path) if entry.is_dir else entry.file_size for entry in entries)


def download(settings: Settings, run_id: str, artifact: str, folder: Path) -> Path:
    """Fetch one of a run's files or folders into `folder`. Raises `MissingFileError` if MLflow no longer has it."""
    with connected(settings) as client:
        try:
            files = open_repository(settings, client.get_run(run_id).info.artifact_uri)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                raise MissingFileError(f"MLflow has no run {run_id}") from None
            raise
        try:
            return Path(files.download_artifacts(artifact, str(folder)))
        except (MlflowException, OSError):
            # A failed download does not say whether the file is gone or the server is in trouble.
            parent = artifact.rpartition("/")[0] or None
            if artifact not in [entry.path for entry in files.list_artifacts(parent)]:
                raise MissingFileError(f"the MLflow run {run_id} has no {artifact}") from None
            raise

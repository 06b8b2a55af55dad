"""Each store is checked at the start, and what cannot work is refused with its cause."""

import importlib.util
import shutil
import ssl
import subprocess

import pytest
import requests
import sqlalchemy as sa

from hpo.errors import HpoError
from hpo.runtime.connect import connect
from hpo.settings import Settings
from tests.helpers import PATIENCE, free_port
from tests.servers import MlflowServer, missing, serving
from tests.storage.tools import write_sweep


def test_an_unreachable_tracking_database_ends_the_run_before_it_starts(bare):
    address = f"127.0.0.1:{free_port()}"
    uri = f"postgresql://me:s3cret@{address}/mlflow"
    said = bare.run("run", write_sweep(bare, "s", {"trials": 1}), "--tracking-uri", uri, "--workers", 1, code=1).stderr
    assert "Cannot use MLflow's database" in said
    assert address in said
    assert "s3cret" not in said
    assert bare.call("list", "--json") == "[]\n"


def test_a_damaged_tracking_file_is_refused_but_the_sweep_still_predicts(template, tmp_path):
    place = template.copy(tmp_path / "a")
    for path in place.settings.home.glob("mlflow.db*"):
        path.unlink()
    (place.settings.home / "mlflow.db").write_text("not a database" * 100)
    with pytest.raises(HpoError, match=r"Cannot use MLflow's database .*not a database"):
        connect(place.settings)
    assert place.predict() == template.predict()


def proxy_to(url, version=None):
    """Return a WSGI application that passes requests on to a server, and can give another answer to /version."""

    def application(environ, start_response):
        if version and environ["PATH_INFO"] == "/version":
            start_response("200 OK", [])
            return [version.encode()]
        response = requests.request(
            environ["REQUEST_METHOD"],
            f"{url}{environ['PATH_INFO']}?{environ['QUERY_STRING']}",
            data=environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0)),
            headers={"Content-Type": environ["CONTENT_TYPE"]},
            timeout=PATIENCE,
        )
        start_response(f"{response.status_code} {response.reason}", [])
        return [response.content]

    return application


def test_a_server_with_a_private_ca_works_once_mlflow_is_told_of_it(bare, mlflow_server, monkeypatch):
    if not shutil.which("openssl"):
        missing("openssl")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out ca.pem -subj /CN=hpo"
    subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("ca.pem", "key.pem")
    sweep = write_sweep(bare, "private-ca", {"trials": 1})
    with serving(proxy_to(mlflow_server.url), tls) as url:
        bare.env["MLFLOW_TRACKING_URI"] = url
        with pytest.raises(HpoError, match=r"CERTIFICATE_VERIFY_FAILED.*MLFLOW_TRACKING_SERVER_CERT_PATH"):
            bare.call("submit", sweep)
        monkeypatch.setenv("MLFLOW_TRACKING_SERVER_CERT_PATH", str(bare.folder / "ca.pem"))
        bare.call("submit", sweep)
        assert bare.mlflow.list_artifacts(bare.storage("private-ca").runs.sweep, "table")


def test_a_server_that_reports_version_2_is_refused(tmp_path, mlflow_server):
    with (
        serving(proxy_to(mlflow_server.url, version="2.22.1")) as url,
        pytest.raises(HpoError, match=r"runs MLflow 2\.22\.1, and hpo needs 3\.0 or later"),
    ):
        connect(Settings.resolve(tmp_path, tracking=url))


def test_submit_refuses_artifacts_that_other_machines_cannot_fetch(bare, empty_mlflow, run, monkeypatch):
    options = ["--no-serve-artifacts", "--default-artifact-root", str(bare.folder / "root")]
    server = MlflowServer(bare.folder, f"sqlite:///{shutil.copy(empty_mlflow, 'server.db')}", options).start()
    try:
        bare.env["MLFLOW_TRACKING_URI"] = server.url
        with pytest.raises(HpoError, match="workers on other machines cannot fetch the table"):
            bare.call("submit", write_sweep(bare, "s", {"trials": 1}))
        assert bare.call("list", "--json") == "[]\n"
        assert bare.mlflow.get_experiment_by_name("s") is None
        assert run(bare, trials=1).result.published  # on the server's own machine, it works
    finally:
        server.stop()


@pytest.mark.skipif(importlib.util.find_spec("boto3") is not None, reason="needs an installation without boto3")
def test_submit_refuses_a_bucket_without_the_library_to_reach_it(bare, mlflow_server):
    bare.env["MLFLOW_TRACKING_URI"] = mlflow_server.url
    bare.mlflow.create_experiment("bucket", "s3://bucket/hpo", {"hpo.sweep": "none"})
    with pytest.raises(HpoError, match=r"s3://bucket/hpo, which needs the package boto3"):
        bare.call("submit", write_sweep(bare, "bucket", {"trials": 1}))


def test_another_revision_of_optunas_schema_is_refused_for_reading_and_writing(home):
    with home.storage().database.transaction() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = 'v9.0.0.a'"))
    for command in (["list"], ["status", "s"], ["submit", home.folder / "s.yaml"]):
        with pytest.raises(HpoError, match=r"schema revision v9\.0\.0\.a, and this version of hpo needs v3\.2\.0\.a"):
            home.call(*command)

"""With this folder on PYTHONPATH, every Python process gets what the environment asks for.

STAND_IN=SECONDS|die|hang  `lightgbm` keeps its space but sleeps, kills its process or hangs, then fits a ridge.
STAND_IN_CONCLUDE=FILE     building the ensemble touches FILE and hangs.
STAND_IN_HOSTS=name:port=port,...  these service names reach loopback ports, as Compose's network would.
"""

import os
import time

if behaviour := os.environ.get("STAND_IN"):
    from dataclasses import replace

    from trainers import FAMILIES

    linear = FAMILIES["linear"]

    def fit(training):
        if behaviour == "die":
            os.kill(os.getpid(), 9)
        time.sleep(10**6 if behaviour == "hang" else float(behaviour))
        training.params = {"alpha": training.params["lambda_l2"], "scaling": "standard", "target_stats": False}
        linear.fit(training)

    FAMILIES["lightgbm"] = replace(FAMILIES["lightgbm"], fit=fit, load=linear.load, modules=())

if marker := os.environ.get("STAND_IN_CONCLUDE"):
    from pathlib import Path

    from hpo.results import estimate

    estimate.build_ensemble = lambda *_: (Path(marker).touch(), time.sleep(10**6))

if hosts := os.environ.get("STAND_IN_HOSTS"):
    import socket

    ports, resolve = dict(entry.split("=") for entry in hosts.split(",")), socket.getaddrinfo

    def getaddrinfo(host, port, *arguments, **options):
        if f"{host}:{port}" in ports:
            host, port = "127.0.0.1", int(ports[f"{host}:{port}"])
        return resolve(host, port, *arguments, **options)

    socket.getaddrinfo = getaddrinfo

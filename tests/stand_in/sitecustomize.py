"""With this folder on PYTHONPATH, every Python process gets what the environment asks for.

STAND_IN=SECONDS|die|hang  `lightgbm` keeps its space but sleeps, kills its process or hangs, then fits a ridge.
STAND_IN_HANG_AFTER=N      with STAND_IN, each process hangs once it has run N trials.
STAND_IN_MEET=N,FOLDER     with STAND_IN, no trial ends before N workers have each begun one. They sign in FOLDER.
STAND_IN_GPUS=N,ROOM       there are N GPUs, each with memory for ROOM trials. `mlp` fits a ridge; at
                           width 999 it never fits, and at 666 it breaks the context the first time. After a
                           trial of width 500 or 501, the card is full until its process ends.
STAND_IN_CROWD=N           with STAND_IN_GPUS, a card's first trials wait until N have been on it at once.
STAND_IN_TOO_OLD=NAME      the card of this name in CUDA_VISIBLE_DEVICES can run no kernel.
STAND_IN_CONCLUDE=FILE     building the ensemble touches FILE and hangs.
STAND_IN_HOSTS=name:port=port,...  these service names reach loopback ports, as Compose's network would.
"""

import os
import time

if behaviour := os.environ.get("STAND_IN"):
    from dataclasses import replace
    from pathlib import Path

    from trainers import FAMILIES

    linear = FAMILIES["linear"]

    def wait_for_other_workers(meeting):
        n_workers, folder = meeting.split(",", 1)
        Path(folder, f"met-{os.getppid()}").touch()
        while len(list(Path(folder).glob("met-*"))) < int(n_workers):
            time.sleep(0.1)

    begun = []

    def fit(training):
        begun.append(training.seed)
        if len(begun) > int(os.environ.get("STAND_IN_HANG_AFTER", 10**9)):
            time.sleep(10**6)
        if meeting := os.environ.get("STAND_IN_MEET"):
            wait_for_other_workers(meeting)
        if behaviour == "die":
            os.kill(os.getpid(), 9)
        time.sleep(10**6 if behaviour == "hang" else float(behaviour))
        training.params = {name: p.default for name, p in linear.params.items()} | {
            "alpha": training.params["lambda_l2"]
        }
        linear.fit(training)

    FAMILIES["lightgbm"] = replace(FAMILIES["lightgbm"], fit=fit, load=linear.load, modules=(), loads=())

if gpus := os.environ.get("STAND_IN_GPUS"):
    from dataclasses import replace
    from pathlib import Path

    from trainers import FAMILIES, devices

    n_gpus, room = map(int, gpus.split(","))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    on_card = []
    broken = []
    left_behind = []

    def why_unusable(device):
        if visible == os.environ.get("STAND_IN_TOO_OLD"):
            return "CUDA error: no kernel image is available for execution on the device"
        return None

    def count_gpus():
        return n_gpus

    devices.count_gpus = count_gpus
    devices.why_unusable = why_unusable

    def fit_on_card(training):
        width = training.params["width"]
        device = training.device
        if device != "cpu":
            assert device == "cuda:0", "invalid device ordinal"
            assert visible, "no card is visible"
            assert "," not in visible, "other cards are visible"
            assert not why_unusable(device)
        on_card.append(width)
        was_crowded = Path(f"crowded-{visible}")
        if len(on_card) >= int(os.environ.get("STAND_IN_CROWD", 0)):
            was_crowded.touch()
        try:
            if len(on_card) > room or width == 999 or left_behind:
                raise RuntimeError("CUDA out of memory. Tried to allocate 20.00 MiB")
            if width in (500, 501):
                left_behind.append(width)
            while not was_crowded.exists():
                time.sleep(0.05)
            if width == 666 and not Path("broke").exists():
                broken.append(Path("broke").touch())
            if broken:
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
        finally:
            on_card.remove(width)
        training.params = {name: param.default for name, param in FAMILIES["linear"].params.items()}
        FAMILIES["linear"].fit(training)
        training.device = device

    FAMILIES["mlp"] = replace(FAMILIES["mlp"], fit=fit_on_card, load=FAMILIES["linear"].load, modules=(), loads=())

if marker := os.environ.get("STAND_IN_CONCLUDE"):
    from pathlib import Path

    from hpo.tabular.results import estimate

    estimate.build_ensemble = lambda *_: (Path(marker).touch(), time.sleep(10**6))

if hosts := os.environ.get("STAND_IN_HOSTS"):
    import socket

    ports, resolve = dict(entry.split("=") for entry in hosts.split(",")), socket.getaddrinfo

    def getaddrinfo(host, port, *arguments, **options):
        if f"{host}:{port}" in ports:
            host, port = "127.0.0.1", int(ports[f"{host}:{port}"])
        return resolve(host, port, *arguments, **options)

    socket.getaddrinfo = getaddrinfo

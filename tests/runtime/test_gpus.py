"""How a worker uses its GPUs, with real processes and stores, and a stand-in for the card."""

import os
from collections import Counter

import pytest

from hpo.errors import InputError
from hpo.runtime.pool import ProcessPool, share_out
from hpo.storage.trials import Outcome
from hpo.tabular.workload import table_workload
from hpo.trust import Trust
from tests.helpers import QUICK_LIGHTGBM, ROOT


def run(place, gpus, widths, *flags, crowd=0, **models):
    sweep = place.sweep_file(models={"mlp": {"space": {"width": widths}}, **models}, search={"method": "grid"})
    env = {"PYTHONPATH": str(ROOT / "tests/stand_in"), "STAND_IN_GPUS": gpus, "STAND_IN_CROWD": str(crowd)}
    return place.run("run", sweep, "--device", "cuda", *flags, **env).stderr, place.storage()


@pytest.fixture
def three_cards(tmp_path, monkeypatch):
    """Processes started from here find a driver, and the cards 5, GPU-ab and 2."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/stand_in"))
    monkeypatch.setenv("STAND_IN_GPUS", "3,8")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, GPU-ab,2")


def visible_cards(child):
    if child.busy:
        child.result()
    child.call(os.getenv, "CUDA_VISIBLE_DEVICES")
    return child.result()


def most_at_once(trials):
    return max(sum(other.started <= trial.started < other.ended for other in trials) for trial in trials)


@pytest.mark.parametrize(
    ("n_slots", "n_cores", "n_gpus", "expected"),
    [
        (None, 4, 0, (4, [])),
        (6, 4, 0, (6, [])),
        (None, 16, 2, (14, [8, 8])),
        (None, 1, 1, (0, [8])),
        (1, 16, 2, (0, [1])),
        (6, 16, 2, (3, [2, 1])),
        (40, 16, 1, (32, [8])),
    ],
)
def test_slots_are_shared_out(n_slots, n_cores, n_gpus, expected):
    assert share_out(n_slots, n_cores, n_gpus) == expected


def test_every_gpu_runs_many_trials_at_once_each_with_its_own_records_and_lightgbm_stays_on_the_cpu(place):
    _, storage = run(place, "2,8", list(range(1, 21)), "--workers", 17, crowd=4, lightgbm=QUICK_LIGHTGBM)
    on_cards = [[t for t in storage.ranked("mlp") if t.device == f"cuda:{i}"] for i in range(2)]
    assert sum(map(len, on_cards)) == 20
    assert min(map(most_at_once, on_cards)) >= 4
    assert [trial.device for trial in storage.ranked("lightgbm")] == ["cpu"]
    assert len(place.optuna_trials("mlp")) == 20
    assert Counter(run.data.tags["device"][:4] for run in place.mlflow_runs()) == {"cuda": 20, "cpu": 1}


def test_running_out_of_memory_lowers_the_concurrency_and_only_what_never_fits_is_given_up(place):
    said, storage = run(place, "1,3", [*range(1, 9), 999], crowd=4)
    assert "ran out of memory" in said
    assert Counter(trial.state for trial in storage.trials.values()) == {"complete": 8, "pruned": 1}
    assert [(t.params["width"], t.reason) for t in storage.trials.having("pruned")] == [
        (999, "it does not fit in the GPU's memory")
    ]


def test_memory_that_earlier_trials_left_behind_prunes_no_trial(place):
    _, storage = run(place, "1,8", [500, 501], "--workers", 1)
    assert [trial.state for trial in storage.trials.values()] == ["complete", "complete"]


def test_a_card_runs_a_full_set_of_trials_again_after_a_last_try(three_cards, monkeypatch):
    monkeypatch.setenv("STAND_IN_GPUS", "1,8")
    with ProcessPool(4, "cuda", table_workload(["mlp"], Trust()), n_cores=1) as pool:
        pool.find_gpus()
        slot = pool.slots[0]
        slot.process._n_started = 2
        slot.alone = True
        slot.process.limit = 1
        old_process = slot.child
        slot.process.end_trial(slot, Outcome("failed", fault="memory"), say=print)
        assert slot.outcome.state == "waiting"
        assert not old_process.alive
        slot.clear()
        assert slot.process.limit == 1
        slot.outcome = Outcome("complete")
        slot.clear()
        assert slot.process.limit == 4


def test_each_process_sees_only_its_own_card_or_none_after_a_restart_too(three_cards, monkeypatch):
    monkeypatch.setenv("STAND_IN_TOO_OLD", "5")
    said = []
    with ProcessPool(None, "auto", table_workload(None, Trust()), n_cores=3) as pool:
        pool.find_gpus(said.append)
        expected = {"cpu": "", "cuda:1": "GPU-ab", "cuda:2": "2"}
        assert {process.device: visible_cards(process.slots[0].child) for process in pool.processes} == expected
        for process in pool.processes:
            process.restart(Outcome("waiting"))
        assert {process.device: visible_cards(process.slots[0].child) for process in pool.processes} == expected
        assert visible_cards(pool.publisher) == ""
    (report,) = said
    assert "cuda:0 is passed over" in report
    assert "no kernel image" in report


def test_under_auto_the_cpu_takes_over_from_the_only_card_if_it_cannot_run_our_kernels(three_cards, monkeypatch):
    monkeypatch.setenv("STAND_IN_GPUS", "1,8")
    monkeypatch.setenv("STAND_IN_TOO_OLD", "5")
    with ProcessPool(None, "auto", table_workload(["mlp"], Trust()), n_cores=2) as pool:
        pool.find_gpus()
        assert [process.device for process in pool.processes] == ["cpu", "cpu"]


def test_under_cuda_a_card_that_cannot_run_our_kernels_is_an_error(three_cards, monkeypatch):
    monkeypatch.setenv("STAND_IN_TOO_OLD", "2")
    refused = pytest.raises(InputError, match=r"cuda:2 cannot run .* no kernel image")
    with ProcessPool(None, "cuda", table_workload(None, Trust()), n_cores=1) as pool, refused:
        pool.find_gpus()


def test_a_broken_context_restarts_the_process_and_its_trials_run_again(place):
    said, storage = run(place, "1,8", [666, 1, 2])
    assert "its process starts again" in said
    assert sorted(trial.params["width"] for trial in storage.ranked()) == [1, 2, 666]
    assert all("illegal memory access" in trial.reason for trial in storage.trials.having("failed"))


def test_with_no_gpu_visible_cuda_is_refused_before_anything_is_stored(place):
    done = place.run("run", place.sweep_file(), "--device", "cuda", code=2, CUDA_VISIBLE_DEVICES="")
    assert "no usable GPU" in done.stderr
    assert not (place.folder / "mlruns/optuna.db").exists()

"""How a worker uses its GPUs, with real processes and stores, and a stand-in for the card."""

from collections import Counter

import pytest

from hpo.work.crew import share_out
from tests.helpers import QUICK_LIGHTGBM, ROOT


def run(place, gpus, widths, *flags, **models):
    sweep = place.sweep_file(models={"mlp": {"space": {"width": widths}}, **models}, search={"method": "grid"})
    env = {"PYTHONPATH": str(ROOT / "tests/stand_in"), "STAND_IN_GPUS": gpus}
    return place.run("run", sweep, "--device", "cuda", *flags, **env).stderr, place.ledger()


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
    _, ledger = run(place, "2,8", list(range(1, 21)), "--workers", 17, lightgbm=QUICK_LIGHTGBM)
    on_cards = [[t for t in ledger.ranked("mlp") if t.device == f"cuda:{i}"] for i in range(2)]
    assert sum(map(len, on_cards)) == 20
    assert min(map(most_at_once, on_cards)) >= 4
    assert [trial.device for trial in ledger.ranked("lightgbm")] == ["cpu"]
    assert len(place.optuna_trials("mlp")) == 20
    assert Counter(run.data.tags["device"][:4] for run in place.mlflow_runs()) == {"cuda": 20, "cpu": 1}


def test_running_out_of_memory_lowers_the_concurrency_and_only_what_never_fits_is_given_up(place):
    said, ledger = run(place, "1,3", [*range(1, 9), 999])
    assert "ran out of memory" in said
    assert Counter(trial.state for trial in ledger.trials.values()) == {"complete": 8, "pruned": 1}
    assert [(t.params["width"], t.reason) for t in ledger.having("pruned")] == [
        (999, "it does not fit in the GPU's memory")
    ]


def test_a_broken_context_restarts_the_process_and_its_trials_run_again(place):
    said, ledger = run(place, "1,8", [666, 1, 2])
    assert "its process starts again" in said
    assert sorted(trial.params["width"] for trial in ledger.ranked()) == [1, 2, 666]
    assert all("illegal memory access" in trial.reason for trial in ledger.having("failed"))


def test_with_no_gpu_visible_cuda_is_refused_before_anything_is_stored(place):
    done = place.run("run", place.sweep_file(), "--device", "cuda", code=2, CUDA_VISIBLE_DEVICES="")
    assert "no usable GPU" in done.stderr
    assert not (place.folder / "mlruns/optuna.db").exists()

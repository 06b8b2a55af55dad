"""The step that a GPU replays. On the CPU a recording stands in for the graph; the CUDA cases skip without a card."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.oracle import Recording, follow
from tests.helpers import make_problem, train
from trainers import FAMILIES, devices, xgboost
from trainers.mlp import replay

pytestmark = pytest.mark.slow
needs_card = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
EVERYTHING = {"embedding": "periodic", "category_embedding": 3, "input_noise": 0.1, "l1": 1e-3, "dropout": 0.2}
QUICK = EVERYTHING | {"epochs": 6, "width": 32, "batch_size": 32, "learning_rate": 0.01, "averaging": 0.1}


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=needs_card)])
def device(request, monkeypatch):
    monkeypatch.setitem(replay.CAPTURES, "cpu", Recording)
    monkeypatch.setattr(replay, "_checked_captures", {})
    return request.param


def losses(context):
    return [monitor.best_loss for monitor in context.monitors]


@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adam", "adamw", "muon"])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_replayed_steps_follow_torch_as_rows_rate_and_masks_change(device, optimizer, task, tmp_path):
    problem = replace(make_problem(tmp_path, task, validation__folds=2), weights=np.linspace(0.5, 2, 300))
    options = EVERYTHING | {"optimizer": optimizer, "activation": "silu"}
    call = follow(problem, options, 2e-3 if optimizer == "muon" else 5e-5, device, replay.CAPTURES[device[:4]])
    assert call._run is not call._eager


def test_the_recording_would_notice_a_number_frozen_into_the_step_or_a_value_read_back():
    total = torch.zeros(1)
    numbers = iter([1, 10, 100])
    recorded = Recording(lambda: total.add_(next(numbers)))
    recorded()
    recorded()
    assert total.item() == 2
    with pytest.raises(RuntimeError, match="reads a value back"):
        Recording(total.item)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_trials_in_threads_match_trials_alone_and_predict_the_same_on_the_cpu(device, precision, tmp_path):
    problem = make_problem(tmp_path, validation__method="split")
    mix = [QUICK | {"optimizer": o, "depth": d, "precision": precision} for o in ("adamw", "muon") for d in (1, 3)]
    with ThreadPoolExecutor(4) as pool:
        crowd = list(pool.map(lambda i: train("mlp", problem, tmp_path / f"c{i}", mix[i], device=device), range(4)))
    for i, context in enumerate(crowd):
        alone = train("mlp", problem, tmp_path / f"a{i}", mix[i], device=device)
        assert losses(context) == pytest.approx(losses(alone), rel=0 if device == "cpu" else 0.05)
        on_cpu = FAMILIES["mlp"].load(context.folder)(problem.x[problem.folds[0].valid])
        np.testing.assert_allclose(on_cpu, context.monitors[0].predictions, rtol=1e-4 if precision == "fp32" else 0.02)
        assert context.device == device
        assert (context.peak_bytes is None) == (device == "cpu")


def refuse(run):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "said"), [(refuse, "could not be captured"), (lambda run: lambda: None, "does not match")]
)
def test_a_capture_that_fails_or_disagrees_is_reported_and_the_trial_trains_eagerly(
    device, capture, said, tmp_path, monkeypatch
):
    problem = make_problem(tmp_path)
    right = train("mlp", problem, tmp_path / "a", QUICK, device=device)
    monkeypatch.setitem(replay.CAPTURES, device[:4], capture)
    replay._checked_captures.clear()
    with pytest.warns(RuntimeWarning, match=said):
        eager = train("mlp", problem, tmp_path / "b", QUICK, device=device)
    assert losses(eager) == pytest.approx(losses(right), rel=0 if device == "cpu" else 0.05)


@pytest.mark.parametrize("n_good", [0, 2], ids=["in the check", "in a later trial"])
def test_a_capture_that_has_failed_is_never_tried_again(n_good, tmp_path, monkeypatch):
    tries = []

    def capture(run):
        tries.append(run)
        return Recording(run) if len(tries) <= n_good else refuse(run)

    monkeypatch.setitem(replay.CAPTURES, "cpu", capture)
    monkeypatch.setattr(replay, "_checked_captures", {})
    problem = make_problem(tmp_path, validation__method="split")
    with pytest.warns(RuntimeWarning, match="could not be captured") as warned, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: train("mlp", problem, tmp_path / str(i), QUICK | {"epochs": 1}), range(4)))
    assert len(tries) == n_good + 1
    assert len(warned) == 1


class StandInGraph:
    """Like CUDAGraph, it refuses to end a capture during which there was an error."""

    def capture_begin(self, capture_error_mode):
        assert replay._capturing.locked()

    def capture_end(self):
        if sys.exception():
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def replay(self):
        raise AssertionError("nothing was recorded")


def test_running_out_of_memory_in_a_capture_is_not_held_against_capturing(monkeypatch):
    def run_out():
        raise torch.OutOfMemoryError("Tried to allocate 2.00 MiB")

    def fit():
        return None

    monkeypatch.setattr(torch.cuda, "CUDAGraph", StandInGraph)
    capture = replay._CheckedCapture(replay.cuda_graph)
    with pytest.raises(torch.OutOfMemoryError):
        capture(run_out)
    assert capture(fit) is not fit


def test_finished_graphs_memory_is_freed_now_and_then_while_no_capture_can_start(monkeypatch):
    had_lock = []
    monkeypatch.setattr(torch.cuda, "CUDAGraph", StandInGraph)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: had_lock.append(replay._capturing.locked()))
    monkeypatch.setattr(replay, "_capture_numbers", itertools.count(1))
    for _ in range(3 * devices.TRIALS_PER_GPU):
        replay.cuda_graph(lambda: None)
    assert had_lock == [True, True, True]


def test_a_device_is_tried_by_running_kernels_on_it(device):
    assert devices.why_unusable(device) is None
    assert torch.__version__ in devices.why_unusable("cuda:99")


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2.00 GiB"), "memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "memory"),
        (ValueError("Memory allocation error on worker 0: std::bad_alloc: cudaErrorMemoryAllocation"), "memory"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), "context"),
        (ValueError("rmse is undefined on these folds"), None),
    ],
)
def test_errors_are_told_apart(error, fault):
    assert devices.fault(error) == fault


def test_xgboost_leaves_a_small_table_on_the_cpu_and_says_so(tmp_path):
    assert (
        train("xgboost", make_problem(tmp_path), tmp_path / "m", {"n_estimators": 3}, device="cuda:0").device == "cpu"
    )


@needs_card
def test_xgboost_trained_on_the_card_predicts_the_same_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(xgboost, "_gains_from_gpu", lambda *_: True)
    problem = make_problem(tmp_path, validation__method="split")
    context = train("xgboost", problem, tmp_path / "m", {"n_estimators": 30}, device="cuda:0")
    on_cpu = FAMILIES["xgboost"].load(context.folder)(problem.x[problem.folds[0].valid])
    np.testing.assert_allclose(on_cpu, context.monitors[0].predictions, rtol=1e-4)
    assert context.device == "cuda:0"


@needs_card
def test_a_sweep_on_the_card_records_its_device_and_memory(place):
    place.run("run", place.sweep_file(models={"mlp": {"space": {"epochs": 5}}}), "--trials", 12, "--device", "cuda")
    assert all(t.device.startswith("cuda:") and t.peak_bytes for t in place.storage().ranked())
    assert not place.storage().trials.count("failed")

"""The packed trainer, mostly against its oracle."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch

from benchmarks.oracle import follow
from hpo.tabular.metrics import Scorer
from tests.helpers import make_problem, prepared, train
from trainers import checkpoint
from trainers.contract import PrunedError
from trainers.mlp import FAMILY, PARAMS
from trainers.mlp import train as loop
from trainers.mlp.optimizer import SCHEDULES
from trainers.mlp.step import Step

CPU = torch.device("cpu")


@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "adam", "adamw"])
def test_each_optimizer_follows_torch_step_for_step(optimizer, task, tmp_path):
    follow(make_problem(tmp_path, task, validation__folds=3), {"optimizer": optimizer, "dropout": 0.25})


def test_muon_follows_torch(tmp_path):
    # torch.optim.Muon always orthogonalises in bf16, so the match is looser. Each step moves a weight by about 2e-3.
    problem = make_problem(tmp_path, validation__folds=2)
    follow(problem, {"optimizer": "muon", "activation": "silu"}, tolerance=1.5e-3)


@pytest.mark.parametrize("activation", PARAMS["activation"].choices)
def test_each_activation_follows_torch(activation, tmp_path):
    follow(
        make_problem(tmp_path, validation__folds=2), {"activation": activation, "dropout": 0.2, "optimizer": "momentum"}
    )


@pytest.mark.parametrize("optimizer", ["momentum", "adamw"])
def test_embeddings_noise_and_l1_follow_torch(optimizer, tmp_path):
    options = {"embedding": "periodic", "category_embedding": 3, "input_noise": 0.1, "l1": 1e-3, "target_stats": True}
    follow(make_problem(tmp_path, validation__folds=3, metric="mae"), options | {"optimizer": optimizer})


def test_bf16_stays_close_to_torch_in_fp32(tmp_path):
    options = {"precision": "bf16", "optimizer": "sgd", "embedding": "periodic", "category_embedding": 3}
    follow(make_problem(tmp_path, validation__folds=2), options | {"activation": "silu"}, tolerance=3e-4)


@pytest.mark.parametrize("batch_size", [7, 64, 1000])
def test_an_epoch_gives_each_fold_all_of_its_training_rows_and_no_others(batch_size, tmp_path):
    problem = make_problem(tmp_path, n=203)
    for batches in islice(loop.epochs(problem, batch_size, 0, CPU), 3):
        rows = torch.stack(batches).view(len(batches), 5, batch_size)
        for k, fold in enumerate(problem.folds):
            assert set((rows[:, k] - k * 203).flatten().tolist()) == set(fold.train)


@pytest.mark.parametrize("fixed", [False, True])
def test_dropout_drops_its_share_of_every_unit_and_keeps_the_mean(fixed, tmp_path):
    problem = make_problem(tmp_path)
    params = {name: param.default for name, param in PARAMS.items()} | {"dropout": 0.3, "precision": "fp32"}
    arch, _, examples = loop.prepare(problem, params, CPU)
    step = loop.make_step(arch, examples, params, 5, 0, fixed)
    masks = torch.stack([step.masks[0].draw().clone() for _ in range(100)])
    np.testing.assert_allclose((masks == 0).float().mean((0, 2)), 0.3, atol=0.025)
    assert masks.mean().item() == pytest.approx(1, abs=0.01)


def test_averaging_is_the_running_average_of_the_weights(tmp_path, monkeypatch):
    seen = []
    step = Step.__call__

    def watched(self, rows, rate):
        step(self, rows, rate)
        seen.append(self.weights.exact["w1"][0].clone())

    monkeypatch.setattr(Step, "__call__", watched)
    context = train("mlp", make_problem(tmp_path), tmp_path / "m", {"epochs": 1, "batch_size": 8, "averaging": 0.5})
    expected = seen[0]
    for i in range(4, len(seen), 4):
        expected = expected + (seen[i] - expected) * 4 / (4 + 0.5 * i)
    saved = checkpoint.load_folds(context.folder)[0]["w1"]
    np.testing.assert_allclose(saved, expected, atol=1e-6)
    assert not np.allclose(saved, seen[-1], atol=1e-5)


def test_schedules():
    values = {name: [round(schedule(done), 3) for done in (0, 0.15, 0.5, 1)] for name, schedule in SCHEDULES.items()}
    assert values == {"constant": [1, 1, 1, 1], "cosine": [1, 0.946, 0.5, 0], "linear": [1, 0.85, 0.5, 0],
                      "one_cycle": [0.04, 1, 0.588, 0]}  # fmt: skip
    assert set(SCHEDULES) == set(PARAMS["schedule"].choices)


def test_each_fold_stops_when_its_own_patience_ends(tmp_path):
    params = {"epochs": 500, "patience": 3, "schedule": "constant", "learning_rate": 0.02}
    monitors = train("mlp", make_problem(tmp_path), tmp_path / "m", params).monitors
    assert [max(monitor.valid_curve) - monitor.best_step for monitor in monitors] == [3] * 5
    assert len({monitor.best_step for monitor in monitors}) > 1


def test_divergence_is_pruned_with_its_reason(tmp_path):
    with pytest.raises(PrunedError, match=r"diverged: fold \d"):
        train("mlp", make_problem(tmp_path), tmp_path / "m", {"optimizer": "sgd", "learning_rate": 1e4})


@pytest.mark.parametrize("task", ["regression", "binary", "multiclass"])
def test_weights_and_dropout_on_some_layers_follow_torch(task, tmp_path):
    problem = replace(make_problem(tmp_path, task), weights=np.random.default_rng(0).gamma(2, size=300))
    step = follow(problem, {"optimizer": "momentum", "dropout": 0.2, "dropout_layers": 2})
    assert len(step.masks) == 2


def test_the_first_configuration_does_not_underfit_many_classes_on_a_small_table(tmp_path):
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(26, 3, 8))
    y = rng.integers(26, size=1500)
    frame = pd.DataFrame(centres[y, rng.integers(3, size=len(y))] + 0.3 * rng.normal(size=(len(y), 8))).add_prefix("x")
    found = prepared(tmp_path, frame.assign(y=[f"c{label}" for label in y]), validation__method="split")
    problem = found.table.problem(found.shape, Scorer("log_loss"))
    assert train("mlp", problem, tmp_path / "m", FAMILY.portfolio(found.shape)[0]).monitors[0].best_loss < 0.15

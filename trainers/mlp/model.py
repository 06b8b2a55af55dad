"""A packed network as a predictor, and its checkpoint."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch

from trainers import checkpoint, encoding
from trainers.contract import FoldModels, to_probabilities
from trainers.mlp.network import Architecture, Buffer, Inputs, Pass, Views
from trainers.monitor import Array
from trainers.target_stats import State

_MAX_ROWS = 512  # per pass, so that the activations stay in cache


def pack_inputs(
    arch: Architecture, encoded: Sequence[encoding.Encoded], dtype: torch.dtype, device: torch.device
) -> Inputs:
    n_rows, n_numbers = encoded[0].numbers.shape
    dense = torch.empty(len(encoded), n_rows, arch.d_dense, dtype=dtype, device=device)
    for block, fold in zip(dense, encoded, strict=True):
        block[:, :n_numbers], block[:, n_numbers:] = torch.from_numpy(fold.numbers), torch.from_numpy(fold.flags)
    periodic = np.concatenate([fold.numbers[:, : arch.n_periodic] for fold in encoded])
    codes = np.concatenate([fold.codes + k * arch.n_slots for k, fold in enumerate(encoded)], dtype=np.int64)
    return Inputs(dense.flatten(0, 1), torch.from_numpy(periodic).to(device), torch.from_numpy(codes).to(device))


class Predictor:
    """Predicts fixed rows, a list for each fold, with whatever `weights` hold at the time."""

    def __init__(
        self, arch: Architecture, weights: Buffer, inputs: Inputs, states: Sequence[State], rows: Sequence[Array]
    ) -> None:
        self._states, self._lengths = states, [len(part) for part in rows]
        n_passes = -(-max(self._lengths) // _MAX_ROWS)
        n_rows, n_table_rows = -(-max(self._lengths) // n_passes), len(inputs.dense) // len(rows)
        padded = np.stack([np.resize(part, n_passes * n_rows) + k * n_table_rows for k, part in enumerate(rows)])
        self._batches = [batch.flatten() for batch in torch.tensor(padded, device=inputs.dense.device).split(n_rows, 1)]
        self._pass = Pass(arch, weights, inputs, n_rows)

    def __call__(self) -> list[Array]:
        outputs = []
        for batch in self._batches:
            self._pass.gather(batch)
            outputs.append(self._pass.forward().to(torch.float32, copy=True))
        raw = torch.cat(outputs, 1).cpu().numpy()
        with np.errstate(all="ignore"):  # a diverged network is the caller's to report
            return [
                _decode(state, raw[k, :n]) for k, (state, n) in enumerate(zip(self._states, self._lengths, strict=True))
            ]


def _decode(state: State, raw: Array) -> Array:
    if "target" not in state:
        return to_probabilities(raw)
    mean, spread = state["target"]
    return np.asarray(raw[:, 0].astype(np.float64) * spread + mean)


def save(folder: Path, arch: Architecture, weights: Views, states: Sequence[State]) -> None:
    (folder / "architecture.json").write_text(json.dumps(asdict(arch)))
    for k, state in enumerate(states):
        checkpoint.save_fold(folder, k, state | {name: view[k].cpu().numpy() for name, view in weights.items()})


@torch.inference_mode()
def load(folder: Path) -> FoldModels:
    states = checkpoint.load_folds(folder)
    cpu = torch.device("cpu")
    arch = Architecture(**json.loads((folder / "architecture.json").read_text()))
    weights = Buffer(arch, len(states), torch.float32, cpu)
    for name, view in weights.exact.items():
        view.copy_(torch.from_numpy(np.stack([state[name] for state in states])))

    @torch.inference_mode()
    def predict_each(x: Array) -> list[Array]:
        inputs = pack_inputs(arch, [encoding.transform(state, x) for state in states], torch.float32, cpu)
        return Predictor(arch, weights, inputs, states, [np.arange(len(x))] * len(states))()

    return FoldModels(predict_each)

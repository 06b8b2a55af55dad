"""Predict with a packed network, and save and load it.

A fold's checkpoint has the keys of `encoding`, its parameters under the names that `network` gives them, and for
regression `target`: the mean and spread that turn the network's output into the problem's `targets`.
"""

import json
import math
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
_ARCHITECTURE = "architecture.json"


def pack_inputs(
    arch: Architecture, encoded: Sequence[encoding.Encoded], dtype: torch.dtype, device: torch.device
) -> Inputs:
    """Stack each fold's encoding of the same rows into tensors on the device."""
    n_rows, n_numbers = encoded[0].numbers.shape
    dense = torch.empty(len(encoded), n_rows, arch.d_dense, dtype=dtype, device=device)
    for fold, rows in enumerate(encoded):
        dense[fold, :, :n_numbers] = torch.from_numpy(rows.numbers)
        dense[fold, :, n_numbers:] = torch.from_numpy(rows.flags)
    periodic = np.concatenate([rows.numbers[:, : arch.n_periodic] for rows in encoded])
    # The folds' embedding tables are stacked too, so each fold's codes are shifted to its own table.
    codes = np.concatenate([rows.codes + fold * arch.n_slots for fold, rows in enumerate(encoded)], dtype=np.int64)
    return Inputs(
        dense=dense.flatten(0, 1),
        periodic=torch.from_numpy(periodic).to(device),
        codes=torch.from_numpy(codes).to(device),
    )


class Predictor:
    """Predicts fixed rows, a list for each fold, with whatever `weights` hold at the time."""

    def __init__(
        self, arch: Architecture, weights: Buffer, inputs: Inputs, states: Sequence[State], rows: Sequence[Array]
    ) -> None:
        self._states = states
        self._lengths = [len(fold_rows) for fold_rows in rows]
        longest = max(self._lengths)
        n_passes = math.ceil(longest / _MAX_ROWS)
        batch_size = math.ceil(longest / n_passes)
        n_table_rows = len(inputs.dense) // len(rows)
        # Every fold fills every pass, by repeating its rows. The extra outputs are dropped.
        padded = np.stack([np.resize(fold_rows, n_passes * batch_size) for fold_rows in rows])
        fold_starts = np.arange(len(rows))[:, None] * n_table_rows
        positions = torch.tensor(padded + fold_starts, device=inputs.dense.device)  # (K, n_passes * B)
        self._batches = [batch.flatten() for batch in positions.split(batch_size, dim=1)]
        self._pass = Pass(arch, weights, inputs, batch_size)

    def __call__(self) -> list[Array]:
        """Return each fold's predictions for its rows."""
        pieces = []
        for batch in self._batches:
            self._pass.gather(batch)
            pieces.append(self._pass.forward().to(torch.float32, copy=True))  # the next pass reuses the buffer
        outputs = torch.cat(pieces, dim=1).cpu().numpy()  # (K, n_passes * B, d_out)
        with np.errstate(all="ignore"):  # a diverged network is the caller's to report
            return [
                _decode(state, output[:length])
                for state, output, length in zip(self._states, outputs, self._lengths, strict=True)
            ]


def _decode(state: State, output: Array) -> Array:
    """Return one fold's outputs as probabilities, or as numbers in the units of the problem's `targets`."""
    if "target" not in state:
        return to_probabilities(output)
    mean, spread = state["target"]
    return np.asarray(output[:, 0].astype(np.float64) * spread + mean)


def save(folder: Path, arch: Architecture, weights: Views, states: Sequence[State]) -> None:
    """Write the architecture, and each fold's encoding and parameters, into the checkpoint `folder`."""
    (folder / _ARCHITECTURE).write_text(json.dumps(asdict(arch)))
    for fold, state in enumerate(states):
        parameters = {name: view[fold].cpu().numpy() for name, view in weights.items()}
        checkpoint.save_fold(folder, fold, state | parameters)


@torch.inference_mode()
def load(folder: Path) -> FoldModels:
    """Return a checkpoint's fold models, packed again. They predict on the CPU in fp32, however they trained."""
    states = checkpoint.load_folds(folder)
    cpu = torch.device("cpu")
    arch = Architecture(**json.loads((folder / _ARCHITECTURE).read_text()))
    weights = Buffer(arch, len(states), torch.float32, cpu)
    for name, view in weights.exact.items():
        view.copy_(torch.from_numpy(np.stack([state[name] for state in states])))

    @torch.inference_mode()
    def predict_each(x: Array) -> list[Array]:
        inputs = pack_inputs(arch, [encoding.transform(state, x) for state in states], torch.float32, cpu)
        rows = [np.arange(len(x))] * len(states)
        predict = Predictor(arch, weights, inputs, states, rows)
        return predict()

    return FoldModels(predict_each)

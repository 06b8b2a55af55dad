"""Find the GPUs that can run our kernels, and give each a process that sees no other.

`python -m hpo.runtime.cards` makes the check that `--device cuda` makes, and nothing else.
"""

import os
import shutil
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from hpo.errors import InputError
from hpo.processes.child import Child, DiedError, spawn
from trainers.devices import TRIALS_PER_GPU, count_gpus, why_unusable

OWN_CARD = "cuda:0"  # what a process calls the only card that it sees


def has_driver() -> bool:
    """Return whether NVIDIA's driver is installed. Asking PyTorch takes seconds, which other machines are spared."""
    return Path("/dev/nvidiactl").exists() or shutil.which("nvidia-smi") is not None


def warn(message: str) -> None:
    """Print a message to stderr."""
    print(message, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Card:
    """A GPU, by its position among those that this worker sees."""

    index: int

    @property
    def device(self) -> str:
        """Its name in PyTorch."""
        return f"cuda:{self.index}"

    def start(self, n_lanes: int) -> list[Child]:
        """Start a process that sees this card alone."""
        allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
        name = str(self.index) if allowed is None else allowed.split(",")[self.index].strip()  # a number or a UUID
        return spawn(n_lanes, visible_gpus=name)


class CardSearch:
    """Counts the cards and tries each in its own process, while the caller does other work."""

    def __init__(self) -> None:
        self._counter = spawn()[0]
        self._counter.call(count_gpus)
        self._lanes: dict[Card, list[Child]] = {}
        self._try(Card(0))  # most machines have one card, and its process need not wait for the count

    def _try(self, card: Card) -> None:
        self._lanes[card] = card.start(TRIALS_PER_GPU)
        self._lanes[card][0].call(why_unusable, OWN_CARD)

    def _why_unusable(self, card: Card) -> str | None:
        try:
            reason: str | None = self._lanes[card][0].result()
        except DiedError as error:
            return str(error)
        return reason

    def finish(self, say: Callable[[str], None], *, required: bool) -> dict[Card, list[Child]]:
        """Return the usable cards, whose processes are now the caller's to end.

        The others are reported through `say`. If cards are `required`, an unusable one is an error, and so is none.
        """
        cards = [Card(index) for index in range(self._counter.result())]
        if required and not cards:
            raise InputError("--device cuda: PyTorch finds no usable GPU. Use --device cpu or auto.")
        for card in cards[1:]:
            self._try(card)

        usable = []
        for card in cards:
            reason = self._why_unusable(card)
            if reason is None:
                usable.append(card)
            elif required:
                raise InputError(
                    f"--device cuda: {card.device} cannot run PyTorch's kernels: {reason}. "
                    "Install a build of PyTorch that suits the card and its driver (see docs/gpus.md), "
                    "leave the card out with CUDA_VISIBLE_DEVICES, or use --device auto."
                )
            else:
                say(f"{card.device} is passed over, as it cannot run PyTorch's kernels: {reason}. See docs/gpus.md.")
        found = {card: self._lanes.pop(card) for card in usable}
        self.close()
        return found

    def close(self) -> None:
        """End the processes that have not been handed over."""
        self._counter.kill()
        for lanes in self._lanes.values():
            for lane in lanes:
                lane.kill()


def main() -> None:
    """Try each card, and exit with an error unless all of them work."""
    with closing(CardSearch()) as search:
        try:
            usable = search.finish(warn, required=True)
        except InputError as error:
            sys.exit(f"Error: {error}")
    for card, lanes in usable.items():
        lanes[0].kill()
        print(f"{card.device} works.")


if __name__ == "__main__":
    main()

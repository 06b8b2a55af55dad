"""The report: `subject` gathers a sweep's results, `insight` analyses them, and `page` lays out the `charts`."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Request:
    out: Path
    model: str = "ensemble"
    learning_curve: bool = False
    predictions: Path | None = None
    importances: Path | None = None

"""The HTML report.

`data` gathers a sweep's results, `analysis` computes what is not stored, and `charts` draws. `answer` and `sections`
make the report's parts from those, and `page` writes them out.
"""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Request:
    """What a report should cover, and which files to write."""

    out: Path  # the HTML page
    model: str = "ensemble"  # or best, MODEL or MODEL/NUMBER
    learning_curve: bool = False
    predictions: Path | None = None  # a table of the out-of-fold predictions
    importances: Path | None = None  # a table of the feature importances

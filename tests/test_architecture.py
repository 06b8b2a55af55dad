"""The map of the code names only what is there."""

import re
import tomllib

from hpo.runtime.lifecycle import Phase
from tests.helpers import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text()


def section(title):
    return PAGE.partition(f"## {title}\n")[2].partition("\n## ")[0]


def first_cells(title):
    """Return the names in the first cell of each row of a section's table."""
    return [re.findall(r"`(.+?)`", cell) for cell in re.findall(r"^\| (`.+?) \|", section(title), re.MULTILINE)]


def test_every_path_exists():
    paths = re.findall(r"`((?:hpo|trainers|tests)/[\w/.]+)`", PAGE)
    assert len(paths) > 10
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_packages_are_listed_in_the_order_that_the_import_contract_enforces():
    layers = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"][0]["layers"]
    level = {f"hpo.{name}": i for i, layer in enumerate(layers) for name in layer.split(" | ")}
    listed = [name for row in first_cells("Packages") for name in row if name != "trainers"]
    assert listed == sorted(listed, key=level.__getitem__)
    assert {f"hpo.{path.parent.name}" for path in ROOT.glob("hpo/*/__init__.py")} <= set(listed)


def test_the_phases_are_the_enums():
    assert first_cells("A sweep's life") == [[phase.name] for phase in Phase]

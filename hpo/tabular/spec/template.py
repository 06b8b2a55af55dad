"""Write a commented sweep file for a table."""

import json
import os
from pathlib import Path

from hpo.tabular.data.prepare import Prepared
from hpo.tabular.metrics import METRICS
from hpo.tabular.spec.spaces import family_of
from hpo.tabular.spec.types import TableSpec, Validation
from trainers.space import Domain, Range

# Lists under `data` that are shown as comments when they are not set, and what each is for.
_SUGGESTED_LISTS = {"drop": "columns to leave out", "categorical": "numbers that are really codes"}


def sweep_file(prepared: Prepared, folder: Path) -> str:
    """Return the text of a sweep file that is to be saved in `folder`, with other useful keys as comments."""
    spec = prepared.spec
    has_classes = bool(prepared.schema.labels)
    suitable_metrics = ", ".join(name for name, metric in METRICS.items() if metric.classes == has_classes)
    lines = [
        f"name: {_yaml(spec.name)}",
        *_data_lines(prepared, folder),
        f"task: {spec.task}",
        f"metric: {spec.metric}  # {suitable_metrics}",
        f"seed: {spec.seed}",
        *_validation_lines(spec.validation),
        *_budget_lines(spec),
        f"search: {{method: {spec.search.method}}}  # tpe, gp, random, grid or greedy",
        *_model_lines(prepared),
    ]
    return "\n".join(lines) + "\n"


def _data_lines(prepared: Prepared, folder: Path) -> list[str]:
    data = prepared.spec.data
    settings = {"path": os.path.relpath(data.path, folder), "target": data.target}
    settings |= data.model_dump(exclude={"path", "target"}, exclude_defaults=True)
    if prepared.schema.id:
        settings["id"] = prepared.schema.id

    lines = ["data:  # paths are relative to this file"]
    for key, value in settings.items():
        lines.append(f"  {key}: {_yaml(value)}")
    for key, purpose in _SUGGESTED_LISTS.items():
        if key not in settings:
            lines.append(f"  # {key}: []  # {purpose}")
    if not prepared.schema.labels and "target_transform" not in settings:
        lines.append("  # target_transform: log  # for long-tailed targets; scores stay in the original units")
    return lines


def _validation_lines(validation: Validation) -> list[str]:
    lines = ["validation:"]
    for key, value in validation.model_dump(exclude_defaults=True).items():
        lines.append(f"  {key}: {_yaml(value)}")
    if not validation.method:
        lines.append("  # method: group  # or time, with `column: NAME`; or repeated_kfold, split, leave_one_out")
        if not validation.folds:
            lines.append("  # folds: 5")
    lines.append("  # holdout: 0.2  # rows kept aside and scored at the end")
    return lines


def _budget_lines(spec: TableSpec) -> list[str]:
    time = f"  time: {spec.seconds:g}s" if spec.seconds else "  # time: 10m"
    trials = f"  trials: {spec.budget.trials}" if spec.budget.trials else "  # trials: 200"
    return ["budget:  # whichever ends first", time, trials]


def _model_lines(prepared: Prepared) -> list[str]:
    lines = ["models:  # the built-in spaces for this table. Uncomment a key to change it; a single value fixes it."]
    for model in prepared.spec.models:
        lines.append(f"  {model}:")
        lines.append("    space:")
        space = family_of(prepared.spec, model).space(prepared.shape)
        for name, domain in space.items():
            lines.append(f"      # {name}: {_domain_as_yaml(domain)}")
    return lines


def _domain_as_yaml(domain: Domain) -> str:
    if not isinstance(domain, Range):
        return _yaml(domain)
    log = ", log: true" if domain.log else ""
    return f"{{low: {domain.low}, high: {domain.high}{log}}}"


def _yaml(value: object) -> str:
    """Return a value as JSON, which is valid YAML and quotes any column name safely."""
    return json.dumps(value, ensure_ascii=not str(value).isprintable())

"""Write a commented sweep file for a table."""

import json
import os
from pathlib import Path

from hpo.tabular.data.prepare import Prepared
from hpo.tabular.metrics import METRICS
from hpo.tabular.spec.spaces import family_of
from trainers.space import Domain, Range


def _yaml(value: object) -> str:
    """JSON is YAML, and quotes any column name safely."""
    return json.dumps(value, ensure_ascii=not str(value).isprintable())


def _domain(domain: Domain) -> str:
    if isinstance(domain, Range):
        return f"{{low: {domain.low}, high: {domain.high}{', log: true' * domain.log}}}"
    return _yaml(domain)


def sweep_file(prepared: Prepared, folder: Path) -> str:
    spec, schema = prepared.spec, prepared.schema
    data = spec.data.model_dump(exclude_defaults=True) | {"path": os.path.relpath(spec.data.path, folder)}
    data = {"path": data.pop("path"), "target": data.pop("target"), **data} | ({"id": schema.id} if schema.id else {})
    metrics = ", ".join(name for name, metric in METRICS.items() if metric.classes == bool(schema.labels))
    lines = [f"name: {_yaml(spec.name)}", "data:  # paths are relative to this file"]
    lines += [f"  {key}: {_yaml(value)}" for key, value in data.items()]
    lines += [f"  # {key}: []  # {what}" for key, what in _OPTIONAL.items() if key not in data]
    if not schema.labels and "target_transform" not in data:
        lines.append("  # target_transform: log  # for long-tailed targets; scores stay in the original units")
    lines += [f"task: {spec.task}", f"metric: {spec.metric}  # {metrics}", f"seed: {spec.seed}", "validation:"]
    lines += [f"  {key}: {_yaml(value)}" for key, value in spec.validation.model_dump(exclude_defaults=True).items()]
    if not spec.validation.method:
        lines.append("  # method: group  # or time, with `column: NAME`; or repeated_kfold, split, leave_one_out")
        lines += ["  # folds: 5"] * (not spec.validation.folds)
    lines += ["  # holdout: 0.2  # rows kept aside and scored at the end", "budget:  # whichever ends first"]
    lines.append(f"  time: {spec.seconds:g}s" if spec.seconds else "  # time: 10m")
    lines.append(f"  trials: {spec.budget.trials}" if spec.budget.trials else "  # trials: 200")
    lines.append(f"search: {{method: {spec.search.method}}}  # tpe, gp, random, grid or greedy")
    lines.append(
        "models:  # the built-in spaces for this table. Uncomment a key to change it; a single value fixes it."
    )
    for model in spec.models:
        lines += [f"  {model}:", "    space:"]
        lines += [
            f"      # {name}: {_domain(domain)}"
            for name, domain in family_of(spec, model).space(prepared.shape).items()
        ]
    return "\n".join(lines) + "\n"


_OPTIONAL = {"drop": "columns to leave out", "categorical": "numbers that are really codes"}

"""The sentences that open the report: which model to use, how it compares, and how well it fits."""

from collections import defaultdict

from hpo.report.data import ReportData
from hpo.scores import Interval, number, spell_interval
from hpo.tabular.finalize import from_stored
from hpo.tracking.summary import Document

# What to try next, by the verdict on a trial's fit.
ADVICE = {
    "underfit": "It does little better on its own training rows. Try a more flexible model (a higher degree, deeper "
    "trees, a wider network), less regularisation, longer training, or new features.",
    "overfit": "Much of what it learned does not carry over to new rows. Try more rows, a simpler model (a lower "
    "degree, larger leaves), more regularisation (a penalty, dropout), or fewer features with `selection`.",
    "good fit": "What it learned carries over to new rows, and no trial of this sweep does clearly better. "
    "Further gains are likelier to come from new features, more rows or other models than from more tuning.",
}


def answer_lines(data: ReportData, leads: dict[str, Interval], described_trial: Document) -> list[str]:
    """Return the report's opening paragraphs. `leads` has the best model's lead over each other model."""
    return [_recommendation(data), _comparison(data, leads), _verdict(data, described_trial)]


def _recommendation(data: ReportData) -> str:
    """Return which model to use, and what score to expect of it."""
    result = data.result
    members = [data.storage.trials[member] for member in result.ensemble.members]
    if len(members) > 1:
        models = ", ".join(dict.fromkeys(trial.model for trial in members))
        text = f"Use the ensemble of {len(members)} trials ({models})."
    else:
        text = f"Use {members[0].name}."
    if result.estimate:
        text += f" Expect {data.scorer.name} {spell_interval(result.estimate.model_dump())} on new rows"
        text += "." if result.estimate.reason else ", as a 95% interval."
    if result.test:
        text += f" On the test rows it scored {spell_interval(result.test.model_dump())}."
    why_no_labels = from_stored(result.ensemble).why_no_labels
    if why_no_labels:
        text += f" It gives probabilities only: {why_no_labels}."
    return text


def _comparison(data: ReportData, leads: dict[str, Interval]) -> str:
    """Return which single model is best, and whether its lead over each other one is more than noise."""
    best = data.leaders[0]
    text = f"The best single model is {best.model} ({best.name}: {number(best.score)})."
    models_by_judgement: dict[str, list[str]] = defaultdict(list)
    for model, lead in leads.items():
        models_by_judgement[_judge_lead(lead)].append(model)
    for judgement, models in sorted(models_by_judgement.items()):
        text += f" Its lead over {', '.join(models)} {judgement}."
    return text


def _judge_lead(lead: Interval) -> str:
    if lead.low is None:
        return f"cannot be told from noise: {lead.reason}"
    return "is more than noise" if lead.low > 0 else "is within noise"


def _verdict(data: ReportData, described_trial: Document) -> str:
    """Return whether the trial underfits or overfits, with the scores that show it."""
    fit = described_trial["fit"] or "none"
    train_score = number(described_trial["train_score"])
    valid_score = number(described_trial["score"])
    scores = f"{train_score} on its training rows, {valid_score} on validation rows"
    return f"Verdict on {data.trial.name}: {fit} ({scores})."

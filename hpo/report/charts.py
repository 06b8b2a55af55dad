"""The report's charts, each as SVG text."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from hpo.report.analysis import is_numeric, spans_decades
from hpo.scores import number
from hpo.storage.trials import Trial
from hpo.tabular.data.table import Rows
from hpo.tabular.metrics import counts_above, find_metric
from trainers.monitor import Array

P = ParamSpec("P")
MAX_CLASSES = 26
_MAX_POINTS = 1200
_TRAIN, _VALID = "#8a94a3", "#1f6feb"
_STYLE: Any = {
    "svg.fonttype": "none",  # the browser sets the text, in any script
    "text.parse_math": False,  # a column may be called $x$
    "font.size": 9,
    "font.family": "sans-serif",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
}


def chart(draw: Callable[Concatenate[Axes, P], None]) -> Callable[Concatenate[str, P], str]:
    """The function takes a title in place of its axes."""

    @wraps(draw)
    def render(title: str, /, *arguments: P.args, **options: P.kwargs) -> str:
        with mpl.rc_context(_STYLE), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as a glyph that only the browser has
            figure, text = Figure((4.9, 3.5), layout="constrained"), io.StringIO()
            draw(axes := figure.subplots(), *arguments, **options)
            axes.set_title(title)
            for axis in (axes.xaxis, axes.yaxis):
                if axis.get_scale() == "log":  # the usual labels are mathematical markup
                    narrow = np.ptp(np.log10(axis.get_view_interval())) < 2.5
                    axis.set_major_locator(LogLocator(subs=(1, 2, 5) if narrow else (1,)))
                    axis.set(major_formatter=FuncFormatter(lambda value, _: number(value)), minor_locator=NullLocator())
            figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
        return text.getvalue()[text.getvalue().index("<svg") :]

    return render


def _short(name: str) -> str:
    return name if len(name) <= 26 else name[:25] + "…"


def _score_axis(axes: Axes, metric: str, scores: Sequence[float]) -> None:
    axes.set(ylabel=metric, yscale="log" if scores and min(scores) > 0 and max(scores) > 8 * min(scores) else "linear")


@chart
def progress(axes: Axes, by_model: Mapping[str, Sequence[Trial]], metric: str) -> None:
    best = np.maximum if find_metric(metric).maximise else np.minimum
    ids = np.sort([trial.id for trials in by_model.values() for trial in trials])
    for model, trials in by_model.items():
        ordered = sorted(trials, key=lambda trial: trial.id)
        places, scores = np.searchsorted(ids, [t.id for t in ordered]) + 1, np.array([t.score for t in ordered])
        (line,) = axes.step([*places, len(ids)], best.accumulate([*scores, scores[-1]]), where="post", label=model)
        step = -(-len(ids) // _MAX_POINTS)
        axes.plot(places[::step], scores[::step], ".", color=line.get_color(), alpha=0.45)
    _score_axis(axes, metric, [trial.score or 0.0 for trials in by_model.values() for trial in trials])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("complete trials")
    axes.legend()


@chart
def bars(axes: Axes, values: Mapping[str, float], label: str) -> None:
    top = sorted(values.items(), key=lambda item: -item[1])[:15][::-1]
    axes.barh(range(len(top)), [value for _, value in top], color=_VALID, height=0.7)
    axes.set_yticks(range(len(top)), [_short(name) for name, _ in top])
    axes.set(xlabel=label, ylim=(min(-0.6, len(top) - 8), len(top) - 0.4))


@chart
def loss_curves(axes: Axes, curves: Mapping[str, Array], step_name: str) -> None:
    for name, curve in curves.items():
        valid, first = name.endswith("valid_loss"), name.startswith("fold0/")
        axes.plot(
            *curve.T, color=_VALID if valid else _TRAIN, lw=1, label=("validation" if valid else "training") * first
        )
        if valid:
            axes.plot(
                *curve[curve[:, 1].argmin()], "o", color="#d1242f", ms=5, zorder=3, label=f"best {step_name}" * first
            )
    _score_axis(axes, "loss, for each fold", [loss for curve in curves.values() for loss in curve[:, 1]])
    axes.set_xlabel(step_name)
    axes.legend()


@chart
def train_and_validation(
    axes: Axes, points: Sequence[tuple[Any, Any, Any]], name: str, metric: str, joined: bool
) -> None:
    """`points` are a value, its training score and its validation score."""
    numeric, points = is_numeric([value for value, *_ in points]), points[:: -(-len(points) // _MAX_POINTS)]
    values, train, valid = zip(
        *sorted(((v if numeric else str(v), *s) for v, *s in points), key=lambda p: p[0]), strict=True
    )
    for scores, colour, label in ((train, _TRAIN, "training"), (valid, _VALID, "validation")):
        axes.plot(values, scores, "o-" if joined and numeric else "o", color=colour, ms=4, alpha=0.8, label=label)
    if numeric and spans_decades(values):
        axes.set_xscale("log")
    elif all(type(value) is int for value in values):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _score_axis(axes, metric, [score for score in (*train, *valid) if score is not None])
    axes.set_xlabel(name)
    axes.legend()


@chart
def scatter(axes: Axes, x: Array, y: Array, names: tuple[str, str], slope: int) -> None:
    shown = np.random.default_rng(0).permutation(len(x))[:_MAX_POINTS]
    axes.plot(x[shown], y[shown], ".", color=_VALID, alpha=0.35, ms=4, mew=0)
    ends = np.array([x[shown].min(), x[shown].max()])
    axes.plot(ends, ends * slope, color=_TRAIN, lw=1)
    axes.locator_params(nbins=5)
    axes.set(xlabel=names[0], ylabel=names[1])


@chart
def confusion(axes: Axes, actual: Array, chosen: Array, labels: Sequence[str]) -> None:
    shown = np.sort(np.argsort(-np.bincount(actual, minlength=len(labels)), kind="stable")[:MAX_CLASSES])
    counts = np.bincount(actual * len(labels) + chosen, minlength=len(labels) ** 2).reshape(len(labels), -1)
    counts, shares = (m[np.ix_(shown, shown)] for m in (counts, counts / np.maximum(counts.sum(1, keepdims=True), 1)))
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    for (i, j), count in np.ndenumerate(counts) if len(shown) <= 10 else ():
        axes.text(j, i, f"{count:,}", ha="center", va="center", color="white" if shares[i, j] > 0.6 else "black")
    names = [_short(labels[i]) for i in shown]
    axes.set_xticks(range(len(shown)), names, rotation=90 * (sum(map(len, names)) > 40))
    axes.set_yticks(range(len(shown)), names)
    axes.set(xlabel="predicted", ylabel="actual")


@chart
def roc(axes: Axes, rows: Rows, p: Array, labels: Sequence[str]) -> None:
    """Each of the commonest classes against the rest."""
    for c in [1] if len(labels) == 2 else np.argsort(-np.bincount(rows.y), kind="stable")[:6]:
        true, false = counts_above(rows.y == c, p[:, c], rows.weights)
        if true[-1] and false[-1]:
            shown = np.unique(np.linspace(0, len(true) - 1, 300).round().astype(int))
            axes.plot([0, *false[shown] / false[-1]], [0, *true[shown] / true[-1]], label=f" {_short(labels[c])}")
    axes.plot([0, 1], [0, 1], color=_TRAIN, lw=1)
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    axes.legend(loc="lower right")


@chart
def calibration(axes: Axes, rows: Rows, p: Array) -> None:
    """Of the positive class, or else of the likeliest one, in ten equal groups of rows."""
    two = p.shape[1] == 2
    said, happened = (p[:, 1], rows.y == 1) if two else (p.max(1), p.argmax(1) == rows.y)
    groups = np.array_split(np.argsort(said), min(10, len(said)))
    means = [[np.average(values[g], weights=rows[g].weights) for g in groups] for values in (said, happened)]
    axes.plot([0, 1], [0, 1], color=_TRAIN, lw=1)
    axes.plot(*means, "o-", color=_VALID)
    axes.set(xlabel="predicted probability" if two else "probability of the likeliest class", ylabel="observed share")

"""The report's charts, each as SVG text.

scikit-learn takes a second to import, so only the charts that use it import it.
"""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, Concatenate, ParamSpec

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from hpo.report.analysis import is_numeric, spans_decades, thinned
from hpo.scores import number
from hpo.storage.trials import Trial
from hpo.tabular.data.table import Rows
from hpo.tabular.metrics import find_metric
from trainers.monitor import Array

P = ParamSpec("P")

# These limits keep a chart legible, and its SVG small.
MAX_CLASSES = 26
_MAX_CLASSES_WITH_COUNTS = 10
_MAX_POINTS = 1200
_MAX_BARS = 15
_MAX_ROC_CURVES = 6
_MAX_ROC_POINTS = 300
_MAX_LABEL_LENGTH = 26
_MAX_HORIZONTAL_LABELS_LENGTH = 40  # characters along the x axis; longer labels are turned upright

_FIGURE_INCHES = (4.9, 3.5)  # two fit across the page
_MIN_BAR_SLOTS = 8  # so that a few bars are not stretched to fill the chart
_BAR_MARGIN = 0.6  # from the middle of an outer bar to the chart's edge, in bars
_N_CALIBRATION_BINS = 10
_LOG_SCORE_RATIO = 8  # the largest score over the smallest, beyond which the axis is logarithmic
_FEW_DECADES = 2.5  # a log axis shorter than this also has ticks at 2 and 5
_DARK_CELL_SHARE = 0.6  # above this, a cell of the confusion matrix needs white text

_GREY = "#8a94a3"  # training scores and reference lines
_BLUE = "#1f6feb"  # validation scores and other data
_RED = "#d1242f"
_NO_METADATA = {"Date": None, "Creator": None, "Format": None, "Type": None}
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
    """Turn a function that draws on axes into one that takes a title in their place, and returns SVG text."""

    @wraps(draw)
    def render(title: str, /, *arguments: P.args, **options: P.kwargs) -> str:
        buffer = io.StringIO()
        with mpl.rc_context(_STYLE), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # such as a glyph that only the browser has
            figure = Figure(_FIGURE_INCHES, layout="constrained")
            axes = figure.subplots()
            draw(axes, *arguments, **options)
            axes.set_title(title)
            for axis in (axes.xaxis, axes.yaxis):
                if axis.get_scale() == "log":
                    _set_plain_log_ticks(axis)
            figure.savefig(buffer, format="svg", metadata=_NO_METADATA)
        document = buffer.getvalue()
        return document[document.index("<svg") :]  # the XML prologue has no place inside HTML

    return render


def _set_plain_log_ticks(axis: Axis) -> None:
    """Label a log axis with plain numbers. The usual labels are mathematical markup, which the style turns off."""
    n_decades = np.ptp(np.log10(axis.get_view_interval()))
    multiples = (1, 2, 5) if n_decades < _FEW_DECADES else (1,)
    axis.set_major_locator(LogLocator(subs=multiples))
    axis.set_major_formatter(FuncFormatter(lambda value, _: number(value)))
    axis.set_minor_locator(NullLocator())


def _shorten(label: str) -> str:
    if len(label) <= _MAX_LABEL_LENGTH:
        return label
    return label[: _MAX_LABEL_LENGTH - 1] + "…"


def _set_score_axis(axes: Axes, label: str, scores: Sequence[float]) -> None:
    """Label the y axis, and make it logarithmic if the scores are positive and far apart."""
    are_positive = bool(scores) and min(scores) > 0
    is_log = are_positive and max(scores) > _LOG_SCORE_RATIO * min(scores)
    axes.set(ylabel=label, yscale="log" if is_log else "linear")


def _commonest_classes(y: Array, limit: int, n_classes: int = 0) -> Array:
    """Return up to `limit` classes, commonest first. The first `n_classes` count even if they have no rows."""
    counts = np.bincount(y, minlength=n_classes)
    return np.argsort(-counts, kind="stable")[:limit]


@chart
def progress(axes: Axes, by_model: Mapping[str, Sequence[Trial]], metric: str) -> None:
    """Draw each trial's score in the order that they started, with each model's best so far."""
    better = np.maximum if find_metric(metric).maximise else np.minimum
    all_trials = [trial for trials in by_model.values() for trial in trials]
    all_ids = np.sort([trial.id for trial in all_trials])
    step = math.ceil(len(all_trials) / _MAX_POINTS)
    for model, trials in by_model.items():
        ordered = sorted(trials, key=lambda trial: trial.id)
        positions = np.searchsorted(all_ids, [trial.id for trial in ordered]) + 1
        scores = np.array([trial.score for trial in ordered])
        # One more point carries the line on to the end of the sweep.
        best_so_far = better.accumulate([*scores, scores[-1]])
        [line] = axes.step([*positions, len(all_trials)], best_so_far, where="post", label=model)
        axes.plot(positions[::step], scores[::step], ".", color=line.get_color(), alpha=0.45)
    _set_score_axis(axes, metric, [trial.score or 0.0 for trial in all_trials])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_xlabel("complete trials")
    axes.legend()


@chart
def bars(axes: Axes, values: Mapping[str, float], label: str) -> None:
    """Draw the largest values as horizontal bars, with the largest on top."""
    names = sorted(values, key=lambda name: -values[name])[:_MAX_BARS]
    names.reverse()  # the y axis runs upwards
    positions = range(len(names))
    axes.barh(positions, [values[name] for name in names], color=_BLUE, height=0.7)
    axes.set_yticks(positions, [_shorten(name) for name in names])
    bottom = min(-_BAR_MARGIN, len(names) - _MIN_BAR_SLOTS)
    top = len(names) - 1 + _BAR_MARGIN
    axes.set(xlabel=label, ylim=(bottom, top))


@chart
def loss_curves(axes: Axes, curves: Mapping[str, Array], step_name: str) -> None:
    """Draw each fold's training and validation loss, and mark its best step. A curve's rows are (step, loss)."""
    for name, curve in curves.items():
        steps, losses = curve.T
        in_legend = name.startswith("fold0/")  # the folds look alike, so one stands for all
        if name.endswith("valid_loss"):
            axes.plot(steps, losses, color=_BLUE, lw=1, label="validation" if in_legend else "")
            best = losses.argmin()
            best_label = f"best {step_name}" if in_legend else ""
            axes.plot(steps[best], losses[best], "o", color=_RED, ms=5, zorder=3, label=best_label)
        else:
            axes.plot(steps, losses, color=_GREY, lw=1, label="training" if in_legend else "")
    all_losses = [loss for curve in curves.values() for loss in curve[:, 1]]
    _set_score_axis(axes, "loss, for each fold", all_losses)
    axes.set_xlabel(step_name)
    axes.legend()


@chart
def train_and_validation(
    axes: Axes, points: Sequence[tuple[Any, Any, Any]], name: str, metric: str, *, joined: bool
) -> None:
    """Draw training and validation scores against the value called `name`.

    Each point is a value, its training score and its validation score. With `joined`, lines connect numeric values.
    """
    numeric = is_numeric([value for value, _, _ in points])
    points = thinned(points, _MAX_POINTS)
    if not numeric:
        points = [(str(value), train, valid) for value, train, valid in points]
    points = sorted(points, key=lambda point: point[0])
    values, train_scores, valid_scores = zip(*points, strict=True)

    style = "o-" if joined and numeric else "o"
    axes.plot(values, train_scores, style, color=_GREY, ms=4, alpha=0.8, label="training")
    axes.plot(values, valid_scores, style, color=_BLUE, ms=4, alpha=0.8, label="validation")
    if numeric and spans_decades(values):
        axes.set_xscale("log")
    elif all(type(value) is int for value in values):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _set_score_axis(axes, metric, [score for score in (*train_scores, *valid_scores) if score is not None])
    axes.set_xlabel(name)
    axes.legend()


@chart
def scatter(axes: Axes, x: Array, y: Array, *, x_label: str, y_label: str, slope: int) -> None:
    """Draw a sample of the points, and a reference line of this slope through the origin."""
    sample = np.random.default_rng(0).permutation(len(x))[:_MAX_POINTS]
    axes.plot(x[sample], y[sample], ".", color=_BLUE, alpha=0.35, ms=4, mew=0)
    ends = np.array([x[sample].min(), x[sample].max()])
    axes.plot(ends, ends * slope, color=_GREY, lw=1)
    axes.locator_params(nbins=5)
    axes.set(xlabel=x_label, ylabel=y_label)


@chart
def confusion(axes: Axes, actual: Array, predicted: Array, labels: Sequence[str]) -> None:
    """Draw the confusion matrix of the commonest classes, shaded by each cell's share of its actual class."""
    from sklearn.metrics import confusion_matrix

    n_classes = len(labels)
    counts = confusion_matrix(actual, predicted, labels=np.arange(n_classes))  # (actual, predicted)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    shown = np.sort(_commonest_classes(actual, MAX_CLASSES, n_classes))
    counts = counts[np.ix_(shown, shown)]
    shares = shares[np.ix_(shown, shown)]

    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    if len(shown) <= _MAX_CLASSES_WITH_COUNTS:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > _DARK_CELL_SHARE else "black"
            axes.text(column, row, f"{count:,}", ha="center", va="center", color=colour)
    names = [_shorten(labels[index]) for index in shown]
    is_crowded = sum(len(name) for name in names) > _MAX_HORIZONTAL_LABELS_LENGTH
    axes.set_xticks(range(len(shown)), names, rotation=90 if is_crowded else 0)
    axes.set_yticks(range(len(shown)), names)
    axes.set(xlabel="predicted", ylabel="actual")


@chart
def roc(axes: Axes, rows: Rows, probabilities: Array, labels: Sequence[str]) -> None:
    """Draw the ROC curve of the positive class, or else of each of the commonest classes against the rest."""
    from sklearn.metrics import roc_curve

    classes = [1] if len(labels) == 2 else _commonest_classes(rows.y, _MAX_ROC_CURVES)
    for index in classes:
        false_rates, true_rates, _ = roc_curve(
            rows.y == index, probabilities[:, index], sample_weight=rows.weights, drop_intermediate=False
        )
        if np.isnan(false_rates[-1]) or np.isnan(true_rates[-1]):  # the class has none of the rows, or all of them
            continue
        evenly_spaced = np.linspace(0, len(true_rates) - 2, _MAX_ROC_POINTS).round().astype(int)
        shown = [0, *(1 + np.unique(evenly_spaced))]  # the origin, and a sample of the points after it
        label = f" {_shorten(labels[index])}"  # without the space, a legend would skip a class that starts with _
        axes.plot(false_rates[shown], true_rates[shown], label=label)
    axes.plot([0, 1], [0, 1], color=_GREY, lw=1)
    axes.set(xlabel="false positive rate", ylabel="true positive rate")
    axes.legend(loc="lower right")


@chart
def calibration(axes: Axes, rows: Rows, probabilities: Array) -> None:
    """Draw how often the positive class, or else the likeliest one, occurs against its predicted probability."""
    # scikit-learn's `calibration_curve` takes no sample weights.
    if probabilities.shape[1] == 2:
        predicted = probabilities[:, 1]
        occurred = rows.y == 1
        x_label = "predicted probability"
    else:
        predicted = probabilities.max(axis=1)
        occurred = probabilities.argmax(axis=1) == rows.y
        x_label = "probability of the likeliest class"
    n_bins = min(_N_CALIBRATION_BINS, len(predicted))
    bins = np.array_split(np.argsort(predicted), n_bins)  # of equal numbers of rows
    mean_predicted = [np.average(predicted[in_bin], weights=rows[in_bin].weights) for in_bin in bins]
    mean_occurred = [np.average(occurred[in_bin], weights=rows[in_bin].weights) for in_bin in bins]
    axes.plot([0, 1], [0, 1], color=_GREY, lw=1)
    axes.plot(mean_predicted, mean_occurred, "o-", color=_BLUE)
    axes.set(xlabel=x_label, ylabel="observed share")

"""The figures that every recipe gets: its curves over the baseline's band, its parity, and a map of its replay."""

import base64
import io
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from itertools import pairwise
from typing import Any, ParamSpec

import matplotlib
import numpy as np
import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from nightbook.checks import gates, quality, traces
from nightbook.checks.curves import last_step, window_means
from nightbook.checks.hints import layer_of
from nightbook.checks.pairing import Pair, distance, pairs
from nightbook.checks.parity import BLIND, differs
from nightbook.checks.wording import step
from nightbook.store.baseline import Baseline
from nightbook.store.record import RunRecord, TensorError
from nightbook.store.trace import Trace

MAX_FIGURES = 4  # of curves, and of parity checks
_MAX_POINTS = 2000
_MAX_LABELS = 32
_BLUE, _ORANGE, _RED, _GREY = "#0173b2", "#de8f05", "#c1272d", "#8a8f98"
_DRAWING = threading.Lock()  # matplotlib's settings are global

P = ParamSpec("P")


@dataclass(frozen=True)
class Picture:
    caption: str
    png: str  # in base 64

    def bundle(self) -> dict[str, str]:
        """As the output of a cell."""
        return {"image/png": self.png, "text/plain": self.caption}


def _styled(draw: Callable[P, tuple[Axes, str]]) -> Callable[P, Picture]:
    """Draw in our style without touching the notebook's, and with users' names as plain text."""

    @wraps(draw)
    def picture(*args: P.args, **kwargs: P.kwargs) -> Picture:
        with _DRAWING, sns.axes_style("ticks"), matplotlib.rc_context({"font.size": 9}):
            axes, caption = draw(*args, **kwargs)
            figure: Any = axes.figure
            file = io.BytesIO()
            figure.savefig(file, format="png", dpi=100)
        return Picture(caption, base64.b64encode(file.getvalue()).decode())

    return picture


def _axes(height: float = 3.0) -> Axes:
    axes = Figure(figsize=(6.4, height), layout="constrained").subplots()
    sns.despine(ax=axes)
    return axes


def _literal(name: str) -> str:
    return name[-60:].replace("$", r"\$")


def of_run(record: RunRecord, baseline: Baseline) -> list[Picture]:
    record = gates.with_stored_loss(record, baseline)
    names = sorted(
        (name for name, found in record.curves.items() if len(found.steps) > 1), key=lambda n: n != record.loss_name
    )
    pictures = [curve(name, record, baseline) for name in names[:MAX_FIGURES]]
    if baseline.replay and (both := traces.changed(baseline.replay.traces, record.traces)):
        pictures.insert(0, replay_map(*both))
    checks = sorted(record.parity.items(), key=lambda item: not any(map(differs, item[1])))
    return pictures + [parity(name, tensors) for name, tensors in checks[:MAX_FIGURES] if tensors]


@_styled
def curve(name: str, record: RunRecord, baseline: Baseline) -> tuple[Axes, str]:
    axes, found, caption = _axes(), record.curves[name], f"{name} by step."
    steps, values = np.array(found.steps), np.array(found.values)
    finite, stride = np.isfinite(values), len(steps) // _MAX_POINTS + 1
    drawn = np.clip(values[finite], -1e30, 1e30)
    sns.lineplot(
        x=steps[finite][::stride], y=drawn[::stride], estimator=None, ax=axes, color=_BLUE, lw=0.8, label="this run"
    )
    if baseline.quality and name in baseline.quality.windows:
        edges = baseline.quality.windows[name]
        caption = f"{name} by step. The band is where the mean of each window is expected."
        left = None
        means = window_means(found, edges)
        for window, (start, end) in enumerate(pairwise(edges)):
            if not (limits := quality.band(name, window, record, baseline)):
                continue
            first = window == 0
            axes.fill_between([start, end], *limits, color=_GREY, alpha=0.3, lw=0, label="baseline" if first else None)
            if (mean := means[window]) is not None:
                axes.hlines(mean, start, end, color="black", lw=1.5, label="this run, window mean" if first else "")
                if left is None and name == record.loss_name and mean > limits[1]:
                    left = start, last_step(edges, window)
        if left:
            axes.axvspan(*left, color=_RED, alpha=0.12, lw=0, label="leaves the band")
            caption = f"{name} leaves the baseline's band in steps {step(left[0])} to {step(left[1])}."
    if not finite.all():
        axes.axvline(steps[~finite][0], color=_RED, ls="--", label="not finite")
        caption += f" It is not finite at step {step(found.steps[finite.argmin()])}."
    if len(drawn) and drawn.min() > 0 and drawn.max() > 30 * drawn.min():
        axes.set_yscale("log")
    axes.set(xlabel="step", ylabel=_literal(name))
    axes.legend(frameon=False)
    return axes, caption


@_styled
def parity(name: str, tensors: list[TensorError]) -> tuple[Axes, str]:
    axes = _axes()
    shown = [tensor for tensor in tensors if tensor.tolerance < BLIND or differs(tensor)]
    errors = np.nan_to_num([tensor.error for tensor in shown], nan=1e3, posinf=1e3)
    wrong, places = np.array([differs(tensor) for tensor in shown], bool), np.arange(len(shown))
    axes.plot(places, [max(tensor.tolerance, 1e-12) for tensor in shown], color=_GREY, lw=0.8, label="tolerance")
    for chosen, colour, label in ((~wrong & (errors > 0), _BLUE, "error"), (wrong, _RED, "too large")):
        if chosen.any():
            sns.scatterplot(x=places[chosen], y=errors[chosen], ax=axes, color=colour, s=8, linewidth=0, label=label)
    axes.set(yscale="log", xlabel="tensor: outputs, then gradients, then updates", ylabel="relative error")
    axes.legend(frameon=False, ncols=3, loc="lower center", bbox_to_anchor=(0.5, 1))
    return axes, f"Parity of {name}: each tensor's error against float64."


@_styled
def replay_map(stored: Trace, found: Trace) -> tuple[Axes, str]:
    compared = pairs(stored, found)
    cells = pd.DataFrame(
        {
            "layer": [_layer(pair) for pair in compared],
            "column": [f"{pair.step} {pair.phase}" for pair in compared],
            "size": [_size_class(pair) for pair in compared],
        }
    )
    grid = cells.pivot_table("size", "layer", "column", aggfunc="max", sort=False)
    forward = [_layer(pair) for pair in compared if pair.phase in ("input", "forward")]
    grid = grid.reindex(index=list(dict.fromkeys([*forward, *grid.index])), columns=cells.column.unique())
    began = traces.origin(compared)
    first = cells.iloc[next(number for number, pair in enumerate(compared) if began and pair.place == began.place)]
    axes, stride = _axes(5.0), math.ceil(len(grid) / _MAX_LABELS)
    colours = ListedColormap(["#dfe8ee", "#fbd9a5", _ORANGE, _RED])
    labels = [_literal(layer) if row % stride == 0 else "" for row, layer in enumerate(grid.index)]
    sns.heatmap(grid, ax=axes, cmap=colours, vmin=-0.5, vmax=3.5, xticklabels=True, yticklabels=labels)
    legend: Any = axes.collections[0].colorbar
    legend.set_ticks(range(4), labels=["matches", "under 0.001%", "under 1%", "1% or more"])
    place = list(grid.columns).index(first.column) + 0.5, list(grid.index).index(first.layer) + 0.5
    axes.scatter(*place, s=160, facecolors="none", edgecolors="black", linewidths=1.5, clip_on=False)
    axes.tick_params(labelsize=6.5, length=0)
    axes.set(xlabel="step and phase", ylabel="")
    return axes, f"Replay, layer against step. The circle is the first difference: step {first.column}, {first.layer}."


def _layer(pair: Pair) -> str:
    name = layer_of(pair.name)
    of_parameter = pair.phase in ("initialisation", "gradient", "update")
    return name.rpartition(".")[0] or name if of_parameter else name


def _size_class(pair: Pair) -> int:
    if not pair.differs:
        return 0
    share = distance(pair.stored, pair.found) / pair.stored[0] if pair.stored and pair.found and pair.stored[0] else 1
    return 1 + (share >= 1e-5) + (share >= 1e-2)

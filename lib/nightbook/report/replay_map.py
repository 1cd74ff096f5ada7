"""Where a replay differs from its stored trace: layers against phases, around the first difference."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

from nightbook.checks.traces import differences
from nightbook.checks.traces.hints import layer_of
from nightbook.checks.traces.pairing import Pair, distance, pairs
from nightbook.report.canvas import ORANGE, RED, key, literal, new_axes, styled
from nightbook.store.trace import Trace

_GROUPS = 10  # of the layers that are not the first to differ
_SIZES = {"matches": "#d5e2ea", "under 0.001%": "#fbd9a5", "under 1%": ORANGE, "1% or more": RED}


@styled
def replay_map(stored: Trace, found: Trace) -> tuple[Axes, str]:
    compared = pairs(stored, found)
    first = differences.origin(compared)
    assert first is not None
    forward = [_layer(pair) for pair in compared if pair.phase in ("input", "forward")]
    rows = _rows(list(dict.fromkeys([*forward, *map(_layer, compared)])), _layer(first))
    row_of = {layer: number for number, layers in enumerate(rows) for layer in layers}
    columns = list(dict.fromkeys(_column(pair, first) for pair in sorted(compared, key=lambda pair: pair.step)))
    grid = np.full((len(rows), len(columns)), np.nan)
    for pair in compared:
        cell = row_of[_layer(pair)], columns.index(_column(pair, first))
        grid[cell] = np.fmax(grid[cell], _size_class(pair))
    axes, row = new_axes(2.1 + 0.22 * len(rows)), row_of[_layer(first)]
    axes.pcolormesh(grid, cmap=ListedColormap([*_SIZES.values()]), vmin=-0.5, vmax=3.5, edgecolors="white", lw=1)
    labels = [
        literal(layers[0], 24) if len(layers) == 1 else f"{literal(layers[0], 18)} +{len(layers) - 1}"
        for layers in rows
    ]
    axes.set_yticks(np.arange(len(rows)) + 0.5, labels)
    axes.set_xticks(np.arange(len(columns)) + 0.5, columns, rotation=40, ha="right", rotation_mode="anchor")
    for label in (axes.get_yticklabels()[row], axes.get_xticklabels()[columns.index(first.phase)]):
        label.set_fontweight("bold")
    place = columns.index(first.phase) + 0.5, row + 0.5
    ring = axes.scatter(*place, s=130, facecolors="none", edgecolors="black", linewidths=2, label="first difference")
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_xlabel(f"phases of step {first.step}")
    key(axes, handles=[*(Patch(color=colour, label=size) for size, colour in _SIZES.items()), ring])
    return axes, (
        f"Replay, layer against step and phase. The first difference is in step {first.step}, {first.phase} of "
        f"{_layer(first)}. A row with +N also stands for the next N layers."
    )


def _rows(layers: Sequence[str], first: str) -> list[Sequence[str]]:
    """The first layer to differ has a row to itself."""
    place, size = layers.index(first), -(-len(layers) // _GROUPS)
    parts = layers[:place], [first], layers[place + 1 :]
    return [part[start : start + size] for part in parts for start in range(0, len(part), size)]


def _column(pair: Pair, first: Pair) -> str:
    return pair.phase if pair.step == first.step else "earlier steps" if pair.step < first.step else "later steps"


def _layer(pair: Pair) -> str:
    name = layer_of(pair.name)
    of_parameter = pair.phase in ("initialisation", "gradient", "update")
    return name.rpartition(".")[0] or name if of_parameter else name


def _size_class(pair: Pair) -> int:
    if not pair.differs:
        return 0
    share = distance(pair.stored, pair.found) / pair.stored[0] if pair.stored and pair.found and pair.stored[0] else 1
    return 1 + (share >= 1e-5) + (share >= 1e-2)

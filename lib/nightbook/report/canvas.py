"""The size, colours and style that all figures share. Their text is still 10 pixels high on a phone."""

import base64
import io
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec

import matplotlib
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure

BLUE, ORANGE, RED, GREY = "#0173b2", "#de8f05", "#c1272d", "#5f6670"
WIDTH = 4.8  # inches
_DRAWING = threading.Lock()  # matplotlib's settings are global

P = ParamSpec("P")


@dataclass(frozen=True)
class Picture:
    caption: str
    png: str  # in base 64

    def bundle(self) -> dict[str, str]:
        """As the output of a cell."""
        return {"image/png": self.png, "text/plain": self.caption}


def styled(draw: Callable[P, tuple[Axes, str]]) -> Callable[P, Picture]:
    """Draw in our style without touching the notebook's."""

    @wraps(draw)
    def picture(*args: P.args, **kwargs: P.kwargs) -> Picture:
        with _DRAWING, sns.axes_style("ticks"), matplotlib.rc_context({"font.size": 10}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")
            axes, caption = draw(*args, **kwargs)
            figure: Any = axes.figure
            file = io.BytesIO()
            figure.savefig(file, format="png", dpi=130)
        return Picture(caption, base64.b64encode(file.getvalue()).decode())

    return picture


def new_axes(height: float = 3.2) -> Axes:
    axes = Figure(figsize=(WIDTH, height), layout="constrained").subplots()
    sns.despine(ax=axes)
    return axes


def key(axes: Axes, columns: int = 3, **options: Any) -> None:
    """Above the plot, where it hides nothing."""
    axes.figure.legend(
        frameon=False, ncols=columns, loc="outside upper center", columnspacing=1, handlelength=1.3, **options
    )


def literal(name: str, longest: int = 36) -> str:
    """A user's name as plain text."""
    return (name if len(name) <= longest else "…" + name[1 - longest :]).replace("$", r"\$")

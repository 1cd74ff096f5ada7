"""`nightbook history`."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from nightbook.cli import options
from nightbook.errors import unknown

_BARS = "▁▂▃▄▅▆▇█"
_SHOWN = 30  # nights in a sparkline


def history(
    context: typer.Context,
    recipes: Annotated[list[str] | None, typer.Argument(metavar="[RECIPE]...", help="By default, all.")] = None,
    nights: Annotated[int, typer.Option(metavar="N", min=1, help="How far to look back.")] = 365,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Export every value; - for standard output.")] = None,
    out: options.Out = None,
    suite: options.SuiteFolder = None,
) -> None:
    """Show each metric's trend, and the nights on which its level changed."""
    from nightbook.checks.history.trends import trends
    from nightbook.checks.wording import number
    from nightbook.report.export import write_csv
    from nightbook.store.history import COLUMNS, opened

    with opened(out or options.find_suite(context, suite).runs) as past:
        for name in set(recipes or ()) - set(past.recipes()):
            raise unknown("recipe in the history", name, past.recipes())
        if csv:
            with nullcontext(sys.stdout) if str(csv) == "-" else csv.open("w", encoding="utf-8", newline="") as file:
                write_csv((row for row in past.rows() if not recipes or row[COLUMNS.index("recipe")] in recipes), file)
            return
        found = trends((one for one in past.series(nights) if not recipes or one.recipe in recipes), past.entries())
    for trend in found:
        series, values = trend.series, trend.series.values
        where = f"{series.profile}, {series.scope}, {series.size}"
        latest = f"{number(values[-1])}, {trend.movement}"
        print(f"{series.recipe} {series.metric} ({where})  {_sparkline(values[-_SHOWN:])} {latest}")
        for shift in reversed(trend.shifts):
            print(f"  {shift}")
    if not found:
        print("No night has a metric yet. Runs with overridden parameters are left out; --csv has those too.")


def _sparkline(values: Sequence[float]) -> str:
    from nightbook.report.sparklines import scaled

    return "".join(_BARS[round(height * (len(_BARS) - 1))] for height in scaled(values)[0])

"""Following a night: live on a terminal, and as plain lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from nightbook.errors import NightbookError
from nightbook.report import text
from nightbook.store.summary import RecipeVerdict, Summary

_COLOURS = {"passed": "green", "failed": "red", "error": "magenta", "no_baseline": "yellow"}
_LOG_INTERVAL = 30  # seconds between progress lines in a log


class Terminal:
    def __init__(self) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False)

    def note(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    @contextmanager
    def working(self, label: str) -> Iterator[Callable[[str], None]]:
        if self._console.is_terminal:
            columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
            with Progress(*columns, console=self._console, transient=True, refresh_per_second=2) as live:
                task = live.add_task(label)
                yield lambda line: live.update(task, description=f"{label}: {line}")
            return
        self.note(f"{label}: started")
        due = time.monotonic() + _LOG_INTERVAL

        def log(line: str) -> None:
            nonlocal due
            if line and time.monotonic() > due:
                due = time.monotonic() + _LOG_INTERVAL
                self.note(f"{label}: {line}")

        yield log

    def judged(self, verdict: RecipeVerdict) -> None:
        line = Text(text.describe(verdict))
        line.highlight_regex(text.label(verdict.verdict), _COLOURS[verdict.verdict])
        self._console.print(line, soft_wrap=True)

    def table(self, summary: Summary, report: Path) -> None:
        table = Table("recipe", "verdict", *text.KINDS, "time", box=None, padding=(0, 1, 0, 0))
        for recipe in summary.recipes:
            verdict = Text(text.label(recipe.verdict), _COLOURS[recipe.verdict])
            table.add_row(Text(recipe.name), verdict, *text.by_kind(recipe).values(), text.duration(recipe.seconds))
        self._console.print()
        self._console.print(table)
        for recipe in summary.recipes:
            if not recipe.seconds:  # it never ran, so nothing has been said of it
                self.judged(recipe)
        self.note(f"\n{text.label(summary.verdict)}. Report: {report}")


@contextmanager
def interrupts_as_errors() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise NightbookError("Interrupted. The recipes that had finished are kept.") from None

"""Printing a night's progress and verdicts: live on a terminal, and as plain lines in a log."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from nightbook.report import text
from nightbook.store.summary import RecipeVerdict, Summary

_COLOURS = {"passed": "green", "failed": "red", "error": "magenta", "no_baseline": "yellow"}
_LOG_INTERVAL = 30  # seconds between progress lines in a log


class Terminal:
    """With `quiet` it says nothing, unless the night does not pass, or has a lasting suspect."""

    def __init__(self, quiet: bool = False, stderr: bool = False) -> None:
        self._console = Console(markup=False, emoji=False, highlight=False, quiet=quiet, stderr=stderr)
        columns = SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
        self._live = Progress(*columns, console=self._console, transient=True, refresh_per_second=2)
        self._changing = threading.Lock()
        self._told: set[str] = set()

    def note(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    @contextmanager
    def working(self, label: str) -> Iterator[Callable[[str], None]]:
        if not self._console.is_terminal:
            yield self._logger(label)
            return
        with self._changing:
            task = self._live.add_task(label)
            self._live.start()
        try:
            yield lambda line: self._live.update(task, description=f"{label}: {line}")
        finally:
            with self._changing:
                self._live.remove_task(task)
                if not self._live.tasks:
                    self._live.stop()

    def judged(self, verdict: RecipeVerdict) -> None:
        line = Text(text.describe(verdict))
        line.highlight_regex(text.label(verdict.verdict), _COLOURS[verdict.verdict])
        self._console.print(line, soft_wrap=True)
        self._told.update([] if self._console.quiet else [verdict.name])

    def table(self, summary: Summary, report: Path) -> None:
        self._console.quiet &= not summary.needs_a_look
        for recipe in text.gravest_first(summary):
            if recipe.name not in self._told and (recipe.verdict != "passed" or recipe.doubtful):
                self.judged(recipe)
        kinds = text.kinds_of(summary.recipes)
        table = Table("recipe", "verdict", *kinds, "time", box=None, padding=(0, 1, 0, 0))
        for recipe in summary.recipes:
            verdict = Text(text.label(recipe.verdict), _COLOURS[recipe.verdict])
            table.add_row(
                Text(recipe.name), verdict, *text.by_kind(recipe, kinds).values(), text.duration(recipe.seconds)
            )
        if not self._console.is_terminal:
            self._console.width = 200
        self._console.print()
        self._console.print(table)
        self.note("\n".join(["", *summary.problems, f"{text.headline(summary)}. Report: {report}"]))

    def _logger(self, label: str) -> Callable[[str], None]:
        self.note(f"{label}: started")
        due = time.monotonic() + _LOG_INTERVAL

        def log(line: str) -> None:
            nonlocal due
            if line and time.monotonic() > due:
                due = time.monotonic() + _LOG_INTERVAL
                self.note(f"{label}: {line}")

        return log

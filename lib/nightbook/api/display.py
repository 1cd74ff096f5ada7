"""What a running notebook shows: progress for the runner, a live curve in JupyterLab, and its verdict."""

import time
from collections.abc import Callable
from typing import Any

from IPython import get_ipython
from IPython.display import display

from nightbook.checks.wording import number
from nightbook.store.baseline import Baseline
from nightbook.store.job import PROGRESS_FILE, Job
from nightbook.store.record import RunRecord
from nightbook.store.summary import RecipeVerdict


class Display:
    def __init__(self, job: Job, supervised: bool) -> None:
        self._progress = job.folder / PROGRESS_FILE if supervised else None
        self._shell: Any = get_ipython()
        # JupyterLab says which cell it runs; papermill does not.
        request = self._shell.get_parent() if hasattr(self._shell, "get_parent") else {}
        self.interactive = "cellId" in request.get("metadata", {})
        if self.interactive:
            from nightbook.report import jupyter

            jupyter.register()
        self._execution = -1
        self._plot: Any = None
        self._next_plot = 0.0

    def in_new_cell(self) -> bool:
        """Whether a person has run another cell since the last call."""
        if not self.interactive or self._execution == self._shell.execution_count:
            return False
        self._execution, self._plot = self._shell.execution_count, None
        return True

    def progress(self, line: str) -> None:
        if self._progress:
            self._progress.write_text(line)

    def training(self, record: RunRecord, load_baseline: Callable[[], Baseline]) -> None:
        name = record.loss_name or next(iter(record.curves), None)
        if name is None:
            return
        curve = record.curves[name]
        self.progress(f"step {curve.steps[-1]}, {name} {number(curve.values[-1])}")
        if self.interactive and (start := time.monotonic()) >= self._next_plot:
            from nightbook.report import figures

            image = figures.curve(name, record, load_baseline()).bundle()
            if self._plot:
                self._plot.update(image, raw=True)
            else:
                self._plot = display(image, raw=True, display_id=True)
            self._next_plot = start + min(10 * (time.monotonic() - start), 4)

    def run(self, verdict: RecipeVerdict | None, record: RunRecord, baseline: Baseline) -> None:
        from nightbook.report import jupyter, text

        if self._shell is not None:
            jupyter.show(verdict, record, baseline)
        elif verdict:
            print(text.describe(verdict))

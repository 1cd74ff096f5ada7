"""The host in JupyterLab, where a person runs cells in any order, interrupts them, and runs them again."""

import time
from collections.abc import Hashable
from typing import Any, ClassVar

from IPython import get_ipython
from IPython.display import display

from nightbook.api.curves import CurveLog
from nightbook.api.hosts.alone import Alone
from nightbook.api.hosts.usage import Usage
from nightbook.api.parameters import as_typed
from nightbook.api.reports import Reports
from nightbook.checks.gates.required import with_stored_loss
from nightbook.errors import NightbookError
from nightbook.store import secrets
from nightbook.store.parameters import FROM_JOB
from nightbook.store.record import RunRecord, Step
from nightbook.store.suite import Suite

_AGAIN = "Training was run again in this kernel. Unless the model was built anew, it went on from trained weights."


def _request() -> dict[str, Any]:
    """What the front end said with the running cell."""
    shell: Any = get_ipython()
    return shell.get_parent().get("metadata", {}) if hasattr(shell, "get_parent") else {}


def running_cell() -> str | None:
    """JupyterLab says which cell it runs; papermill does not."""
    return _request().get("cellId")


class Lab(Alone):
    """Each report belongs to its cell. A cell that runs again withdraws its reports, and outdates what followed."""

    may_hurry = False
    _following: ClassVar["Lab | None"] = None

    def attach(self, record: RunRecord) -> tuple[Reports, CurveLog]:
        from nightbook.report import jupyter

        jupyter.register()
        # Pauses between cells, and drawing the curve, would read as a slowdown.
        record.kinds = [kind for kind in record.kinds if kind != "speed"]
        self._shell: Any = get_ipython()
        history = map(self._shell.transform_cell, self._shell.history_manager.input_hist_raw)
        self._usage = Usage(record.parameters, self.namespace, history)
        self._started_with, self._notes = self._usage.current(), list(record.notes)
        self._reporters: dict[Hashable, str] = {}  # in the order of their last reports: `logged`, or `reported`
        self._unfinished: dict[Hashable, str] = {}  # why each of these cells must run again
        self._plot: Any = None
        self._next_plot, self._judged = 0.0, False
        self.owner, self.begins_logging = running_cell(), True
        self._follow_cells()
        return super().attach(record)

    def first_point(self, step: Step) -> None:
        self.begins_logging = False
        loggers = [cell for cell, did in self._reporters.items() if did == "logged"]
        # Training that was cut short may be taken up in another cell.
        broken = [cell for cell in loggers[-1:] if cell in self._unfinished and self.owner not in loggers]
        (replaced,) = broken or [self.owner]
        self._unfinished.pop(replaced, None)
        if replaced in loggers:
            lost = self.curves.hand_to(self.owner, step, replaced)
            if _AGAIN not in self._notes:
                self._notes.append(_AGAIN)
            cells = list(self._reporters)
            after = [cell for cell in cells[cells.index(replaced) + 1 :] if cell not in loggers]
            for cell in [*lost, *after]:
                self._unfinished[cell] = "Training was run again, and a cell that reported on it was not."
        else:
            self.curves.hand_to(self.owner, step, object())
        self._note("logged")
        self._usage.trains(self.owner)
        self.record.status, self._judged = "running", False

    def reported(self) -> None:
        self._usage.refresh(self.owner)
        self._note(self._reporters.get(self.owner, "reported"))

    def training(self) -> None:
        if (start := time.monotonic()) >= self._next_plot:
            self._draw()
            self._next_plot = start + min(10 * (time.monotonic() - start), 4)

    def settle(self) -> None:
        used, now = self._usage.used(), self._usage.current()
        used |= {name: value for name, value in self._started_with.items() if name in FROM_JOB}
        secrets.note(used)
        secrets.note(now)
        hide, record = secrets.known(), self.record
        record.parameters = hide(used)
        record.overrides = hide(as_typed(used, Suite(self.job.suite).settings(record.recipe, record.profile)))
        record.notes = self._notes + [
            hide(f"{name} is now {value!r}, but this run used {used[name]!r}: {_remedy(name)}.")
            for name, value in now.items()
            if name in used and value != used[name]
        ]
        record.error, self._judged = "", True
        if self._unfinished and record.status == "finished":
            record.status = "crashed"
            record.error = f"{next(iter(self._unfinished.values()))} Run that cell again, and all below it."

    def late_report(self) -> bool:
        if self._judged:
            print("This is not in the last verdict. For a new one, run run.finish() again.")
        self._judged = False
        return False

    def _note(self, did: str) -> None:
        self._reporters.pop(self.owner, None)
        self._reporters[self.owner] = did

    def _follow_cells(self) -> None:
        """In place of the run that an earlier `nightbook.start` began."""
        if old := Lab._following:
            old._shell.events.unregister("pre_run_cell", old._before_cell)
            old._shell.events.unregister("post_run_cell", old._after_cell)
        self._shell.events.register("pre_run_cell", self._before_cell)
        self._shell.events.register("post_run_cell", self._after_cell)
        Lab._following = self

    def _before_cell(self, info: Any) -> None:
        for cell in _request().get("deletedCells", []):
            self.reports.withdraw(cell)
            self._unfinished.pop(cell, None)
            if self._reporters.pop(cell, None) == "logged":
                self.curves.withdraw(cell)
        self.owner, self.begins_logging, self._plot, self._next_plot = running_cell(), True, None, 0.0
        if self.owner is None:  # a console on the same kernel
            self.owner = object()
        self.reports.withdraw(self.owner)
        if self._reporters.get(self.owner) != "logged":
            self._unfinished.pop(self.owner, None)
        self._usage.cell_runs(self.owner, self._shell.transform_cell(info.raw_cell))

    def _after_cell(self, result: Any) -> None:
        if not self.begins_logging:
            self.curves.collect(wait=True)
            self._draw()
        error = result and result.error_in_exec
        # An error of ours is a verdict, and no accident of the cell.
        if error and self.owner in self._reporters and not (self._judged and isinstance(error, NightbookError)):
            how = "was interrupted" if isinstance(error, KeyboardInterrupt) else f"ended in {type(error).__name__}"
            self._unfinished[self.owner] = f"A cell that {self._reporters[self.owner]} values {how}."

    def _draw(self) -> None:
        from nightbook.report import figures

        stored = self.baseline()
        record = with_stored_loss(self.record, stored)
        if name := record.loss_name or next(iter(record.curves), None):
            image = figures.curve(name, record, stored).bundle()
            if self._plot:
                self._plot.update(image, raw=True)
            else:
                self._plot = display(image, raw=True, display_id=True)


def _remedy(name: str) -> str:
    return "run the cell with nightbook.start again" if name in FROM_JOB else "run the cells that use it again"

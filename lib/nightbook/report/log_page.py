"""The report of another framework's log, beside its run record."""

import os
from collections.abc import Sequence
from pathlib import Path

from nightbook.logs import Log
from nightbook.report import figures, html
from nightbook.report.recipe_page import REPORT_FILE
from nightbook.store import files
from nightbook.store.baseline import Baseline
from nightbook.store.record import RECORD_FILE, RunRecord
from nightbook.store.secrets import Redactor


def write(out: Path, logs: Sequence[Log]) -> list[Path]:
    """One log's files go into `out` itself, and those of several into a folder each."""
    pages, hide = [], Redactor(os.environ)
    for number, log in enumerate(logs, 1):
        folder = out if len(logs) == 1 else out / f"{number}-{log.record.recipe}"
        files.write(folder / RECORD_FILE, RunRecord.model_validate(hide(log.record.model_dump())))
        pictures = figures.of_run(log.record, Baseline())
        page = html.render("log.html", log=log, message=hide(log.message), notes=hide(log.notes), pictures=pictures)
        files.write_text(folder / REPORT_FILE, page)
        pages.append(folder / REPORT_FILE)
    return pages

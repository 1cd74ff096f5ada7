"""A recipe's `report.html`, and the final verdict at the top of its executed notebook."""

import json
from pathlib import Path
from typing import Any

from nightbook.report import cells, html
from nightbook.store import files
from nightbook.store.baseline import Baseline
from nightbook.store.job import NOTEBOOK_FILE
from nightbook.store.record import RunRecord
from nightbook.store.secrets import Redactor
from nightbook.store.summary import RecipeVerdict

REPORT_FILE = "report.html"
_OUTPUT_BUDGET = 1_000_000  # characters; with our own figures and the code, a page stays under 2 MB


def write(folder: Path, verdict: RecipeVerdict, record: RunRecord, baseline: Baseline) -> None:
    pictures = []
    if record.curves or record.parity or (record.replay and verdict.verdict == "failed"):
        from nightbook.report import figures

        pictures = figures.of_run(record, baseline)
    notebook = _notebook(folder)
    page = html.render(
        "recipe.html",
        verdict=verdict,
        record=record,
        pictures=pictures,
        cells=cells.rendered(notebook, _OUTPUT_BUDGET),
        code_style=cells.code_style(),
    )
    files.write_text(folder / REPORT_FILE, page)
    bundles = [html.bundle(verdict, record)]
    bundles += [picture.bundle() for picture in pictures]
    banner = {
        "cell_type": "code",
        "execution_count": None,
        "metadata": {"tags": ["nightbook-verdict"]},
        "source": "# The verdict of this run",
        "outputs": [{"output_type": "display_data", "data": bundle, "metadata": {}} for bundle in bundles],
    }
    notebook["cells"].insert(0, banner | ({"id": "nightbook-verdict"} if notebook["nbformat_minor"] >= 5 else {}))
    files.write_text(folder / NOTEBOOK_FILE, json.dumps(notebook, indent=1))


def write_unrun(folder: Path, verdict: RecipeVerdict) -> None:
    """The page of a recipe that has no run."""
    page = html.render("recipe.html", verdict=verdict, record=None, pictures=[], cells=[], code_style="")
    files.write_text(folder / REPORT_FILE, page)


def redact_notebook(folder: Path, hide: Redactor) -> None:
    """Take the secrets out of the executed notebook."""
    files.write_text(folder / NOTEBOOK_FILE, json.dumps(hide(_notebook(folder)), indent=1))


def _notebook(folder: Path) -> dict[str, Any]:
    """A kill can leave it half written, and then it counts as empty."""
    try:
        return json.loads((folder / NOTEBOOK_FILE).read_bytes())
    except (OSError, ValueError):
        return {"cells": [], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}

"""`nightbook data`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from nightbook.errors import NightbookError, UsageError

if TYPE_CHECKING:
    from nightbook.recipes.datasets.report import Report


def data(
    path: Annotated[Path, typer.Argument(help="A folder, a list file, a COCO file or a tar archive.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, which names every file.")] = False,
    classes: Annotated[int | None, typer.Option(metavar="N", min=1, help="A list's labels must be under N.")] = None,
) -> None:
    """Check a data set before training. It exits with 1 if anything is refused."""
    if not path.exists():
        raise UsageError(f"There is no data at {path}. Check the path.")
    try:
        from nightbook.recipes.datasets.report import remembered

        report = remembered(path, classes) or _check(path, classes)
    except ModuleNotFoundError as error:
        raise NightbookError(f"The data check needs {error.name}. Install Nightbook's 'recipes' extra.") from error
    print(report.as_json() if as_json else report)
    raise typer.Exit(1 if report.refused else 0)


def _check(path: Path, classes: int | None) -> "Report":
    from rich.console import Console
    from rich.progress import Progress

    from nightbook.recipes.datasets.check import check

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Checking files", total=None)
        return check(path, classes, lambda done, total: bar.update(task, completed=done, total=total)).report

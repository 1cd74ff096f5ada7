"""`nightbook init` and `nightbook new`."""

from pathlib import Path
from typing import Annotated

import typer

from nightbook.cli import options


def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="It need not exist, or be empty.")]) -> None:
    """Make a suite. With the 'recipes' extra it holds our five recipes and their baselines."""
    from nightbook.workflows import scaffold

    print("\n".join(scaffold.init(folder)))


def new(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="Of the recipe, and of its notebook.")],
    command: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Run this shell command. {seed} and {out} are filled in.")
    ] = None,
    suite: options.SuiteFolder = None,
    miniature: Annotated[str, typer.Option(metavar="TEXT", help="A smaller command, to replay in its place.")] = "",
) -> None:
    """Write a small recipe that needs only NumPy, or one that runs and replays a script."""
    from nightbook.workflows import scaffold

    path = scaffold.new(options.find_suite(context, suite), name, command, miniature)
    print(f"Wrote {path}\nRecord its baseline: nightbook record {name}\nThen run it: nightbook run {name}")

"""The templates, which escape all that is put into them."""

from functools import cache
from typing import Any

import jinja2

from nightbook.checks.wording import number, percent
from nightbook.report import text
from nightbook.store.record import RunRecord
from nightbook.store.summary import RecipeVerdict


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nightbook.report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(number=number, percent=percent, label=text.label, duration=text.duration, zip=zip)
    environment.globals.update(by_kind=text.by_kind, can_be_intended=text.can_be_intended)
    return environment


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


def verdict_fragment(verdict: RecipeVerdict, record: RunRecord) -> str:
    """A verdict as the output of a cell."""
    return render("fragment.html", verdict=verdict, record=record)

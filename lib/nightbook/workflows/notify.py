"""Speaking up: a message when a night needs a person, and a heartbeat for a monitor."""

import logging
import urllib.request
from collections.abc import Sequence
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from nightbook.errors import UsageError
from nightbook.report import text
from nightbook.report.recipe_page import REPORT_FILE
from nightbook.store.summary import RecipeVerdict, Summary

_MAX_ATTACHED = 3


class Notifier:
    """The addresses often hold a token, so no message repeats them. Each method returns what could not be sent."""

    def __init__(self, urls: Sequence[str], heartbeat: str | None, report_url: str | None) -> None:
        self._heartbeat, self._report_url, self._mistake = heartbeat, report_url, ""
        self._services: Any = None
        if heartbeat and urlsplit(heartbeat).scheme not in ("http", "https"):
            self._mistake = "--heartbeat needs an address that begins with http:// or https://."
        if urls:
            try:
                import apprise
            except ImportError:
                self._mistake = "--notify needs Apprise. Install Nightbook's 'notify' extra."
                return
            logging.getLogger("apprise").disabled = True
            services = apprise.Apprise(asset=apprise.AppriseAsset(interpret_escapes=False))
            for number, url in enumerate(urls, 1):
                if not services.add(url):
                    self._mistake = f"Apprise does not understand --notify address {number}. See its list of services."
            self._services = services or None

    def verify(self) -> None:
        """Raise if an address cannot be used. The others can still tell of that."""
        if self._mistake:
            raise UsageError(self._mistake)

    def night(self, summary: Summary, folder: Path) -> list[str]:
        """A night that passed is told of only if a recipe has recovered, or is suspect."""
        if not summary.needs_a_look and not any(recipe.recovered for recipe in summary.recipes):
            return []
        troubled = [recipe for recipe in text.gravest_first(summary) if recipe.verdict != "passed"]
        new = [recipe for recipe in troubled if recipe.new_failures]
        parts = {
            "New": [_new_failures(recipe) for recipe in new],
            "Problems": summary.problems,
            "As before": [text.describe(recipe) for recipe in troubled if recipe not in new],
            "Suspect": [text.describe(found) for found in summary.recipes if found.doubtful and found not in troubled],
            "Recovered": [recipe.name for recipe in summary.recipes if recipe.recovered],
        }
        link = self._report_url and f"{self._report_url.rstrip('/')}/{quote(folder.name)}/index.html"
        paragraphs = ["\n".join([f"{title}:", *lines]) for title, lines in parts.items() if lines]
        pages = [folder / "index.html", *(folder / recipe.name / REPORT_FILE for recipe in new[:_MAX_ATTACHED])]
        title = f"Nightbook {text.label(summary.verdict)}" + (f", {len(new)} new" if new else "")
        paragraphs += [f"This is not a whole night. It ran only {summary.part}."] * bool(summary.part)
        body = "\n\n".join([*paragraphs, f"Report: {link or pages[0]}"])
        return self._send(title, body, "failure" if summary.needs_a_look else "success", [] if link else pages)

    def trouble(self, why: str) -> list[str]:
        """The night could not run, or not to its end."""
        return self._send("Nightbook ERROR", why, "failure", [])

    def beat(self) -> list[str]:
        try:
            if self._heartbeat:
                urllib.request.urlopen(self._heartbeat, timeout=20).close()
        except (OSError, ValueError, HTTPException) as error:
            return [f"The heartbeat was not delivered ({getattr(error, 'reason', type(error).__name__)}). Check it."]
        return []

    def _send(self, title: str, body: str, mood: str, pages: list[Path]) -> list[str]:
        if self._services is None:
            return []
        attached = [page.as_uri() for page in pages if page.exists()] or None
        if self._services.notify(body, title, notify_type=mood, body_format="text", attach=attached):
            return []
        return ["A notification was not delivered. Try its address with: apprise -vv -b test URL"]


def _new_failures(recipe: RecipeVerdict) -> str:
    """As on the terminal, but led by a failure that is new."""
    checks = sorted(recipe.checks, key=lambda check: check.label not in recipe.new_failures)
    if recipe.verdict != "failed" or len(recipe.new_failures) == len(recipe.failures):
        return text.describe(recipe)
    return text.describe(
        recipe.model_copy(update={"checks": checks, "message": f"{checks[0].kind}: {checks[0].message}"})
    )

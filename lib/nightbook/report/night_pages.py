"""A night's four files: `index.html`, `summary.json`, `summary.md` and `junit.xml`."""

import re
from pathlib import Path
from xml.etree import ElementTree

from nightbook.report import html, text
from nightbook.store import files
from nightbook.store.summary import RecipeVerdict, Summary

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
# An underscore inside a word is no markup.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~#$@]|(?<!\w)_|_(?![^\W_])|:(?=//)")


def write(folder: Path, summary: Summary) -> None:
    files.write(folder / "summary.json", summary)
    files.write_text(folder / "summary.md", markdown(summary))
    files.write_text(folder / "junit.xml", junit(summary))
    files.write_text(
        folder / "index.html", html.render("index.html", summary=summary, recipes=text.gravest_first(summary))
    )


def markdown(summary: Summary) -> str:
    recipes = text.gravest_first(summary)
    lines = [f"# Nightbook: {text.label(summary.verdict)}", ""]
    lines += [f"| recipe | verdict | {' | '.join(text.KINDS)} |", "|---" * (2 + len(text.KINDS)) + "|"]
    for recipe in recipes:
        lines.append(
            f"| {_plain(recipe.name)} | {text.label(recipe.verdict)} | {' | '.join(text.by_kind(recipe).values())} |"
        )
    for recipe in recipes:
        first, *rest = text.describe(recipe).split("\n  ")
        lines += ["", f"- {_plain(first)}", *(f"  - {_plain(line)}" for line in rest)]
    return "\n".join(lines) + "\n"


def _plain(words: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(words.split()))


def junit(summary: Summary) -> str:
    """A test suite for each recipe, and a test for each check. One more test has a verdict that no check gave."""
    root = ElementTree.Element("testsuites", name="nightbook")
    for recipe in summary.recipes:
        suite = ElementTree.SubElement(root, "testsuite", name=recipe.name, time=str(recipe.seconds))
        for name, tag, message in _cases(recipe):
            case = ElementTree.SubElement(suite, "testcase", classname=recipe.name, name=name)
            ElementTree.SubElement(case, tag, {} if tag == "system-out" else {"message": message}).text = message
    for element in (root, *root):
        for total, tag in {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}.items():
            element.set(total, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return _NOT_XML.sub("?", '<?xml version="1.0" encoding="utf-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n")


def _cases(recipe: RecipeVerdict) -> list[tuple[str, str, str]]:
    tags = {"fail": "failure", "skipped": "skipped", "known": "skipped"}
    cases = [(f"{c.kind}: {c.name}", tags.get(c.outcome, "system-out"), c.message) for c in recipe.checks]
    if recipe.verdict in ("error", "no_baseline"):
        cases.insert(0, (recipe.verdict, "error", recipe.message))
    return cases

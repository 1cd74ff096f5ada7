"""Keeping tokens and passwords out of records and reports.

A process notes each place where it may meet one. All that it stores or sends then goes through `known`.
"""

import html
import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any, TypeVar
from urllib.parse import quote, quote_plus

from pydantic import BaseModel

HIDDEN = "[hidden]"

_SECRET_NAME = re.compile(
    r"(?i:(^|_)(token|secret|password|passwd|passphrase|credentials?|authorization|webhook(_url)?|apikey|(api|access|secret|private|auth)_key)(_id)?$"
    r"|password$|(^|_)secret_|(db|smtp|mail|mysql|user)_(pass|pwd)$)|_(KEY|PASS|PAT|AUTH)$|[a-z](Token|Secret|ApiKey)$"
)
_TOKENIZER_NAME = re.compile(r"(eos|bos|pad|unk|sep|cls|mask|start|end|stop|per)_?token", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(://[^/\s:@\"]*:)([^/\s@\"\\]+)(?=@)")
# Secrets whose own form gives them away. Each pattern has two groups: what stays, and what is hidden.
_BY_FORM = [
    _URL_PASSWORD,
    re.compile(
        r"(hf_(?=[A-Za-z]{30})|gh[pousr]_(?=[^\W_]{36})|github_pat_|glpat-|xox[abprs]-|sk-(?<!\wsk-)(?=[\w-]{40}))"
        r"((?=[\w-]{0,60}[A-Z])[\w-]{20,})"
    ),
    re.compile(r"(Bearer )([\w.~+/=-]{16,})"),
    re.compile(r"(hooks\.slack\.com/services/|/api/webhooks/)([\w/-]{10,})"),
    re.compile(r"(PRIVATE KEY-----)((?:[\w+/=\s]|\\n){20,})"),
]
_GIVEN = re.compile(r"""(?:--(?=([\w-]+)[= ]+["']?([^\s"']+))|\b(?=(\w+)=["']?([^\s"'&]+)))""")  # in a command or a URL
# In code: a variable, a keyword, a key of a mapping or of os.environ, or the fallback for one.
_ASSIGNED = re.compile(
    r"""(?<!\w)(\w{3,80}+)((?:["']\]? *+[=:,]|(?:: [\w|\[\] ]{1,40}?)? *+=|(?<=login)\((?:key=)?)\s*+\(?\s*+[bru]?"""
    r"""(["'])(?:\3\3)?)(?!\3)((?:\\.|(?!\3)[^\\\n])++)(?=\3)"""
)
_SHORTEST = 6  # a shorter value would match ordinary text
_SHORTEST_LINE = 12  # of a value that has several, which may be printed apart

M = TypeVar("M", bound=BaseModel)
_noted: set[str] = set()


def _is_secret(name: str, value: Any) -> bool:
    return bool(isinstance(value, str) and value and _SECRET_NAME.search(name) and not _TOKENIZER_NAME.search(name))


def _secrets_in(source: Mapping[Any, Any]) -> Iterator[str]:
    for name, value in source.items():
        if _is_secret(str(name), value):
            yield value
        elif isinstance(value, dict):
            yield from _secrets_in(value)
        elif isinstance(value, list | tuple):
            yield from (secret for item in value for secret in _secrets_in({name: item}))
        elif isinstance(value, str):
            yield from (found[2] for found in _URL_PASSWORD.finditer(value[:10_000]))
            given = ((a or c, b or d) for a, b, c, d in _GIVEN.findall(value[:10_000]))
            yield from (text for key, text in given if _is_secret(key.replace("-", "_"), text) and text[0] not in "$-")


def _forms(secret: str) -> set[str]:
    """As it may stand in Python, JSON, HTML or an address."""
    parts = [secret, *(line.strip() for line in secret.splitlines() if len(line.strip()) >= _SHORTEST_LINE)]
    parts += [written[1:-1] for part in parts for written in (repr(part), json.dumps(part))]
    escaped = (html.escape(part, quotes) for part in parts for quotes in (True, False))
    return {*parts, *escaped, *(encode(secret, safe="", errors="replace") for encode in (quote, quote_plus))}


def _assigns_a_secret(found: re.Match[str]) -> bool:
    a_list = "," in found[2] and not found[1].isupper()  # as in ("token", "label")
    return found[2].startswith("(") or (_is_secret(found[1], found[4]) and not a_list)


def _assignment(found: re.Match[str]) -> str:
    return found[1] + found[2] + HIDDEN if _assigns_a_secret(found) else found[0]


class Redactor:
    """Hides the values of those environment variables, parameters and options whose names mark them as secret."""

    def __init__(self, *sources: Mapping[str, Any], also: Iterable[str] = ()) -> None:
        values = {*also, *(value for source in sources for value in _secrets_in(source))}
        forms = {form for value in values if len(value) >= _SHORTEST and value != HIDDEN for form in _forms(value)}
        self._values = sorted(forms, key=len, reverse=True)

    @staticmethod
    def was_applied(content: Any) -> bool:
        return HIDDEN in repr(content)

    def finds_any(self, text: str) -> bool:
        return any(value in text for value in self._values) or any(form.search(text) for form in _BY_FORM)

    def __call__(self, content: Any) -> Any:
        """A copy of text, or of nested lists and dicts, without the secrets."""
        if isinstance(content, str):
            text = self.values_in(content)
            return _ASSIGNED.sub(_assignment, text) if '"' in text or "'" in text else text
        if isinstance(content, dict):
            return {key: HIDDEN if _is_secret(str(key), item) else self(item) for key, item in content.items()}
        if isinstance(content, list | tuple):
            return [self(item) for item in content]
        return content

    def values_in(self, content: Any) -> Any:
        """The same by the values alone, which are also looked for in keys. It suits data whose names are ours."""
        if isinstance(content, dict):
            return {self.values_in(key): self.values_in(item) for key, item in content.items()}
        if isinstance(content, list | tuple):
            return [self.values_in(item) for item in content]
        if not isinstance(content, str):
            return content
        for value in self._values:
            content = content.replace(value, HIDDEN)
        for form in _BY_FORM:
            content = form.sub(rf"\1{HIDDEN}", content)
        return content


def note(source: Mapping[str, Any]) -> None:
    """Take note of the secrets among parameters or options."""
    _noted.update(_secrets_in(source))


def note_command(line: str) -> None:
    """Take note of the secrets among a shell line's options and variables."""
    note({"command": line})
    with suppress(ValueError):  # bash has more ways to quote
        for word, following in pairwise([*shlex.split(line), ""]):
            name, equals, value = word.partition("=")
            value = value if equals or not word.startswith("-") else following
            if not value.startswith(("$", "-")):
                note({re.sub(r"[-.]", "_", name): value})


def note_code(source: str) -> None:
    """Take note of those that code assigns, since it may print them. A short one, such as a text's token, is a word."""
    assigned = (found[4] for found in _ASSIGNED.finditer(source) if _assigns_a_secret(found))
    _noted.update(value for value in assigned if len(value) >= _SHORTEST_LINE and " " not in value)


def known() -> Redactor:
    """For all that has been noted, and the environment."""
    return Redactor(os.environ, also=_noted)


def without(document: M) -> M:
    """`document` with no known secret in any of its fields."""
    hide = known()
    found = hide.finds_any(document.model_dump_json())
    return type(document).model_validate(hide.values_in(document.model_dump())) if found else document

"""Keeping tokens and passwords out of records and reports."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

HIDDEN = "[hidden]"

_SECRET_NAME = re.compile(
    r"(?i:(^|_)(token|secret|password|passwd|passphrase|credentials?|apikey|(api|access|secret|private|auth)_key)(_id)?$"
    r"|password$|(^|_)secret_|(db|smtp|mail|mysql|user)_(pass|pwd)$)|_(KEY|PASS|PAT|AUTH)$|[a-z](Token|Secret|ApiKey)$"
)
_TOKENIZER_NAME = re.compile(r"(eos|bos|pad|unk|sep|cls|mask|start|end|stop|per)_?token", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(://[^/\s:@\"]*:)[^/\s@\"\\]+(?=@)")
_GIVEN = re.compile(r"""(?:--(?=([\w-]+)[= ]+["']?([^\s"']+))|\b(?=(\w+)=["']?([^\s"'&]+)))""")  # in a command or a URL
_ASSIGNED = re.compile(r"""^(\w+)((?:: \w+)? = (["'])).+?(?=\3)""", re.MULTILINE)  # in a parameters cell
_SHORTEST = 6  # a shorter value would match ordinary text


def _is_secret(name: str, value: Any) -> bool:
    return bool(isinstance(value, str) and value and _SECRET_NAME.search(name) and not _TOKENIZER_NAME.search(name))


def _secrets_in(source: Mapping[Any, Any]) -> Iterator[str]:
    for name, value in source.items():
        if _is_secret(str(name), value):
            yield value
        elif isinstance(value, dict):
            yield from _secrets_in(value)
        elif isinstance(value, str):
            given = ((a or c, b or d) for a, b, c, d in _GIVEN.findall(value[:10_000]))
            yield from (text for key, text in given if _is_secret(key.replace("-", "_"), text) and text[0] not in "$-")


class Redactor:
    """Hides the values of those environment variables, parameters and options whose names mark them as secret."""

    def __init__(self, *sources: Mapping[str, Any]) -> None:
        values = {value for source in sources for value in _secrets_in(source) if len(value) >= _SHORTEST}
        self._values = sorted({text for value in values for text in (value, repr(value)[1:-1])}, key=len, reverse=True)

    @staticmethod
    def was_applied(content: Any) -> bool:
        return HIDDEN in repr(content)

    def __call__(self, content: Any) -> Any:
        """A copy of text, or of nested lists and dicts, without the secrets."""
        if isinstance(content, str):
            for value in self._values:
                content = content.replace(value, HIDDEN)
            content = _ASSIGNED.sub(lambda m: m[1] + m[2] + HIDDEN if _is_secret(m[1], m[0]) else m[0], content)
            return _URL_PASSWORD.sub(rf"\1{HIDDEN}", content)
        if isinstance(content, dict):
            return {key: HIDDEN if _is_secret(str(key), item) else self(item) for key, item in content.items()}
        if isinstance(content, list | tuple):
            return [self(item) for item in content]
        return content

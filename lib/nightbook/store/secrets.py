"""Keeping tokens and passwords out of records and reports."""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "[hidden]"

_SECRET_NAME = re.compile(
    r"(^|_)(token|secret|password|passwd|passphrase|credentials?|apikey|(api|access|secret|private|auth)_key)(_id)?$"
    r"|password$|(^|_)secret_",
    re.IGNORECASE,
)
_TOKENIZER_NAME = re.compile(r"(eos|bos|pad|unk|sep|cls|mask|start|end|stop|per)_token", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(://[^/\s:@\"]*:)[^/\s@\"\\]+(?=@)")
_SHORTEST = 6  # a shorter value would match ordinary text


def _is_secret(name: str, value: Any) -> bool:
    return bool(isinstance(value, str) and value and _SECRET_NAME.search(name) and not _TOKENIZER_NAME.search(name))


class Redactor:
    """Hides the values of those environment variables and parameters whose names mark them as secret."""

    def __init__(self, *sources: Mapping[str, Any]) -> None:
        values = {value for source in sources for name, value in source.items() if _is_secret(name, value)}
        spellings = {text for value in values if len(value) >= _SHORTEST for text in (value, repr(value)[1:-1])}
        self._values = sorted(spellings, key=len, reverse=True)

    @staticmethod
    def was_applied(content: Any) -> bool:
        return HIDDEN in repr(content)

    def __call__(self, content: Any) -> Any:
        """A copy of text, or of nested lists and dicts, without the secrets."""
        if isinstance(content, str):
            for value in self._values:
                content = content.replace(value, HIDDEN)
            return _URL_PASSWORD.sub(rf"\1{HIDDEN}", content)
        if isinstance(content, dict):
            return {key: HIDDEN if _is_secret(str(key), item) else self(item) for key, item in content.items()}
        if isinstance(content, list | tuple):
            return [self(item) for item in content]
        return content

"""The versions of the packages that this process has loaded. It needs only the standard library."""

import sys
from functools import cache
from importlib import metadata
from pathlib import Path


def loaded() -> dict[str, str]:
    """By the name under which each is imported. A module that is no package and states no version is left out."""
    names = sorted(name for name in list(sys.modules) if name.isidentifier() and name[0] != "_")
    versions = {name: _version(name) for name in names if name not in sys.stdlib_module_names}
    return {name: version for name, version in versions.items() if version}


def _version(name: str) -> str:
    members = getattr(sys.modules.get(name), "__dict__", {})  # asking for a lazy attribute could import, or warn
    if isinstance(stated := members.get("__version__"), str):
        return str(stated)
    place = Path(next(iter(members.get("__path__") or []), members.get("__file__") or ""))
    return _installed(str(place.parent)).get(name) or _by_name(name) if place.name else ""


@cache
def _by_name(name: str) -> str:
    try:
        return metadata.version(name) or ""
    except metadata.PackageNotFoundError:
        return ""


@cache
def _installed(folder: str) -> dict[str, str]:
    """The version of each top-level module that pip put into `folder`. The standard library's map takes seconds."""
    found: dict[str, str] = {}
    for listing in Path(folder).glob("*.dist-info/RECORD"):
        version = listing.parent.stem.partition("-")[2]
        tops = {line.partition("/")[0] for line in listing.read_text(errors="replace").splitlines()}
        found |= {top.partition(",")[0].partition(".")[0]: version for top in tops if not top.endswith(".dist-info")}
    return found

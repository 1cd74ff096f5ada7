"""Finding the suite's own source files that a run imported, or that its command names."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_IMPORT = re.compile(r"^[ \t]*(?:from +(\.*)([\w.]*) +import +(?:\(([^)]*)|(.*))|import +(.*))", re.MULTILINE)
_SCRIPTS = (".py", ".sh", ".bash", ".yaml", ".yml", ".toml", ".cfg", ".gin")
MAX_FILES = 200


def loaded(root: Path) -> list[Path]:
    """The modules in `root` that this process has imported."""
    named = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    installed = ("site-packages", "dist-packages")
    paths = (Path(name) for name in named if isinstance(name, str) and not any(part in name for part in installed))
    return _own((path for path in paths if path.is_relative_to(root)), root)


def named_in(text: str, root: Path, folders: Sequence[Path]) -> list[Path]:
    """The modules that Python `text` imports from `folders`, and theirs. It serves where no process can be asked."""
    found: dict[Path, None] = {}
    waiting = [(text, folders[0])]
    while waiting and len(found) < MAX_FILES:
        source, home = waiting.pop()
        for path in _own(_imported(source, home, folders), root):
            if path not in found:
                found[path] = None
                waiting.append((path.read_text(errors="replace"), path.parent))
    return list(found)


def of_command(line: str, root: Path, folders: Sequence[Path]) -> list[Path]:
    """The scripts and settings that a shell line names, with what those import or name."""
    found: list[Path] = []
    waiting = [line]
    while waiting and len(found) < MAX_FILES:
        text = waiting.pop()
        homes = [root, *(root / name for name in re.findall(r"\bcd +([\w./-]+)", text))]
        words = [word for word in re.findall(r"[\w./-]{1,200}", text) if word.endswith(_SCRIPTS)]
        imports = "\n".join(f"import {name}" for name in re.findall(r" -m +([\w.]+)", text))
        found += named_in(imports, root, [*homes, *folders])
        for path in _own((home / word for word in words for home in homes), root):
            if path not in found:
                content = path.read_text(errors="replace")
                found += [path, *(named_in(content, root, [path.parent, *folders]) if path.suffix == ".py" else ())]
                if path.suffix in (".sh", ".bash"):
                    waiting.append(content)
    return found


def _imported(source: str, home: Path, folders: Sequence[Path]) -> Iterator[Path]:
    for dots, package, enclosed, listed, plain in _IMPORT.findall(source):
        names = re.findall(r"(?:^|,)\s*([\w.]+)", re.sub("#.*", "", enclosed or listed or plain))
        for name in [package, *(f"{package}.{name}" for name in names)]:
            parts = [part for part in name.split(".") if part]
            for folder in [home.joinpath(*[".."] * (len(dots) - 1))] if dots else folders:
                for place in (folder.joinpath(*parts[: depth + 1]) for depth in range(len(parts))):
                    yield from (place / "__init__.py", place.with_suffix(".py"))


def _own(paths: Iterable[Path], root: Path) -> list[Path]:
    """Nightbook itself may lie in the suite, as it does in its own."""
    there = (path.resolve() for path in paths if path.suffix in _SCRIPTS and path.is_file())
    ours = (path for path in there if not path.is_relative_to(_PACKAGE) or path.is_relative_to(_PACKAGE / "recipes"))
    return sorted({path for path in ours if path.is_relative_to(root.resolve())})

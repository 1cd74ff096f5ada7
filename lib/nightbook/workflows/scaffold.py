"""Making a suite, and a recipe in it."""

import importlib.util
import json
import re
import shutil
from pathlib import Path

from nightbook.errors import UsageError
from nightbook.store import files
from nightbook.store.suite import Suite

_PACKAGE = Path(__file__).resolve().parents[1]
_TEMPLATES = _PACKAGE / "templates"
_RECIPES_NEED = ("torch", "torchvision", "timm", "sklearn", "pooch", "platformdirs")
_RUN_ALL = '''#!/usr/bin/env python3
"""Run the suite in this folder. The arguments are those of `nightbook run`."""

import sys
from pathlib import Path

try:
    from nightbook.cli import main
except ImportError:
    print("Nightbook is not installed for this Python. Activate the environment that has it.", file=sys.stderr)
    sys.exit(3)

main(["--suite", str(Path(__file__).resolve().parent), "run", *sys.argv[1:]])
'''


def init(root: Path) -> list[str]:
    """Make a suite at `root`, and say what to do next. A file that is there already is left as it is."""
    if root.exists() and not root.is_dir():
        raise UsageError(f"{root} is a file. Give a folder, which need not exist.")
    # A wheel carries our suite; an editable install sits in it.
    ours = _PACKAGE / "suite" if (_PACKAGE / "suite").is_dir() else _PACKAGE.parents[1]
    with_recipes = all(map(importlib.util.find_spec, _RECIPES_NEED))
    patterns = ["notebooks/*.ipynb", "notebooks/profiles/*/*", "baselines/*/*/*.json"] if with_recipes else []
    sources = {path for pattern in [*patterns, "notebooks/explore.ipynb"] for path in ours.glob(pattern)}
    for folder in ("notebooks", "baselines"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for source in sources:
        if not (target := root / source.relative_to(ours)).exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
    for name, text in {"run_all.py": _RUN_ALL, ".gitignore": "runs/\n.ipynb_checkpoints/\nbaselines/.lock\n"}.items():
        if not (root / name).exists():
            files.write_text(root / name, text)
    if with_recipes:
        return [f"Made a suite in {root}, with our recipes and their baselines.", "There, run: python run_all.py"]
    return [f"Made a suite in {root}. Our recipes need the 'recipes' extra.", "There, add your own: nightbook new NAME"]


def new(suite: Suite, name: str, command: str | None = None, miniature: str = "") -> Path:
    """Write a small NumPy recipe, or one that runs `command`, and replays that or its `miniature`."""
    if miniature and command is None:
        raise UsageError("A miniature is a smaller version of a command. Give --command too.")
    if not re.fullmatch(r"[^\W_][\w-]{0,99}", name):
        raise UsageError(f"A recipe cannot be called {name!r}. Use letters, digits, _ and -.")
    path = suite.notebook(name)
    if path.exists():
        raise UsageError(f"{path} exists already. Choose another name, or remove it.")
    template = "numpy" if command is None else "script"
    notebook = json.loads((_TEMPLATES / f"{template}.ipynb").read_bytes())
    texts = {
        key: json.dumps(text, ensure_ascii=False) for key, text in (("command", command), ("miniature", miniature))
    }
    for cell in notebook["cells"]:
        source = "".join(cell["source"]).replace(f'nightbook.start("{template}"', f'nightbook.start("{name}"')
        source = re.sub(r'(?m)^(command|miniature) = "[^"]*"', lambda found: f"{found[1]} = {texts[found[1]]}", source)
        cell["source"] = source.splitlines(keepends=True)
    files.write_text(path, json.dumps(notebook, indent=1) + "\n")
    return path

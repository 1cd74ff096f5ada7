#!/usr/bin/env python3
"""Run the suite in this folder. The arguments are those of `nightbook run`."""

import os
import sys
from importlib import metadata
from pathlib import Path

HERE = Path(__file__).resolve().parent
VENV = HERE / ".venv"

if __name__ == "__main__":
    try:
        metadata.version("nightbook")  # installing it brings its packages
        sys.path.insert(0, str(HERE / "lib"))
        from nightbook.cli import main
    except ImportError as error:
        python = VENV / "bin" / "python"
        if (VENV / "bin" / "nightbook").exists() and Path(sys.prefix).resolve() != VENV.resolve():
            os.execv(python, [str(python), *sys.argv])  # `make run` has installed it there
        print(f"{error.name} is not installed. Run `make run`, or `pip install -r requirements.txt`.", file=sys.stderr)
        sys.exit(3)
    main(["--suite", str(HERE), "run", *sys.argv[1:]])

"""The git commits of the suite and of the installed packages."""

import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname


def commits(suite: Path) -> dict[str, str]:
    """For the suite, and each package that pip installed as editable or from a git URL."""
    found = {"suite": _commit(suite)}
    for folder in sys.path:
        for path in Path(folder).glob("*.dist-info/direct_url.json"):
            with suppress(OSError, ValueError, KeyError):
                origin, name = json.loads(path.read_bytes()), path.parent.name.partition("-")[0]
                checkout = Path(url2pathname(urlsplit(origin["url"]).path))
                if origin.get("dir_info", {}).get("editable"):
                    found[name] = "" if checkout == suite else _commit(checkout)
                else:
                    found[name] = origin["vcs_info"]["commit_id"][:12]
    return {name: commit for name, commit in found.items() if commit}


def _commit(folder: Path) -> str:
    """With `+` if it has uncommitted changes; empty outside a repository."""
    command = ["git", "--no-optional-locks", "-C", str(folder), "status", "--porcelain=2", "--branch", "-uno"]
    with suppress(OSError, subprocess.SubprocessError):
        lines = subprocess.run(command, capture_output=True, check=True, timeout=20).stdout.splitlines()
        commit, changed = lines[0].split()[-1].decode()[:12], any(not line.startswith(b"#") for line in lines)
        return f"{commit}+" if changed else commit
    return ""

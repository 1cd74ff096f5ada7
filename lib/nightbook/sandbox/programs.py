"""Answering the system calls by which a command starts a program.

Each Python gets our folder at the front of its PYTHONPATH, whatever a script has set. A program that would have the
work done outside the sandbox is not started.
"""

import os
import re
import shlex
from pathlib import Path

from nightbook.sandbox.seccomp import Call

# The C library calls set_tid_address once, as a program starts and before it reads its environment.
CALLS = ("execve", "set_tid_address")
# A started program's variables can only be overwritten in place. This one is there to be overwritten.
SPARE = {"NIGHTBOOK_SPARE": "." * 2048}
REPLACED = "NB_OLDPATH"  # the new name of the old PYTHONPATH, and as long
_LAUNCHERS = (
    *("docker", "docker-compose", "podman", "nerdctl", "kubectl"),
    *("ssh", "srun", "sbatch", "qsub", "bsub", "systemd-run", "tmux"),
)


def is_python(program: str) -> bool:
    return os.path.basename(program).lower().startswith(("python", "pypy", "platform-python"))


class Programs:
    def __init__(self, site: str) -> None:
        self.launcher = ""  # that the command is about to start. It gets no answer, and the command must be ended
        self.python_started = False
        self._site = os.fsencode(site)

    def answer(self, call: Call) -> None:
        if call.name == "execve":
            program = os.path.join(f"/proc/{call.pid}/cwd", call.text(0))
            if os.path.basename(program) in _LAUNCHERS and os.path.isfile(program):
                self.launcher = os.path.basename(program)
                return
        elif self._site and is_python(os.readlink(f"/proc/{call.pid}/exe")):
            self.python_started = True
            self._put_site_first(call.pid)
        call.proceed()

    def _put_site_first(self, pid: int) -> None:
        environment = b"\0" + Path(f"/proc/{pid}/environ").read_bytes()
        old = re.search(rb"\0(PYTHONPATH)=([^\0]*)", environment)
        spare = re.search(rb"\0(NIGHTBOOK_SPARE=\.+)", environment)
        if not spare or (old and old[2].split(b":")[0] == self._site):
            return
        new = b"PYTHONPATH=" + self._site + (b":" + old[2] if old and old[2] else b"") + b"\0_="
        if len(new) > len(spare[1]):
            return
        start = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[47]) - 1  # env_start
        with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), new, start + spare.start(1))
            if old:
                os.pwrite(memory.fileno(), REPLACED.encode(), start + old.start(1))


def reaching_through_bash(line: str, site: str) -> tuple[str, dict[str, str]]:
    """Where no call can wait for us: the line and the variables that keep `site` on the path as far as bash can."""
    line = re.sub(r"(?<![\w$])PYTHONPATH=", lambda found: f"{found[0]}{shlex.quote(site)}:", line)
    path = f"PYTHONPATH={shlex.quote(site)}${{PYTHONPATH:+:$PYTHONPATH}}"
    pythons = ("python", "python3", "torchrun", "accelerate")
    return line, {f"BASH_FUNC_{name}%%": f'() {{ {path} command {name} "$@"; }}' for name in pythons}

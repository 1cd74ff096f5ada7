"""The crontab line that runs a night, and running the shell command of `--before` or `--build`."""

import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from nightbook.errors import NightbookError, UsageError
from nightbook.machine import threads
from nightbook.store import secrets

MAX_COMMAND = 998  # characters; Debian's cron refuses more
FIRST_DEADLINE = 4 * 3600
# Cron starts with a bare environment, and a night would run differently without these.
_CARRIED = (
    "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION", "ROCM_PATH",
    "LD_LIBRARY_PATH", "PYTHONPATH", *threads.COUNTS, *threads.WAITING, "NIGHTBOOK_CACHE", "HF_HOME",
)  # fmt: skip
_FIELDS = re.compile(r"@(hourly|daily|midnight|weekly|monthly)|([\w*,/-]+ +){4}[\w*,/-]+")


def schedule(when: str) -> str:
    """Cron's five fields for `HH:MM`, or `when` itself if it is in cron's form."""
    if clock := re.fullmatch(r"([01]?\d|2[0-3]):([0-5]\d)", when.strip()):
        return f"{int(clock[2])} {int(clock[1])} * * *"
    if _FIELDS.fullmatch(when.strip()):
        return when.strip()
    raise UsageError(f"--at cannot be {when!r}. Give a time such as 02:30, or cron's five fields in quotes.")


def line(when: str, suite: Path, arguments: Sequence[str]) -> str:
    """`arguments` are those of `nightbook run`."""
    carried = "".join(f"{name}={shlex.quote(os.environ[name])} " for name in _CARRIED if name in os.environ)
    command = carried + shlex.join([sys.executable, "-m", "nightbook", "--suite", str(suite), "run", *arguments])
    if re.search(r"[\n\r]|\\[\\%]", command):
        raise UsageError("Cron would garble a line break or backslash in this command. Move that part into a script.")
    command = command.replace("%", r"\%")
    if len(command.encode()) > MAX_COMMAND:
        raise UsageError(f"Cron takes {MAX_COMMAND} characters, and this has more. Move parameters into a profile.")
    return f"{schedule(when)} {command}"


def run_first(command: str, folder: Path, option: str) -> None:
    """Run the shell command of an `option` in `folder`, silently unless it fails. Its `python` and `pip` are ours.

    No message repeats the command, since any of its words may be a secret.
    """
    secrets.note({option: command})
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    try:
        done = subprocess.run(
            command,
            shell=True,
            cwd=folder,
            env=os.environ | {"PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=FIRST_DEADLINE,
        )
    except subprocess.TimeoutExpired:
        raise NightbookError(f"The command of {option} did not end in 4 hours. Run it by hand.") from None
    if done.returncode:
        said = "\n".join(done.stdout.decode(errors="replace").splitlines()[-20:])
        raise NightbookError(
            secrets.known()(f"The command of {option} ended with status {done.returncode}. Fix that:\n{said}")
        )

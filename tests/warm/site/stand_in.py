"""Having a warm server run the program that this Python was started for."""

import glob
import json
import marshal
import os
import re
import signal
import socket
import sys
import zlib

SERVERS = "NIGHTBOOK_TEST_SERVERS"  # the variable that names the folder of their sockets
# Python and the libraries read these once, as they load.
READ_AT_START = (
    r"\w+_NUM_THREADS|(ATEN|DNNL|MKL|ONEDNN|LC)_\w+|TORCH(?!INDUCTOR_CACHE_DIR)\w+|LANG|TZ"
    r"|PYTHON(?!PATH|UNBUFFERED|FAULTHANDLER|DONTWRITEBYTECODE)\w+"
)
PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2)


def address(folder, role):
    """It depends on all that a fork cannot take over, so a Python that differs in any of it finds no server."""
    variables = sorted(item for item in os.environ.items() if re.fullmatch(READ_AT_START, item[0]))
    fixed = os.path.dirname(sys.executable), os.readlink("/proc/self/ns/mnt"), os.sched_getaffinity(0), variables
    return f"{folder}/{role}-{zlib.crc32(repr(fixed).encode())}"


def role_of(words):
    match words:
        case ["-m", "nightbook", *_]:
            return "cli"
        case [script, *_] if os.path.basename(script) in ("nightbook", "run_all.py"):
            return "cli"
        case ["-m", "pytest", *_]:
            return role_for("tests/*.py", "pytest")
        case ["-P", "-m", "nightbook.execute"]:
            return "papermill"
        case ["-m", "ipykernel_launcher", *_] if "NIGHTBOOK_JOB" in os.environ:
            job = json.loads(os.environ["NIGHTBOOK_JOB"])
            return role_for(glob.escape(f"{job['suite']}/notebooks/{job['recipe']}") + ".*", "kernel")
    return None


def role_for(pattern, plain):
    """Only code that would import torch anyway gets a Python that has it. `pattern` names its files."""
    source = ""
    for path in glob.glob(pattern):
        with open(path, errors="replace") as file:
            source += file.read()
    if "nightbook.recipes" in source:
        return "recipes"
    return "torch" if re.search(r"(import|from) torch|run\.(replay|parity)\(", source) else plain


def hand_over():
    """It returns only if no server can run this program."""
    role = role_of(sys.orig_argv[1:])
    if not role or not os.path.exists(place := address(os.environ[SERVERS], role)):
        return
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(place)
    request = sys.orig_argv, sys.path, os.getcwd(), dict(os.environ)
    socket.send_fds(server, [marshal.dumps(request)], [0, 1, 2])
    if not (pid := int(server.recv(32))):
        server.close()
        return
    for number in PASSED_ON:
        signal.signal(number, lambda number, _: os.kill(pid, number))
    status = int(server.recv(32))
    if status < 0:
        for number in (*PASSED_ON, signal.SIGPIPE):
            signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)

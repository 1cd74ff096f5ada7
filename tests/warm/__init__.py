"""Pythons that have done their imports already. Importing is most of what a short command or a toy recipe costs.

The tests put `site/` on PYTHONPATH. A Python that is started for the command line, a job's papermill process or its
kernel then becomes a stand-in: it hands its arguments, streams, folder and environment to a fork of a server that has
imported what the program needs, and ends as that fork does. The code that runs in the fork is the product's own.

A fork is not its caller's descendant, and all forks of a server share a hash seed. So a test of processes or of imports
is marked `cold`, and `Project.start` and the sandbox's machines never use a fork.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .server import IMPORTS
from .site.stand_in import SERVERS, address

HERE = Path(__file__).resolve().parent


@contextmanager
def serving():
    """The folder that has `site/` and the servers' sockets. A server imports nothing until it is first called."""
    with ExitStack() as stack:
        # A socket's path must be short. And a run notes each module that it loads from its suite, such as this one.
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="warm-", dir="/tmp"))
        shutil.copytree(HERE / "site", f"{folder}/site")
        os.chmod(folder, 0o755)  # some tests run as another user
        for role, imports in IMPORTS.items():
            if "torch" in imports and os.path.exists("/dev/nvidiactl"):
                continue  # a fork cannot use a GPU if an import has looked for one
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(address(folder, role))
                os.chmod(listener.getsockname(), 0o600)
                listener.listen()
                server = subprocess.Popen(
                    [sys.executable, "-P", HERE / "server.py", role, str(listener.fileno())],
                    cwd="/",
                    env=os.environ | {"PYDEVD_DISABLE_FILE_VALIDATION": "1"},  # or the debugger warns as it loads
                    stdin=subprocess.PIPE,
                    pass_fds=[listener.fileno()],
                    start_new_session=True,
                )
            stack.callback(server.communicate, b".")
        yield folder


def cold(environment):
    """`environment`, for a program whose Pythons must all be new ones."""
    return {name: value for name, value in environment.items() if name != SERVERS}

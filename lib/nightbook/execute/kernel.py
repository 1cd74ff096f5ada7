"""The child process that runs one job's notebook under papermill. The job is in its environment."""

import os
import sys
import tempfile
import threading
from typing import Any

import nbformat
import papermill
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from nbclient.exceptions import DeadKernelError

from nightbook.execute.processes import ERROR_FILE, kill_marked
from nightbook.store.job import NOTEBOOK_FILE, Job, current_job
from nightbook.store.suite import Suite


def _manager(job: Job, sockets: str) -> type[AsyncKernelManager]:
    class Manager(AsyncKernelManager):
        """Starts the job's interpreter whatever kernel the notebook names, on sockets that no one can race for."""

        def __init__(self, **options: Any) -> None:
            connection = os.path.join(sockets, "kernel.json")
            super().__init__(**options, transport="ipc", ip=os.path.join(sockets, "k"), connection_file=connection)

        @property
        def kernel_spec(self) -> KernelSpec:
            argv = [job.python, "-m", "ipykernel_launcher", "-f", "{connection_file}", "--HistoryManager.enabled=False"]
            return KernelSpec(argv=argv, language="python", display_name="Nightbook")

    return Manager


def _execute(job: Job, sockets: str) -> str:
    """Run the notebook, and return what went wrong."""
    suite = Suite(job.suite)
    notebook = nbformat.read(suite.notebook(job.recipe), as_version=4)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.update(outputs=[], execution_count=None)
    notebook.metadata["kernelspec"] = {"name": "python3", "display_name": "Python 3", "language": "python"}
    # Papermill puts paths through str.format, and writes relative to where it started: it gets a bare file name.
    os.chdir(job.folder)
    nbformat.write(notebook, NOTEBOOK_FILE)
    try:
        papermill.execute_notebook(
            NOTEBOOK_FILE,
            NOTEBOOK_FILE,
            parameters=job.parameters,
            cwd=suite.notebook(job.recipe).parent,
            progress_bar=False,
            kernel_manager_class=_manager(job, sockets),
            iopub_timeout=60,
            coalesce_streams=True,
            shutdown_kernel="immediate",
        )
    except papermill.PapermillExecutionError as error:
        if error.ename in ("NightbookError", "UsageError", "DataError"):
            return str(error.evalue)
        return f"Cell {error.exec_count} raised {error.ename}: {error.evalue}"
    except DeadKernelError:
        return "The kernel died: it crashed, or the system killed it for want of memory. See kernel.log, and dmesg."
    return ""


def _die_with_runner(job: Job) -> None:
    """The runner holds our standard input open. If it is killed outright, nothing else would clean up."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    kill_marked(job)
    os._exit(1)


def main() -> None:
    job = current_job()
    assert job is not None
    threading.Thread(target=_die_with_runner, args=(job,), daemon=True).start()
    # A socket's path has at most about 100 characters, which a TMPDIR may already use up.
    with tempfile.TemporaryDirectory(prefix="nightbook-", dir="/tmp") as sockets:
        (job.folder / ERROR_FILE).write_text(_execute(job, sockets), errors="replace")


if __name__ == "__main__":
    main()

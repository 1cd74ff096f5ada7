"""Running jobs on a Dask cluster. The suite goes out and each job's folder comes back, so no disk is shared."""

import io
import os
import shutil
import sys
import tempfile
import time
import uuid
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import distributed

from nightbook.errors import NightbookError, UsageError
from nightbook.execute import local
from nightbook.execute.runner import Runner
from nightbook.machine import threads
from nightbook.store import files, sources
from nightbook.store.job import Job
from nightbook.store.record import RECORD_FILE, RunRecord
from nightbook.store.sources import Sources

MAX_SUITE_BYTES = 100 * 2**20
PATIENCE = 120  # seconds to wait for a worker that could take a job
_MAX_WAITING = 64
_LOST = "The Dask scheduler stopped answering. Start it again, and then: nightbook run --resume"


class _GivenUp(Exception):
    pass


class ClusterRunner(Runner):
    """Dask places the jobs, and gives those of a lost worker to another."""

    def __init__(self, address: str, suite: Path, out: Path) -> None:
        super().__init__()
        self._suite = _zipped(suite, _files_to_send(suite, out))
        try:
            self._client = distributed.Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise NightbookError(f"Cannot reach the Dask scheduler: {error}. Check that it is running.") from error

    def close(self) -> None:
        self._client.close()

    def slots(self, jobs: Sequence[Job]) -> int:
        return min(len(jobs), _MAX_WAITING)

    def run(self, job: Job, progress: Callable[[str], None]) -> RunRecord:
        progress("on the cluster")
        try:
            _unzip(self._result(job), job.folder)
        except _GivenUp as why:
            return local.refused(job, str(why))
        except Exception as error:  # a worker may raise anything
            why_not = f"The cluster could not run it: {error!r}. See the workers' logs."
            return local.refused(job, why_not if self._client.status == "running" else _LOST)
        record = files.read(job.folder / RECORD_FILE, RunRecord)
        if job.sources:
            Sources(job.sources).take(Sources(job.folder / sources.FOLDER), record.code.values())
        shutil.rmtree(job.folder / sources.FOLDER, ignore_errors=True)
        return record

    def _result(self, job: Job) -> bytes:
        name, needs = f"{job.recipe}-{uuid.uuid4().hex}", {"GPU": job.gpus} if job.gpus > 1 else {}
        sent = job.model_dump_json(), self._suite, name, threads.counts()
        future, served = self._client.submit(_on_worker, *sent, key=name, resources=needs), time.monotonic()
        while not future.done():
            if self.stop.wait(0.5):
                distributed.Event(name, self._client).set()
                future.cancel()
                raise _GivenUp(local.INTERRUPTED)
            if (workers := self._client.scheduler_info(n_workers=-1).get("workers")) is None:
                raise _GivenUp(_LOST)
            if any(worker["resources"].get("GPU", 1) >= job.gpus for worker in workers.values()):
                served = time.monotonic()
            elif time.monotonic() - served > PATIENCE:
                future.cancel()
                raise _GivenUp(f"No worker with {job.gpus} GPU or CPU came in {PATIENCE} s. Start one.")
        if future.cancelled():
            raise _GivenUp(_LOST)
        return future.result()


def _on_worker(sent: str, suite: bytes, name: str, counts: dict[str, str | None]) -> bytes:
    """The job gets the sender's `counts` of threads, as a local one would. Dask's nanny sets each to 1."""
    if distributed.get_worker().state.nthreads > 1:
        raise NightbookError("Jobs would share this worker's device. Start it with --nthreads 1")
    with tempfile.TemporaryDirectory(prefix="nightbook-") as scratch:
        job = Job.model_validate_json(sent)
        job.suite, job.folder, job.python = Path(scratch, "suite"), Path(scratch, "job"), sys.executable
        job.sources = job.folder / sources.FOLDER
        _unzip(suite, job.suite)
        local.run(job, stop=distributed.Event(name), variables=counts | {"MALLOC_TRIM_THRESHOLD_": None})
        return _zipped(job.folder, job.folder.rglob("*"))


def _files_to_send(suite: Path, out: Path) -> Iterator[Path]:
    """All but hidden files, results and virtual environments. A linked folder goes as a copy."""
    total = 0
    for path in sources.suite_files(suite, out, follow_links=True):
        if path.is_file() and not path.name.startswith("."):
            total += path.stat().st_size
            if total > MAX_SUITE_BYTES:
                raise UsageError(
                    f"{suite} passes 100 MiB to send to each worker at {path.relative_to(suite)}. Keep data outside "
                    "it, and do not link to it."
                )
            yield path


def _zipped(root: Path, paths: Iterable[Path]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for path in filter(Path.is_file, paths):
            archive.write(path, path.relative_to(root))
    return content.getvalue()


def _unzip(content: bytes, folder: Path) -> None:
    """Zipfile stores a file's mode, and does not restore it."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        for member in archive.infolist():
            os.chmod(archive.extract(member, folder), member.external_attr >> 16 & 0o777 | 0o600)

"""Kill run, record and accept at random moments, and check each time that no baseline or history is lost or torn.

Most of a command's time is spent starting up, so every second kill comes just as one of those files is being written.
"""

import argparse
import random
import sqlite3
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

from scratch import ENVIRONMENT, NIGHTBOOK, idle_suite, seconds

from nightbook.store import files
from nightbook.store.baseline import RunsBaseline

COMMANDS = {"run": ["run"], "record": ["record", "--runs", "1"], "accept": ["accept", "kept/latest", "--add"]}


def state(suite: Path) -> tuple[list[Path], list[tuple[int, int]]]:
    """The baseline files, each of which must load, and each night in the history with its number of values."""
    paths = sorted(suite.glob("baselines/*/*/[!.]*.json"))
    assert all(files.read(path, RunsBaseline).runs for path in paths)
    with closing(sqlite3.connect(suite / "runs" / "history.sqlite")) as history:
        assert history.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return paths, history.execute(
            "SELECT id, count(run) FROM runs LEFT JOIN points ON run = id GROUP BY id"
        ).fetchall()


def is_writing(suite: Path, pid: int, since: float) -> bool:
    """An earlier kill may have left a journal, so only a new one counts."""
    with suppress(FileNotFoundError):
        if (suite / "runs" / "history.sqlite-journal").stat().st_mtime > since:
            return True
    return any((suite / "baselines" / "idle0" / "quick").glob(f".*.{pid}.tmp"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    wanted, generator, kills = parser.parse_args().kills, random.Random(0), Counter[str]()
    with tempfile.TemporaryDirectory() as folder:
        suite = idle_suite(Path(folder), 1)
        seconds([NIGHTBOOK, "run", "--out", "kept"], suite, [4])
        lengths = {verb: seconds([NIGHTBOOK, *COMMANDS[verb]], suite) for verb in ("record", "run", "accept")}
        paths, nights = state(suite)
        mid_write = 0
        while kills.total() < wanted:
            verb, aimed = generator.choice(list(COMMANDS)), kills.total() % 2
            command, began = [NIGHTBOOK, *COMMANDS[verb]], time.time()
            with subprocess.Popen(command, cwd=suite, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as process:
                while aimed and process.poll() is None and not is_writing(suite, process.pid, began):
                    time.sleep(0.0002)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(0 if aimed else generator.uniform(0, lengths[verb]))
                process.kill()
            assert process.returncode in (0, -9), f"{verb} did not recover from the last kill"
            kills[verb] += process.returncode == -9
            mid_write += is_writing(suite, process.pid, began)
            (now_paths, now), before = state(suite), nights
            assert now_paths == paths and now[: len(before)] == before and len({count for _, count in now}) == 1
            nights = now
        seconds([NIGHTBOOK, "run"], suite)
    print(f"{kills.total()} kills ({dict(kills)}), {mid_write} of them in mid-write: nothing was lost or half written.")


if __name__ == "__main__":
    main()

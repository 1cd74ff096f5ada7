"""Check a GPU machine, and leave one archive of the results. It stops its steps so as to end within 10 minutes."""

import argparse
import shutil
import subprocess
import sys
import time
from datetime import datetime

from scratch import ROOT

BUDGET = 560  # seconds, which leaves time to stop a step and to pack
SHORT_BENCH = ["ptb_lm", "fp16_inference", "--profile", "bench", "-p", "epochs", "1", "-p", "sweep_batches", "1,64"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    device, folder = parser.parse_args().device, ROOT / "runs" / f"gpu-check_{datetime.now():%Y-%m-%d_%H%M%S}"
    folder.mkdir(parents=True)
    night = [sys.executable, "run_all.py", "--device", device, "--out"]
    # Each with the exit codes that are good: a bench has no baseline yet.
    steps = {
        "device": ([sys.executable, "-c", f"import torch; print(torch.ones(1, device={device!r}))"], {0}),
        "tests": (
            [
                sys.executable,
                "-m",
                "pytest",
                "-m",
                "gpu",
                "tests/test_parity.py",
                "tests/test_replay.py",
                "tests/test_gpu.py",
            ],
            {0},
        ),
        "quick": ([*night, str(folder / "quick"), "--require", "replay,parity,quality"], {0}),
        "bench": ([*night, str(folder / "bench"), *SHORT_BENCH, "--checks", "parity,speed"], {0, 4}),
    }
    deadline, results = time.monotonic() + BUDGET, {}
    for name, (command, good) in steps.items():
        with (
            (folder / f"{name}.log").open("w") as log,
            subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log) as step,
        ):
            try:
                results[name] = "passed" if step.wait(max(deadline - time.monotonic(), 0)) in good else "FAILED"
            except subprocess.TimeoutExpired:
                results[name] = "OUT OF TIME"
                step.terminate()
        print(f"{name}: {results[name]}", flush=True)
        if results["device"] != "passed":  # the tests would only be skipped
            break
    (folder / "results.txt").write_text("".join(f"{name}: {result}\n" for name, result in results.items()))
    print(f"Archive: {shutil.make_archive(str(folder), 'gztar', folder.parent, folder.name)}")
    shutil.rmtree(folder)
    sys.exit(set(results.values()) != {"passed"})


if __name__ == "__main__":
    main()

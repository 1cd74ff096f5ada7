"""All that needs a GPU, in parts that each stop within ten minutes. It writes `table.md`, for the manual.

Name parts, or the starts of their names; by default all run, one after another. Each keeps its result in `--out`, so
they can be run at different times. The parts that time anything need the GPU to themselves.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from scratch import ROOT

from nightbook.errors import NightbookError, unknown
from nightbook.machine import environment
from nightbook.machine.processes import kill_marked, mark_of
from nightbook.store import runs

BUDGET = 560  # seconds of a part, which leaves time to stop it


@dataclass(frozen=True)
class Part:
    """The arguments of Python. A night gets a folder of its own, and its gated and speed figures go into the table."""

    arguments: list[str]
    night: bool = False
    good: tuple[int, ...] = (0,)


def _night(*arguments: str, baseline: bool = False) -> Part:
    return Part(["run_all.py", *arguments], night=True, good=(0,) if baseline else (0, 4))


def _bench(recipe: str, *settings: str) -> Part:
    overrides = [word for setting in settings for word in ("-p", *setting.split("="))]
    return _night(recipe, "--profile", "bench", "--checks", "parity,speed", *overrides)


def parts(options: argparse.Namespace) -> dict[str, Part]:
    def script(name: str, *arguments: str) -> Part:
        return Part([f"benchmarks/{name}.py", "--device", options.device, *arguments])

    def split(name: str, count: int, script_name: str, *arguments: str) -> dict[str, Part]:
        return {f"{name}-{n}": script(script_name, *arguments, "--part", f"{n}/{count}") for n in range(1, count + 1)}

    ptb = ["ptb_lm", "--profile", "full", *(["-p", "data", options.ptb] if options.ptb else [])]
    data = [word for name in ("boxes", "images") if vars(options)[name] for word in (f"--{name}", vars(options)[name])]
    return {
        "tests": Part(["-m", "pytest", "-q", "-m", "gpu"]),
        "quick": _night("--require", "replay,parity,quality", baseline=True),
        "operators": script("operators"),
        "replay": script("other_models", "replay"),
        "audit": script("other_models", "audit"),
        **split("parity", 2, "other_models", "parity", "--paths", "^(?!compiled)"),
        **split("compiled", 8, "other_models", "parity", "--paths", "^compiled"),
        **split("faults", 10, "faults", "--out", str(options.out / "faults")),
        "speed-logging": script("steps"),
        "speed-graph": script("graph"),
        "speed-feeding": script("feeding", *data),
        "speed-ssd": _bench("mobilenet_ssd"),
        "speed-ssd-on-device": _bench("mobilenet_ssd", "feed_on_device=true"),
        "speed-quant": _bench("quant_mobilenet"),
        "speed-fp16": _bench("fp16_inference", "sweep_batches=1,64", "timed_runs=100"),
        "speed-fusion": _bench("resnet50_fusion"),
        "speed-fusion-graphs": _bench("resnet50_fusion", "compile_mode=reduce-overhead"),
        "speed-fusion-tuned": _bench("resnet50_fusion", "compile_mode=max-autotune"),
        "ptb": _night(*ptb, baseline=True),
        "ptb-graphed": _night(*ptb, "-p", "graph", "true", baseline=True),
    }


def run(name: str, part: Part, options: argparse.Namespace) -> dict[str, str]:
    log, folder = options.out / f"{name}.log", options.out / name
    more = ["--device", options.device, "--out", str(folder)] if part.night else []
    start, mark = time.monotonic(), mark_of(log)
    with log.open("w") as file:
        command, env = [sys.executable, *part.arguments, *more], os.environ | {mark: "1"}
        try:
            code = subprocess.run(
                command, cwd=ROOT, env=env, stdout=file, stderr=file, timeout=options.budget
            ).returncode
            result = "passed" if code in part.good else "FAILED"
        except subprocess.TimeoutExpired:
            result = "OUT OF TIME"
        finally:
            kill_marked(mark)
    tables = [line for line in log.read_text(errors="replace").splitlines() if line.startswith("|")]
    return {
        "result": result,
        "seconds": f"{time.monotonic() - start:.0f}",
        "machine": environment.machine(options.device),
        "figures": "\n".join(_figures(folder / "latest") if part.night else tables),
    }


def _figures(night: Path) -> list[str]:
    try:
        records = runs.load(night)
    except NightbookError:
        return []
    rows = [
        f"| {record.recipe}, seed {record.seed} | {name} | {metric.value:.4g} |"
        for record in records
        for name, metric in record.metrics.items()
        if metric.gate
    ]
    return ["| run | figure | value |", "|---|---|---|", *rows] if rows else []


def table(names: list[str], out: Path) -> str:
    found = {name: json.loads(path.read_text()) for name in names if (path := out / f"{name}.json").exists()}
    lines = ["| part | result | seconds | machine |", "|---|---|---|---|"]
    for name in names:
        cells = [found[name][key] for key in ("result", "seconds", "machine")] if name in found else ["not run", "", ""]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    for name, result in found.items():
        lines += ["", f"## {name}", "", result["figures"]] if result["figures"] else []
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--list", action="store_true", help="show the parts")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=lambda text: Path(text).absolute(), default=ROOT / "runs" / "gpu-check")
    parser.add_argument("--budget", type=float, default=BUDGET, help="seconds of each part")
    for name, what in {"ptb": "Penn Treebank", "boxes": "a VOC or COCO set", "images": "a set with classes"}.items():
        parser.add_argument(f"--{name}", type=os.path.abspath, help=what)
    options = parser.parse_args()
    known = parts(options)
    if options.list:
        print(*known, sep="\n")
        return
    for name in options.parts:
        if not any(part.startswith(name) for part in known):
            parser.error(str(unknown("part", name, known)))
    probe = [sys.executable, "-c", "import sys, torch; torch.ones(1, device=sys.argv[1])", options.device]
    if subprocess.run(probe, capture_output=True).returncode:  # the tests would only be skipped
        sys.exit(f"Torch cannot use {options.device}, so nothing was checked. Check nvidia-smi and the torch build.")
    options.out.mkdir(parents=True, exist_ok=True)
    starts, results = tuple(name for name in options.parts if name not in known), []
    for name, part in known.items():
        if not options.parts or name in options.parts or name.startswith(starts):
            results.append(found := run(name, part, options))
            (options.out / f"{name}.json").write_text(json.dumps(found))
            (options.out / "table.md").write_text(table([*known], options.out))
            print(f"{name}: {found['result']}, {found['seconds']} s", flush=True)
    print(f"Table: {options.out / 'table.md'}")
    sys.exit(any(found["result"] != "passed" for found in results))


if __name__ == "__main__":
    main()

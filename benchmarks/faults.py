"""Plant faults and harmless changes in the quick recipes, and count our alarms and the peers'.

A fault counts as caught only if replay or parity names it. A harmless change counts as an alarm if any check fails,
without the confirmation runs that a night would add.
"""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path

import cases
import peers
import planting
from planting import SUITE, Case, Outcome

from nightbook.store import baseline, files
from nightbook.store.record import RECORD_FILE, RunRecord

OURS = "Nightbook"


def outcome(case: Case, options: argparse.Namespace) -> Outcome:
    folder = options.out.absolute() / re.sub(r"\W+", "-", case.label)
    if options.resume and (path := folder / "run" / RECORD_FILE).exists():
        record = files.read(path, RunRecord)
        if record.status in ("finished", "stopped"):
            return planting.outcome_of(record)
    return planting.run(case, folder, old_python=options.old_python, device=options.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--old-python", default="", help="an interpreter with torch 2.11, for the cases that need one")
    parser.add_argument("--only", default="", help="a pattern for the cases' labels")
    parser.add_argument("--out", type=Path, default=Path("runs/faults"))
    parser.add_argument("--resume", action="store_true", help="keep the finished runs in --out")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--part", default="1/1", metavar="K/N", help="every Nth case, from the Kth")
    options = parser.parse_args()
    first, stride = map(int, options.part.split("/"))
    chosen = [
        case
        for case in cases.BY_LABEL.values()
        if re.search(options.only, case.label) and (options.old_python or not case.old_torch)
    ][first - 1 :: stride]
    golden = {name: outcome(Case(name, "unchanged"), options).record for name in sorted({c.recipe for c in chosen})}
    alarms: dict[bool, Counter[str]] = {True: Counter(), False: Counter()}
    located = 0
    for case in chosen:
        found, faulty = outcome(case, options), bool(case.place)
        if found.verdict.verdict == "error":
            print(f"BROKE   {case.label}: {found.verdict.message}", flush=True)
            alarms[faulty][OURS] += not faulty
            continue
        alarm = bool(found.place) if faulty else found.verdict.verdict != "passed"
        right = faulty and bool(re.search(case.place, found.place))
        word = ("located" if right else "caught" if alarm else "MISSED") if faulty else "ALARM" if alarm else "quiet"
        print(f"{word:<7} {case.label}: {found.place if faulty else found.verdict.message}", flush=True)
        stored = baseline.load(SUITE.baselines(case.recipe, "quick"), found.record).quality
        losses = [record.curves["loss"].values for record in (found.record, golden[case.recipe])]
        alarms[faulty].update({OURS: alarm, **peers.alarms(*losses, stored.window_values("loss", 5))})
        located += right
    faults = sum(bool(case.place) for case in chosen)
    print(f"\n| rule | faults caught, of {faults} | false alarms, of {len(chosen) - faults} |\n|---|---|---|")
    for rule in (OURS, *peers.RULES):
        print(f"| {rule} | {alarms[True][rule]:d} | {alarms[False][rule]:d} |")
    print(f"\nNightbook named the right phase and layer for {located} of {faults}.")
    sys.exit(alarms[True][OURS] < faults or alarms[False][OURS] > 0)


if __name__ == "__main__":
    main()

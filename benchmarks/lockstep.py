"""How many planted faults `diff` puts at their step and stage, beside a comparison of loss curves.

python benchmarks/lockstep.py [--kinds conv transformer] [--precisions float32 bfloat16]
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import lockstep_script as script
import torch


def answers(folder, kind, amp, changes):
    found = {}
    for groups in (False, True):
        own = [name for name in changes if (name in script.WITHOUT_BATCHNORM) == groups]
        flags = [f"--extra-args=--change {name}" for name in own]
        command = [sys.executable, "train.py", kind, *["--amp"] * amp, *["--groups"] * groups]
        if own:
            diff = [sys.executable, "-m", "runner", "diff", "--json", *flags, "--", *command]
            ended = subprocess.run(diff, cwd=folder, capture_output=True, text=True)
            assert ended.returncode == 0, ended.stderr
            answer = json.loads(ended.stdout)
            found |= zip(own, answer.get("variants", [answer]), strict=True)
    return found


def curve_gap(kind, amp, change):
    """The largest relative gap between two plain runs' losses, in training and validation."""
    groups = change in script.WITHOUT_BATCHNORM
    old, new = (script.train(kind, amp, groups, one) for one in ("", change))
    return max(abs(b - a) / a for a, b in zip(old, new, strict=False))


def row(folder, kind, precision, changes, verbose):
    found, missed, alarms = answers(folder, kind, precision == "bfloat16", changes), [], []
    for name, answer in found.items():
        first = [(one["step"], one["stage"]) for one in answer["differences"][:1]]
        if name in script.FAULTS and first != [script.FAULTS[name]]:
            size = max(
                (
                    m["relative"] or 0
                    for m in answer["measurements"]
                    if m["quantity"] == script.FAULTS[name][1]
                ),
                default=0,
            )
            floor = answer["floors"].get(script.FAULTS[name][1])
            missed.append(
                f"{name} ({first or (f'{size / floor:.1f} floors' if floor else answer['class'])})"
            )
        elif name in script.HARMLESS and (first or answer["unseen"]):
            alarms.append(name)
        if verbose:
            print(f"{name}: {answer['text']}\n", file=sys.stderr)
    gaps = {name: curve_gap(kind, precision == "bfloat16", name) for name in changes}
    faults, harmless = (
        [gaps[n] for n in changes if n in names] for names in (script.FAULTS, script.HARMLESS)
    )
    errors = [
        (sum(g <= t for g in faults), sum(g > t for g in harmless)) for t in (0, *gaps.values())
    ]
    curves_missed, curves_alarms = min(errors, key=lambda both: (sum(both), both[1]))
    print(
        f"| {kind}, {precision} | {len(faults) - len(missed)} of {len(faults)} "
        f"| {len(alarms)} of {len(harmless)} | {len(faults) - curves_missed} | {curves_alarms} "
        f"| {', '.join(missed + alarms)} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", default=["conv", "transformer"])
    parser.add_argument("--precisions", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--changes", nargs="+", default=[*script.FAULTS, *script.HARMLESS])
    parser.add_argument("--verbose", action="store_true", help="print each answer")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(
        "| Model | At the right step and stage | False alarms | Curves: noticed | Curves: false "
        "alarms | Wrong or missed |"
    )
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(script.__file__, Path(folder, "train.py"))
        for kind in options.kinds:
            for precision in options.precisions:
                row(folder, kind, precision, options.changes, options.verbose)


if __name__ == "__main__":
    main()

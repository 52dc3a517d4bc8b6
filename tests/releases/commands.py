"""The commands whose answers a release has promised, and the part of an answer that must hold."""

import csv
import json
from pathlib import Path

HERE = Path(__file__).parent
ANY = "<any>"
"""In a record: the field must be there, and its value is free."""

_GELU = "--swap torch.nn.functional.gelu=ops.relu"
_TANH = "--swap torch.nn.ReLU=torch.nn.Tanh"
_NORM = "--swap torch.nn.functional.layer_norm=ops.layer_norm"
_TRAIN = "task.metric=val_loss out=out workers=1 device=cpu -- python train.py"
_SCORE = "out=out threads=1 device=cpu -- python score.py"
_UNET = "train.steps=2 data.train_items=8 data.test_items=4 data.side=16 train.crop=16 device=cpu"
COMMANDS = {
    "trial_built_in": f"variant=chained_interp seed=range(2) {_UNET} out=out workers=1",
    "trial_script": f"{_TANH} seed=range(5) margin=0.5 {_TRAIN}",
    "trial_failed_gate": f"{_GELU} seed=0,1 margin=0.001 require=equivalent {_TRAIN}",
    "trial_refused": f"--swap torch.nn.functional.silu=ops.relu {_TRAIN}",
    "evaluate": f"evaluate {_TANH} task.items=top1 margin=0.1 {_SCORE}",
    "evaluate_failed_gate": f"evaluate {_GELU} max_changed=0.001 {_SCORE}",
    "diff_pair": "diff pair.py --json --require rounding",
    "diff_variant": f"diff variant=chained_interp {_UNET} --json",
    "diff_script": f"diff {_GELU} --json device=cpu -- python train.py",
    "ops": f"ops {_GELU} --target target.yaml --json device=cpu -- python score.py",
    "blame": f"blame {_GELU} {_NORM} --json {_SCORE}",
    "port": f"port --target target.yaml margin=0.05 {_SCORE}",
    "compare": "compare runs.csv --margin 0.005 --json",
    "compare_failed_gate": "compare runs.csv --margin 0.005 --require not_worse --out out",
    "list": "list --json",
}
"""Each runs in a new copy of `project`. That of `list` has the release's results folder too."""
STORED = {
    "trial": f"{_GELU} seed=0,1 {_TRAIN}",
    "evaluate": f"evaluate {_GELU} task.items=top1 margin=0.5 {_SCORE}",
}
"""The commands that fill the results folder."""

_PROSE = {"advice", "cause", "description", "finding", "not_covered", "notes", "sentence"}
_PROSE |= {"subject", "text", "title"}
_PROSE_UNLESS_EMPTY = {"caveats", "provisos", "reading", "warnings"}
_TIMES_AND_SIZES = {"started", "seconds", "overhead_seconds", "peak_bytes", "forward", "backward"}
_OF_THE_INSTALL = {"seedtrial", "torch", "numpy", "python", "device", "threads"}
_FREE = {*_PROSE, *_TIMES_AND_SIZES, *_OF_THE_INSTALL, "trial", "id", "command", "values"}
# Another CPU's rounding would change these. Other commands' records hold the same fields.
_FREE_IN = {"trial_built_in": {"interval", "pvalue", "seeds_needed", "support"}, "port": {"worst"}}


def answer_of(status, printed, folder):
    """What a command that ran in `folder` has answered to a program."""
    answer = {"status": status}
    if printed.startswith("{"):
        answer["--json"] = json.loads(printed)
    if (verdict := folder / "out/verdict.json").exists():
        answer["verdict.json"] = json.loads(verdict.read_text())
        with (folder / "out/scores.csv").open(encoding="utf-8") as file:
            columns, *rows = csv.reader(file)
        cells = [dict(zip(columns, map(_number_or_text, row), strict=True)) for row in rows]
        answer["scores.csv"] = {"leading": columns[:5], "count": len(rows), "rows": cells[:10]}
    return answer


def promised(command, value, key=None):
    """`value`, with ANY for its prose, times, ids, versions and pictures."""
    if key in _FREE or key in _FREE_IN.get(command, ()) or (key in _PROSE_UNLESS_EMPTY and value):
        return ANY
    if key == "covered":  # "2 calls at 1 places" is prose
        return [entry for entry in value if not entry[0].isdigit()]
    if isinstance(value, dict):
        return {name: promised(command, part, name) for name, part in value.items()}
    if isinstance(value, list):
        return [promised(command, part) for part in value]
    return value


def _number_or_text(cell):
    try:
        return float(cell)
    except ValueError:
        return cell

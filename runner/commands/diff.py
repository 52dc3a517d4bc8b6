"""Say how a rewrite's numbers differ, forward and backward, without training."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from runner.analysis.errors import InputError
from runner.analysis.numerics.difference import Kind
from runner.commands.inspecting import heading, inspect_pairs, plan_for, quiet_stdout
from runner.commands.parser import Parser
from runner.console import answer, answer_json
from runner.exits import Exit

_IN_A_PAIR_FILE = ("reference", "candidate", "inputs")


def main(arguments: Sequence[str]) -> Exit:
    parser = Parser("diff", __doc__)
    parser.add_argument(
        "what", nargs="+", help="a pair file, or a trial's settings: variant=NAME ..."
    )
    parser.add_argument("--config-dir", help="a folder with your own variants")
    parser.add_argument(
        "--require", choices=[kind.value for kind in Kind][:-1], help="exit 1 beyond this class"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_intermixed_args(arguments)
    first = options.what[0]
    if "=" not in first or Path(first).is_file():
        if len(options.what) > 1:
            raise InputError(
                f"A pair file takes no settings, and one is read at a time: {options.what[1]}."
            )
        with quiet_stdout():
            found = [_pair_file(Path(first))]
    else:
        folder = ["--config-dir", options.config_dir] * bool(options.config_dir)
        found = inspect_pairs(plan_for([*options.what, *folder]), "diff")
    worst = max(found, key=lambda one: Kind(one["class"]).rank)
    if options.json:
        answer_json(worst | {"variants": found} if len(found) > 1 else worst)
    else:
        answer(
            "\n\n\n".join(
                f"{heading(one)}\n{one['text']}" if "task" in one else one["text"] for one in found
            )
        )
    beyond = options.require and Kind(worst["class"]).rank > Kind(options.require).rank
    return Exit.NOT_MET if beyond else Exit.DONE


def _pair_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give a pair file, or variant=NAME.")
    from runner.analysis.numerics.diff import diff
    from runner.analysis.numerics.observe import describe
    from runner.analysis.numerics.state import seed_everything
    from runner.training.device import configure

    configure(threads=1)
    sys.path[:0] = [str(path.absolute().parent), str(Path.cwd())]
    sys.argv = [str(path)]
    seed_everything(0)
    try:
        names = runpy.run_path(str(path))
        if missing := [name for name in _IN_A_PAIR_FILE if not callable(names.get(name))]:
            raise InputError(
                f"{path} does not define {' and '.join(missing)}. A pair file defines reference "
                "and candidate (functions or modules), and inputs(), which returns a tuple."
            )
        inputs = names["inputs"]()
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"Running {path} raised {describe(error)}.") from None
    return diff(names["reference"], names["candidate"], inputs).to_dict()

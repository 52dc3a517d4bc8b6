"""`diff` for a file that defines both sides and their inputs."""

import runpy
import sys
from pathlib import Path

import torch

from runner.analysis.errors import InputError, one_line
from runner.analysis.numerics.diff import diff
from runner.analysis.numerics.difference import Difference
from runner.analysis.numerics.outside_torch import as_function
from runner.analysis.numerics.state import seed_everything
from runner.inspection.questions import DiffOptions

_NAMES = ("reference", "candidate", "inputs")


def diff_pair_file(path: Path, options: DiffOptions) -> Difference:
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    sys.path[:0] = [str(path.absolute().parent), str(Path.cwd())]
    sys.argv = [str(path)]
    seed_everything(0)
    try:
        names = runpy.run_path(str(path))
        if missing := [name for name in _NAMES if not callable(as_function(names.get(name)))]:
            raise InputError(
                f"{path} does not define {' and '.join(missing)}. A pair file defines reference "
                "and candidate (functions or modules), and inputs(), which returns a tuple."
            )
        inputs = names["inputs"]()
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"Running {path} raised {one_line(error)}.") from None
    sides = names["reference"], names["candidate"]
    return diff(*sides, inputs, modes=options.modes, fixed_shapes=options.fixed_shapes)

"""The command line: choosing the command, and turning its errors into exit statuses."""

import atexit
import gc
import importlib
import io
import signal
import sys
import traceback
from collections.abc import Sequence
from itertools import takewhile

import runner
from runner.analysis.errors import InputError, suggest
from runner.cli.console import Exit, answer, say
from runner.store.files import StorageError

_COMMANDS = ("blame", "compare", "diff", "evaluate", "list", "ops", "port", "ui")
HELP = """\
Is it the rewrite, or seed noise?

  seedtrial --swap torch.nn.ReLU=torch.nn.SiLU task.metric=accuracy -- python train.py
  seedtrial --against main task.metric=val_loss budget=8h -- torchrun --nproc_per_node=2 train.py

Each trains your unedited command with and without the change, on many seeds, and gives a verdict.
In the command, {seed} is the run's seed and {run_dir} a new folder for it.
  --swap OLD=NEW[@WHERE]   replace a function, method or module class; several make one variant
  --against REV            compare the working tree with a git revision
  --against-command CMD    the baseline is that command, which may have another Python or launcher
  --extra-args ARGS        the variant adds these arguments; several make several variants
  task.metric              the score's name, as it is printed or as task.score_file has it
  task.direction           max or min, where the name does not tell
  task.override_seed       true, if the code hard-codes its seed
  budget                   plan the seeds that fit in a time such as 8h

  seedtrial variant=chained_interp seed='range(50)'    the same, on a built-in model
  seedtrial diff variant=chained_interp | diff PAIR.py   what the rewrite changes, in seconds
  seedtrial diff --against-command CMD -- COMMAND      at which step do two runs part, and why?
  seedtrial evaluate --swap OLD=NEW -- python eval.py  does the trained model still work?
  seedtrial blame --swap OLD=NEW -- python eval.py     which rewrite is at fault, and where?
  seedtrial port --target FILE -- python eval.py       rewrite it for a target, and export it
  seedtrial ops variant=l2norm_fused [--target FILE]   the ops that it lowers to
  seedtrial compare scores.csv | --experiment NAME     a verdict on scores that you have
  seedtrial list                                       variants, tasks and past trials
  seedtrial ui                                         the MLflow dashboard

`python -m runner` is the same program. Each command has its own --help.

A trial's settings, written key=value. A list such as a,b gives one comparison for each value.
  variant     one or more rewrites, or 'glob(*)'; your own go under --config-dir DIR
  baseline    the arm to compare against                               baseline
  seed        the planned seeds, in order                              range(50)
  task        unet, video, script (task.path=...), function (task.train=...)
  size        small, or full for a GPU                                 small
  data        synthetic, or folder with data.root=DIR                  synthetic
  apply       training, or inference to rewrite a trained model        training
  margin      the gap that matters, in the metric's units              one seed SD
  alpha       the error rate                                           0.05
  stop        all, or early once decided                               all
  require     equivalent or not_worse: exit 1 otherwise; needs margin
  device, workers, stack, threads, timeout, fresh, out, train.steps, model._target_ ...
  --cfg job   print every setting

Exit status: 0 done, 1 a gate not met, 2 bad input, 3 runs crashed or results could not be
stored, 130 interrupted."""
EVALUATE_HELP = """\
Does the trained model still work? Your unedited evaluation runs once for each arm.

  seedtrial evaluate --swap torch.nn.functional.gelu=my_ops.gelu -- python eval.py
  seedtrial evaluate variant=onnxruntime margin=0.01 task.items=top1 -- python eval.py

It gives both scores, the predictions that changed, the error of the outputs and a verdict.
  --swap, --against, --against-command, --extra-args, variant    the change, as in a trial
  variant          onnxruntime, int8, openvino, executorch, tvm, torch_compile, float16, bfloat16
  variant.file     your own file for that runtime, such as model.onnx
  task.metric      the score's name, if the code prints several numbers
  task.items       top1, if the score is the accuracy of the largest logit; or a file of scores by
                   item that the code writes. Either gives the verdict an interval.
  margin           the gap that matters, in the metric's units
  require          equivalent or not_worse: exit 1 otherwise
  max_changed      exit 1 if a larger share of the predictions changed
  task.inputs      globs for its data and weights, which let later commands reuse its passes

For a function: task=function task.train=my.module.evaluate. For our loop: weights=FILE."""


def main(arguments: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except InputError as error:
        say(f"Error: {error}")
        return Exit.BAD_INPUT
    except (StorageError, ChildProcessError) as error:
        say(f"Error: {error}")
        return Exit.FAILED
    except KeyboardInterrupt:
        say("Interrupted.")
        return Exit.INTERRUPTED
    except Exception:  # Python's own status, 1, would read as a verdict
        say(traceback.format_exc())
        return Exit.FAILED
    finally:
        signal.signal(signal.SIGTERM, before)


def _dispatch(arguments: list[str]) -> int:
    first = arguments[0] if arguments else ""
    if first in ("compare", "evaluate") or first not in _COMMANDS:
        # Collecting during large imports, and again at the exit, would take up to seconds.
        gc.set_threshold(1_000_000)
        atexit.register(gc.freeze)
    evaluates = first == "evaluate"
    if first in _COMMANDS and not evaluates:
        status: int = importlib.import_module(f"runner.cli.{first}").main(arguments[1:])
        return status
    if first == "help" or {"-h", "--help"} & set(takewhile("--".__ne__, arguments)):
        answer(EVALUATE_HELP if evaluates else HELP)
        return Exit.DONE
    if first == "--version":
        answer(f"seedtrial {runner.__version__}")
        return Exit.DONE
    if first.isidentifier() and not evaluates:
        raise InputError(
            f"There is no command {first}. {suggest(first, _COMMANDS)} Your own goes after --."
        )
    from runner.cli import trial

    return trial.main(arguments[1:] if evaluates else arguments, evaluates=evaluates)

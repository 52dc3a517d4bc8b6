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
Is it the rewrite, or seed noise? Put your own command, unedited, after --.

I rewrote an op. Train with and without it on many seeds (a trial), and get a verdict:
  seedtrial --swap torch.nn.ReLU=my_ops.ReLU task.metric=accuracy -- python train.py --seed {seed}
My two runs differ. Find the first step at which they part, and why:
  seedtrial diff --against-command 'python old.py' -- python new.py
My exported model is worse. Find by how much, and at which node:
  seedtrial evaluate variant=onnxruntime variant.file=model.onnx margin=0.01 -- python eval.py
Try it on a built-in model:
  seedtrial variant=chained_interp seed='range(50)' stop=early

Commands, each with its own --help. With none, it is a trial. python -m runner is the same program.
  diff       what a rewrite changes, in seconds; or where two runs part
  evaluate   does the trained model still work?
  blame      which rewrite, layer or node is at fault?
  ops        which ops does the model lower to, and which does a target lack?
  port       rewrite a trained model for a target, export it and check the file
  compare    a verdict on scores that you already have
  list       variants, tasks and past trials
  ui         the MLflow dashboard

The change. The two sides that are compared, baseline and variant, are called arms.
  --swap OLD=NEW[@WHERE]   replace a function, method or module class; several make one variant
  --against REV            the baseline is this git revision
  --against-command CMD    the baseline is this command
  --extra-args ARGS        the variant adds these arguments; several make several variants
  variant=NAME             a built-in variant, or a file of yours under --config-dir DIR

A trial's settings, written key=value. In your command, {seed} becomes the run's seed, and {run_dir}
a new folder for the run.
  task.metric          the name under which your code prints its score
  task.direction       max or min, where that name does not tell
  task.override_seed   true, if your code hard-codes its seed
  margin               the smallest gap that matters, in the score's units (default: one seed SD)
  seed                 the seeds to run (default: 'range(50)')
  budget               run only the seeds that fit in a time such as 8h
  stop                 early, to stop once it is decided (default: all)
  require              equivalent or not_worse: exit 1 otherwise; needs margin
  task, size, data     for a built-in model: unet or video; small or full; synthetic or folder
  --cfg job            print every setting, such as alpha, device, workers, out and train.steps

Exit status: 0 done, 1 a requirement not met, 2 bad input, 3 runs crashed or results could not be
stored, 130 interrupted."""
EVALUATE_HELP = """\
Does the trained model still work? Your unedited PyTorch evaluation runs with and without a change.
You get both scores, the predictions that changed, the error of the outputs and a verdict.

  seedtrial evaluate variant=onnxruntime variant.file=model.onnx margin=0.01 -- python eval.py
  seedtrial evaluate --swap torch.nn.functional.gelu=my_ops.gelu margin=0.01 -- python eval.py
  seedtrial evaluate --against-command 'python eval.py' margin=0.01 -- python deployed.py

  --swap, --against, --against-command, --extra-args    the change, as in seedtrial --help
  variant          onnxruntime, int8, openvino, executorch, tvm, torch_compile, float16, bfloat16
  variant.file     your own file for that runtime; without it, the model is converted for you
  margin           the smallest gap that matters, in the score's units; a verdict needs it
  task.metric      the score's name, if the code prints several numbers
  task.items       for a confidence interval: top1 if the score is top-1 accuracy, or a file to
                   which the code writes a score for each item
  require          equivalent or not_worse: exit 1 otherwise
  max_changed      exit 1 if a larger share of the predictions changed, as in max_changed=0.01
  task.inputs      globs for the data and weights, which let later commands reuse the runs

For a function: task=function task.train=my.module.evaluate. For a built-in task: weights=FILE."""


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
        gc.set_threshold(5_000_000 if first == "compare" else 1_000_000)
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

"""Does the trained model still work? One pass of the user's evaluation for each arm."""

from collections.abc import Sequence
from itertools import takewhile

from runner.cli import trial
from runner.cli.console import answer
from runner.cli.exits import Exit

HELP = """\
Does the trained model still work? Your unedited evaluation runs once for each arm.

  seedtrial evaluate --swap torch.nn.functional.gelu=my_ops.gelu -- python eval.py
  seedtrial evaluate variant=onnxruntime margin=0.01 task.items=top1 -- python eval.py

It gives both scores, the predictions that changed, the error of the outputs and a verdict.
  --swap, --against, variant, --config-dir    the change, as in a trial
  variant=onnxruntime | torch_compile | float16 | bfloat16    another runtime
  variant=onnxruntime variant.file=model.onnx                 your own ONNX file
  task.metric      the score's name, if the code prints several numbers
  task.items       top1, if the score is the accuracy of the largest logit; or a file of scores by
                   item that the code writes. Either gives the verdict an interval.
  margin           the gap that matters, in the metric's units
  require          equivalent or not_worse: exit 1 otherwise
  max_changed      exit 1 if a larger share of the predictions changed
  task.inputs      globs for its data and weights, which let later commands reuse its passes

For a function: task=function task.train=my.module.evaluate. For our loop: weights=FILE."""


def main(arguments: Sequence[str]) -> Exit:
    if {"-h", "--help"} & set(takewhile("--".__ne__, arguments)):
        answer(HELP)
        return Exit.DONE
    return trial.main(arguments, evaluates=True)

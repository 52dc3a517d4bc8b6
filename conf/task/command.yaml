# @package _global_
task:
  name: command
  command: null         # what follows --; {seed} and {run_dir} are filled in
  metric: null          # the name by which it prints the score
  score_file: null      # or a JSON, CSV or TensorBoard file that has it
  pattern: null         # or a regular expression, whose last match is the score
  direction: null       # max or min; null goes by the metric's name
  pick: null            # last or best, of the values that it reports; null is the last
  in_line: null         # first or last, where one line has several
  inputs: null          # globs for its data, which let other trials reuse its runs
  override_seed: false  # mix the seeds that it hard-codes with the run's
  gpus: null            # for each run: a number, or all; null follows --nproc_per_node
  compile: false        # leave its torch.compile on; set for you where the arms differ in that
  same_items: true      # false if the arms are meant to be scored on other items
  # For evaluate.
  items: null           # top1, or a file of scores by item that it writes
  item_score: null      # that file's columns, where their names do not tell
  item_id: null
  item_weight: null
  item_label: null      # the right answers, where it has predictions and no scores
  statistic: null       # a score of the whole set: macro_f1, auc, wer, or my.module.function
  class_axis: null      # of the model's output, or none; null goes by what the code does with it

# @package _global_
task:
  name: script
  path: null
  args: ""  # {seed} and {run_dir} are filled in
  # The rest are as in command.yaml.
  metric: null
  score_file: null
  pattern: null
  direction: null
  pick: null            # last or best, of the values that it reports; null is the last
  in_line: null         # first or last, where one line has several
  inputs: null
  override_seed: false
  gpus: null
  compile: false
  same_items: true
  items: null
  item_score: null
  item_id: null
  item_weight: null
  item_label: null
  statistic: null       # a score of the whole set: macro_f1, auc, wer, or my.module.function
  class_axis: null

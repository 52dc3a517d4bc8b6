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
  inputs: null
  override_seed: false
  gpus: null
  items: null
  item_score: null
  item_id: null
  item_weight: null
  item_label: null
  class_axis: null

# @package _global_
task:
  name: function
  train: null   # a dotted name; it is called with the seed
  metric: null  # the key, where it returns a dict
  # The rest are as in command.yaml.
  direction: null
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
  statistic: null
  class_axis: null

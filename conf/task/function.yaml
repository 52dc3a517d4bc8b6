# @package _global_
task:
  name: function
  train: null      # a dotted name; it is called with the seed
  metric: null     # the key, where it returns a dict
  direction: null  # max or min; null goes by the metric's name
  inputs: null     # globs for its data, which let other trials reuse its runs

# @package _global_
task:
  name: script
  path: null
  args: ""         # {seed} and {run_dir} are filled in
  metric: null     # the key in the last JSON line that it prints
  pattern: null    # or a regular expression, whose last match is the score
  direction: null  # max or min; null goes by the metric's name
  inputs: null     # globs for its data, which let other trials reuse its runs

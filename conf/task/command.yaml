# @package _global_
task:
  name: command
  command: null         # what follows --; {seed} and {run_dir} are filled in
  metric: null          # the name by which it prints the score
  score_file: null      # or a JSON, CSV or TensorBoard file that has it
  pattern: null         # or a regular expression, whose last match is the score
  direction: null       # max or min; null goes by the metric's name
  inputs: null          # globs for its data, which let other trials reuse its runs
  override_seed: false  # mix the seeds that it hard-codes with the run's
  gpus: null            # for each run: a number, or all; null follows --nproc_per_node

defaults:
  - _self_
  - size: small
  - task: unet
  - optional model: ${task}
  - data: synthetic
  - variant: baseline
  - override hydra/sweeper: trial
  - override hydra/launcher: joblib
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

# The question. Changing these trains nothing again.
baseline: baseline  # the arm to compare against
seed: range(50)
budget: null        # a time such as 8h: plan only the seeds that fit
margin: null        # the gap that matters, in the metric's units; null is one seed SD
alpha: 0.05
stop: all           # or early
require: null       # or equivalent, not_worse
max_changed: null   # in an evaluation, the share of predictions that may change

# How the built-in loop applies a rewrite.
apply: training     # or inference: train the baseline, and evaluate it with each rewrite
weights: null       # a checkpoint to evaluate, in place of any training
stack: 1            # seeds trained together in one process

# Where it runs.
device: auto        # or cpu, cuda
workers: auto
threads: 1          # in each worker; part of a run's key, since it changes rounding
timeout: 86400      # seconds for one run

# Where it is kept.
fresh: false
out: null           # null is a new folder under outputs/
results: .seedtrial
experiment: ${oc.env:MLFLOW_EXPERIMENT_NAME,seedtrial}

hydra:
  mode: MULTIRUN
  searchpath: [pkg://runner.conf.extra]  # after --config-dir, so that a user's file wins
  output_subdir: null
  sweep:
    subdir: ""
  job:
    name: seedtrial
    chdir: false

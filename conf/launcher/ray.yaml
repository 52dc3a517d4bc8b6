# @package hydra.launcher
ray:
  init:
    include_dashboard: false
  remote:
    num_gpus: 1  # none are asked for with device=cpu, or with device=auto on a cluster without any
    max_retries: 0  # the trial itself launches unfinished runs again
    max_calls: 0  # Ray would start a new process for each job that has a GPU

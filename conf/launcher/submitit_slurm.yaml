# @package hydra.launcher
gpus_per_node: 1  # none are asked for with device=cpu
cpus_per_task: 2
timeout_min: 240
array_parallelism: 32  # the trial's workers, unless workers= is set

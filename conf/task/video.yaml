# @package _global_
task:
  name: video
  inputs: null  # globs for files that your own model reads from native code
train:
  steps: ${size.video.steps}
  batch_size: ${size.video.batch_size}
  lr: ${size.video.lr}  # the peak: it rises over a tenth of the steps, then falls to zero
  weight_decay: 0.01
  crop: ${size.video.crop}
  flip: false  # a mirrored motion may be another class
  channels_last: null  # on for the built-in networks only
  tf32: false
  deterministic: false
  stream: 0
  ulp_noise: false

# @package _global_
task:
  name: unet
  inputs: null  # globs for files that your own model reads from native code
train:
  steps: ${size.unet.steps}
  batch_size: ${size.unet.batch_size}
  lr: ${size.unet.lr}  # the peak: it rises over a tenth of the steps, then falls to zero
  weight_decay: 0.01
  crop: ${size.unet.crop}
  flip: true
  channels_last: null  # on for the built-in networks only
  tf32: false
  deterministic: false
  stream: 0
  ulp_noise: false

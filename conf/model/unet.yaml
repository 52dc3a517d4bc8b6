_target_: runner.models.unet.UNet
width: ${size.unet.width}
norm: batch  # or group

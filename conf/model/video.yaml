_target_: runner.models.video.VideoClassifier
width: ${size.video.width}
norm: batch  # or group

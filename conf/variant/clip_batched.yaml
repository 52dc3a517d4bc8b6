description: A video's four clips encoded in one batch.
task: video
rewrites:
  - module: runner.models.video.ClipLoop
    with: runner.models.rewrites.clips.Batched

description: A known bug, which batches the clips and mixes up the samples.
task: video
rewrites:
  - module: runner.models.video.ClipLoop
    with: runner.models.rewrites.clips.Misordered

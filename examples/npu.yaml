# A target for `ops`. List what it lacks, or under supported: all that it has.
unsupported:
  - upsample_bilinear2d
  - linalg_vector_norm
